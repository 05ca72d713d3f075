"""Topics as inputs."""

import io
import json
import random
import subprocess
import threading
import time
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import fastavro
import pytest
from broker import Broker, Registry, Topic
from confluent_kafka import TopicPartition
from confluent_kafka.cimpl import NewPartitions
from database import PASSWORD
from replicas import METRICS, Database, Follower, following, rows, run


def numbered(keys: range, **others: Any) -> list[tuple[int, Any]]:
    return [(key, {"id": key, **others}) for key in keys]


def test_each_run_takes_only_the_new_records_with_their_parts(broker: Broker, table: Path) -> None:
    topic = Topic(broker)
    parts = [f"source.kafka.{part}_column=_{part}" for part in ("key", "partition", "offset", "time")]
    assert "nothing new" in run("load", topic.url, "--table", table, *parts)
    for offset in range(2):
        topic.send([(b"k", b'{\n  "id": %d\n}' % offset)], partition=2)
        assert "read 1 row" in run("load", topic.url, "--table", table, *parts)
    assert "nothing new" in run("load", topic.url, "--table", table, *parts)
    assert rows(table, 'id, "_key", "_partition", "_offset"') == [(0, "k", 2, 0), (1, "k", 2, 1)]
    assert abs(rows(table, '"_time"')[0][0].timestamp() - time.time()) < 600


def test_a_field_that_first_comes_late_is_added_and_a_fraction_names_its_cure(broker: Broker, table: Path) -> None:
    topic = Topic(broker, 1)
    topic.send([*numbered(range(30_000), n=1), (0, {"id": -1, "late": "x"}), *numbered(range(20_000), n=1)])
    topic.send([(0, {"id": -2, "n": 0.5})])
    assert "partition 0, offset 50001, column `n`" in run("load", topic.url, "--table", table, code=3)
    run("load", topic.url, "--table", table, "--widen", "n")
    assert rows(table, "count(*), sum(n), count(late)") == [(50_002, 50_000.5, 1)]


@pytest.mark.parametrize("options", [[], ["sequence_column=n"]])
def test_a_record_with_no_value_deletes_its_key(broker: Broker, table: Path, options: list[str]) -> None:
    rng, topic, model = random.Random(0), Topic(broker), {}
    for run_number, count in enumerate([30_000, 1, 40]):
        records: list[tuple[Any, Any]] = []
        for nth in range(count):
            key, n = rng.randrange(50), run_number * 30_000 + nth
            model[key] = None if rng.random() < 0.4 or count == 1 else n
            records.append(({"id": key}, None if model[key] is None else {"id": key, "n": n}))
        topic.send(records)
        run("load", topic.url, "--table", table, "merge_keys=id", *options)
        assert sorted(rows(table)) == sorted((key, n) for key, n in model.items() if n is not None)


def test_a_key_that_is_not_the_merge_key_deletes_nothing(broker: Broker, table: Path, tmp_path: Path) -> None:
    topic = Topic(broker, 1)
    topic.send([(1, {"id": 2}), (2, {"id": 1})])
    run("load", topic.url, "--table", table, "merge_keys=id")
    topic.send([(1, None)])
    assert "offset 2 has no value" in run("load", topic.url, "--table", table, "merge_keys=id", code=3)
    by_key = ["load", topic.url, "--table", str(tmp_path / "new"), "merge_keys=k", "source.kafka.key_column=k"]
    run(*by_key)
    assert rows(tmp_path / "new") == [(1, "2")]
    topic.send([(None, {"id": 3})])
    assert "offset 3 has no key" in run(*by_key, code=3)


def test_records_that_lack_the_merge_key_do_not_become_one_row(broker: Broker, table: Path) -> None:
    topic = Topic(broker, 1)
    topic.send([(1, {"n": 1}), (2, {"n": 2}), (3, None)])
    assert "is a merge key, and has no value" in run("load", topic.url, "--table", table, "merge_keys=id", code=3)


@pytest.mark.parametrize("has_registry", [False, True])
def test_kafka_connects_rows_with_keys_that_are_bytes(broker: Broker, table: Path, has_registry: bool) -> None:
    topic, keys = Topic(broker, 1), [7, 200, 2**40]
    schema = {"type": "struct", "fields": [{"field": "id", "type": "int64"}]}
    topic.send((key.to_bytes(8), {"schema": schema, "payload": {"id": key}}) for key in keys)
    topic.send((key.to_bytes(8), None) for key in keys[1:])
    registry = [f"source.kafka.schema.registry.url={Registry().url}"] * has_registry
    run("load", topic.url, "--table", table, "merge_keys=id", *registry)
    assert rows(table) == [(7,)]


def test_a_history_gains_a_field(broker: Broker, table: Path) -> None:
    topic = Topic(broker, 1)
    for value in ({"id": 1, "s": {"a": 1}}, {"id": 1, "s": {"a": 1, "b": 2}, "w": 3}, None):
        topic.send([(1, value)])
        run("load", topic.url, "--table", table, "merge_keys=id", "write_mode=history")
    assert rows(table, "s['b'], w, valid_to - valid_from > 0") == [(2, 3, True), (None, None, True)]


def event(op: str, lsn: int, before: Any = None, after: Any = None) -> Any:
    return {"op": op, "before": before, "after": after, "source": {"lsn": lsn, "table": "t"}}


def test_debezium_events_as_a_table_a_history_and_an_audit(broker: Broker, tmp_path: Path) -> None:
    topic, unchanged = Topic(broker), "__debezium_unavailable_value"
    batches = [
        [
            (1, event("c", 1, after={"id": 1, "a": "long", "n": 0})),
            (2, event("c", 2, after={"id": 2, "a": "b", "n": 0})),
        ],
        [(1, event("u", 3, after={"id": 1, "a": unchanged, "n": 1})), (2, event("d", 4, before={"id": 2}))],
        [(2, None)],
    ]
    modes = {
        "latest": ["merge_keys=id", "sequence_column=source.lsn"],
        "history": ["merge_keys=id", "sequence_column=source.lsn", "write_mode=history"],
        "audit": ["--raw-events"],
    }
    for batch in batches:
        topic.send(({"id": key}, value) for key, value in batch)
        for name, options in modes.items():
            run("load", topic.url, "--table", tmp_path / name, *options)
    assert rows(tmp_path / "latest") == [(1, "long", 1, 3)]
    versions = [(1, "long", 0, 1, 3), (1, "long", 1, 3, None), (2, "b", 0, 2, 4)]
    assert rows(tmp_path / "history", "id, a, n, valid_from, valid_to") == versions
    assert rows(tmp_path / "audit", "op, source['lsn']") == [("c", 1), ("c", 2), ("d", 4), ("u", 3)]


def test_debeziums_tombstones_and_truncates(broker: Broker, tmp_path: Path) -> None:
    topic, by_lsn = Topic(broker, 2), ["merge_keys=id", "sequence_column=source.lsn"]
    modes = {
        "latest": by_lsn,
        "history": [*by_lsn, "write_mode=history"],
        "plain": ["merge_keys=id", "write_mode=history"],
    }
    delete = [event("d", 2, before={"id": 1}), None]

    def load(values: list[Any], *names: str, code: int = 0) -> str:
        topic.send((({"id": 1}, own) for own in values), partition=0)
        return "".join(run("load", topic.url, "--table", tmp_path / own, *modes[own], code=code) for own in names)

    load([event("c", 1, after={"id": 1}), *delete, event("c", 3, after={"id": 1})], *modes)
    load(delete, "latest", "history")
    assert rows(tmp_path / "latest") == [(1, 3)]
    assert rows(tmp_path / "history", "valid_from, valid_to") == [(1, 2), (3, None)]
    # Compaction may leave a tombstone without its delete.
    load([event("c", 4, after={"id": 1}), None], "latest", "plain")
    assert rows(tmp_path / "latest") == [] and (None,) not in rows(tmp_path / "plain", "valid_to")
    assert "has no sequence to end its version with" in load([], "history", code=3)
    assert "a topic with one partition" in load([event("t", 5)], "latest", code=3)


def test_aborted_and_open_transactions_are_not_read(broker: Broker, table: Path) -> None:
    topic = Topic(broker)
    producer = topic.producer(**{"transactional.id": topic.name})
    producer.init_transactions()
    for first, end in enumerate([producer.abort_transaction, producer.commit_transaction, producer.abort_transaction]):
        producer.begin_transaction()
        topic.send(numbered(range(first * 10, first * 10 + 10)), producer=producer)
        end()
    producer.begin_transaction()
    topic.send(numbered(range(30, 40)), producer=producer)
    run("load", topic.url, "--table", table)
    assert rows(table) == [(key,) for key in range(10, 20)]
    with following("load", topic.url, "--table", table) as follower:
        producer.commit_transaction()
        follower.until(lambda: rows(table) == [(key,) for key in [*range(10, 20), *range(30, 40)]])


def test_a_follower_finds_new_partitions_and_outlives_the_broker(broker: Broker, table: Path) -> None:
    topic = Topic(broker, 1)
    with following("load", topic.url, "--table", table) as follower:
        topic.send(numbered(range(1)))
        follower.until(lambda: rows(table) == [(0,)])
        broker.admin.create_partitions([NewPartitions(topic.name, 4)])[topic.name].result()
        topic.wait_for(4)
        topic.send(numbered(range(1, 2)), partition=3)
        follower.until(lambda: rows(table) == [(0,), (1,)])
        broker.restart()
        topic.send(numbered(range(2, 3)))
        follower.until(lambda: rows(table) == [(0,), (1,), (2,)])


def test_the_lag_is_in_offsets_and_in_the_age_of_the_oldest_record(broker: Broker, table: Path) -> None:
    topic = Topic(broker)
    topic.send(numbered(range(10)))
    # With this trigger, only the first records are committed at once.
    with following("load", topic.url, "--table", table, METRICS, "trigger=1h") as follower:
        follower.until(lambda: len(rows(table)) == 10)
        follower.until(lambda: follower.metric("input_backlog") == follower.metric("lag_seconds") == 0)
        topic.send(numbered(range(10, 510)))
        follower.until(lambda: follower.metric("input_backlog") == 500 and follower.metric("input_lag_seconds") >= 2)
        assert follower.metric("lag_seconds") >= 2


def test_expired_offsets_and_a_topic_made_anew_are_errors(broker: Broker, table: Path) -> None:
    topic = Topic(broker, 1)
    load = ["load", topic.url, "--table", str(table)]
    topic.send(numbered(range(2)))
    run(*load)
    topic.send(numbered(range(2, 5)))
    [deleted] = broker.admin.delete_records([TopicPartition(topic.name, 0, 4)]).values()
    deleted.result()
    assert "the offsets 2 to 3 of partition 0 have expired" in run(*load, code=6)
    run(*load, "source.kafka.on_data_loss=skip")
    assert rows(table) == [(0,), (1,), (4,)]

    broker.admin.delete_topics([topic.name])[topic.name].result()
    topic.wait_for(0)
    assert "no such topic" in run(*load, code=2)
    Topic(broker, 1, topic.name).send(numbered(range(10, 20)))
    assert "made anew" in run(*load, code=6)
    run(*load, "source.kafka.on_data_loss=skip")
    assert len(rows(table)) == 13


def test_a_bad_record_is_named_or_set_aside(broker: Broker, table: Path, tmp_path: Path) -> None:
    topic, rejects = Topic(broker, 2), tmp_path / "rejects.jsonl"
    topic.send(numbered(range(1)), partition=1)
    run("load", topic.url, "--table", table)
    bad = [b"\xff", b"", b"[1]", b'{"id": ', b'{"id": "x"}', b'\x01{"id": 0}', b'{"id": 1}\n{"id": 2}']
    topic.send([*((None, value) for value in bad), *numbered(range(5, 6))], partition=1)
    assert "partition 1, offset 1 is not UTF-8" in run("load", topic.url, "--table", table, code=3)
    assert "rejected 7 records" in run("load", topic.url, "--table", table, "--rejects", rejects)
    places = [(own["partition"], own["offset"]) for own in map(json.loads, rejects.read_text().splitlines())]
    assert sorted(places) == [(1, offset) for offset in range(1, 8)] and rows(table) == [(0,), (5,)]


def test_sasl_over_tls(broker: Broker, table: Path) -> None:
    topic = Topic(broker)
    topic.send(numbered(range(1)))
    load = ["load", f"kafka://localhost:{broker.secure_port}/{topic.name}", "--table", str(table)]
    login = ["security.protocol=sasl_ssl", "sasl.mechanism=PLAIN", "sasl.username=test", "broker.address.family=v4"]
    load += [f"source.kafka.{own}" for own in [*login, f"sasl.password={PASSWORD}"]]
    trust = f"source.kafka.ssl.ca.location={broker.certificate}"
    assert "TLS failed" in run(*load, code=2)
    assert "login was refused" in run(*load, trust, "source.kafka.sasl.password=wrong", code=2)
    run(*load, trust)
    assert rows(table) == [(0,)]
    assert not any(PASSWORD.encode() in own.read_bytes() for own in table.rglob("*") if own.is_file())


def record(name: str, **fields: Any) -> Any:
    return {"type": "record", "name": name, "fields": [{"name": key, "type": own} for key, own in fields.items()]}


def avro(registry: Registry, schema: Any, value: Any) -> bytes:
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, value)
    return registry.frame(schema) + body.getvalue()


def test_avro_keeps_its_types_as_its_schema_grows(broker: Broker, table: Path, tmp_path: Path) -> None:
    topic, registry = Topic(broker, 1), Registry()
    columns = {
        "id": ("int", 1),
        "code": ("string", "2024-01-01"),
        "price": ({"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 2}, Decimal("1" * 25 + ".10")),
        "at": ({"type": "long", "logicalType": "timestamp-millis"}, datetime(2024, 1, 2, 3, 4, 5, 6000, UTC)),
        "day": ({"type": "int", "logicalType": "date"}, date(1969, 12, 31)),
        "uid": ({"type": "string", "logicalType": "uuid"}, str(uuid.uuid4())),
        "raw": ({"type": "fixed", "name": "two", "size": 2}, b"\0\xff"),
        "kind": ({"type": "enum", "name": "kind", "symbols": ["a", "b"]}, "b"),
        "ratio": ("double", float("inf")),
        "absent": (["null", "long"], None),
        "tags": ({"type": "array", "items": record("tag", n="float")}, [{"n": 0.5}]),
    }
    types, value = ({name: own[part] for name, own in columns.items()} for part in (0, 1))
    first, second = record("r", **types), record("r", **types, counts={"type": "map", "values": "long"})
    load = ["load", topic.url, "--table", str(table), "merge_keys=id"]
    topic.send((avro(registry, "int", key), avro(registry, first, {**value, "id": key})) for key in (1, 2))
    assert "if it is Avro, set `source.kafka.schema.registry.url`" in run(*load, code=3)
    load.append(f"source.kafka.schema.registry.url={registry.url}")
    assert "id integer, code string, price decimal(30,2), at timestamp, day date" in run(*load)

    grown = avro(registry, second, {**value, "id": 3, "counts": {"x": 1}})
    topic.send([(None, grown[:-9]), (avro(registry, "int", 2), None), (None, grown)])
    assert "offset 2 does not suit its Avro schema" in run(*load, code=3)
    run(*load, "--rejects", tmp_path / "rejects")
    assert rows(table) == [(*value.values(), None), (3, *list(value.values())[1:], [("x", 1)])]


def test_debezium_events_in_avro(broker: Broker, table: Path) -> None:
    topic, registry = Topic(broker), Registry()
    row = record("Value", id="long", at={"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"})
    envelope = record(
        "Envelope", before=["null", row], after=["null", "Value"], source=record("S", lsn="long"), op="string"
    )
    events = [event("c", key, after={"id": key, "at": 1_500_000}) for key in (1, 2)]
    events.append(event("d", 3, before={"id": 1, "at": 0}))
    keys = [avro(registry, record("Key", id="long"), {"id": key}) for key in (1, 2, 1, 1)]
    topic.send(zip(keys, [*(avro(registry, envelope, own) for own in events), None], strict=True))
    run("load", topic.url, "--table", table, "merge_keys=id", f"source.kafka.schema.registry.url={registry.url}")
    assert rows(table) == [(2, datetime(1970, 1, 1, 0, 0, 1, 500_000))]


def test_kills_beside_a_producer_lose_and_repeat_nothing(broker: Broker, table: Path) -> None:
    rng, topic, total = random.Random(0), Topic(broker, 5), 60_000

    def produce() -> None:
        producer = topic.producer()
        for first in range(0, total, 100):
            topic.send(numbered(range(first, first + 100)), producer=producer)
            time.sleep(0.02)

    producing = threading.Thread(target=produce)
    producing.start()
    while producing.is_alive():
        follower = Follower("load", topic.url, "--table", table, f"-w{rng.randint(1, 3)}")
        time.sleep(rng.uniform(0.05, 1.2))
        follower.kill()
    run("load", topic.url, "--table", table)
    assert rows(table, "count(*), count(DISTINCT id)") == [(total, total)]


def shop(broker: Broker, database: Database) -> Topic:
    database.sql("CREATE TABLE customers (id bigint PRIMARY KEY, city text)")
    database.sql("INSERT INTO customers VALUES (1, 'Oslo'), (2, 'Lima')")
    topic = Topic(broker)
    topic.send((None, {"customer": key, "cents": 10 * key}) for key in (1, 2, 2))
    return topic


def test_a_view_joins_a_topic_with_a_database(broker: Broker, database: Database, table: Path, tmp_path: Path) -> None:
    topic, script = shop(broker, database), tmp_path / "view.sql"
    query = "SELECT city, sum(cents) AS cents FROM orders JOIN customers ON customer = id GROUP BY city"
    script.write_text(f"INSERT INTO revenue {query} WITH (table_path = '{table}')")
    sql = ["sql", str(script), f"--input=orders={topic.url}", f"--input=customers={database.url}?table=customers"]
    run(*sql)
    assert rows(table) == [("Lima", 40), ("Oslo", 10)]
    with following(*sql) as follower:
        database.sql("UPDATE customers SET city = 'Rome' WHERE id = 2")
        topic.send([(None, {"customer": 1, "cents": 1})])
        follower.until(lambda: rows(table) == [("Oslo", 11), ("Rome", 40)])
        follower.kill()

    for deleted in broker.admin.delete_records([TopicPartition(topic.name, own, -1) for own in range(3)]).values():
        deleted.result()
    database.sql("DELETE FROM customers WHERE id = 1")
    topic.send([(None, {"customer": 2, "cents": 2})])
    run("vacuum", table, "--retain", "0s", "--force")
    run(*sql)
    assert rows(table) == [("Rome", 42)]
    script.write_text(script.read_text().replace("sum(", "max("))
    assert "have expired, and the result would lose their rows" in run(*sql, code=3)


def test_a_rust_program_joins_them_through_a_kill(broker: Broker, database: Database, examples: Path) -> None:
    topic, revenue = shop(broker, database), database.lake / "revenue"
    program = [str(examples / "enrich"), topic.url, database.url, str(database.lake)]
    subprocess.run(program, stdin=subprocess.DEVNULL, check=True, timeout=60)
    assert rows(revenue) == [("Lima", 40), ("Oslo", 10)]
    with subprocess.Popen(program, stdin=subprocess.PIPE) as running:
        for cents in (11, 12):
            topic.send([(None, {"customer": 1, "cents": 1})])
            deadline = time.monotonic() + 60
            while ("Oslo", cents) not in rows(revenue) and running.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
        running.kill()
    assert ("Oslo", 12) in rows(revenue)
    database.sql("UPDATE customers SET city = 'Oslo'")
    topic.send([(None, {"customer": 2, "cents": 5})])
    subprocess.run(program, stdin=subprocess.DEVNULL, check=True, timeout=60)
    assert rows(revenue) == [("Oslo", 57)]

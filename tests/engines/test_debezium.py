"""The events of Debezium's own connector give the rows of the PostgreSQL that they come from."""

import json
import os
import random
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import pytest
from database import Connector, Postgres
from lake import Table, assert_same, ddlake, in_order, refusal

BY_LSN = ["merge_keys=id", "sequence_column=source.lsn"]
NO_SCHEMA = {"value.converter.schemas.enable": "false"}

# Random text is not compressed, so PostgreSQL stores it apart, and leaves it out of updates that keep it.
LARGE = "(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 400))"


@pytest.fixture(scope="module")
def postgres() -> Iterator[Postgres]:
    if not os.environ.get("DDLAKE_DEBEZIUM") or not os.environ.get("DDLAKE_POSTGRES"):
        pytest.skip("Debezium is not installed: tests/debezium.sh needs Java, Maven and PostgreSQL")
    server = Postgres(Path(os.environ["DDLAKE_POSTGRES"]))
    yield server
    server.stop()


def connect(postgres: Postgres, name: str, table: Table, **properties: str) -> Connector:
    return Connector(Path(os.environ["DDLAKE_DEBEZIUM"]), postgres, name, table.inbox, properties)


def assert_equal(postgres: Postgres, name: str, table: Table, columns: str) -> None:
    lines = postgres.sql(f"SELECT json_build_array({columns}) FROM {name}")
    expected = in_order(tuple(json.loads(line)) for line in lines)
    assert expected
    assert_same(table.rows("--columns", columns.replace(" ", "")), expected, "the table")


def load(table: Table, *options: str) -> str:
    return ddlake("load", table.inbox, "--table", table.path, *options).stderr


def load_each_event(source: Connector, table: Table, *options: str) -> None:
    """Loads the events of `source` again into `table`, with every one in a file of its own."""
    for number, line in enumerate(source.events().splitlines()):
        (table.inbox / f"{number}.jsonl").write_text(line + "\n")
        if number % 5 == 0:
            load(table, *options)
    load(table, *options)


@contextmanager
def busy(postgres: Postgres, name: str, writers: int) -> Iterator[None]:
    """Each writer changes its own rows, in transactions that stay open for a moment."""
    processes = []
    for writer in range(writers):
        rng = random.Random(writer)
        keys = range(1 + writer, 20_000, writers)
        change = f"BEGIN; UPDATE {name} SET n = n + 1 WHERE id = {{}}; SELECT pg_sleep(0.03); COMMIT;\n"
        script = postgres.folder / f"{name}-{writer}.sql"
        script.write_text("".join(change.format(key) for key in rng.sample(keys, len(keys))))
        processes.append(subprocess.Popen([*postgres.client(), f"--file={script}"], stdout=subprocess.DEVNULL))
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_snapshots_beside_busy_writers_and_a_redelivery(postgres: Postgres, table: Table) -> None:
    postgres.sql(
        """CREATE TABLE busy (id int PRIMARY KEY, n int, note text);
        INSERT INTO busy SELECT id, 0, 'x' FROM generate_series(1, 20000) id;
        CREATE TABLE signals (id text PRIMARY KEY, type text, data text);
        CREATE PUBLICATION busy FOR TABLE busy, signals;"""
    )
    properties = {**NO_SCHEMA, "signal.data.collection": "public.signals", "publication.autocreate.mode": "disabled"}
    properties |= {"offset.flush.interval.ms": "2000", "transforms": "only", "predicates": "signal"}
    properties |= {"transforms.only.type": "org.apache.kafka.connect.transforms.Filter"}
    properties |= {"transforms.only.predicate": "signal", "predicates.signal.pattern": ".*signals"}
    properties |= {"predicates.signal.type": "org.apache.kafka.connect.transforms.predicates.TopicNameMatches"}
    source = connect(postgres, "busy", table, **properties)
    with busy(postgres, "busy", 8), source.running():
        source.catch_up()
    load(table, *BY_LSN)
    with source.running():
        with busy(postgres, "busy", 8):
            request = json.dumps({"data-collections": ["public.busy"]})
            postgres.sql(f"INSERT INTO signals VALUES ('1', 'execute-snapshot', '{request}')")
            source.until("the snapshot is over", lambda: source.events().count('"incremental"') > 19_000)
        source.catch_up()
    load(table, *BY_LSN)
    assert_equal(postgres, "busy", table, "id, n, note")


@pytest.mark.parametrize("options", [BY_LSN, BY_LSN[:1]], ids=["by_lsn", "in_order"])
def test_large_values_key_changes_truncates_and_markers(
    postgres: Postgres, table: Table, other: Table, options: list[str]
) -> None:
    name = f"life{len(options)}"
    postgres.sql(
        f"""CREATE TABLE {name} (id int PRIMARY KEY, note text, body text, tags text[], ids uuid[], blobs bytea[]);
        INSERT INTO {name} (id, note) VALUES (90, 'from the snapshot');"""
    )
    properties = {"skipped.operations": "none", "provide.transaction.metadata": "true", "heartbeat.interval.ms": "3000"}
    source = connect(postgres, name, table, **properties)
    with source.running():
        postgres.sql(
            f"""INSERT INTO {name} (id, note) VALUES (91, 'before the truncate');
            TRUNCATE {name};
            INSERT INTO {name} SELECT id, 'new', {LARGE}, ARRAY[{LARGE}],
                (SELECT array_agg(gen_random_uuid()) FROM generate_series(1, 900)), ARRAY[{LARGE}::bytea]
                FROM generate_series(1, 3) id;
            UPDATE {name} SET note = 'kept' WHERE id = 1;
            UPDATE {name} SET body = {LARGE} WHERE id = 2;
            UPDATE {name} SET id = 20 WHERE id = 2;
            UPDATE {name} SET id = 21 WHERE id = 20;
            DELETE FROM {name} WHERE id = 3;"""
        )
        source.catch_up()
    assert "__debezium_unavailable_value" in source.events()
    load(table, *options)
    load_each_event(source, other, *options)
    for own in [table, other]:
        assert_equal(postgres, name, own, "id, note, body, tags, ids")
        assert [len(blobs[0]) > 10_000 for (id, blobs) in own.rows("--columns", "id,blobs") if id] == [True, True]
    # Every event comes a second time.
    (table.inbox / "again.jsonl").write_text(source.events())
    load(table, *options)
    assert_equal(postgres, name, table, "id, note, body, tags, ids")


def test_infinite_times_and_unconstrained_and_widened_numbers(postgres: Postgres, table: Table) -> None:
    postgres.sql(
        """CREATE TABLE edges (id int PRIMARY KEY, note text, day date, local timestamp, milli timestamp(3),
            at timestamptz, free numeric, price numeric(6, 2), count int);"""
    )
    source = connect(postgres, "edges", table)
    numbers = [Decimal("-" + "9" * 90 + ".5"), Decimal("0." + "3" * 30)]
    with source.running():
        for key, (sign, number) in enumerate(zip(["-", ""], numbers, strict=True), 1):
            times = ", ".join([f"'{sign}infinity'"] * 4)
            postgres.sql(f"INSERT INTO edges VALUES ({key}, '', {times}, {number}, 1.25, 1)")
        source.catch_up()
        load(table, *BY_LSN)
        postgres.sql(
            """ALTER TABLE edges ALTER price TYPE numeric(14, 4), ALTER count TYPE bigint;
            INSERT INTO edges (id, price, count) VALUES (3, 1234567.1234, 5000000000);"""
        )
        source.catch_up()
    first, last = "0001-01-01T00:00:00", "9999-12-31T23:59:59.999999"
    assert table.rows("--columns", "id,day,local,milli,at,free")[1:] == [
        (1, first[:10], first, first, f"{first}Z", str(numbers[0])),
        (2, last[:10], last, last, f"{last}Z", str(numbers[1])),
    ]
    assert "--widen price" in refusal("load", table.inbox, "--table", table.path, *BY_LSN, "--rejects", "/dev/null")
    load(table, *BY_LSN, "schema_evolution=true")
    assert_equal(postgres, "edges", table, "id, price, count")


@pytest.mark.parametrize("schemas", ["true", "false"])
def test_flattened_events(postgres: Postgres, table: Table, other: Table, schemas: str) -> None:
    name = f"flat{schemas}"
    postgres.sql(
        f"""CREATE TABLE {name} (id int PRIMARY KEY, note text NOT NULL, body text);
        INSERT INTO {name} SELECT id, 'old', {LARGE} FROM generate_series(1, 3) id;"""
    )
    properties = {"value.converter.schemas.enable": schemas, "transforms": "flat"}
    properties |= {"transforms.flat.type": "io.debezium.transforms.ExtractNewRecordState"}
    properties |= {"transforms.flat.delete.tombstone.handling.mode": "rewrite"}
    source = connect(postgres, name, table, **properties, **{"transforms.flat.add.fields": "op,table,lsn"})
    with source.running():
        postgres.sql(
            f"""UPDATE {name} SET note = 'new' WHERE id = 1;
            DELETE FROM {name} WHERE id = 2;
            UPDATE {name} SET id = 4 WHERE id = 3;"""
        )
        source.catch_up()
    load(table, "merge_keys=id", "sequence_column=__lsn")
    load_each_event(source, other, "merge_keys=id")
    assert_equal(postgres, name, table, "id, note, body")
    assert_equal(postgres, name, other, "id, note, body")


def test_a_mirror_takes_equal_rows_and_refuses_a_redelivery(postgres: Postgres, table: Table) -> None:
    postgres.sql(
        """CREATE TABLE bag (id int, note text); ALTER TABLE bag REPLICA IDENTITY FULL;
        INSERT INTO bag SELECT n % 7 FROM generate_series(1, 5000) n;"""
    )
    source, options = connect(postgres, "bag", table, **NO_SCHEMA), ["write_mode=mirror", "on_restart=resume"]
    with source.running():
        source.until("the snapshot is over", lambda: '"snapshot":"last"' in source.events())
        postgres.sql(
            """INSERT INTO bag VALUES (8), (8); UPDATE bag SET id = 9 WHERE id = 1; DELETE FROM bag WHERE id = 2;
            INSERT INTO bag VALUES (8, NULL), (0, 'the end');"""
        )
        source.until("the last change has come", lambda: "the end" in source.events())
        load(table, *options)
        assert_equal(postgres, "bag", table, "id, note")

        events, again = [line for line in source.events().splitlines() if '"op"' in line], table.inbox / "again.jsonl"
        again.write_text("".join(line + "\n" for line in events[-3:]))
        assert "sent before" in refusal("load", table.inbox, "--table", table.path, *options)
        again.unlink()

        postgres.sql("COPY bag (id) FROM PROGRAM 'yes 8 | head -n 3000'; INSERT INTO bag VALUES (0, 'copied');")
        source.until("the copy has come", lambda: "copied" in source.events())
    assert "--on-duplicate load" in refusal("load", table.inbox, "--table", table.path, *options)
    load(table, *options, "--on-duplicate=load")
    assert_equal(postgres, "bag", table, "id, note")

"""The connectors beside their peers, with the servers on the same cores.

usage: measure.py [snapshot] [catch-up] [latency] [kafka]
"""

import io
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.json
from broker import Broker, Topic
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from database import Postgres
from deltalake import write_deltalake
from replicas import Database, following, rows, run

ROUNDS = 3
# A snapshot is short, and its time varies most.
SNAPSHOT_ROUNDS = 7
ACCOUNTS = 10_000_000
UPDATES = 5_000_000
UPDATES_IN_TRANSACTION = 1000
RECORDS = 10_000_000
PARTITIONS = 8
PGBENCH_SECONDS = 60

# What is measured, the target, the ratio, and whether the ratio must be at most the target.
Result = tuple[str, float, float, bool]


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def ratio(ours: Callable[[int], object], theirs: Callable[[int], object], rounds: int = ROUNDS) -> float:
    """The median time of `ours` over that of `theirs`, which take turns."""
    times = [(seconds(lambda: ours(nth)), seconds(lambda: theirs(nth))) for nth in range(rounds)]  # noqa: B023
    print("seconds of ddlake, and of its peer:", ", ".join(f"{a:.2f} and {b:.2f}" for a, b in times), flush=True)
    return statistics.median(own[0] for own in times) / statistics.median(own[1] for own in times)


@contextmanager
def pgbench_database(folder: Path, accounts: int) -> Iterator[Database]:
    settings = ["fsync=on", "shared_buffers=2GB", "max_wal_size=8GB", "track_commit_timestamp=on", "autovacuum=off"]
    server = Postgres(Path(os.environ["DDLAKE_POSTGRES"]), *settings)
    try:
        database = Database(server, folder / "lake")
        database.prepare_pgbench(accounts // 100_000)
        database.sql("CHECKPOINT")
        yield database
    finally:
        server.stop()


def replicate_accounts(database: Database, nth: int) -> None:
    run("replicate", database.url, "--into", database.lake / str(nth), "--tables", "pgbench_accounts")


def check_accounts(database: Database) -> None:
    summary = "count(*), sum(aid::bigint * abalance)::bigint, sum(bid)"
    for lake in database.lake.iterdir():
        found = rows(lake / "public/pgbench_accounts", summary)
        assert found == database.sql(f"SELECT {summary} FROM pgbench_accounts"), found


def snapshot(folder: Path) -> Result:
    with pgbench_database(folder, ACCOUNTS) as database:
        copy = [str(database.server.programs / "psql"), database.url, "-c", "COPY pgbench_accounts TO STDOUT"]
        measured = ratio(
            lambda nth: replicate_accounts(database, nth),
            lambda _: subprocess.run(copy, stdout=subprocess.DEVNULL, check=True),
            SNAPSHOT_ROUNDS,
        )
        check_accounts(database)
    return "The time of a snapshot, divided by that of COPY", 1.5, measured, True


def catch_up(folder: Path) -> Result:
    with pgbench_database(folder, ACCOUNTS) as database:
        database.sql("CREATE PUBLICATION peer FOR TABLE pgbench_accounts")
        for nth in range(ROUNDS):
            replicate_accounts(database, nth)
            database.sql(f"SELECT pg_create_logical_replication_slot('peer{nth}', 'pgoutput')")
        rng = random.Random(0)
        with database.connect() as connection:
            for _ in range(UPDATES // UPDATES_IN_TRANSACTION):
                ids = rng.sample(range(1, ACCOUNTS + 1), UPDATES_IN_TRANSACTION)
                connection.execute("UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = ANY (%s)", [ids])
        [(end,)] = database.sql("CHECKPOINT", "SELECT pg_current_wal_flush_lsn()::text")
        drain = [str(database.server.programs / "pg_recvlogical"), f"--dbname={database.url}", "--start", "--no-loop"]
        drain += [f"--endpos={end}", "--file=/dev/null", "--fsync-interval=0"]
        drain += ["--option=proto_version=1", "--option=publication_names=peer"]
        measured = ratio(
            lambda nth: replicate_accounts(database, nth),
            lambda nth: subprocess.run([*drain, f"--slot=peer{nth}"], check=True),
        )
        check_accounts(database)
    return "The time of catching up, divided by that of pg_recvlogical", 1.5, measured, True


def latency(folder: Path) -> Result:
    """Each of pgbench's transactions adds one row to its history, so that table's commits say which they hold."""
    with pgbench_database(folder, ACCOUNTS // 10) as database:
        database.replicate()
        with following(*database.arguments, "--log-format", "json") as follower:
            time.sleep(2)
            load = database.pgbench("--no-vacuum", "--client=2", f"--time={PGBENCH_SECONDS}")
            subprocess.run(load, check=True, stdout=subprocess.DEVNULL)
            follower.until(lambda: database.assert_equal("pgbench_history"))
        times = database.sql("SELECT extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8 FROM pgbench_history")
        database.assert_equal("pgbench_accounts", "pgbench_branches", "pgbench_tellers")
    commits = [own for own in map(json.loads, follower.messages().splitlines()) if own["message"] == "committed"]
    # An epoch is durable once its last table is.
    durable = {own["epoch"]: datetime.fromisoformat(own["timestamp"]).timestamp() for own in commits}
    of_history = [own for own in commits if own["table"].endswith("pgbench_history")]
    ends = [durable[own["epoch"]] for own in of_history for _ in range(own["rows_added"])]
    delays = [1000 * (end - committed) for end, (committed,) in zip(ends, sorted(times), strict=True)]
    epoch, percentiles = (
        statistics.median(1000 * own["seconds"] for own in commits),
        statistics.quantiles(delays, n=100),
    )
    print(f"{len(delays) / PGBENCH_SECONDS:.0f} transactions a second; a sink's median epoch took {epoch:.1f} ms")
    print(f"the delay's median was {percentiles[49]:.1f} ms, and its 99th percentile {percentiles[98]:.1f} ms")
    return "The 99th percentile of a commit's delay, divided by the median epoch", 10, percentiles[98] / epoch, True


def python_peer(topic: Topic, table: Path) -> None:
    """It commits once for each million records."""
    properties = {"bootstrap.servers": topic.broker.address, "group.id": "peer", "fetch.queue.backoff.ms": 5}
    consumer = Consumer({**properties, "enable.auto.commit": False})
    consumer.assign([TopicPartition(topic.name, own, OFFSET_BEGINNING) for own in range(PARTITIONS)])
    read, batches = 0, []
    while read < RECORDS:
        values = [own.value() or b"" for own in consumer.consume(min(50_000, RECORDS - read), 10)]
        read += len(values)
        batches.append(pyarrow.json.read_json(io.BytesIO(b"\n".join(values))))
        if len(batches) == 20 or read == RECORDS:
            write_deltalake(table, pa.concat_tables(batches), mode="append")
            batches = []
    consumer.close()


def kafka(folder: Path) -> Result:
    broker, rng = Broker(Path(os.environ["DDLAKE_KAFKA"])), random.Random(0)

    def record(key: int) -> bytes:
        numbers = f'"id":{key},"customer":{rng.getrandbits(20)},"cents":{key % 9973},"day":{key % 365},"rev":0'
        status = ("new", "paid", "shipped", "returned")[key % 4]
        return f'{{{numbers},"status":"{status}","note":"{rng.getrandbits(128):032x}"}}'.encode()

    try:
        topic = Topic(broker, PARTITIONS)
        topic.send((str(key).encode(), record(key)) for key in range(RECORDS))
        os.sync()
        measured = ratio(
            lambda nth: run("load", topic.url, "--table", folder / f"ours{nth}"),
            lambda nth: python_peer(topic, folder / f"peer{nth}"),
        )
    finally:
        broker.stop()
    for table in folder.iterdir():
        assert rows(table, "count(*), sum(id)") == [(RECORDS, RECORDS * (RECORDS - 1) // 2)], table
    return "The throughput from Kafka, divided by that of Python", 3, 1 / measured, False


PARTS = {"snapshot": snapshot, "catch-up": catch_up, "latency": latency, "kafka": kafka}


def main(names: list[str]) -> int:
    if unknown := set(names) - set(PARTS):
        sys.exit(f"there is no part {unknown.pop()}; the parts are {', '.join(PARTS)}")
    lines, missed = [], 0
    for name in names or PARTS:
        print(f"\n## {name}", flush=True)
        folder = Path(tempfile.mkdtemp())
        try:
            what, target, measured, is_most = PARTS[name](folder)
        finally:
            shutil.rmtree(folder)
        is_missed = measured > target if is_most else measured < target
        lines.append(
            f"| {what} | At {'most' if is_most else 'least'} {target} | {measured:.2f}{is_missed * ', missed'} |"
        )
        missed += is_missed
    print("\nEvery table was checked.\n\n| Ratio | Target | Measured |\n|---|---|---|", *lines, sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Trino reads and edits our tables. Only tests/trino runs these, so the file's name does not start with `test_`."""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pytest
from lake import COPY_ON_WRITE, UPSERT, Row, Table, assert_same, ddlake, extreme_integers, from_json
from stores import BUCKET, HOST, S3_KEYS, started
from trino_server import Trino, TrinoError, serve

NUMBERS = itertools.count()


class SharedTable:
    """A table in the store, which Trino knows from its first load on. In an f-string it is Trino's name for it."""

    def __init__(self, trino: Trino, endpoint: str, folder: Path) -> None:
        self.trino = trino
        self.name = f"table_{next(NUMBERS)}"
        self.url = f"s3://{BUCKET}/{self.name}"
        self.is_registered = False
        self.local = Table(folder / self.name)
        self.storage = [
            f"storage.aws_endpoint={endpoint}",
            f"storage.aws_access_key_id={S3_KEYS['accessKey']}",
            f"storage.aws_secret_access_key={S3_KEYS['secretKey']}",
            "storage.aws_allow_http=true",
            "storage.aws_region=us-east-1",
        ]

    def __str__(self) -> str:
        return self.name

    def run(self, command: str, *flags: str) -> str:
        return ddlake(command, self.url, *self.storage, *flags).stdout

    def load(self, rows: str | pa.Table, *options: str) -> None:
        self.local.put(rows)
        ddlake("load", self.local.inbox, "--table", self.url, *self.storage, *options)
        if not self.is_registered:
            self.trino.sql(f"CALL system.register_table('lake', '{self.name}', '{self.url}')")
            self.is_registered = True

    def holds(self, expected: list[Row]) -> None:
        """Trino and `ddlake read` both give exactly these rows."""
        assert_same(self.trino.sql(f"SELECT * FROM {self}"), expected, "Trino")
        assert_same(from_json(self.run("read", "--format", "jsonl").splitlines()), expected, "ddlake")


@pytest.fixture(scope="module")
def endpoint() -> Iterator[str]:
    with started("s3", os.environ["DDLAKE_WEED"]) as port:
        yield f"http://{HOST}:{port}"


@pytest.fixture(scope="module")
def trino(endpoint: str, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Trino]:
    with serve(Path(os.environ["DDLAKE_TRINO"]), tmp_path_factory.mktemp("trino"), endpoint) as trino:
        yield trino


@pytest.fixture
def shared(trino: Trino, endpoint: str, tmp_path: Path) -> SharedTable:
    return SharedTable(trino, endpoint, tmp_path)


@pytest.mark.parametrize(
    "options",
    [[], ["partition_columns=p"], ["checkpoint_interval=1"], ["change_data_feed=true"]],
    ids=["plain", "partitioned", "checkpointed", "with_feed"],
)
def test_trino_reads_small_deletion_vectors(shared: SharedTable, options: list[str]) -> None:
    options = [UPSERT, "--diff-column", "diff", *options]
    shared.load("id,v,p,diff 1,a,x,1 2,a,x,1 3,a,x,1 4,a,y,1 5,a,y,1", *options)
    shared.load("id,v,p,diff 1,b,y,1 4,a,y,-1", *options)
    shared.load("id,v,p,diff 2,a,x,-1", *options)
    rows: list[Row] = [(1, "b", "y"), (3, "a", "x"), (5, "a", "y")]
    if "partition_columns=p" in options:
        # A fault of this release of Trino, with any writer's table.
        with pytest.raises(TrinoError, match="out of bounds"):
            shared.holds(rows)
    else:
        shared.holds(rows)
    shared.run("optimize")
    shared.holds(rows)


def test_trino_reads_a_large_deletion_vector(shared: SharedTable) -> None:
    shared.load("id,v " + " ".join(f"{key},a" for key in range(3000)), UPSERT)
    shared.load("id,v " + " ".join(f"{key},b" for key in range(0, 3000, 7)), UPSERT)
    shared.holds([(key, "a" if key % 7 else "b") for key in range(3000)])


def test_trino_reads_packed_integers(shared: SharedTable) -> None:
    rows = extreme_integers(30_000)
    shared.load(rows, UPSERT)
    shared.load(rows.slice(5, 600), UPSERT)
    shared.holds([tuple(row.values()) for row in rows.to_pylist()])


def test_trino_changes_no_table_that_has_deletion_vectors_on(trino: Trino, shared: SharedTable) -> None:
    shared.load("id,v 1,a", UPSERT)
    for statement in [
        f"INSERT INTO {shared} VALUES (2, 'trino')",
        f"DELETE FROM {shared} WHERE id = 1",
        f"ALTER TABLE {shared} EXECUTE optimize",
        f"CALL system.vacuum('lake', '{shared}', '7d')",
    ]:
        with pytest.raises(TrinoError, match="deletionVectors"):
            trino.sql(statement)
    shared.holds([(1, "a")])


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([], id="append"),
        pytest.param([UPSERT, COPY_ON_WRITE], id="copy_on_write"),
        pytest.param([UPSERT, COPY_ON_WRITE, "partition_columns=p"], id="partitioned"),
        # Trino and we then each write checkpoints, and read the other's.
        pytest.param([UPSERT, COPY_ON_WRITE, "delta.checkpointInterval=2"], id="checkpointed"),
    ],
)
def test_a_load_goes_on_after_trinos_edits(trino: Trino, shared: SharedTable, options: list[str]) -> None:
    shared.load("id,v,p 1,a,x 2,a,x 3,a,y", *options)
    shared.load("id,v,p 4,a,y", *options)
    shared.holds([(1, "a", "x"), (2, "a", "x"), (3, "a", "y"), (4, "a", "y")])
    trino.sql(f"INSERT INTO {shared} VALUES (5, 'inserted', 'z')")
    trino.sql(f"UPDATE {shared} SET v = 'updated' WHERE id = 1")
    trino.sql(f"DELETE FROM {shared} WHERE id = 2")
    trino.sql(f"""MERGE INTO {shared} t USING (VALUES (3, 'merged', 'y'), (6, 'merged', 'x')) s(id, v, p) ON t.id = s.id
        WHEN MATCHED THEN UPDATE SET v = s.v WHEN NOT MATCHED THEN INSERT VALUES (s.id, s.v, s.p)""")
    trino.sql(f"ALTER TABLE {shared} EXECUTE optimize")
    rows: list[Row] = [(1, "updated", "x"), (3, "merged", "y"), (4, "a", "y"), (5, "inserted", "z"), (6, "merged", "x")]
    shared.holds(rows)

    shared.load("id,v,p 2,b,x 6,b,y", *options)
    kept = [row for row in rows if row[0] != 6 or UPSERT not in options]
    shared.holds(sorted([*kept, (2, "b", "x"), (6, "b", "y")]))
    shared.run("verify")


def test_no_file_is_loaded_twice_after_trinos_checkpoint(trino: Trino, shared: SharedTable) -> None:
    for key in range(30):
        shared.local.put(f"id,v {key},a")
    shared.load("id,v 30,a", "auto_compact=false")
    # This writes a checkpoint, in which Trino keeps the highest version of each `txn` and not the latest.
    trino.sql(f"ALTER TABLE {shared} EXECUTE optimize")
    shared.load("id,v 31,a")
    shared.holds([(key, "a") for key in range(32)])


def test_a_load_goes_on_after_trinos_vacuum(trino: Trino, shared: SharedTable) -> None:
    shared.load("id,v 1,a")
    # The store gives times in whole seconds.
    time.sleep(1)
    trino.sql(f"CALL system.vacuum('lake', '{shared}', '0s')")
    shared.load("id,v 2,b")
    shared.holds([(1, "a"), (2, "b")])

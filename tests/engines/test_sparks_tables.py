"""We read, upsert into, optimize, vacuum and verify tables that Spark made, and Spark then sees the right rows."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from lake import UPSERT, Row, Table, ddlake
from spark_session import Spark

VECTORS = "'delta.enableDeletionVectors' = true"


def fill(spark: Spark, table: Table, properties: str = "", column: str = "v") -> None:
    clause = f"TBLPROPERTIES ({properties})" if properties else ""
    rows = f"SELECT * FROM VALUES (1L, 'a'), (2L, 'a') AS t(id, {column})"
    spark.sql(f"CREATE TABLE {table} USING delta {clause} AS {rows}")
    spark.sql(f"INSERT INTO {table} VALUES (3, 'a'), (4, 'a')")


def assert_we_maintain(spark: Spark, table: Table) -> None:
    assert table.rows() == [(1, "a"), (2, "a"), (3, "a"), (4, "a")]
    table.load("id,v 1,b 5,b", UPSERT, "checkpoint_interval=1")
    assert (table.log / f"{table.version():020}.checkpoint.parquet").exists()
    table.optimize()
    table.vacuum()
    assert len(table.stored_files()) == 1
    spark.forget()
    spark.agrees(table, [(1, "b"), (2, "a"), (3, "a"), (4, "a"), (5, "b")])


@pytest.mark.parametrize(
    "properties",
    [
        pytest.param(f"{VECTORS}, 'delta.checkpointPolicy' = 'v2', 'delta.checkpointInterval' = 1", id="v2_checkpoint"),
        pytest.param("'delta.deletedFileRetentionDuration' = '30 days'", id="retention_without_interval"),
        pytest.param(
            "'delta.deletedFileRetentionDuration' = 'interval 1 week 2 days', 'delta.logRetentionDuration' = '6 WEEKS'",
            id="retention_in_parts",
        ),
    ],
)
def test_properties(spark: Spark, table: Table, properties: str) -> None:
    fill(spark, table, properties)
    assert_we_maintain(spark, table)


def test_checkpoints_in_the_legacy_parquet_layout(spark: Spark, table: Table) -> None:
    with spark.using({"spark.sql.parquet.writeLegacyFormat": "true"}):
        fill(spark, table, f"{VECTORS}, 'delta.checkpointInterval' = 1")
    assert (table.log / f"{1:020}.checkpoint.parquet").exists()
    assert_we_maintain(spark, table)


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping(spark: Spark, table: Table, mode: str) -> None:
    fill(spark, table, f"{VECTORS}, 'delta.columnMapping.mode' = '{mode}'", column="`old name`")
    spark.sql(f"ALTER TABLE {table} RENAME COLUMN `old name` TO v")
    assert_we_maintain(spark, table)


def test_in_commit_timestamps(spark: Spark, table: Table) -> None:
    fill(spark, table, "'delta.enableInCommitTimestamps' = true")
    assert_we_maintain(spark, table)
    times = [table.actions(version, "commitInfo")[0]["inCommitTimestamp"] for version in range(table.version() + 1)]
    assert times == sorted(set(times))
    ours = datetime.fromtimestamp(times[-1] / 1000, UTC).isoformat()
    assert spark.rows(f"{table} TIMESTAMP AS OF '{ours}' WHERE id = 1") == [(1, "b")]


def test_a_void_column(spark: Spark, table: Table) -> None:
    spark.sql(f"CREATE TABLE {table} USING delta AS SELECT id, 'a' AS v FROM range(1, 3)")
    spark.session.sql("SELECT 3L AS id, 'a' AS v, NULL AS nothing").write.saveAsTable(
        str(table), format="delta", mode="append", mergeSchema="true"
    )
    fields = json.loads(table.actions(1, "metaData")[0]["schemaString"])["fields"]
    assert fields[2]["type"] == "void"
    assert table.rows() == [(1, "a", None), (2, "a", None), (3, "a", None)]

    table.load("id,v 1,b", UPSERT, "merge_schema=true")
    table.optimize()
    table.vacuum()
    ddlake("verify", table.path)
    assert table.rows() == [(1, "b", None), (2, "a", None), (3, "a", None)]
    assert spark.rows(f"(SELECT id, v FROM {table})") == [(1, "b"), (2, "a"), (3, "a")]


def test_widened_partition_columns(spark: Spark, table: Table) -> None:
    spark.sql(f"""CREATE TABLE {table} USING delta PARTITIONED BY (n, price, day)
        TBLPROPERTIES ('delta.enableTypeWidening' = true, 'delta.feature.timestampNtz' = 'supported')
        AS SELECT id, 7 AS n, 1.5 AS price, DATE'2024-02-29' AS day FROM range(1, 4)""")
    for column, kind in [("n", "BIGINT"), ("price", "DECIMAL(9, 3)"), ("day", "TIMESTAMP_NTZ")]:
        spark.sql(f"ALTER TABLE {table} ALTER COLUMN {column} TYPE {kind}")
    old = (7, 1.5, "2024-02-29T00:00:00")
    assert table.rows() == [(1, *old), (2, *old), (3, *old)]

    table.load("id,n,price,day 1,5000000000,1.125,2024-02-29T12:00:00", UPSERT)
    table.load("id,n,price,day 4,7,1.5,2024-02-29T00:00:00", UPSERT)
    ddlake("optimize", table.path)
    table.vacuum()
    spark.agrees(table, [(1, 5_000_000_000, 1.125, "2024-02-29T12:00:00"), (2, *old), (3, *old), (4, *old)])


def test_a_shallow_clone_is_read_and_its_source_is_left_alone(spark: Spark, table: Table, other: Table) -> None:
    fill(spark, other, VECTORS)
    spark.sql(f"DELETE FROM {other} WHERE id = 2")
    spark.sql(f"CREATE TABLE {table} SHALLOW CLONE {other}")
    spark.sql(f"INSERT INTO {table} VALUES (5, 'clone')")
    source: list[Row] = [(1, "a"), (3, "a"), (4, "a")]
    spark.agrees(table, [*source, (5, "clone")])

    def contents() -> dict[Path, bytes]:
        return {file: file.read_bytes() for file in other.path.rglob("*") if file.is_file()}

    before = contents()
    ddlake("optimize", table.path)
    # Now the clone's log has a `remove` for each of the source's files, whatever our optimize chose to rewrite.
    spark.sql(f"OPTIMIZE {table}")
    table.vacuum()
    assert contents() == before
    spark.agrees(table, [*source, (5, "clone")])
    assert other.rows() == source

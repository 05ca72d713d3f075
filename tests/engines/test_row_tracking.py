"""Row ids, as Spark reads them, are unique and last through our updates and rewrites."""

import pytest
from lake import COPY_ON_WRITE, UPSERT, Table, ddlake
from spark_session import Spark

TRACKING = "delta.enableRowTracking=true"


def tracked(spark: Spark, table: Table) -> dict[int, tuple[int, int]]:
    """Each key's row id and row commit version."""
    spark.forget()
    rows = spark.sql(f"SELECT id, _metadata.row_id, _metadata.row_commit_version FROM {table}")
    assert len({row[1] for row in rows}) == len(rows), f"row ids repeat: {rows}"
    return {row[0]: (row[1], row[2]) for row in rows}


def create(spark: Spark, table: Table, properties: str) -> None:
    spark.sql(f"CREATE TABLE {table} (id long, v string) USING delta TBLPROPERTIES ({properties})")
    spark.sql(f"INSERT INTO {table} SELECT id, 'a' FROM range(1, 5, 1, 1)")


@pytest.mark.parametrize(
    "properties",
    [
        pytest.param("'delta.enableDeletionVectors' = true", id="vectors"),
        pytest.param("'delta.enableChangeDataFeed' = true, 'delta.columnMapping.mode' = 'id'", id="copy_on_write"),
    ],
)
def test_a_row_keeps_its_id_whoever_changes_it(spark: Spark, table: Table, properties: str) -> None:
    create(spark, table, f"'delta.enableRowTracking' = true, {properties}")
    spark.sql(f"UPDATE {table} SET v = 'spark' WHERE id = 2")
    expected = tracked(spark, table)

    table.load("id,v 1,b 2,b 5,b", UPSERT, "checkpoint_interval=1")
    new = tracked(spark, table)[5][0]
    assert new > max(row_id for row_id, _ in expected.values())
    expected |= {key: (expected[key][0], table.version()) for key in (1, 2)} | {5: (new, table.version())}
    assert tracked(spark, table) == expected
    assert table.actions(table.version(), "commitInfo")[0]["tags"] == {"delta.rowTracking.preserved": "true"}

    table.optimize()
    table.vacuum()
    assert tracked(spark, table) == expected

    spark.merge(table, "id, v", "(5, 'c'), (6, 'c')")
    spark.sql(f"OPTIMIZE {table}")
    spark.vacuum(table)
    table.load("id,v 5,d 7,d", UPSERT)
    last = tracked(spark, table)
    assert {key: last[key] for key in range(1, 5)} == {key: expected[key] for key in range(1, 5)}
    assert last[5] == (new, table.version())
    spark.agrees(table, [(1, "b"), (2, "b"), (3, "a"), (4, "a"), (5, "d"), (6, "c"), (7, "d")])


@pytest.mark.parametrize("options", [[], [COPY_ON_WRITE]], ids=["vectors", "copy_on_write"])
def test_ids_last_through_a_live_sinks_compactions(spark: Spark, table: Table, options: list[str]) -> None:
    with table.follow(UPSERT, TRACKING, "-w2", *options) as sink:
        sink.feed("id,v " + " ".join(f"{key},0" for key in range(40)))
        first = tracked(spark, table)
        spark.sql(f"INSERT INTO {table} VALUES (100, 0)")
        for step in range(1, 25):
            sink.feed(f"id,v {step},{step} {step - 1},{step} {100 + step},{step}")
    operations = [table.actions(version, "commitInfo")[0]["operation"] for version in range(table.version() + 1)]
    assert options or "OPTIMIZE" in operations
    last = tracked(spark, table)
    assert len(last) == 65
    assert {key: last[key][0] for key in first} == {key: row_id for key, (row_id, _) in first.items()}
    assert last[39] == first[39]


def test_widening_and_a_restore_keep_ids(spark: Spark, table: Table) -> None:
    table.load("id,v 1,1 2,2", UPSERT, TRACKING)
    first, version = tracked(spark, table), table.version()
    table.load("id,v 1,1.5 3,3", UPSERT, "--widen=v")
    second = tracked(spark, table)
    assert (second[1][0], second[2]) == (first[1][0], first[2])
    ddlake("restore", table.path, "--version", str(version))
    assert tracked(spark, table) == first
    spark.sql(f"INSERT INTO {table} VALUES (4, 4)")
    assert tracked(spark, table)[4][0] > second[3][0]


def test_spark_turns_it_on_under_a_sink(spark: Spark, table: Table) -> None:
    with table.follow(UPSERT) as sink:
        sink.feed("id,v 1,a 2,a")
        before = table.version()
        spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ('delta.enableRowTracking' = true)")
        assert "row tracking" in sink.failure()[1]
    first = tracked(spark, table)
    table.load("id,v 1,b 3,b", UPSERT)
    assert tracked(spark, table)[1] == (first[1][0], table.version())
    ddlake("restore", table.path, "--version", str(before))
    assert tracked(spark, table) == first

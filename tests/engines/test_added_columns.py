"""Spark adds a column that the input does not have."""

import pytest
from lake import COPY_ON_WRITE, UPSERT, Table
from spark_session import Spark


@pytest.mark.parametrize("options", [[UPSERT], [UPSERT, COPY_ON_WRITE]], ids=["vectors", "copy_on_write"])
def test_upsert_goes_on_and_keeps_sparks_values(spark: Spark, table: Table, options: list[str]) -> None:
    with table.follow(*options) as sink:
        sink.feed("id,v 1,a 2,a 3,a 4,a")
        spark.sql(f"ALTER TABLE {table} ADD COLUMN note STRING")
        spark.sql(f"UPDATE {table} SET note = concat('n', id)")
        sink.feed("id,v 1,b 5,b")
        assert table.rows() == [(1, "b", "n1"), (2, "a", "n2"), (3, "a", "n3"), (4, "a", "n4"), (5, "b", None)]

    table.load("id,v 2,c", *options)
    table.load("id,v 6,c", *options)
    table.optimize()
    spark.agrees(
        table, [(1, "b", "n1"), (2, "c", "n2"), (3, "a", "n3"), (4, "a", "n4"), (5, "b", None), (6, "c", None)]
    )


def test_a_live_sinks_compaction_keeps_sparks_values(spark: Spark, table: Table) -> None:
    with table.follow(UPSERT) as sink:
        sink.feed("id,v 1,a")
        spark.sql(f"ALTER TABLE {table} ADD COLUMN note STRING AFTER id")
        spark.sql(f"INSERT INTO {table} VALUES (2, 'kept', 'spark')")
        sparks_file = table.actions(table.version(), "add")[0]["path"]
        for key in range(3, 13):
            sink.feed(f"id,v {key},a")

        def is_compacted() -> bool:
            removes = (remove for version in range(table.version() + 1) for remove in table.actions(version, "remove"))
            return any(remove["path"] == sparks_file for remove in removes)

        sink.until("Spark's file is compacted", is_compacted)
    spark.agrees(table, [(1, None, "a"), (2, "kept", "spark")] + [(key, None, "a") for key in range(3, 13)])


@pytest.mark.spark3
@pytest.mark.parametrize("options", [[UPSERT, "partition_columns=v"], []], ids=["partitioned", "append"])
def test_a_load_goes_on_after_a_column_was_added_between_runs(spark: Spark, table: Table, options: list[str]) -> None:
    table.load("id,v 1,a", *options)
    spark.sql(f"ALTER TABLE {table} ADD COLUMN note STRING")
    spark.sql(f"INSERT INTO {table} VALUES (2, 'a', 'kept')")
    table.load("id,v 3,a", *options)
    table.optimize()
    spark.agrees(table, [(1, "a", None), (2, "a", "kept"), (3, "a", None)])

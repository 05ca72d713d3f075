"""What Spark demands of a table's columns holds for the rows and the schemas that we write."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from lake import UPSERT, Row, Table, ddlake
from spark_session import Spark, SparkError

REQUIRED_ID = pa.schema([pa.field("id", pa.int64(), nullable=False), ("v", pa.string())])


def assert_spark_maintains(spark: Spark, table: Table, rows: list[Row]) -> None:
    spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ('team' = 'sales')")
    spark.sql(f"OPTIMIZE {table}")
    spark.vacuum(table)
    spark.agrees(table, rows)


@pytest.mark.spark3
@pytest.mark.parametrize("since", ["creation", "overwrite_schema"])
def test_not_null_columns(spark: Spark, table: Table, other: Table, since: str) -> None:
    first = pa.table({"id": [1], "v": ["a"]}, REQUIRED_ID)
    if since == "creation":
        table.load(first, UPSERT)
    else:
        table.load("old 1", "merge_keys=old")
        assert table.actions(0, "protocol")[0]["minWriterVersion"] == 7
        ddlake("load", other.put(first), "--table", table.path, "write_mode=overwrite", "overwrite_schema=true")
    second = other.put(pa.table({"id": [2], "v": ["b"]}, REQUIRED_ID))
    ddlake("load", second, "--table", table.path, "app_id=second")

    assert_spark_maintains(spark, table, [(1, "a"), (2, "b")])
    with pytest.raises(SparkError, match="NOT_NULL"):
        spark.sql(f"INSERT INTO {table} VALUES (NULL, 'spark')")


def test_not_null_columns_that_replace_those_of_sparks_table(spark: Spark, table: Table) -> None:
    # Given the protocol's versions, Spark lists only the features that the table uses.
    spark.sql(f"""CREATE TABLE {table} (old INT) USING delta TBLPROPERTIES (
        'delta.minReaderVersion' = 3, 'delta.minWriterVersion' = 7, 'delta.enableDeletionVectors' = true)""")
    assert "invariants" not in table.actions(0, "protocol")[0]["writerFeatures"]
    table.load(pa.table({"id": [1], "v": ["a"]}, REQUIRED_ID), "write_mode=overwrite", "overwrite_schema=true")
    spark.sql(f"INSERT INTO {table} VALUES (2, 'spark')")
    assert_spark_maintains(spark, table, [(1, "a"), (2, "spark")])


@pytest.mark.spark3
def test_a_required_field_in_a_struct_that_is_null(spark: Spark, table: Table) -> None:
    schema = pa.schema([("id", pa.int64()), ("size", pa.struct([pa.field("width", pa.int64(), nullable=False)]))])
    table.load(pa.table({"id": [1, 2], "size": [None, {"width": 20}]}, schema))
    table.load(pa.table({"id": [3], "size": [None]}, schema))
    assert_spark_maintains(spark, table, [(1, None), (2, {"width": 20}), (3, None)])


@pytest.mark.spark3
def test_timestamps_before_1900_and_dates_before_1582(spark: Spark, table: Table) -> None:
    times = [datetime(1, 1, 1, tzinfo=UTC), datetime(1582, 10, 10, 12, tzinfo=UTC), datetime(1899, 12, 31, tzinfo=UTC)]
    days = [date(1, 1, 1), date(1582, 10, 10), date(1066, 10, 14)]
    table.load(pa.table({"id": [1, 2], "time": times[:2], "day": days[:2]}))
    table.load(pa.table({"id": [3], "time": times[2:], "day": days[2:]}))
    rows: list[Row] = [
        (1, "0001-01-01T00:00:00Z", "0001-01-01"),
        (2, "1582-10-10T12:00:00Z", "1582-10-10"),
        (3, "1899-12-31T00:00:00Z", "1066-10-14"),
    ]
    assert spark.rows(table) == rows
    assert spark.rows(f"{table} WHERE day = DATE'1066-10-14' AND time < TIMESTAMP'1900-01-01'") == [rows[2]]

    # Spark 3 writes no such value, in any table, until it is told which calendar to use.
    modes = ["spark.sql.parquet.datetimeRebaseModeInWrite", "spark.sql.parquet.int96RebaseModeInWrite"]
    with spark.using(dict.fromkeys(modes, "CORRECTED")):
        assert_spark_maintains(spark, table, rows)


def test_varchar_and_char_take_no_longer_text(spark: Spark, table: Table) -> None:
    spark.sql(f"CREATE TABLE {table} (id BIGINT, code VARCHAR(3), state CHAR(2)) USING delta")
    assert "code" in table.refuses("id,code,state 1,abcd,NY")
    assert "state" in table.refuses("id,code,state 1,abc,NYC")

    # Spark counts characters, not bytes or UTF-16 units.
    table.load("id,code,state 1,abc,NY 2,äö🙂,ÅÄ")
    table.load("id,code,state 3,,")
    assert_spark_maintains(spark, table, [(1, "abc", "NY"), (2, "äö🙂", "ÅÄ"), (3, None, None)])


def test_spark_finds_a_short_value_in_a_char_column(spark: Spark, table: Table) -> None:
    spark.sql(f"CREATE TABLE {table} (id BIGINT, state CHAR(3)) USING delta")
    spark.sql(f"INSERT INTO {table} VALUES (1, 'a')")
    table.load("id,state 2,a 3,b")
    assert spark.rows(f"{table} WHERE state = 'a'") == [(1, "a  "), (2, "a  ")]


@pytest.mark.spark3
def test_a_name_with_a_space_loads_with_a_note(spark: Spark, table: Table) -> None:
    (table.inbox / "orders.csv").write_text("Order ID,v\n1,a\n")
    notes = ddlake("load", table.inbox, "--table", table.path).stderr
    assert spark.rows(f"(SELECT `Order ID`, v FROM {table})") == [(1, "a")]
    with pytest.raises(SparkError, match="DELTA_INVALID_CHARACTERS_IN_COLUMN_NAME"):
        spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ('team' = 'sales')")
    assert "Spark" in notes and "Order ID" in notes, notes

"""Variant columns, written by either engine and read by both."""

import pyarrow.parquet as pq
import pytest
from lake import UPSERT, Table, ddlake
from spark_session import Spark

RECORDS = """{"id": 1, "v": {"n": 12345678901234567890.5, "list": [1, "é", null], "in": {"x": 1e3}}}
{"id": 2, "v": "text"}
{"id": 3, "v": null}
"""
FIRST = {"in": {"x": 1000}, "list": [1, "é", None], "n": 12345678901234567890.5}


def load_json(table: Table, records: str, *options: str) -> None:
    (table.inbox / f"{table.version() + 1:03}.jsonl").write_text(records)
    ddlake("load", table.inbox, "--table", table.path, *options)


@pytest.mark.parametrize("creator", ["ddlake", "spark"])
def test_json_loads_into_a_variant_and_lasts_through_rewrites(spark: Spark, table: Table, creator: str) -> None:
    if creator == "spark":
        properties = "'delta.columnMapping.mode' = 'name', 'delta.enableChangeDataFeed' = true"
        spark.sql(f"CREATE TABLE {table} (id long, v variant) USING delta TBLPROPERTIES ({properties})")
    schema = ["schema=id long, v variant"] if creator == "ddlake" else []
    load_json(table, RECORDS, UPSERT, "checkpoint_interval=1", *schema)
    digits = spark.sql(f"SELECT CAST(variant_get(v, '$.n', 'decimal(38,1)') AS string) FROM {table} WHERE id = 1")
    assert digits[0][0] == "12345678901234567890.5"

    spark.sql(f"INSERT INTO {table} SELECT 4, parse_json('[true]')")
    load_json(table, '{"id": 2, "v": [2]}', UPSERT)
    expected = [(1, FIRST), (2, [2]), (3, None), (4, [True])]
    spark.agrees(table, expected)
    assert spark.rows(f"{table} WHERE v IS NULL") == [(3, None)]

    table.optimize()
    spark.forget()
    spark.sql(f"UPDATE {table} SET v = parse_json('0') WHERE id = 3")
    spark.sql(f"OPTIMIZE {table}")
    spark.vacuum(table)
    spark.agrees(table, [*expected[:2], (3, 0), expected[3]])


@pytest.mark.parametrize("extension", ["", "csv", "jsonl", "parquet"])
def test_a_copy_has_variants_again(spark: Spark, table: Table, other: Table, extension: str) -> None:
    spark.sql(f"""CREATE TABLE {table} USING delta AS SELECT 1L AS id, parse_json('{{"k": [1.25, "x"]}}') AS v,
        named_struct('inner', array(parse_json('1'), NULL)) AS nested""")
    source = other.inbox / f"rows.{extension}" if extension else table.path
    if extension:
        ddlake("read", table.path, "--output", source)
    schema = "schema=id long, v variant, nested struct<inner: array<variant>>"
    types = [schema] if extension in ("csv", "jsonl") else []
    ddlake("load", source, "--table", other.path, *types)
    spark.agrees(other, [(1, {"k": [1.25, "x"]}, {"inner": [1, None]})])
    assert spark.session.table(str(other)).dtypes == spark.session.table(str(table)).dtypes


def test_shredded_variants_are_read_and_compacted_whole(spark: Spark, table: Table, other: Table) -> None:
    spark.sql(f"CREATE TABLE {table} (id long, v variant) USING delta")
    shredding = {
        "spark.sql.variant.writeShredding.enabled": "true",
        "spark.sql.variant.forceShreddingSchemaForTest": "a bigint, b string",
    }
    values = """(1L, '{"a": 1, "b": "x", "c": [2]}'), (2L, '{"a": "other"}'), (3L, '7'), (4L, NULL)"""
    with spark.using(shredding):
        rows = spark.session.sql(f"SELECT id, parse_json(json) AS v FROM VALUES {values} AS t(id, json)")
        rows.coalesce(1).write.parquet(str(other.inbox / "shredded"))
    (file,) = (other.inbox / "shredded").glob("*.parquet")
    assert "typed_value" in pq.read_schema(file).field("v").type.names
    expected = [(1, {"a": 1, "b": "x", "c": [2]}), (2, {"a": "other"}), (3, 7), (4, None)]
    ddlake("load", file, "--table", other.path)
    spark.agrees(other, expected)

    table.add_file(file.rename(table.path / "shredded.parquet"))
    load_json(table, '{"id": 5, "v": 5}')
    table.optimize()
    spark.agrees(table, [*expected, (5, 5)])


def test_a_new_variant_column_raises_the_protocol_only_when_asked(spark: Spark, table: Table) -> None:
    table.load("id 1")
    options = ["schema=v variant", "schema_evolution=true"]
    assert "delta.feature.variantType=supported" in table.refuses("id,v 2,[]", *options)
    table.load("id,v 2,[]", *options, "delta.feature.variantType=supported")
    assert "is not JSON" in table.refuses("id,v 3,x")
    spark.agrees(table, [(1, None), (2, [])])

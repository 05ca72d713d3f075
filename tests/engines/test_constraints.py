"""Constraints, and generated, identity and default columns, as Spark declares, enforces and reads them."""

import importlib
import json
from typing import Any

import pytest
from lake import UPSERT, Table, ddlake
from spark_session import Spark, SparkError

DEFAULTS = "TBLPROPERTIES ('delta.feature.allowColumnDefaults' = 'supported')"


def create(spark: Spark, table: Table, columns: dict[str, str | tuple[str, Any]], *partitions: str) -> None:
    """Only Delta's builder declares a column as generated. A tuple has its type, and its SQL or its identity."""
    builder = spark.jvm.io.delta.tables.DeltaTable.create(spark.session._jsparkSession).location(str(table.path))
    for name, declared in columns.items():
        kind, rule = declared if isinstance(declared, tuple) else (declared, None)
        column = spark.jvm.io.delta.tables.DeltaTable.columnBuilder(name).dataType(kind)
        if isinstance(rule, str):
            column = column.generatedAlwaysAs(rule)
        elif rule:
            column = getattr(column, f"generated{rule['by']}AsIdentity")(rule["start"], rule["step"])
        builder = builder.addColumn(column.build())
    as_seq = spark.jvm.PythonUtils.toSeq
    (builder.partitionedBy(as_seq(list(partitions))) if partitions else builder).execute()


def go_on_with_spark(spark: Spark, table: Table, update: str) -> None:
    spark.forget()
    spark.sql(f"UPDATE {table} SET {update}")
    spark.sql(f"OPTIMIZE {table}")
    spark.vacuum(table)


@pytest.mark.spark3
def test_both_engines_enforce_each_others_constraints(spark: Spark, table: Table) -> None:
    table.load("id,n,v 1,5,a", UPSERT, "delta.constraints.Positive=n > 0")
    with pytest.raises(SparkError, match="positive"):
        spark.sql(f"INSERT INTO {table} VALUES (2, -1, 'a')")
    spark.sql(f"ALTER TABLE {table} ADD CONSTRAINT known CHECK (v IN ('a', 'b') AND n BETWEEN -1 AND 9.5)")
    for row in ["2,1,c", "2,1,", "2,10,a"]:
        assert "line 3 violates the constraint `known`" in table.refuses(f"id,n,v 3,1,a {row}", UPSERT)

    table.load("id,n,v 1,6,b 2,1,a", UPSERT, "delta.constraints.positive=n>0")
    go_on_with_spark(spark, table, "n = n + 1")
    spark.sql(f"ALTER TABLE {table} DROP CONSTRAINT positive")
    table.load("id,n,v 3,0,a", UPSERT)
    table.optimize()
    spark.agrees(table, [(1, 7, "b"), (2, 2, "a"), (3, 0, "a")])


def test_the_remedy_for_a_constraint_that_is_not_supported_works(spark: Spark, table: Table) -> None:
    table.load("id,v 1,a")
    table.load("id,v 2,a")
    spark.sql(f"ALTER TABLE {table} ADD CONSTRAINT sound CHECK (soundex(v) = 'A000')")
    assert "DROP CONSTRAINT" in table.refuses("id,v 3,a")
    table.optimize()
    spark.sql(f"ALTER TABLE {table} DROP CONSTRAINT sound")
    table.load("id,v 3,b")
    spark.agrees(table, [(1, "a"), (2, "a"), (3, "b")])


def test_an_invariant_of_a_nested_field_holds(spark: Spark, table: Table) -> None:
    types = importlib.import_module("pyspark.sql.types")
    invariant = {"delta.invariants": json.dumps({"expression": {"expression": "p.x > 3"}})}
    inner = types.StructType([types.StructField("x", types.LongType(), True, invariant)])
    schema = types.StructType([types.StructField("id", types.LongType()), types.StructField("p", inner)])
    spark.session.createDataFrame([], schema).write.format("delta").save(str(table.path))
    assert "the invariant of `p.x`" in table.refuses('id,p 1,"{""x"":3}"')
    table.load('id,p 1,"{""x"":4}"')
    spark.agrees(table, [(1, {"x": 4})])


@pytest.mark.spark3
def test_a_generated_partition_is_computed_or_checked(spark: Spark, table: Table) -> None:
    create(spark, table, {"id": "long", "at": "timestamp", "day": ("date", "CAST(at AS DATE)")}, "day")
    table.load("id,at 1,2024-03-01T23:30:00-01:00 2,2024-03-01T10:00:00Z", UPSERT)
    table.load("id,at,day 2,2024-03-05T10:00:00Z,2024-03-05 3,2024-03-05T11:00:00Z,", UPSERT)
    assert "the generated column `day`" in table.refuses("id,at,day 4,2024-03-05T10:00:00Z,2024-03-06", UPSERT)
    # Spark derives a filter on the partition from this one.
    assert [row[0] for row in spark.rows(f"{table} WHERE at >= '2024-03-02'")] == [1, 2, 3]

    go_on_with_spark(spark, table, "at = '2024-03-05 00:00:00' WHERE id = 1")
    times = [(1, "00"), (2, "10"), (3, "11")]
    spark.agrees(table, [(key, f"2024-03-05T{hour}:00:00Z", "2024-03-05") for key, hour in times])


@pytest.mark.spark3
def test_both_engines_give_out_ids_beside_a_live_sink(spark: Spark, table: Table) -> None:
    create(spark, table, {"id": "long", "v": "string", "n": ("long", {"by": "Always", "start": -1, "step": -2})})
    assert "leave it out" in table.refuses("id,v,n 1,a,1", UPSERT)
    with table.follow(UPSERT, "checkpoint_interval=2", "-w2") as sink:
        sink.feed("id,v 1,a 2,a")
        spark.sql(f"INSERT INTO {table} (id, v) VALUES (3, 'spark'), (4, 'spark')")
        first = {row[0]: row[2] for row in spark.rows(table)}
        sink.feed("id,v 1,b 3,b 5,b")
    spark.forget()
    spark.sql(f"INSERT INTO {table} (id, v) VALUES (6, 'spark')")
    table.optimize()
    go_on_with_spark(spark, table, "v = 'c' WHERE id = 5")
    ids = {row[0]: row[2] for row in spark.rows(table)}
    assert ids.items() >= first.items() and len(set(ids.values())) == 6
    assert all(own < 0 and own % 2 == 1 for own in ids.values())
    spark.agrees(table, [(key, v, ids[key]) for key, v in enumerate(["b", "a", "b", "spark", "c", "spark"], 1)])


def test_an_identity_by_default_takes_the_inputs_values(spark: Spark, table: Table) -> None:
    create(spark, table, {"n": ("long", {"by": "ByDefault", "start": 10, "step": 1}), "v": "string"})
    table.load("n,v 1,a ,b")
    table.load("v c")
    spark.agrees(table, [(1, "a"), (10, "b"), (11, "c")])


@pytest.mark.spark3
def test_a_new_row_gets_the_default_and_an_updated_one_keeps_its_value(spark: Spark, table: Table) -> None:
    columns = "id long, n long, status string DEFAULT 'open', price decimal(5, 2) DEFAULT 1.5"
    spark.sql(f"CREATE TABLE {table} ({columns}) USING delta {DEFAULTS}")
    spark.sql(f"ALTER TABLE {table} ADD CONSTRAINT closed CHECK (n > 0 OR status <=> 'done')")
    table.load("id,n 1,1 2,1 3,1", UPSERT)
    spark.sql(f"UPDATE {table} SET status = if(id = 1, 'done', NULL) WHERE id < 3")

    assert "the row with id = 3 violates the constraint `closed`" in table.refuses("id,n 3,0", UPSERT)
    table.load("id,n 1,0 2,2 4,4", UPSERT)
    table.optimize()
    spark.agrees(table, [(1, 0, "done", 1.5), (2, 2, None, 1.5), (3, 1, "open", 1.5), (4, 4, "open", 1.5)])

    table.load("id,n,status 3,1,held", UPSERT)
    assert "merge_schema" in table.refuses("id,n 3,5", UPSERT)


def test_a_json_record_that_leaves_a_column_out_gets_its_default(spark: Spark, table: Table) -> None:
    spark.sql(
        f"CREATE TABLE {table} (id long, status string NOT NULL DEFAULT 'open', n int DEFAULT 7) USING delta {DEFAULTS}"
    )
    (table.inbox / "a.jsonl").write_text('{"id": 1}\n{"id": 2, "status": "done", "n": null}\n')
    ddlake("load", table.inbox, "--table", table.path)
    spark.agrees(table, [(1, "open", 7), (2, "done", None)])


def test_the_remedy_for_iceberg_compatibility_works(spark: Spark, table: Table, other: Table) -> None:
    properties = "'delta.enableIcebergCompatV2' = true, 'delta.columnMapping.mode' = 'name'"
    spark.sql(f"CREATE TABLE {table} (id long, v string) USING delta TBLPROPERTIES ({properties})")
    spark.sql(f"INSERT INTO {table} VALUES (1, 'a')")
    assert "have Spark merge" in table.refuses("id,v 1,b 2,b", UPSERT)
    other.load("id,v 1,b 2,b", UPSERT)
    actions = "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
    spark.sql(f"MERGE INTO {table} t USING {other} s ON t.id = s.id {actions}")
    assert spark.rows(table) == [(1, "b"), (2, "b")]

"""Clustered tables, and the other metadata that our maintenance must leave as Spark needs it."""

import json
import os
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from lake import UPSERT, Table, ddlake, refusal
from spark_session import Spark


def cluster_columns(spark: Spark, table: Table) -> list[str]:
    spark.forget()
    return list(spark.sql(f"DESCRIBE DETAIL {table}")[0]["clusteringColumns"])


def points(first: int, count: int) -> pa.Table:
    ids = range(first, first + count)
    return pa.table({"id": ids, "at": [{"x": key * 7919 % 1000, "y": key} for key in ids]})


def last_adds(table: Table) -> list[dict[str, Any]]:
    return table.actions(table.version(), "add")


def test_optimize_clusters_only_what_is_new(spark: Spark, table: Table) -> None:
    options = (UPSERT, "cluster_columns=AT.x", "delta.dataSkippingNumIndexedCols=1", "checkpoint_interval=1")
    table.load(points(0, 20_000), *options)
    assert cluster_columns(spark, table) == ["at.x"]
    # The property is Databricks' own.
    with spark.using({"spark.databricks.delta.allowArbitraryProperties.enabled": "true"}):
        spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ('delta.targetFileSize' = '16kb')")
    table.optimize()
    clustered = last_adds(table)
    stats = [json.loads(add["stats"]) for add in clustered]
    bounds = sorted((own["minValues"]["at"]["x"], own["maxValues"]["at"]["x"]) for own in stats)
    assert len(bounds) > 2 and all(low[1] <= high[0] for low, high in zip(bounds, bounds[1:], strict=False))
    assert all("y" not in own["minValues"]["at"] for own in stats)
    assert {add["clusteringProvider"] for add in clustered} == {"ddlake"}

    version = table.version()
    ddlake("optimize", table.path)
    assert table.version() == version
    table.load(points(20_000, 100), *options)
    new = {add["path"] for add in last_adds(table)}
    table.optimize()
    assert {remove["path"] for remove in table.actions(table.version(), "remove")} == new

    with spark.using({"spark.databricks.delta.allowArbitraryProperties.enabled": "true"}):
        spark.sql(f"ALTER TABLE {table} CLUSTER BY (id)")
    table.optimize()
    assert {add["path"] for add in clustered} < {remove["path"] for remove in table.actions(table.version(), "remove")}
    assert "clustered by" in table.refuses(points(0, 1), *options)
    assert "clustered by" in refusal("optimize", table.path, "--zorder", "id")
    assert spark.rows(f"(SELECT count(*), sum(id) FROM {table} WHERE at.x = 0)") == [(21, 210_000)]


def test_files_that_spark_clustered_are_left_to_spark(spark: Spark, table: Table) -> None:
    spark.sql(f"""CREATE TABLE {table} (id long, v string) USING delta CLUSTER BY (v, id)
        TBLPROPERTIES ('delta.columnMapping.mode' = 'name', 'delta.enableDeletionVectors' = true)""")
    spark.sql(f"INSERT INTO {table} VALUES (1, 'a'), (2, 'a')")
    spark.sql(f"OPTIMIZE {table}")
    sparks, tags = {add["path"] for add in last_adds(table)}, last_adds(table)[0]["tags"]
    table.load("id,v 3,b", UPSERT, "checkpoint_interval=1")
    table.optimize()
    assert not sparks & {remove["path"] for remove in table.actions(table.version(), "remove")}
    table.load("id,v 1,c", UPSERT, "checkpoint_interval=1")
    table.optimize()
    assert ("liquid", tags) in [(add["clusteringProvider"], add["tags"]) for add in last_adds(table)]
    assert cluster_columns(spark, table) == ["v", "id"]
    spark.sql(f"UPDATE {table} SET v = 'd' WHERE id = 3")
    spark.sql(f"OPTIMIZE {table}")
    spark.vacuum(table)
    spark.agrees(table, [(1, "c"), (2, "a"), (3, "d")])


def test_an_overwrite_replaces_the_clustering_columns(spark: Spark, table: Table) -> None:
    table.load("id,v 1,a", "cluster_columns=v")
    replace = ("write_mode=overwrite", "overwrite_schema=true")
    ddlake("load", table.put("id,w 2,b"), "--table", table.path, *replace, "cluster_columns=w")
    assert cluster_columns(spark, table) == ["w"]
    assert "new table" in refusal("load", table.put("id,w 3,c"), "--table", table.path, *replace, "partition_columns=w")
    ddlake("restore", table.path, "--version", "1")
    assert cluster_columns(spark, table) == ["v"]
    spark.agrees(table, [(1, "a")])


def test_an_unknown_domain_lasts_through_our_checkpoints(table: Table) -> None:
    table.load("id,v 1,a", "cluster_columns=v")
    domain = {"domain": "com.example.mine", "configuration": "anything", "removed": False}
    (table.log / f"{2:020}.json").write_text(json.dumps({"domainMetadata": domain}))
    for rows in ("id,v 2,a", "id,v 3,a"):
        table.load(rows, "checkpoint_interval=1")
    checkpoint = pq.read_table(table.log / f"{table.version():020}.checkpoint.parquet")
    assert domain in checkpoint["domainMetadata"].to_pylist()


def test_the_log_before_a_dropped_feature_is_cleaned_up_only_at_once(spark: Spark, table: Table) -> None:
    table.load("id,v 1,a 2,a", UPSERT, "checkpoint_interval=1")
    table.load("id,v 1,b", UPSERT, "checkpoint_interval=1")
    with_vectors = table.version()
    spark.sql(f"ALTER TABLE {table} DROP FEATURE deletionVectors")
    assert "dropped" in refusal("restore", table.path, "--version", str(with_vectors))
    table.load("id,v 2,c", UPSERT, "checkpoint_interval=1")
    log = set(table.log.iterdir())
    for file in log:
        if file.name[:20].isdigit() and int(file.name[:20]) <= with_vectors:
            os.utime(file, (0, 0))
    ddlake("vacuum", table.path)
    assert set(table.log.iterdir()) == log
    ddlake("vacuum", table.path, "--retain", "0s", "--retain-log", "0s", "--force")
    assert not (table.log / f"{with_vectors:020}.json").exists()
    spark.forget()
    spark.agrees(table, [(1, "b"), (2, "c")])

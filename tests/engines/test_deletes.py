"""Spark reads and goes on writing a table from which `ddlake delete` has deleted and purged rows."""

import pytest
from lake import Table, ddlake
from spark_session import Spark

VECTORS = "'delta.enableDeletionVectors' = true"


@pytest.mark.parametrize(
    "properties",
    [
        pytest.param("'delta.enableDeletionVectors' = false", id="no_vectors"),
        pytest.param(f"{VECTORS}, 'delta.enableRowTracking' = true", id="row_tracking"),
        pytest.param(f"{VECTORS}, 'delta.checkpointPolicy' = 'v2', 'delta.columnMapping.mode' = 'name'", id="v2"),
    ],
)
def test_sparks_table_is_purged(spark: Spark, table: Table, properties: str) -> None:
    rows = "SELECT /*+ COALESCE(1) */ * FROM VALUES (1L, 'a-secret'), (2L, 'b'), (3L, 'c') AS t(id, v)"
    spark.sql(
        f"CREATE TABLE {table} USING delta TBLPROPERTIES ({properties}, 'delta.checkpointInterval' = 1) AS {rows}"
    )
    spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ('delta.enableChangeDataFeed' = true)")
    spark.sql(f"UPDATE {table} SET id = 4 WHERE id = 1")

    ddlake("delete", table.path, "--where=id = 2")
    changes = spark.sql(f"SELECT id, _change_type FROM table_changes('{table}', {table.version()})")
    assert [tuple(row) for row in changes] == [(2, "delete")]

    ddlake("delete", table.path, "--where=v = 'a-secret'", "--purge")
    assert [path for path in table.path.rglob("*") if path.is_file() and b"a-secret" in path.read_bytes()] == []
    spark.forget()
    spark.agrees(table, [(3, "c")])
    spark.merge(table, "id, v", "(3L, 'd'), (5L, 'e')")
    spark.vacuum(table)
    spark.agrees(table, [(3, "d"), (5, "e")])

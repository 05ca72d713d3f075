"""Every engine reads the small pages and the packed integers of a table with deletion vectors."""

import pytest
from lake import UPSERT, Table, extreme_integers
from readers import assert_reads
from spark_session import Spark


@pytest.mark.parametrize("step", [7, 300], ids=["dense", "scattered"])
def test_packed_integers_of_any_size(spark: Spark, table: Table, step: int) -> None:
    rows = extreme_integers(30_000)
    table.load(rows, UPSERT, "change_data_feed=true")
    assert table.encodings() >= {"DELTA_BINARY_PACKED"}
    version = table.version() + 1
    table.load(rows.take(list(range(0, len(rows), step))), UPSERT)
    expected = [tuple(row.values()) for row in rows.to_pylist()]
    spark.agrees(table, expected)
    assert_reads(str(table.path), rows)
    changes = f"SELECT id, narrow, wide FROM table_changes('{table}', {version}) WHERE _change_type = 'update_preimage'"
    assert sorted(map(tuple, spark.sql(changes))) == expected[::step]

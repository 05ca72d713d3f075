"""How a Spark stream must read a table from which a sink deletes, as docs/reference/readers.md tells it."""

from pathlib import Path
from typing import Any

import pytest
from lake import UPSERT, Row, Table, in_order
from spark_session import Spark, SparkError, brief_errors

OPTIONS = [UPSERT, "change_data_feed=true"]


def stream(spark: Spark, table: Table, state: Path, **options: str) -> list[Row]:
    """The rows that a stream has not yet passed on."""
    rows: list[Row] = []

    def take(batch: Any, _: int) -> None:
        rows.extend(map(tuple, batch.drop("_commit_version", "_commit_timestamp").collect()))

    source = spark.session.readStream.format("delta").options(**options).load(str(table.path))
    with brief_errors("the stream"):
        query = source.writeStream.foreachBatch(take).trigger(availableNow=True).start(checkpointLocation=str(state))
        query.awaitTermination()
    return in_order(rows)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({}, None, id="default"),
        # Key 3 is new, and is lost with the commit that also changes key 1.
        pytest.param({"skipChangeCommits": "true"}, [(4, "c")], id="skipChangeCommits"),
        pytest.param(
            {"readChangeFeed": "true"},
            [(1, "a", "update_preimage"), (1, "b", "update_postimage"), (3, "b", "insert"), (4, "c", "insert")],
            id="readChangeFeed",
        ),
    ],
)
def test_a_stream_meets_an_upsert(
    spark: Spark, table: Table, tmp_path: Path, options: dict[str, str], expected: list[Row] | None
) -> None:
    state = tmp_path / "state"
    table.load("id,v 1,a 2,a", *OPTIONS)
    assert [row[:2] for row in stream(spark, table, state, **options)] == [(1, "a"), (2, "a")]

    table.load("id,v 1,b 3,b", *OPTIONS)
    table.load("id,v 4,c", *OPTIONS)
    table.optimize()
    if expected is None:
        with pytest.raises(SparkError, match="DELTA_SOURCE_TABLE_IGNORE_CHANGES"):
            stream(spark, table, state, **options)
    else:
        assert stream(spark, table, state, **options) == expected


def test_a_stream_of_an_append_table_needs_no_option(spark: Spark, table: Table, tmp_path: Path) -> None:
    table.load("id,v 1,a")
    table.load("id,v 2,b")
    table.optimize()
    table.load("id,v 3,c")
    assert stream(spark, table, tmp_path / "state", startingVersion="0") == [(1, "a"), (2, "b"), (3, "c")]

"""Which of Spark's commands lose when a sink commits while they run, as docs/reference/readers.md tells it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from lake import UPSERT, Row, Table
from spark_session import Spark

# The sink is fed no more files than this, so that a command which keeps trying again comes to an end.
MOST_FILES = 100

MERGE = "MERGE INTO {} t USING (SELECT 4 AS id) s ON t.id = s.id WHEN MATCHED THEN DELETE"


@pytest.mark.parametrize(
    ("mode", "statement", "exception"),
    [
        pytest.param("upsert", "INSERT INTO {} VALUES (9, 'spark', 'x')", None, id="insert"),
        pytest.param("upsert", "ALTER TABLE {} SET TBLPROPERTIES ('team' = 'sales')", None, id="alter"),
        pytest.param("upsert", "UPDATE {} SET v = 'spark' WHERE id = 4", "ConcurrentAppendException", id="update"),
        pytest.param("upsert", MERGE, "ConcurrentAppendException", id="merge"),
        pytest.param("append", "DELETE FROM {} WHERE id = 4", "ConcurrentAppendException", id="delete"),
        pytest.param("upsert", "DELETE FROM {} WHERE id = 4 AND p = 'y'", None, id="delete_elsewhere"),
        pytest.param("upsert", "OPTIMIZE {}", "ConcurrentDeleteReadException", id="optimize"),
        pytest.param("upsert", "OPTIMIZE {} WHERE p = 'y'", None, id="optimize_elsewhere"),
        pytest.param("append", "OPTIMIZE {}", None, id="optimize_appends"),
    ],
)
def test_a_command_beside_a_busy_sink(
    spark: Spark, table: Table, mode: str, statement: str, exception: str | None
) -> None:
    rows: dict[int, Row] = {key: (key, "a", "x" if key < 4 else "y") for key in range(1, 7)}
    options = ["partition_columns=p", "auto_compact=false", *([UPSERT] if mode == "upsert" else [])]
    with table.follow(*options) as sink, ThreadPoolExecutor(1) as pool:
        sink.feed("id,v,p 1,a,x 2,a,x 4,a,y 5,a,y")
        sink.feed("id,v,p 3,a,x 6,a,y")
        command = pool.submit(spark.sql, statement.format(table))
        # The sink writes only to partition x, about four times a second.
        for number in range(MOST_FILES):
            key = 1 if mode == "upsert" else 100 + number
            rows[key] = (key, f"v{number}", "x")
            sink.feed(f"id,v,p {key},v{number},x")
            if command.done():
                break
        error = command.exception()

    if exception:
        assert exception in str(error)
    else:
        assert error is None
        if statement.startswith("INSERT"):
            rows[9] = (9, "spark", "x")
        elif statement.startswith("DELETE"):
            del rows[4]
    assert table.rows() == sorted(rows.values())

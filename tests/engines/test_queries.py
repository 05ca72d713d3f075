"""Whole queries, and expressions on one row, give DuckDB's answer or the one that the manual promises."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_expressions import Failure, comparable, run

TABLES = {
    "z": "FROM (VALUES (1, 10), (2, 20), (2, 5), (NULL, 7)) v(k, x)",
    "a": "FROM (VALUES (100, 1), (200, 2), (300, 3)) v(y, k)",
    "t": """SELECT 2024 AS y, 5 AS m, '1.54' AS s, 'abc def' AS w, DATE '2024-05-06' AS d, true AS flag,
        TIMESTAMP '2024-05-06 10:00:00' AS t1, TIMESTAMP '2024-05-07 11:30:15.5' AS t2, 1709028000::BIGINT AS n,
        TIMESTAMPTZ '2024-05-06 23:30:00+00' AS tz, 9999999999999999999::DECIMAL(19, 0) AS big,
        2.55::DECIMAL(9, 2) AS p, {'Age': 7, 'tags': ['x']} AS usr, [NULL, 'a', '', 'b,''c', 'null'] AS tags,
        MAP {'a': 1.5::DOUBLE, 'b': NULL} AS prices""",
}

Ask = Callable[[str], Any]


def rows_of(table: pa.Table) -> list[tuple[Any, ...]]:
    return sorted(zip(*map(comparable, table.columns), strict=True), key=repr)


@pytest.fixture(scope="module")
def database() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"threads": 1})
    connection.execute("SET TimeZone = 'UTC'")
    for name, query in TABLES.items():
        connection.execute(f"CREATE TABLE {name} AS {query}")
    return connection


@pytest.fixture(scope="module")
def ask(database: duckdb.DuckDBPyConnection, tmp_path_factory: pytest.TempPathFactory) -> Ask:
    """Gives a query's sorted rows, or its failure."""
    folder = tmp_path_factory.mktemp("queries")
    files: dict[str, Path] = {name: folder / f"{name}.parquet" for name in TABLES}
    for name, file in files.items():
        pq.write_table(database.table(name).to_arrow_table(), file)

    def rows(query: str) -> Any:
        table = run(query, folder, **files)
        return table if isinstance(table, Failure) else rows_of(table)

    return rows


GROUPS = [
    "SELECT x, count(*) n FROM z GROUP BY x, x",
    "SELECT k, k AS k2, sum(x) s FROM z GROUP BY 1, 2",
    "SELECT k, k AS k2, sum(x) s FROM z GROUP BY ALL",
    "SELECT x > 7 AS p, count(*) n FROM z GROUP BY 1, x > 7",
    "SELECT DISTINCT n FROM (SELECT x, count(*) n FROM z GROUP BY x, x)",
    "SELECT k, max(n) m FROM (SELECT k, x, count(*) n FROM z GROUP BY k, x, k, k) GROUP BY k, k",
    "SELECT DISTINCT k, k AS k2 FROM z",
    "SELECT DISTINCT * FROM (SELECT k, k FROM z) u(p, q)",
    "SELECT k, sum(x) s, sum(x) s2, sum(DISTINCT x) s3 FROM z GROUP BY k HAVING sum(x) > 7",
    "SELECT max(x) p, max(CAST(x AS string)) q, max(CAST(x AS string) || '') r, max(x || '') s FROM z",
    "SELECT CAST(k AS string) p, CAST(k AS double) q, count(*) n FROM z GROUP BY 1, CAST(k AS double)",
    "SELECT x, 1 AS v, count(*) n FROM z GROUP BY x, v",
    "SELECT 2024 AS yr, -1 AS m, k, count(*) n FROM z GROUP BY yr, m, k",
    "SELECT k, 1 AS v, count(*) n FROM z GROUP BY 1, 2",
    "SELECT 'year' AS unit, date_trunc('year', min(t1)) AS start FROM t GROUP BY unit",
    "SELECT k, sum(x) AS x FROM z GROUP BY k HAVING x > 10",
    "SELECT k, -sum(x) AS x FROM z GROUP BY k HAVING sum(x) > 7 AND x > -20",
    "SELECT -x AS x, count(*) n FROM z GROUP BY z.x HAVING x > 7",
    "SELECT k + 1 AS k FROM z GROUP BY 1 HAVING k > 2",
    "SELECT k + 1 AS k FROM (SELECT x AS k FROM z) GROUP BY k HAVING k > 10",
]
JOINS = [
    "SELECT * FROM z JOIN a USING (k) UNION ALL SELECT 3, 30, 300",
    "SELECT q, r FROM (SELECT * FROM a NATURAL JOIN z) u(p, q, r)",
    "SELECT x FROM z JOIN a USING (k) WHERE k = 2",
    "SELECT k, x, a.y, b.y AS y2 FROM z JOIN a USING (k) JOIN a b USING (k)",
    "SELECT k, x, b.y FROM z LEFT JOIN a USING (k) LEFT JOIN a b USING (k)",
    "SELECT * EXCLUDE (k) FROM z JOIN a USING (k)",
    "SELECT * REPLACE (k + y AS x) FROM z JOIN a USING (k)",
    *(f"SELECT * FROM z {kind} JOIN a USING (k)" for kind in ["LEFT", "RIGHT", "FULL"]),
    "SELECT k, z.k AS zk, a.k AS ak FROM z FULL JOIN a USING (k) WHERE k > 1",
    "SELECT k, count(*) n FROM z FULL JOIN a USING (k) FULL JOIN (SELECT 3 AS k) USING (k) GROUP BY k HAVING k > 1",
    "SELECT x, m FROM z JOIN a USING (k) JOIN t ON k = m - 3",
    "SELECT * FROM (z JOIN a USING (k)) u",
    "SELECT k, x, b.y FROM a b JOIN (z JOIN a USING (k)) USING (k, y)",
    "WITH w(k, s) AS (SELECT k, sum(x) FROM z GROUP BY k) SELECT * FROM w NATURAL JOIN a",
    "SELECT a.*, x FROM z LEFT JOIN a USING (k)",
]
UNIONS = [
    "SELECT k, x AS a1, x AS a2 FROM z UNION ALL SELECT k, y, y FROM a",
    "SELECT k, x FROM z UNION SELECT y + 1, k FROM a",
    "SELECT k, x FROM z UNION ALL (SELECT y AS v, k AS v FROM a UNION ALL SELECT 1, 1)",
    "SELECT k, x FROM z UNION ALL (WITH w AS (SELECT y FROM a) SELECT y, y FROM w)",
    "SELECT k, x FROM z UNION ALL BY NAME SELECT y AS x, k FROM a",
    "WITH w AS (SELECT k FROM z) SELECT * FROM (WITH w AS (SELECT y FROM a) SELECT * FROM w)",
    "FROM z JOIN a USING (k)",
]
EXPRESSIONS = [
    "y + 1 || '01'",
    "'Q' || m * 2",
    "flag = 'true'",
    "'f' < flag AND flag IS DISTINCT FROM 'no' AND flag IN ('true', 'f')",
    "CASE WHEN m THEN 1 ELSE 0 END",
    "CAST(tags AS string)",
    "CAST(usr AS string)",
    "CAST(prices AS string)",
    "(usr).age",
    "d + INTERVAL (m) DAY",
    "big = '9999999999999999998'",
    "big IN ('9999999999999999998', '1', '2', '3', '4')",
    "coalesce(big, '0')",
    "CAST(min(t1 - t2) AS string)",
    "extract(hour FROM min(m * INTERVAL '10 hours'))",
    "to_timestamp(n) AT TIME ZONE 'Asia/Tokyo'",
    "regexp_replace(w, 'abc', 'US$10')",
    "regexp_replace(w, '(?:a)[(b]', '$1')",
    "extract(day FROM (d + 2 * INTERVAL '1' DAY) - d)",
]
OTHERS = [
    "SELECT count(*) n FROM t WHERE CASE WHEN m > 0 THEN big < 100 AND CAST(big AS bigint) > 0 END",
    "SELECT CAST(x * INTERVAL '-10 hours' AS string) i, count(*) n FROM z GROUP BY x * INTERVAL '-10 hours'",
    "SELECT CAST(max(i) AS string) i FROM (VALUES (INTERVAL '1 month'), (INTERVAL '40 days'), (NULL)) v(i)",
    "SELECT count(*) n FROM (VALUES (INTERVAL '1 day'), (INTERVAL '24 hours')) v(i) GROUP BY i",
]


@pytest.mark.parametrize(
    "query", [*GROUPS, *JOINS, *UNIONS, *OTHERS, *(f"SELECT {e} AS r FROM t" for e in EXPRESSIONS)]
)
def test_a_query_gives_duckdbs_rows(ask: Ask, database: duckdb.DuckDBPyConnection, query: str) -> None:
    assert ask(query) == rows_of(database.sql(query).to_arrow_table())


def test_a_group_key_in_having_reads_the_input_column(ask: Ask) -> None:
    """DuckDB would read the alias here."""
    assert ask("SELECT k + 1 AS k FROM z GROUP BY z.k + 1 HAVING k + 1 > 2") == [(3,)]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("to_char(t2, 'HH24')", "11"),
        ("to_char(tz, 'HH12 am')", "11 pm"),
        ("to_char(tz, 'yyyy-MM-dd HH24')", "2024-05-06 23"),
        ("to_char(d, 'Day') || to_char(d, 'Dy')", "Monday   Mon"),
        ("to_char(d, 'MMddyyyy')", "05062024"),
        ("to_char(tz, '%H:%M %z')", "23:30 +0000"),
        ("to_char(to_timestamp('2024-01-01 12:00 Europe/Oslo', '%F %H:%M %Z'), '%H:%M')", "11:00"),
        ("to_char(to_timestamp('2024-01-01 12:00 +02', 'yyyy-MM-dd HH:mm x') AT TIME ZONE 'Asia/Tokyo', 'HH')", "19"),
        ("to_char(to_timestamp('2024-01-01 00:00:01.123456', '%F %T.%f'), 'ss.SSSSSS')", "01.123456"),
        ("CAST(from_unixtime(n, 'Asia/Tokyo') AS string)", "2024-02-27 19:00:00"),
        ("CAST(to_timestamp_millis(n * 1000) AT TIME ZONE 'Asia/Tokyo' AS string)", "2024-02-27 19:00:00"),
        ("s BETWEEN 0 AND 1.5", False),
        ("coalesce(s, 0, 0.5)", 1.54),
        ("big > '9999999999999999998.5'", True),
        ("big * '1.5'", 1.5e19),
        ("p * 3.14159265358979323846264338327950288419716939937510", 2.55 * 3.141592653589793),
        ("regexp_replace(w, '(abc)', 'US$10')", "USabc0 def"),
        ("regexp_replace('abcdefghij', '(a)(b)(c)(d)(e)(f)(g)(h)(i)(j)', '$10$11')", "ja1"),
        ("w RLIKE 'c.d' AND w NOT REGEXP '^d'", True),
        ("length(repeat('x', 100000))", 100_000),
        (f"CASE WHEN m = 2 THEN {' + '.join(['length(repeat(w, 1) || repeat(chr(97), 2000000000))'] * 100)} END", None),
    ],
    ids=lambda value: str(value)[:80],
)
def test_an_expression_gives_the_documented_value(ask: Ask, expression: str, value: Any) -> None:
    assert ask(f"SELECT {expression} AS r FROM t") == [(value,)]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        *((f"SELECT to_char(d, '{pattern}') FROM t", "two meanings") for pattern in ["DD", "D", "HH:MM:SS"]),
        *(
            (f"SELECT to_char(d, '{pattern}') FROM t", "must be written like")
            for pattern in ["dd MMMM YYYY", "YYYY-MM-d", "YYYY-MM-D", "d Mon YYYY", "HH24:mm"]
        ),
        ("SELECT to_char(tz AT TIME ZONE 'Europe/Oslo', '%H:%M %z') FROM t", "has no offset"),
        ("SELECT to_timestamp('2024-01-01 Nowhere', '%F %Z') FROM t", "does not fit"),
        ("SELECT sum(t2 - t1) FROM t", "extract(epoch from"),
        ("SELECT avg(t2 - t1) FROM t", "extract(epoch from"),
        ("SELECT y DIV 2 FROM t", "column 24: DIV is not supported, but `a // b`"),
        ("SELECT y // 2.5 FROM t", "it takes integers"),
        ("SELECT w COLLATE nocase FROM t", "the syntax Collate is not supported"),
        ("SELECT d + INTERVAL (s) FROM t", "interval argument"),
        ("SELECT hash(d) FROM t", "give other values"),
        ("SELECT * ILIKE 'k' FROM z", "list the columns"),
        ("SELECT * FROM z JOIN a USING (x)", "the right side of a join has no column `x`"),
        ("SELECT x FROM z JOIN a ON z.k = a.k JOIN a b USING (k)", "several columns `k`"),
        ("SELECT * EXCLUDE (q) FROM z JOIN a USING (k)", "no column `q`"),
        ("SELECT k, k FROM z", "`k`"),
    ],
)
def test_an_error_names_its_cause_in_the_users_terms(ask: Ask, query: str, cause: str) -> None:
    failure = ask(query)
    assert isinstance(failure, Failure) and cause in failure.message and "Span(" not in failure.message

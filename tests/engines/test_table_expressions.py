"""Each Spark SQL expression that a table may hold gives Spark's value on edge values, or is refused."""

import json
import math
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lake import Table, ddlake
from spark_session import Spark, SparkError

D, T = Decimal, datetime
COLUMNS: dict[str, tuple[pa.DataType, list[Any]]] = {
    "id": (pa.int64(), list(range(8))),
    "y": (pa.int8(), [0, 1, -1, 127, -128, 7, 3, None]),
    "i": (pa.int32(), [0, 1, -1, 2**31 - 1, -(2**31), 7, -3, None]),
    "l": (pa.int64(), [5, 0, -7, 2**63 - 1, 2**53 + 1, 16777217, 2, None]),
    "f": (pa.float32(), [0.0, 0.1, -0.0, math.nan, math.inf, 16777216.0, 2.5, None]),
    "d": (pa.float64(), [-0.0, 0.1, 1.005, math.nan, -math.inf, 2.675, -2.5, None]),
    "m": (pa.decimal128(9, 2), [D(0), D("0.10"), D("-1.05"), D("9999999.99"), D("2.50"), D("-2.50"), D(3), None]),
    "w": (pa.decimal128(38, 18), [D(1), D("1e-18"), D("-0.5"), D("9" * 20), D("2.5"), D(0), D("3.3333"), None]),
    "s": (pa.string(), ["", "a@b.co", " Straße ", "İΣ😀z", "a%_\\b", "12\n", "12\r\n", None]),
    "t": (pa.string(), ["a", "b", "", "😀", "%", "١٢", "it's", None]),
    "b": (pa.bool_(), [True, False, True, False, True, False, True, None]),
    "day": (
        pa.date32(),
        [date(*own) for own in [(1970, 1, 1), (2024, 2, 29), (1969, 12, 31), (2021, 1, 3), (1600, 3, 31)]]
        + [date(2024, 1, 31), date(9998, 12, 31), None],
    ),
    "ts": (
        pa.timestamp("us", "UTC"),
        [T(1970, 1, 1), T(2024, 2, 29, 23, 59, 59, 999999), T(1969, 12, 31, 23, 0, 1, 5), T(2021, 1, 3, 12)]
        + [T(1900, 1, 1), T(2024, 1, 31, 0, 0, 1), T(9998, 12, 31), None],
    ),
    "p": (pa.struct({"x": pa.int32()}), [{"x": 1}, {"x": None}, None, {"x": -1}, {"x": 0}, None, {"x": 2}, None]),
    "a": (pa.list_(pa.int32()), [[], [1], [None, 2], None, [], [1, 2, 3], [0], None]),
}

# One or more to a line, between semicolons.
SUPPORTED = r"""
i > 0; i >= - 1 AND l <> 0; NOT b OR i == 1; i != l; y <=> i; p . x > 0; `P`.`X` IS NULL; p IS NOT NULL
i IS DISTINCT FROM y AND b; i IS NOT DISTINCT FROM y OR b; b IS TRUE; b IS NOT FALSE; b = true; b > false
f > 0.1; f = d; f = l; d = 0; d > 1e300; d = d; m = 0.1; m > d; w > 0; w < m; w > l; l = 9007199254740992D; f = 0.1F
i > '0'; m >= '2.5'; s < t; s > "a"; t = 'it\'s'; s = '12\n'; s = 'a\%\_\\b'
day > '2024-01-31'; day >= DATE '1970-01-01'; ts < '2024-02-29 23:59:59.5'; ts = day; ts > '2021-01-03T13:00:00+02:00'
ts >= TIMESTAMP '2021-01-03 12:00:00'; i BETWEEN - 1 AND 7; m NOT BETWEEN 0 AND 2.5; d BETWEEN 0 AND 2
i IN ( 1 , 7 , NULL ); t NOT IN ('a', 'b', 'c', 'd', 'e', ''); d IN (0, 2.675, 1, 3, 4); m IN (0.1, 3)
s LIKE '%@%.__'; s NOT LIKE '12_'; s LIKE 'a\%\_\\\\b'; s ILIKE '%STRA%'; s LIKE '___z'; s LIKE '%'
s RLIKE '^[^@]+@[^@]+\\.[a-z]{2,}$'; s RLIKE '^\\d+$'; t RLIKE '\\d'; s RLIKE '^12.'; s NOT RLIKE '\\s'
s RLIKE '2\\s$'; regexp_like(s, '^(?:a|\\W)'); s RLIKE '[\\w-]z$'
i + 1; y + y; y * 2; i - l; l * 2; - i; i % 3; l % i; i / 2; l / y; f * f; f + i; d / f; d * m
1Y + 1S; - 2147483648 - y
m + m; m * m; m - 1; m * i; m / 3; m / m; i / 100.0; l / m; w * w; w + m; w / 3; m / w; w * 2; m * 1.075 / 7; 1.50BD * y
abs(i); abs(m); abs(d); round(d, 2); round(d); round(m, 1); round(m); round(w, 3); round(i, 2); round(m / 7, 4)
floor(d); ceil(d); floor(m); ceiling(m); ceil(w); floor(i); ceil(f); isnan(d); isnull(s); isnotnull(a)
CAST(d AS INT); CAST(m AS INT); CAST(l AS INT); CAST(d AS DECIMAL(5, 2)); CAST(w AS DECIMAL(10, 0)); CAST(w AS DOUBLE)
CAST(m AS FLOAT); CAST(f AS DECIMAL(20, 10)); CAST(l AS FLOAT); CAST(d AS FLOAT); CAST(i AS DECIMAL(3, 1))
CAST(m AS STRING); CAST(w AS STRING); CAST(b AS STRING); CAST(b AS INT)
CAST(day AS STRING); CAST(ts AS DATE); CAST(day AS TIMESTAMP); CAST(NULL AS LONG); CAST('12' AS INT) + y
CASE WHEN i > 0 THEN m WHEN i < 0 THEN 0 END; CASE t WHEN 'a' THEN 1 WHEN '' THEN 2.5 ELSE l END; if(b, f, i)
CASE WHEN y = 0 THEN 0 ELSE 1 / y END; y = 0 OR 1 / y > 0; coalesce(s, t, 'x'); nvl(day, '2000-01-01'); nullif(i, 1L)
greatest(d, f); least(i, l, 0); coalesce(m, 0) / 3; least(s, t)
length(s); upper(s); lower(s); trim(s); ltrim(s); rtrim(s); s || t; concat(t, '-', i, day); concat_ws('/', s, t)
substring(s, 0, 2); substr(s, 2); substring(s, - 3, 2); substring(s, i, y); SUBSTRING(s FROM 2 FOR 2); left(s, y)
startswith(s, t); endswith(s, t); contains(s, t); size(a); cardinality(a) > 0
year(day); quarter(ts); month(ts); day(ts); dayofmonth(day); dayofyear(day); dayofweek(day); weekofyear(day)
hour(ts); minute(ts); second(ts); hour(day); EXTRACT(YEAR FROM ts); date(ts); to_date(ts)
day + 1; day - y; date_add(day, y); date_sub(ts, 1); datediff(day, ts); datediff(day, '2000-01-01')
day + INTERVAL 1 MONTH; day - INTERVAL '2' DAY; ts + INTERVAL 36 HOURS; ts - INTERVAL 1 YEAR
date_trunc('MONTH', ts); date_trunc('week', day); date_trunc('hour', ts); trunc(day, 'MM'); trunc(ts, 'year')
date_format(ts, 'yyyy-MM'); date_format(ts, 'yyyy-MM-dd-HH'); date_format(day, 'yyyyMMdd HH:mm:ss')
day < current_date(); ts <= current_timestamp
"""

REFUSED = r"""
s > 1; CAST(s AS INT) > 0; CAST(d AS STRING) = ''; day > '2024-1-1'; t = 'it''s'; s RLIKE '(?i)a'; s RLIKE 'a++'
s RLIKE '\\ba'; s LIKE t; d % 2 = 0; md5(s) = ''; date_format(ts, 'E') = ''; round(m, - 1) = 0; i IS NULL = b
w > CAST(1 AS DECIMAL(38, 0)); ts - ts IS NULL; a[0] > 0; i DIV 2 = 0; s = 'a' 'b'; i
s LIKE '__😀%'
"""


def each(text: str) -> list[str]:
    return [sql.strip() for line in text.strip().splitlines() for sql in line.split(";")]


@pytest.fixture(scope="module")
def edges(spark: Spark, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A Parquet file of the edge values, which Spark knows as the view `edges`."""
    file = tmp_path_factory.mktemp("edges") / "edges.parquet"
    pq.write_table(pa.table({name: pa.array(values, kind) for name, (kind, values) in COLUMNS.items()}), file)
    spark.session.read.parquet(str(file)).createOrReplaceTempView("edges")
    return file


def create(table: Table, fields: list[dict[str, Any]], configuration: dict[str, str]) -> None:
    """Writes the log directly, because Spark would take a second for each table."""
    metadata = {"id": "1", "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
    schema = {"schemaString": json.dumps({"type": "struct", "fields": fields}), "configuration": configuration}
    actions = [{"protocol": {"minReaderVersion": 1, "minWriterVersion": 4}}, {"metaData": metadata | schema}]
    table.log.mkdir(parents=True)
    (table.log / f"{0:020}.json").write_text("".join(json.dumps(action) + "\n" for action in actions))


def comparable(value: Any) -> str:
    if isinstance(value, Decimal):
        return f"{value:.38f}"
    return repr(value.astimezone(UTC) if isinstance(value, datetime) else value)


def sparks_values(spark: Spark, sql: str, ids: range) -> dict[int, str]:
    """Leaves out the rows for which Spark fails."""
    try:
        rows = spark.sql(f"SELECT id, {sql} FROM edges WHERE id >= {ids.start} AND id < {ids.stop}")
    except SparkError:
        halves = [ids[: len(ids) // 2], ids[len(ids) // 2 :]] if len(ids) > 1 else []
        return {key: value for half in halves for key, value in sparks_values(spark, sql, half).items()}
    return {row[0]: comparable(row[1]) for row in rows}


def test_a_supported_expression_gives_sparks_values_and_fails_where_spark_does(
    spark: Spark, edges: Path, tmp_path: Path
) -> None:
    differences = []
    for nth, sql in enumerate(each(SUPPORTED)):
        table, rows = Table(tmp_path / str(nth)), tmp_path / "rows.parquet"
        fields = json.loads(spark.session.sql(f"SELECT *, {sql} AS g FROM edges").schema.json())["fields"]
        fields[-1] |= {"nullable": True, "metadata": {"delta.generationExpression": sql}}
        create(table, fields, {})
        try:
            ddlake("load", edges, "--table", table.path, "--rejects", tmp_path / "rejects", "-w1", "heartbeat=off")
        except AssertionError as error:
            differences.append(str(error))
            continue
        ddlake("read", table.path, "--columns", "id,g", "--output", rows)
        ours = {row["id"]: comparable(row["g"]) for row in pq.read_table(rows).to_pylist()}
        if ours != (theirs := sparks_values(spark, sql, range(8))):
            differences.append(f"{sql}: ours {ours.items() - theirs.items()}, Spark's {theirs.items() - ours.items()}")
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("sql", each(REFUSED))
def test_any_other_expression_is_refused_before_a_write(spark: Spark, edges: Path, table: Table, sql: str) -> None:
    create(table, json.loads(spark.session.table("edges").schema.json())["fields"], {"delta.constraints.c": sql})
    assert f"the constraint `c` ({sql}) cannot be evaluated" in table.refuses(pq.read_table(edges))
    assert table.version() == 0

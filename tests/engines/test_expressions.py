"""Every function, operator, cast and aggregate gives DuckDB's answer or else Spark's, on edge values.

A case is an expression of the columns x, y and z, and the names of the lists that they take their values from. A run
stops at its first failing row, so only one of the rows that should fail is tried.

Spark is slow, so `sparks_answers.json` notes the cases in which it took our side against DuckDB: the rows that fail,
and a digest of the other answers. Spark is asked only if that no longer fits. EXPRESSIONS=all tries each failing row,
asks Spark about every difference, and writes the file again.
"""

import hashlib
import itertools
import json
import logging
import math
import os
import re
import struct
import subprocess
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lake import PATIENCE, command
from spark_session import Spark

IS_THOROUGH = os.environ.get("EXPRESSIONS") == "all"
NOTES = Path(__file__).with_name("sparks_answers.json")
SOURCE = Path(__file__).parents[2] / "operators"

# Each list's type, and its values with `|` between them. Each also has a null.
DOUBLES = "0.0|-0.0|0.5|-0.5|1.0|-1.0|2.5|-2.5|1.005|1234.5678|1e-5|1e16|9007199254740993|1e300|5e-324|inf|-inf|nan"
TIMES = (
    "0001-01-01 00:00:00|1600-02-29 12:00:00|1969-12-31 23:59:59.5|2000-01-01 00:00:00|2021-01-03 00:07:09.012|"
    "2024-01-31 13:04:05.123456|2024-03-31 02:30:00|2024-10-27 02:30:00|2500-07-01 12:00:00|9999-12-31 23:59:59.999999"
)
VALUES = {
    "bool": ("BOOLEAN", "true|false"),
    "byte": ("TINYINT", "0|-1|100|127|-128"),
    "int": ("INT", "0|1|-7|25|2147483647|-2147483648"),
    "long": ("BIGINT", "0|1|-1|15|-25|1709028000|9007199254740993|9223372036854775807|-9223372036854775808"),
    "small": ("INT", "0|1|2|3|7|-1|-2|-7"),
    "count": ("INT", "0|1|4|31"),
    "year": ("INT", "1|2023|2024|9999"),
    "seconds": ("BIGINT", "0|-1|1709028000|253402300799|-62135596800"),
    "float": ("FLOAT", "0.0|-0.0|0.1|-2.5|16777216|3e38|inf|nan"),
    "double": ("DOUBLE", DOUBLES),
    "finite": ("DOUBLE", "0.5|-2.5|1.005|1234.5678|1e300"),
    "real": ("DOUBLE", "0.0|-0.0|1.0|-2.5|10.0|1e308|inf|nan"),
    "money": ("DECIMAL(9, 2)", "0|0.05|-0.5|1|2.5|-2.55|15|9999999.99"),
    "wide": ("DECIMAL(38, 4)", f"0|-0.0001|9007199254740993.5|-{'9' * 34}.9999"),
    "text": ("STRING", "|a|abcde| a b |Ab,cD-eF gh|éßİ𝄞٣|a.b.c|50%_x1"),
    "part": ("STRING", "|a|b|.|,| |ß|ab"),
    "like": ("STRING", "|%|_|a%|%B%|_____|%!%!_%|a.b%"),
    "regex": ("STRING", r"a|^a.*e$|[a-c]|\d|\w+|\s|(b)|\bb|x*"),
    "number": ("STRING", "|0|-0| 12 |+7|007|1.5|-2.555|.5|5.|1e3|1E-2|300|9223372036854775808|abc|.|inf|NaN|1,5"),
    "truth": ("STRING", "true|FALSE|t|y|no|1|0| true |on|tr|2|"),
    "moment": (
        "STRING",
        "2024-02-29|2024-2-9| 2024-02-29 |2023-02-29|0001-01-01|9999-12-31|9999-12-31 23:59:59.999999|20240229|"
        "2024-02-29T10:11:12|2024-02-29 10:11|2024-02-29 10:11:12.1234567|2024-02-29T23:00:00-02:00|"
        "2024-02-29T10:11:12Z|2024-02-29 10:11:12 Europe/Oslo|2024-02-29 23:59:60|29/02/2024|",
    ),
    "date": ("DATE", "0001-01-01|1600-02-29|1969-12-31|2000-01-01|2021-01-03|2024-01-31|9999-12-31"),
    "json": ("STRING", '{}|[1]|{"a": "é x", "b": [1, {"c": true, "d": [1, 2]}]}|{"a": {"b": 1.5, "c": "\\u00fc"}}'),
    "clock": ("TIMESTAMP_NTZ", TIMES),
    "instant": ("TIMESTAMP", TIMES),
}
NUMBERS = ["byte", "int", "long", "float", "double", "money", "wide"]
DATED = ["date", "clock", "instant"]


@dataclass(frozen=True)
class Case:
    ours: str
    lists: str
    duckdb: str
    spark: str

    def __str__(self) -> str:
        return f"{self.ours} of {self.lists}"


CASES: dict[str, list[Case]] = {}


def add(topic: str, expressions: str, lists: Iterable[str], duckdb: str = "", spark: str = "") -> None:
    """`;` separates expressions. `duckdb` and `spark` are given where these spell the same thing otherwise."""
    for own, ours in itertools.product(lists, re.split(r";\s*", expressions)):
        CASES.setdefault(topic, []).append(Case(ours, own, duckdb or ours, spark or ours))


def each(form: str, words: str) -> str:
    return ";".join(form.replace("?", word.replace("~", " ")) for word in words.split())


PAIRS = ["byte byte", "int int", "long long", "real real", "money money", "wide wide", "long money", "money real"]
add("arithmetic", each("x ? y", "+ - * / %"), [*PAIRS, "float int"])
add("arithmetic", "-x; +x; x + NULL; x * 0.1; x - 1e0", NUMBERS)
add("arithmetic", "x + 1; x * 0.5", ["number"])
add("arithmetic", "x & y; x | y", ["long long", "byte int"])
add("arithmetic", "x ^ y", ["long long"], duckdb="xor(x, y)")
add("arithmetic", "x << y; x >> y; x >> y & 15", ["long count", "int count"])

ORDERED = [*PAIRS, "text text", "date clock", "clock instant", "bool bool", "long real", "float real", "wide long"]
add("comparison", each("x ? y", "= <> < <= > >= IS~DISTINCT~FROM IS~NOT~DISTINCT~FROM"), ORDERED)
add("comparison", "x IN (y, NULL); x NOT IN (y, y); x BETWEEN y AND y; CASE x WHEN y THEN 1 ELSE 0 END", ORDERED)
add("comparison", "nullif(x, y); coalesce(x, y); greatest(x, y); least(x, y)", ORDERED)
add("comparison", "x IN (0, 7); x NOT IN (0, 1, 2.5, 3, 4); x IN (0, 1, 2, 3, NULL); x = '1'; x > 0.5", NUMBERS)
add("comparison", "x < '9999-12-31'; x IN ('2000-01-01', '0001-01-01'); x >= DATE '2000-01-01'", DATED)
add("comparison", "x * 0 = y - y; (x, 1) = (y, 1); x NOT BETWEEN -1 AND y", ["real real"])
add("comparison", "ifnull(x, y); nvl(x, y); nvl2(x, y, 1); CASE WHEN x > y THEN x WHEN x = y THEN 0.5 END", ["int int"])
add("comparison", "CASE WHEN y <> 0 THEN x % y END; coalesce(x, 1 % y); y = 0 OR x % y = 0", ["small small"])
add("comparison", "x AND y; x OR y; NOT x; x IS NULL; x IS NOT NULL", ["bool bool"])
add("comparison", each("x IS ?", "TRUE FALSE UNKNOWN NOT~TRUE NOT~FALSE NOT~UNKNOWN"), ["bool"])

REAL = "acos acosh asin asinh atan atanh cbrt cos cosh cot degrees exp ln log log10 log2 radians sin sinh sqrt tan tanh"
add("math", each("?(x)", REAL), ["double", "small"])
add("math", each("?(x)", "abs ceil floor round trunc signum isnan sqrt"), NUMBERS)
add("math", "round(x, 1); round(x, -1); round(x, 20); trunc(x, 1); trunc(x, -1)", NUMBERS)
add("math", "round(x, y); trunc(x, y)", ["seconds small", "finite small"])
add("math", "pow(x, y); power(x, y); atan2(x, y); log(x, y); nanvl(x, y)", ["real real", "small small", "money small"])
add("math", "power(x, 2); gcd(x, y); lcm(x, y)", ["long long"])
add("math", "factorial(x); pi() * x", ["small"])
add("math", "iszero(x)", ["double", "wide"], duckdb="x = 0")

TARGETS = "BOOLEAN TINYINT INT BIGINT FLOAT DOUBLE DECIMAL(9,2) DECIMAL(38,4) DECIMAL STRING"
add("cast", each("CAST(x AS ?)", TARGETS) + ";" + each("TRY_CAST(x AS ?)", TARGETS), [*NUMBERS, "bool", "number"])
add("cast", "CAST(x AS BOOLEAN); TRY_CAST(x AS BOOLEAN)", ["truth"])
add("cast", each("CAST(x AS ?)", "DATE TIMESTAMP STRING") + "; TRY_CAST(x AS DATE)", [*DATED, "moment"])
add("cast", "TRY_CAST(x AS TIMESTAMP)", ["moment"])
add("cast", "CAST(x AS TIMESTAMPTZ)", ["moment"], spark="CAST(x AS TIMESTAMP)")
add("cast", each("CAST(x AS ?)", "BIGINT INT DOUBLE DECIMAL(20,3)"), ["instant"])
add("cast", "CAST(CAST(x AS TIME) AS STRING)", ["clock"])
add("cast", "CAST(x AS TIMESTAMP(0)); CAST(x AS TIMESTAMP(3))", ["clock"])
add("cast", "CAST(x AS TIMESTAMP)", ["seconds", "money"])
add("cast", "CAST(CAST(x AS BYTEA) AS STRING)", ["part"], spark="CAST(CAST(x AS BINARY) AS STRING)")

SINGLE = "ascii bit_length char_length character_length length octet_length initcap lower upper reverse"
add("text", each("?(x)", f"{SINGLE} btrim ltrim rtrim trim"), ["text"])
DOUBLE = "btrim ltrim rtrim contains instr strpos levenshtein concat starts_with ends_with"
add("text", each("?(x, y)", DOUBLE) + "; x || y; position(y IN x); find_in_set(y, x)", ["text part"])
add("text", each("trim(? y FROM x)", "BOTH LEADING TRAILING") + "; concat_ws(y, x, NULL, x)", ["text part"])
add("text", "replace(x, y, '-'); translate(x, y, 'X'); lpad(x, 7, y); rpad(x, 7, y)", ["text part"])
add("text", each("?(x, y)", "left right repeat substr substring lpad rpad"), ["text small"])
add("text", "substring(x, y, z); substring(x FROM y FOR z)", ["text small small"])
add("text", "overlay(x PLACING 'XY' FROM y FOR z); overlay(x PLACING 'XY' FROM y)", ["text small small"])
add("text", "split_part(x, y, z); substring_index(x, y, z)", ["text part small"])
add("text", "substr_index(x, '.', y)", ["text small"], spark="substring_index(x, '.', y)")
add("text", "chr(x)", ["count", "year"])
add("text", "to_hex(x)", ["long", "int"])
add("text", "x || ''; concat(x, '')", ["long", "double", "money", "bool", *DATED])
add("text", each("x ? y", "LIKE NOT~LIKE ILIKE") + "; x LIKE y ESCAPE '!'", ["text like"])
add("text", "regexp_like(x, y); regexp_instr(x, y); x ~ y; x !~ y; x SIMILAR TO y", ["text regex"])
add("text", "regexp_count(x, y)", ["text regex"], duckdb="len(regexp_extract_all(x, y))")
add("text", r"regexp_replace(x, y, '<\0$>'); regexp_replace(x, y, '-', 'g')", ["text regex"])
add("text", r"regexp_replace(x, '([a-c])', '$1x'); regexp_replace(x, '(b)', '\1\\1')", ["text"])
add("text", "encode(x, 'hex')", ["text"], duckdb="lower(hex(x))")
add("text", "CAST(decode(encode(x, 'base64'), 'base64') AS STRING)", ["text"], duckdb="x")

UNITS = "millennium century decade year quarter month week day hour minute second millisecond microsecond"
add("date", each("date_trunc('?', x)", UNITS) + "; datetrunc('MONTH', x)", DATED)
add("date", each("date_part('?', x)", f"{UNITS} dow isodow doy isoyear epoch") + "; datepart('years', x)", DATED)
add("date", each("EXTRACT(? FROM x)", "YEAR DOW SECOND EPOCH"), ["clock"])
INTERVALS = "'1'~DAY '1'~MONTH '1'~YEAR '6~hours' '90'~MINUTE '1~day~1~second' '400~years'"
add("date", each("x + INTERVAL ?", INTERVALS) + ";" + each("x - INTERVAL ?", "'1'~MONTH '6~hours'"), DATED)
add("date", "x + y; y + x; x - y; x + y * INTERVAL '1 hour'; x - INTERVAL '1' MONTH * y", ["date small"])
add("date", "x - y", ["date date"])
add("date", "CAST(x - y AS STRING); x - y > INTERVAL '36 hours'; y + (x - y)", ["clock clock", "date clock"])
add("date", each("EXTRACT(? FROM x - y)", "DAY HOUR SECOND EPOCH"), ["clock clock"])
add("date", "x AT TIME ZONE 'Europe/Oslo'; x AT TIME ZONE 'UTC'", ["clock", "instant"])
add("date", "to_local_time(x AT TIME ZONE 'Asia/Tokyo')", ["instant"], duckdb="x AT TIME ZONE 'Asia/Tokyo'")
for stride in ["15 minutes", "7 days", "3 months"]:
    bucket = f"time_bucket(INTERVAL '{stride}', x, TIMESTAMP '1970-01-01')"
    add("date", f"date_bin(INTERVAL '{stride}', x)", ["clock"], duckdb=bucket)
add("date", "make_date(x, y, z)", ["year small count"])
add("date", "CAST(make_time(x, y, 7) AS STRING)", ["count count"])
add("date", "CAST(to_time('10:11:12.5') + x * INTERVAL '7 hours' AS STRING)", ["small"],
    duckdb="CAST(TIME '10:11:12.5' + x * INTERVAL '7 hours' AS STRING)")  # fmt: skip
add("date", "to_date(x); to_timestamp(x)", ["moment"])
add("date", "to_timestamp(x); CAST(from_unixtime(x) AS STRING); from_unixtime(x, 'yyyy/MM')", ["seconds"])
for unit, micros in [("seconds", "* 1000000"), ("millis", "* 1000"), ("micros", ""), ("nanos", "/ 1000")]:
    add("date", f"to_timestamp_{unit}(x)", ["seconds"], duckdb=f"make_timestamp(CAST(floor(x {micros}) AS BIGINT))")
add("date", "to_unixtime(x)", DATED, duckdb="epoch(date_trunc('second', x))")

JAVA = "yyyy-MM yyyyMMdd yy/M/d MMM~MMMM~E~EEEE D~DDD~Q HH:mm:ss.SSS h~K~k~a~S SSSSSSSSS yyyy-MM-dd''T''HH:mmXXX~Z~x"
for pattern in JAVA.replace("~", "_").split():
    ours, escaped = f"date_format(x, '{pattern}')", pattern.replace("''", r"\'")
    add("pattern", ours, ["date", "instant"], spark=f"date_format(x, '{escaped}')")
add("pattern", "to_char(x, 'yyyy-MM-dd HH:mm:ss')", ["instant"])
for pattern, percent in [
    ("YYYY-MM-DD HH24:MI:SS.US", "%Y-%m-%d %H:%M:%S.%f"),
    ("Dy FMDay Mon FMMonth FMDD YY DDD", "%a %A %b %B %-d %y %j"),
    ('IYYY"W"IW-ID HH12 AM MS', "%GW%V-%u %I %p %g"),
    ("%Y/%m/%d %H:%M", "%Y/%m/%d %H:%M"),
]:
    add("pattern", f"to_char(x, '{pattern}')", ["date", "clock"], duckdb=f"strftime(x, '{percent}')")
add("pattern", each("to_date(x, '?')", "yyyy-MM-dd yyyy-M-d yyyyMMdd dd/MM/yyyy"), ["moment"])
add("pattern", "to_timestamp(x, 'yyyy-MM-dd HH:mm'); to_timestamp(x, 'yyyy-MM-dd HH:mm:ss.SSSSSS')", ["moment"])
add("pattern", "to_date(x, 'DD/MM/YYYY'); to_timestamp(x, '%d/%m/%Y')", ["moment"], duckdb="strptime(x, '%d/%m/%Y')")

AGGREGATES = "count(x); count(DISTINCT x); min(x); max(x); count(*) FILTER (WHERE x IS NULL)"
add("aggregate", AGGREGATES, [*NUMBERS, *DATED, "text", "bool"])
add("aggregate", "sum(x); avg(x); sum(DISTINCT x); sum(x) FILTER (WHERE x > 0)", ["byte", "int", "real", "money"])

add("shorthand", each("?(x)", "year quarter month weekofyear day dayofyear hour minute second last_day"), ["clock"])
add("shorthand", "dayofweek(x)", ["date"], duckdb="dayofweek(x) + 1")
add("shorthand", "weekday(x)", ["date"], duckdb="isodow(x) - 1")
add("shorthand", "date(x)", ["clock"], duckdb="CAST(x AS DATE)")
add("shorthand", "date_add(x, y)", ["date count"])
add("shorthand", "date_sub(x, -y)", ["date count"], duckdb="x + y")
add("shorthand", "add_months(x, y)", ["date count"], duckdb="CAST(x + INTERVAL (y) MONTH AS DATE)")
add("shorthand", "datediff(x, y)", ["date clock"], duckdb="x - CAST(y AS DATE)")
add("shorthand", "if(x > 0, x, y); mod(x, nullif(y, 0)); x // nullif(y, 0)", ["long small"])
add("shorthand", "md5(x); sha1(x); sha256(x); regexp_extract(x, '([a-c])(b?)', 2); regexp_extract(x, 'b.')", ["text"])
add("shorthand", "sha2(x, 256)", ["text"], duckdb="sha256(x)")
add("shorthand", "crc32(x)", ["part"])

LIST = "[x, y, NULL, x]"
add("nested", "split(x, ','); regexp_split_to_array(x, '[,.]')", ["text"])
add("nested", "string_split(x, y)", ["text part"])
add("nested", f"array_sort({LIST}); array_contains({LIST}, 1); array_append({LIST}, 0.5)", ["small small"])
add("nested", f"array_concat({LIST}, NULL, [y]); flatten([{LIST}, [y]]); array_slice({LIST}, 2, 3)", ["small small"])
add("nested", f"array_to_string({LIST}, '-')", ["small small"], spark="array_join(array(x, y, NULL, x), '-')")
add("nested", f"array_contains({LIST}, 0); array_contains([x], -y)", ["real real"])
add("nested", "element_at(array_sort([-x, y]), 1) + 0", ["real real"], duckdb="list_sort([-x, y])[1] + 0")
add("nested", f"size({LIST}) + size(map('a', x))", ["small small"], duckdb="5")
add("nested", f"element_at({LIST}, y)", ["small small"], duckdb=f"{LIST}[y]")
add("nested", f"array_min({LIST})", ["real real"], duckdb=f"list_min({LIST})")
add("nested", f"array_max({LIST})", ["real real"], duckdb=f"list_max({LIST})")
add("nested", "size(array_distinct(array(x, y)))", ["real real"], duckdb="2 - (x IS NOT DISTINCT FROM y)::INT")
MAP = "map(['a', 'b'], [x, 1])"
add("nested", f"{MAP}[y]; map_keys({MAP}); map_values({MAP}); map_entries({MAP})", ["small part"])
add("nested", "x ->> 'a'; 'a' || (x ->> 'a'); x ->> 'a' IS NULL", ["json"])
add(
    "nested",
    "json_extract_string(x, '$.b[1].c'); json_extract_string(x, '$.b[*]')",
    ["json"],
)
add("nested", "json_extract(x, '$.b'); json_array_length(json_extract(x, '$.b[1].d'))", ["json"])
add("nested", "get_json_object(x, '$.a')", ["json"], duckdb="x ->> 'a'")
add("nested", "json_valid(x)", ["json", "part"])

NOT_COMPARED = {
    "get_field": "it is what `a.b` stands for, which a query below has",
    "named_struct": "it only packs values, as a query below shows",
    "struct": "it only packs values, and `(x, 1)` above stands for it",
    "row": "another name for struct",
    "regexp_match": "neither engine has it",
}


@dataclass(frozen=True)
class Failure:
    message: str
    # Whether the expression itself was refused, whatever the row.
    is_refusal: bool = False


Answers = dict[int, Any]


def rows_of(lists: str) -> list[tuple[str | None, ...]]:
    return list(itertools.product(*([*VALUES[name][1].split("|"), None] for name in lists.split())))


def by_halves(ids: list[int], answer: Callable[[list[int]], Answers | Failure]) -> Answers:
    """Finds each row's own answer, though one failing row fails a whole query."""
    answers = answer(ids) if ids else {}
    if not isinstance(answers, Failure):
        return answers
    if answers.is_refusal or len(ids) == 1:
        return dict.fromkeys(ids, answers)
    return by_halves(ids[: len(ids) // 2], answer) | by_halves(ids[len(ids) // 2 :], answer)


def comparable(column: pa.ChunkedArray) -> list[Any]:
    """Times become microseconds, since they may be beyond Python's years, and a date equals its midnight."""
    if pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type):
        micros = column.cast(pa.timestamp("us", getattr(column.type, "tz", None))).cast(pa.int64())
        return [value if value is None else ("microseconds", value) for value in micros.to_pylist()]
    return list(column.to_pylist())


def same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Failure) or isinstance(theirs, Failure):
        return isinstance(ours, Failure) and isinstance(theirs, Failure) and not (ours.is_refusal or theirs.is_refusal)
    if isinstance(ours, float) and isinstance(theirs, float | int | Decimal):
        # Libraries may differ in the last digit of a function such as `sin`.
        return math.isclose(ours, theirs, rel_tol=1e-15) or (math.isnan(ours) and math.isnan(theirs))
    if isinstance(ours, Decimal) and isinstance(theirs, float):
        return float(ours) == theirs
    return bool(ours == theirs) and isinstance(ours, bool) == isinstance(theirs, bool)


def run(query: str, folder: Path, **inputs: Path) -> pa.Table | Failure:
    table = Path(mkdtemp(dir=folder)) / "table"
    arguments = command("sql", "-", "-w1", f"table_path={table}", *(f"--input={k}={v}" for k, v in inputs.items()))
    ran = subprocess.run(arguments, input=f"INSERT INTO o {query}", capture_output=True, text=True, timeout=PATIENCE)
    assert ran.returncode in (0, 2, 3) and "unexpected failure" not in ran.stderr, f"{query[:200]}: {ran.stderr}"
    if ran.returncode != 0:
        return Failure(ran.stderr.strip().splitlines()[-1], ran.returncode == 2)
    files = [pq.read_table(file) for file in table.glob("*.parquet")]
    return pa.concat_tables(files) if files else pa.table({})


class Engines:
    """The rows of some lists, in each engine."""

    def __init__(self, lists: str, is_grouped: bool, folder: Path) -> None:
        self.rows, self.folder = rows_of(lists), folder
        self.name, self.duckdb = lists.replace(" ", "_"), duckdb.connect(config={"threads": 1})
        self.file = folder / f"{self.name}.parquet"
        self.ids, self.grouping = ([0], " GROUP BY id") if is_grouped else (list(range(len(self.rows))), "")
        self.duckdb.execute("SET TimeZone = 'UTC'")
        columns = {"id": [0] * len(self.rows) if is_grouped else self.ids}
        self.duckdb.register("texts", pa.table(columns | dict(zip("xyz", zip(*self.rows, strict=True), strict=False))))
        types = [VALUES[name][0] for name in lists.split()]
        types = [{"TIMESTAMP": "TIMESTAMPTZ", "TIMESTAMP_NTZ": "TIMESTAMP"}.get(own, own) for own in types]
        casts = ", ".join(f"CAST({name} AS {own}) AS {name}" for name, own in zip("xyz", types, strict=False))
        self.duckdb.execute(f"CREATE TABLE t AS SELECT id, {casts} FROM texts")
        # A dictionary would keep only one of the two zeros.
        pq.write_table(self.duckdb.sql("FROM t").to_arrow_table(), self.file, use_dictionary=False)
        self.is_in_spark = False

    def query(self, expression: str, table: str, ids: list[int]) -> str:
        return f"SELECT id, {expression} AS r FROM {table} WHERE id IN ({', '.join(map(str, ids))}){self.grouping}"

    def of_duckdb(self, case: Case) -> Answers:
        def answer(ids: list[int]) -> Answers | Failure:
            try:
                table = self.duckdb.execute(self.query(case.duckdb, "t", ids)).to_arrow_table()
            except duckdb.Error as error:
                kinds = duckdb.BinderException | duckdb.CatalogException | duckdb.ParserException
                return Failure(str(error)[:80], isinstance(error, kinds) or "Unimplemented type" in str(error))
            return dict(zip(table["id"].to_pylist(), comparable(table["r"]), strict=True))

        return by_halves(self.ids, answer)

    def of_spark(self, spark: Spark, case: Case, ids: list[int]) -> Answers:
        if ids and not self.is_in_spark:
            # As a local relation, which Spark evaluates without starting a job.
            frame = spark.session.read.parquet(str(self.file))._jdf
            local = spark.session._jsparkSession.createDataFrame(frame.collectAsList(), frame.schema())
            local.createOrReplaceTempView(self.name)
            self.is_in_spark = True

        def answer(ids: list[int]) -> Answers | Failure:
            try:
                frame = spark.session._jsparkSession.sql(self.query(case.spark, self.name, ids))
                kind = frame.schema().apply("r").dataType().typeName()
                is_time = kind.startswith(("date", "timestamp"))
                value = "unix_micros(CAST(r AS TIMESTAMP))" if is_time else "r"
                texts = frame.selectExpr(
                    spark.jvm.PythonUtils.toSeq([f"concat_ws('=', id, hex(CAST({value} AS STRING)))"])
                )
                rows = spark.jvm.java.util.Objects.toString(texts.collectAsList())
            except Exception as error:
                is_refusal = type(error).__name__ in ("AnalysisException", "ParseException")
                return Failure(str(error)[:80], is_refusal)
            answers: Answers = {}
            for id, has_value, text in re.findall(r"\[(\d+)(=?)(\w*)\]", rows):
                answers[int(id)] = from_spark(bytes.fromhex(text).decode(), kind) if has_value else None
            return answers

        return by_halves(ids, answer)

    def of_ours(self, wanted: list[tuple[Case, list[int]]]) -> list[Answers]:
        """Each case's answers for its own rows, from one run if none of them fails."""

        def answer(parts: list[tuple[Case, list[int]]]) -> list[Answers] | Failure:
            results = (
                f"CASE WHEN id IN ({', '.join(map(str, [-1, *ids]))}) THEN {case.ours} END AS r{nth}"
                for nth, (case, ids) in enumerate(parts)
            )
            table = run(f"SELECT id, {', '.join(results)} FROM t{self.grouping}", self.folder, t=self.file)
            if isinstance(table, Failure):
                return table
            rows = table["id"].to_pylist()
            columns = [dict(zip(rows, comparable(column), strict=True)) for column in table.columns[1:]]
            return [{id: column[id] for id in ids} for column, (_, ids) in zip(columns, parts, strict=True)]

        def alone(ids: list[int]) -> Answers | Failure:
            answers = answer([(wanted[0][0], ids)])
            return answers if isinstance(answers, Failure) else answers[0]

        if len(wanted) <= 1:
            return [by_halves(ids, alone) for _, ids in wanted]
        answers, half = answer(wanted), len(wanted) // 2
        return self.of_ours(wanted[:half]) + self.of_ours(wanted[half:]) if isinstance(answers, Failure) else answers


def from_spark(text: str, kind: str) -> Any:
    if kind.startswith(("date", "timestamp")):
        return ("microseconds", int(text))
    if kind == "float":
        return struct.unpack("f", struct.pack("f", float(text)))[0]
    if kind in ("string", "boolean"):
        return text if kind == "string" else text == "true"
    return float(text) if kind == "double" else Decimal(text)


@dataclass
class Outcome:
    """Our answers to a case, beside DuckDB's."""

    engines: Engines
    case: Case
    ours: Answers
    duckdbs: Answers

    def differing(self) -> list[int]:
        return sorted(id for id, answer in self.ours.items() if not same(answer, self.duckdbs[id]))

    def note(self) -> dict[str, Any]:
        """A row that was not tried is one that should fail."""
        failing = [id for id in self.engines.ids if isinstance(self.ours.get(id, Failure("")), Failure)]
        answers = [(id, self.ours[id]) for id in self.differing() if id not in failing]
        is_refused = any(isinstance(answer, Failure) and answer.is_refusal for answer in self.ours.values())
        digest = hashlib.sha256(repr((self.engines.rows, answers, is_refused)).encode()).hexdigest()[:16]
        return {"failing": failing, "digest": digest}

    def faults(self, spark: Spark) -> list[str]:
        failing = [id for id in self.differing() if isinstance(self.ours[id], Failure)]
        sparks = self.engines.of_spark(spark, self.case, [id for id in self.differing() if id not in failing])
        for id in failing:
            sparks |= self.engines.of_spark(spark, self.case, [id])
        return [
            f"{self.case} {self.engines.rows[id]}: {self.ours[id]!r}, not {self.duckdbs[id]!r} or {answer!r}"
            for id, answer in sparks.items()
            if not same(self.ours[id], answer)
        ]


def outcomes(engines: Engines, cases: list[Case], notes: dict[str, Any]) -> list[Outcome]:
    duckdbs = [engines.of_duckdb(case) for case in cases]
    failing = [
        [id for id in notes[str(case)]["failing"] if id in answers]
        if str(case) in notes
        else [id for id, answer in answers.items() if isinstance(answer, Failure) and not answer.is_refusal]
        for case, answers in zip(cases, duckdbs, strict=True)
    ]
    ours = engines.of_ours([(case, sorted({*engines.ids} - {*ids})) for case, ids in zip(cases, failing, strict=True)])
    for case, answers, ids in zip(cases, ours, failing, strict=True):
        for id in ids if IS_THOROUGH else ids[:1]:
            answers |= engines.of_ours([(case, [id])])[0]
    return [Outcome(engines, *parts) for parts in zip(cases, ours, duckdbs, strict=True)]


@pytest.mark.parametrize("topic", CASES)
def test_an_expression_gives_duckdbs_answer_or_sparks(
    topic: str, request: pytest.FixtureRequest, tmp_path: Path
) -> None:
    all_notes = json.loads(NOTES.read_text())
    notes = {} if IS_THOROUGH else all_notes.get(topic, {})

    def compare(lists: str) -> list[Outcome]:
        cases = [case for case in CASES[topic] if case.lists == lists]
        return outcomes(Engines(lists, topic == "aggregate", tmp_path), cases, notes)

    with ThreadPoolExecutor(3) as pool:
        results = list(itertools.chain(*pool.map(compare, dict.fromkeys(case.lists for case in CASES[topic]))))
    unnoted = [own for own in results if own.differing() and own.note() != notes.get(str(own.case))]
    if unnoted:
        spark = request.getfixturevalue("spark")
        logging.getLogger("SQLQueryContextLogger").disabled = True
        if faults := [fault for own in unnoted for fault in own.faults(spark)[:3]]:
            pytest.fail("\n".join(faults), pytrace=False)
    if IS_THOROUGH:
        all_notes[topic] = {str(own.case): own.note() for own in unnoted}
        NOTES.write_text(json.dumps(all_notes, sort_keys=True).replace("]}, ", "]},\n") + "\n")


def test_every_function_is_compared_or_has_a_reason() -> None:
    files = SOURCE.glob("expressions/src/functions/*.rs")
    source = "".join(file.read_text() for file in files)
    rules = "".join(re.findall(r"const RULES: [^=]*=(.*?)\];\n\n", source, re.DOTALL))
    listed = " ".join(re.findall(r"const DATAFUSION_FUNCTIONS: [^=]*=([^;]*);", source))
    offered = {*re.findall(r'(?<!\w)\(\s*"([^"]+)",', rules), *re.findall(r"\w+", listed)}
    used = {word for cases in CASES.values() for case in cases for word in re.findall(r"\w+(?=\()|\S+", case.ours)}
    used |= {word for cases in CASES.values() for case in cases for word in re.findall(r"(\w+)\(", case.ours)}
    assert {"abs", "upper", "md5", "<<", "to_hex"} <= offered, "the lists of functions were not found"
    assert offered - used == set(NOT_COMPARED)


@pytest.fixture
def ask(tmp_path: Path) -> Callable[[str], Any]:
    """Gives a query's sorted rows, or its failure. The table `t` has both zeros, and NaNs of both signs."""
    file = tmp_path / "t.parquet"
    pq.write_table(pa.table({"id": [1, 2, 3, 4], "x": [0.0, -0.0, math.nan, -math.nan]}), file, use_dictionary=False)

    def rows(query: str) -> Any:
        table = run(query, tmp_path, t=file)
        return table if isinstance(table, Failure) else sorted(tuple(row.values()) for row in table.to_pylist())

    return rows


def nested(form: str, depth: int, core: str = "id") -> str:
    for _ in range(depth):
        core = form.replace("?", core)
    return core


def chained(step: str, length: int) -> str:
    """WITH queries, each of which reads the one before as `?`."""
    steps = "".join(f", w{nth + 1} AS ({step.replace('?', f'w{nth}')})" for nth in range(length))
    return f"WITH w0 AS (SELECT id FROM t WHERE id = 1){steps} SELECT count(*) FROM w{length}"


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("SELECT count(*) FROM t a JOIN t b ON a.x = b.x", [(8,)]),
        ("SELECT count(*) FROM t a JOIN t b ON a.x <= b.x AND a.x >= b.x", [(8,)]),
        ("SELECT count(*) FROM t a JOIN t b ON a.x = b.id - 1", [(2,)]),
        ("SELECT count(*) FROM t GROUP BY x", [(2,), (2,)]),
        ("SELECT count(*) FROM t GROUP BY struct(x)", [(2,), (2,)]),
        ("SELECT count(*) FROM t GROUP BY round(id * 0.001, 1 + 1), to_timestamp(id * 0.1)::TIMESTAMP(0)", [(4,)]),
        ("SELECT count(*) FROM (SELECT x FROM t UNION SELECT 0)", [(2,)]),
        ("SELECT count(*) FROM (SELECT DISTINCT x FROM t)", [(2,)]),
        ("SELECT * FROM (VALUES (1 / 4), (0.5), (1e25))", [(0.25,), (0.5,), (1e25,)]),
        ("SELECT a + 1 FROM (SELECT 1 AS a UNION ALL SELECT 0.5)", [(1.5,), (2,)]),
        ("SELECT DATE '9999-12-31' UNION SELECT TIMESTAMP '9999-12-31 00:00:00'", [(datetime(9999, 12, 31),)]),
        ("SELECT regexp_replace('axb', '(x*)', '-$1')", [("-a-x-b-",)]),
        ("SELECT DATE '2024-01-31' + INTERVAL '1' MONTH", [(date(2024, 2, 29),)]),
        ("SELECT s.a FROM (SELECT named_struct('a', id) AS s FROM t WHERE id = 1)", [(1,)]),
        ("SELECT to_char(DATE '2024-05-06', 'Month DAY D WW Q')", [("May       MONDAY    2 19 2",)]),
        ("SELECT CASE id WHEN 1 THEN 'a' ELSE 'b' END, count(*) FROM t GROUP BY 1", [("a", 1), ("b", 3)]),
    ],
)
def test_a_query_keeps_the_meaning_of_its_expressions(ask: Callable[[str], Any], query: str, rows: Any) -> None:
    assert ask(query) == rows


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("date_format(DATE '2024-01-01', 'YYYY-MM')", "`YYYY`"),
        ("to_char(DATE '2024-01-01', 'yyyy-mm-dd')", "two meanings"),
        ("to_char(DATE '2024-01-01', 'YYYY-MM-dd HH:mm')", "must be written like"),
        ("to_char(x, '999.99')", "a date or a timestamp is needed"),
        ("to_date(20240101)", "needs a pattern"),
        ("CAST(DATE '2024-01-01' AS INT)", "cannot be cast"),
        ("date_trunc('fortnight', DATE '2024-01-01')", "no unit"),
        ("'a' SIMILAR TO 'a%'", "LIKE"),
        ("regexp_match('a', 'a') || 'b'", "is needed"),
        ("arrow_cast(id, 'Int8')", "not supported"),
        ("[id][1]", "`element_at`"),
        ("split('a.b', '.')", "`string_split`"),
        ("regexp_extract('ab', '(a)b')", "third argument"),
        ("datediff('month', DATE '2024-01-31', DATE '2024-02-01')", "arithmetic on `year`"),
    ],
)
def test_an_expression_with_no_one_meaning_is_refused(ask: Callable[[str], Any], expression: str, cause: str) -> None:
    failure = ask(f"SELECT {expression} AS a FROM t")
    assert isinstance(failure, Failure) and failure.is_refusal and cause in failure.message


def test_a_year_that_no_pattern_writes_stops_the_run(ask: Callable[[str], Any]) -> None:
    assert ask("SELECT to_char(DATE '9999-12-31', 'yyyy') AS a") == [("9999",)]
    failure = ask("SELECT to_char(DATE '9999-12-31' + 1, 'yyyy') AS a FROM t")
    assert isinstance(failure, Failure) and "years 1 to 9999" in failure.message


NESTED = [
    "coalesce(?, 1)",
    "nvl(?, 1)",
    "nvl2(?, 1, 2)",
    "nullif(?, 7)",
    "greatest(?, 1)",
    "CASE WHEN id > 0 THEN abs(?) END",
    "CASE ? WHEN 1 THEN 1 WHEN 2 THEN 2 END",
    "CASE WHEN ? BETWEEN 0 AND 1 THEN 1 ELSE 0 END",
    "CAST(? IN (id, id + 1) AS INT)",
]


@pytest.mark.parametrize("form", NESTED)
def test_nesting_does_not_multiply_the_work(ask: Callable[[str], Any], form: str) -> None:
    assert ask(f"SELECT {nested(form, 100)} AS a FROM t WHERE id = 1") == [(1,)]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        (chained("SELECT id FROM ? UNION ALL SELECT id FROM ?", 40), "tables"),
        (chained("SELECT a.id FROM ? a JOIN ? b ON a.id = b.id", 40), "tables"),
        (chained("SELECT struct(id, id) AS id FROM ?", 40), "fields"),
        (f"SELECT {nested('CAST(? AS INT)', 40, 'id +')} FROM t", "nested"),
        (f"SELECT {nested('position(?, 1)', 40)} FROM t", "nested"),
        (f"SELECT id{' + 1' * 200} AS a FROM t GROUP BY id HAVING 1 IN (a{', a' * 5000})", "terms"),
        (f"SELECT 1 AS a FROM {nested('((((SELECT * FROM ?))))', 40, 't t t')}", "nested"),
        (f"SELECT {', '.join(f'id AS a{nth}' for nth in range(8000))} FROM t", "columns"),
        (f"SELECT count(*) FROM t GROUP BY CUBE ({', '.join(f'id + {nth}' for nth in range(40))})", "grouping sets"),
    ],
    ids=range(9),
)
def test_a_query_that_would_multiply_is_refused(ask: Callable[[str], Any], query: str, cause: str) -> None:
    failure = ask(query)
    assert isinstance(failure, Failure) and failure.is_refusal and cause in failure.message


def test_a_with_query_may_be_used_many_times(ask: Callable[[str], Any]) -> None:
    assert ask(chained("SELECT id FROM ? UNION ALL SELECT id FROM ?", 8)) == [(256,)]
    assert ask(chained("SELECT coalesce(id, id) + id AS id FROM ?", 50)) == [(1,)]

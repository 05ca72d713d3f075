"""Keeps views over changing TPC-H tables with `ddlake sql`, and compares each with DuckDB's answer."""

import datetime
import math
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake
from readers import duck, with_deltalake

QUERIES = Path(__file__).with_name("views.sql").read_text().split(";")[:-1]
MONEY = pa.decimal128(15, 2)
SIZES = {"region": 3, "nation": 4, "supplier": 8, "customer": 12, "orders": 60, "lineitem": 300}

Column = tuple[pa.DataType, Callable[[], object]]


def columns(rng: random.Random) -> dict[str, dict[str, Column]]:
    """Each table's columns after its key. Few values make groups and matches, and nulls are everywhere."""

    def number(below: int) -> Column:
        return pa.int64(), lambda: rng.randrange(below)

    def money(cents: int) -> Column:
        return MONEY, lambda: Decimal(rng.randrange(cents)) / 100

    def text(*values: str) -> Column:
        return pa.string(), lambda: rng.choice(values)

    day: Column = pa.date32(), lambda: datetime.date(1993, 10, 1) + datetime.timedelta(rng.randrange(800))
    return {
        "region": {"r_name": text("ASIA", "ASIA", "ASIA", "EUROPE")},
        "nation": {"n_name": text("CHINA", "INDIA", "JAPAN"), "n_regionkey": number(3)},
        "supplier": {"s_nationkey": number(3), "s_rating": (pa.float64(), lambda: rng.uniform(-1e3, 1e3))},
        "customer": {
            "c_name": text("Ann", "bob", "Éva", ""),
            "c_nationkey": number(3),
            "c_acctbal": money(100_000),
            "c_mktsegment": text("BUILDING", "MACHINERY"),
            **{name: text("a", "b") for name in ("c_address", "c_phone", "c_comment")},
        },
        "orders": {
            "o_custkey": number(16),
            "o_orderdate": day,
            "o_shippriority": number(3),
            "o_totalprice": money(10**7),
        },
        "lineitem": {
            "l_orderkey": number(70),
            "l_suppkey": number(8),
            "l_quantity": money(5000),
            "l_extendedprice": money(10**7),
            "l_discount": money(11),
            "l_tax": money(9),
            "l_returnflag": text("A", "N", "R"),
            "l_linestatus": text("F", "O"),
            "l_shipdate": day,
        },
    }


def key_of(table: str) -> str:
    return {"customer": "c_custkey", "supplier": "s_suppkey", "orders": "o_orderkey"}.get(
        table, f"{table[0]}_{table}key"
    )


def rows(rng: random.Random, table: str, keys: list[int]) -> pa.Table:
    made = {
        name: pa.array([None if rng.random() < 0.04 else make() for _ in keys], of)
        for name, (of, make) in columns(rng)[table].items()
    }
    return pa.table({key_of(table): pa.array(keys, pa.int64()), **made})


def change(rng: random.Random, lake: Path, table: str) -> None:
    """Updates, inserts and deletes some rows."""
    key, size = key_of(table), SIZES[table]
    source = rows(rng, table, rng.sample(range(size + size // 4), max(1, size // 6)))
    merge = DeltaTable(lake / table).merge(source, f"s.{key} = t.{key}", source_alias="s", target_alias="t")
    merge.when_matched_update_all().when_not_matched_insert_all().execute()
    if size > 4:
        DeltaTable(lake / table).delete(f"{key} % 11 = {rng.randrange(11)}")


def differences(lake: Path) -> tuple[list[str], set[int]]:
    """The views that differ from DuckDB's answer, and those whose answer has rows."""
    connection, wrong, filled = duck(), [], set()
    for table in SIZES:
        connection.execute(f"CREATE TABLE {table} AS FROM delta_scan(?)", [str(lake / table)])
    for nth, query in enumerate(QUERIES):
        expected = connection.sql(query).to_arrow_table()
        filled |= {nth} if expected.num_rows else set()
        if not DeltaTable.is_deltatable(str(lake / f"view{nth}")):
            wrong.append(f"{query}: no table")
            continue
        found = with_deltalake(str(lake / f"view{nth}"))
        ours, theirs = (
            sorted((tuple(row.values()) for row in side.to_pylist()), key=order) for side in (found, expected)
        )
        if found.column_names != expected.column_names or len(ours) != len(theirs) or not all(map(same, ours, theirs)):
            wrong.append(f"{query}:\n{found.column_names} {ours[:9]}\n{expected.column_names} {theirs[:9]}")
    return wrong, filled


def order(row: tuple[object, ...]) -> list[tuple[int, float, str]]:
    return [(0, round(float(v), 3), "") if isinstance(v, int | float | Decimal) else (1, 0, str(v)) for v in row]


def same(ours: tuple[object, ...], theirs: tuple[object, ...]) -> bool:
    """Exactly, unless DuckDB gives a double. A decimal must then be that, rounded to its scale."""

    def same_value(a: object, b: object) -> bool:
        if isinstance(b, float) and isinstance(a, Decimal):
            return abs(float(a) - b) <= 0.5001 * math.pow(10, int(a.as_tuple().exponent))
        if isinstance(b, float) and isinstance(a, float):
            return math.isclose(a, b, rel_tol=1e-12, abs_tol=1e-9)
        return a == b

    return all(map(same_value, ours, theirs))


def script(lake: Path, properties: str = "") -> Path:
    inserts = (
        f"INSERT INTO v{nth} {query} WITH (table_path = '{lake}/view{nth}'{properties});"
        for nth, query in enumerate(QUERIES)
    )
    (lake / "views.sql").write_text("".join(inserts))
    return lake / "views.sql"


def check(ddlake: str, lake: Path, seed: int, rounds: int) -> None:
    rng, filled = random.Random(seed), set[int]()
    for table, size in SIZES.items():
        write_deltalake(lake / table, rows(rng, table, list(range(size))))
    command = [
        ddlake,
        "sql",
        str(script(lake, ", allow_empty = true")),
        *(f"--input={table}={lake / table}" for table in SIZES),
    ]

    def settle(running: subprocess.Popen[bytes] | None) -> None:
        deadline = time.monotonic() + float(os.environ.get("VIEWS_PATIENCE", "240"))
        while (found := differences(lake))[0]:
            if running is None or running.poll() is not None or time.monotonic() > deadline:
                raise AssertionError("\n\n".join(found[0]))
        filled.update(found[1])

    for workers, end in ((3, signal.SIGKILL), (2, signal.SIGINT)):
        with subprocess.Popen(
            [*command, "--follow", f"--workers={workers}", "--set=source.poll_interval=200ms"]
        ) as running:
            try:
                for _ in range(rounds):
                    settle(running)
                    for table in rng.sample(sorted(SIZES), 3):
                        change(rng, lake, table)
            except BaseException:
                running.kill()
                raise
            running.send_signal(end)
        if end == signal.SIGINT:
            settle(None)
        change(rng, lake, "lineitem")
    subprocess.run(command, check=True)
    settle(None)
    again = subprocess.run([*command, "--workers=4"], check=True, capture_output=True, text=True).stderr
    if sum("nothing new" in line for line in again.splitlines()) != len(QUERIES):
        raise AssertionError(f"a second run changed something:\n{again}")
    if len(filled) < len(QUERIES):
        raise AssertionError(f"these views never had a row: {set(range(len(QUERIES))) - filled}")


if __name__ == "__main__":
    check(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
    # Some readers' threads abort the interpreter as it shuts down.
    os._exit(0)

"""Keeps each TPC-H query as a view of Delta tables, beside DuckDB computing it anew. Prints the figures of each.

usage: tpch_views.py FOLDER DDLAKE
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import duckdb_extension_tpch
from deltalake import write_deltalake
from readers import duck, with_deltalake
from views import order, same

SCALE = 1
CHANGES = 3
TABLES = ["customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier"]

# For each table that changes, its keys, and the new values of an order's rows.
CHANGED = {
    "orders": ("o_orderkey", "o_custkey % 1000 + 1 AS o_custkey"),
    "lineitem": ("l_orderkey,l_linenumber", "((l_discount + 0.01) % 0.11)::decimal(15, 2) AS l_discount"),
}

# A follower that has used next to no CPU for this many seconds has nothing left to do.
QUIET = 0.25

# No change counts as taking less than this, which is half the interval at which a source polls.
LEAST = 0.01


def log_of(table: Path) -> list[Path]:
    return sorted((table / "_delta_log").glob("0*"))


def prepare(ddlake: str) -> tuple[list[str], list[list[tuple[Path, Path]]]]:
    """Writes the tables. Returns the queries, and each change's log files with where they wait."""
    connection = duck()
    connection.load_extension(str(next(Path(duckdb_extension_tpch.__file__).parent.glob("**/tpch.duckdb_extension"))))
    connection.execute(f"CALL dbgen(sf = {SCALE})")

    def load(table: str, rows: str) -> None:
        connection.execute(f"COPY ({rows}) TO 'rows.parquet'")
        flags = [f"--set=merge_keys={CHANGED[table][0]}", "--set=change_data_feed=true"] if table in CHANGED else []
        with open("rows.parquet", "rb") as file:
            subprocess.run([ddlake, "load", "-", "--table", table, *flags], stdin=file, check=True, capture_output=True)

    for table in TABLES:
        load(table, f"FROM {table}")
    changes = []
    for nth in range(CHANGES):
        orders = f"SELECT o_orderkey FROM orders ORDER BY hash(o_orderkey) LIMIT 1000 OFFSET {1000 * nth}"
        before = {file for table in CHANGED for file in log_of(Path(table))}
        for table, (keys, values) in CHANGED.items():
            load(table, f"SELECT * REPLACE ({values}) FROM {table} WHERE {keys.split(',')[0]} IN ({orders})")
        files = [file for table in CHANGED for file in log_of(Path(table)) if file not in before]
        changes.append([(file, file.parents[1] / file.name) for file in files])
    for change in changes:
        for file, kept in change:
            file.rename(kept)
    return [query.rstrip("; \n") for (query,) in connection.sql("SELECT query FROM tpch_queries()").fetchall()], changes


def cpu_seconds(process: int) -> float:
    # Linux's id of a process's CPU clock.
    return time.clock_gettime(~process << 3 | 2)


def settle(running: subprocess.Popen[bytes], view: Path, change: list[tuple[Path, Path]]) -> float:
    """Publishes a change, and gives the seconds until the view's last commit for it.

    A change that alters no row gets no commit. Its time is the CPU time of all threads, less that of an idle follower.
    """
    version, committed, used = sum(file.suffix == ".json" for file in log_of(view)), None, list[float]()
    began, cpu = time.time(), cpu_seconds(running.pid)
    for file, kept in change:
        file.hardlink_to(kept)
    while len(used) < 2 or used[-1] > QUIET / 10 or version < 2:
        until = time.time() + QUIET
        while time.time() < until:
            time.sleep(0.001)
            if (view / "_delta_log" / f"{version:020}.json").exists():
                version, committed = version + 1, time.time() - began
        if running.poll() is not None:
            raise RuntimeError(f"{view} has stopped")
        used.append(cpu_seconds(running.pid) - cpu - sum(used))
    return committed or max(sum(used) - len(used) * used[-1], LEAST)


def recompute(query: str, view: Path) -> float:
    """DuckDB's seconds to compute a query and overwrite a table. Its rows must be the view's."""
    connection: duckdb.DuckDBPyConnection = duck()
    for table in TABLES:
        connection.execute(f"CREATE VIEW {table} AS FROM delta_scan('{Path(table).absolute()}')")
    began = time.time()
    expected = connection.sql(query).to_arrow_table()
    write_deltalake(f"{view}-duckdb", expected, mode="overwrite")
    seconds = time.time() - began
    ours, theirs = (
        sorted((tuple(row.values()) for row in side.to_pylist()), key=order)
        for side in (with_deltalake(str(view)), expected)
    )
    if len(ours) != len(theirs) or not all(map(same, ours, theirs)):
        raise AssertionError(f"{view} has {ours[:3]}, and DuckDB {theirs[:3]}")
    return seconds


def measure(ddlake: str, view: Path, query: str, changes: list[list[tuple[Path, Path]]]) -> list[float | None]:
    """The seconds of our first run and DuckDB's, our peak bytes, and the same seconds for a change, if it reads one."""
    Path("view.sql").write_text(f"INSERT INTO result {query} WITH (table_path = '{view}')")
    with subprocess.Popen([ddlake, "sql", "view.sql", "--follow", *(f"--input={t}={t}" for t in TABLES)]) as running:
        try:
            first, rounds = [settle(running, view, []), recompute(query, view)], []
            for change in changes if re.search(r"\b(orders|lineitem)\b", query) else []:
                rounds.append((settle(running, view, change), recompute(query, view)))
            status = Path(f"/proc/{running.pid}/status").read_text()
        finally:
            running.kill()
    for file, _ in (own for change in changes for own in change):
        file.unlink(missing_ok=True)
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
    return [*first, peak, *([statistics.median(side) for side in zip(*rounds, strict=True)] or [None, None])]


def main(folder: str, ddlake: str) -> None:
    os.chdir(folder)
    queries, changes = prepare(ddlake)
    figures = [measure(ddlake, Path(f"q{nth}"), query, changes) for nth, query in enumerate(queries, 1)]
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # The threads of `deltalake` can abort the interpreter as it shuts down.
    os._exit(0)

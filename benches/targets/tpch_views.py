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


def log_of(table: Path) -> list[Path]:
    return sorted((table / "_delta_log").glob("0*"))


def prepare(ddlake: str) -> tuple[list[str], list[list[tuple[Path, Path]]]]:
    """Writes the tables. Returns the queries, and for each change the files of its commits, with where they are kept."""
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


def cpu_seconds(process: int) -> dict[str, float]:
    """By thread."""
    seconds = {}
    for thread in Path(f"/proc/{process}/task").iterdir():
        try:
            seconds[thread.name] = int((thread / "schedstat").read_text().split()[0]) / 1e9
        except OSError:
            continue
    return seconds


def settle(running: subprocess.Popen[bytes], view: Path, began: float, before: dict[str, float]) -> float:
    """The seconds until the view's last commit. A change that alters no row has none, and its busiest thread counts."""
    last = before
    while True:
        time.sleep(QUIET)
        if running.poll() is not None:
            raise RuntimeError(f"{view} has stopped")
        now = cpu_seconds(running.pid)
        if sum(own - last.get(thread, 0) for thread, own in now.items()) < QUIET / 10 and len(log_of(view)) > 1:
            busiest = max(own - before.get(thread, 0) for thread, own in last.items())
            committed = log_of(view)[-1].stat().st_ctime - began
            return max(committed, busiest) if before else committed
        last = now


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
    command, began = [ddlake, "sql", "view.sql", "--follow", *(f"--input={own}={own}" for own in TABLES)], time.time()
    with subprocess.Popen(command) as running:
        try:
            first, rounds = [settle(running, view, began, {}), recompute(query, view)], []
            for change in changes if re.search(r"\b(orders|lineitem)\b", query) else []:
                before, began = cpu_seconds(running.pid), time.time()
                for file, kept in change:
                    file.hardlink_to(kept)
                rounds.append((settle(running, view, began, before), recompute(query, view)))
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

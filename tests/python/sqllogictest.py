"""Runs the queries of SQLite's sqllogictest files, which are no part of this project, and counts the outcomes.

usage: sqllogictest.py DDLAKE MOST FILE..., to run at most MOST queries of each file, evenly spread

A result is right if it has SQLite's rows or DuckDB's, in any order. The two differ, as they do in `7 / 2`.
"""

import collections
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path

import duckdb
from readers import with_deltalake


def records(file: Path) -> Iterator[tuple[list[str], str]]:
    """The words of each record's first line, and its SQL. Those that are only for other databases are left out."""
    for record in re.split(r"\n\s*\n", file.read_text()):
        lines = [line for line in record.splitlines() if line and not line.startswith(("#", "skipif"))]
        if lines and not lines[0].startswith("onlyif"):
            yield lines[0].split(), "\n".join(lines[1:]).split("----")[0]


def normal(rows: Iterable[Iterable[object]]) -> list[list[str]]:
    def text(value: object) -> str:
        return f"{float(value) + 0.0:.9g}" if isinstance(value, int | float | Decimal) else repr(value)

    return sorted([text(value) for value in row] for row in rows)


class Databases:
    def __init__(self, ddlake: str, folder: Path) -> None:
        self.ddlake, self.folder = ddlake, folder
        self.sqlite, self.duck = sqlite3.connect(":memory:"), duckdb.connect()
        self.inputs: dict[str, Path] = {}

    def execute(self, statement: str) -> None:
        self.sqlite.execute(statement)
        if re.match(r"\s*(CREATE TABLE|INSERT|DELETE|UPDATE)", statement):
            # SQLite's FLOAT and REAL have 64 bits.
            self.duck.execute(re.sub(r"\b(FLOAT|REAL)\b", "DOUBLE", statement))
            self.inputs = {}

    def outcome(self, query: str, columns: int, table: Path) -> tuple[str, str]:
        for (name,) in [] if self.inputs else self.duck.sql("SHOW TABLES").fetchall():
            self.inputs[name] = self.folder / f"{name}.parquet"
            self.duck.execute(f"COPY {name} TO '{self.inputs[name]}'")
        names = ", ".join(f"c{nth}" for nth in range(columns))
        script = f"INSERT INTO t ({names}) {query} WITH (table_path = '{table}')"
        command = [self.ddlake, "sql", "-", *(f"--input={name}={path}" for name, path in self.inputs.items())]
        ran = subprocess.run(command, input=script, capture_output=True, text=True, check=False, timeout=120)
        if ran.returncode:
            return "refused" if ran.returncode in (2, 3) and "unexpected" not in ran.stderr else "wrong", ran.stderr
        ours = normal(row.values() for row in with_deltalake(str(table)).to_pylist())
        try:
            is_right = ours == normal(self.sqlite.execute(query)) or ours == normal(self.duck.sql(query).fetchall())
        except duckdb.Error:
            is_right = False
        return "right" if is_right else "wrong", str(ours[:3])


def run(ddlake: str, file: Path, most: int) -> collections.Counter[str]:
    counts, all_records = collections.Counter[str](), list(records(file))
    queries = [nth for nth, (words, _) in enumerate(all_records) if words[0] == "query"]
    chosen = set(queries[:: -(-len(queries) // most)])
    with tempfile.TemporaryDirectory() as folder:
        databases = Databases(ddlake, Path(folder))
        for nth, (words, text) in enumerate(all_records):
            if words == ["statement", "ok"]:
                databases.execute(text)
            elif nth in chosen:
                outcome, detail = databases.outcome(text, len(words[1]), Path(folder, str(nth)))
                counts[outcome] += 1
                if outcome != "right":
                    print(outcome, " ".join(text.split()), "=>", detail.strip(), file=sys.stderr)
    print(file.name, dict(counts), flush=True)
    return counts


if __name__ == "__main__":
    total = sum((run(sys.argv[1], Path(file), int(sys.argv[2])) for file in sys.argv[3:]), collections.Counter[str]())
    print(dict(total), flush=True)
    # Some readers' threads abort the interpreter as it shuts down.
    os._exit(1 if total["wrong"] else 0)

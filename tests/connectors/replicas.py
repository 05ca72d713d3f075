"""A database of its own for each test, its replica, and commands that follow their inputs."""

import json
import re
import signal
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import psycopg
import pyarrow as pa
from database import PASSWORD, Postgres
from deltalake import DeltaTable, QueryBuilder
from lake import PATIENCE, Row, command

METRICS = "--metrics-addr=127.0.0.1:0"


def run(*arguments: str | Path, code: int = 0) -> str:
    """The messages of a command that must end with this code. A URL may have a `=`, unlike in `lake.command`."""
    ran = subprocess.run(words(*arguments), capture_output=True, text=True, timeout=3 * PATIENCE)
    assert ran.returncode == code, ran.stderr
    assert PASSWORD not in ran.stderr
    return ran.stderr


def words(*arguments: str | Path) -> list[str]:
    def is_url(argument: str | Path) -> bool:
        return "://" in str(argument) and not str(argument).startswith("source.")

    return [*command(), *(word for own in arguments for word in ([str(own)] if is_url(own) else command(own)[1:]))]


def rows(table: Path, columns: str = "*", version: int | None = None) -> list[Row]:
    """A table's rows as `deltalake` reads them."""
    query = QueryBuilder().register("t", DeltaTable(table, version=version)).execute(f"SELECT {columns} FROM t")
    found = pa.table(query.read_all())
    return sorted(zip(*(column.to_pylist() for column in found.columns), strict=True), key=repr)


class Follower:
    def __init__(self, *arguments: str | Path) -> None:
        self.log = tempfile.TemporaryFile("a+")
        self.process = subprocess.Popen(words(*arguments, "--follow"), stderr=self.log)

    def messages(self) -> str:
        self.log.seek(0)
        return self.log.read()

    def until(self, condition: Callable[[], Any]) -> None:
        """Waits until the condition is true, and raises nothing."""
        deadline = time.monotonic() + PATIENCE
        while True:
            assert self.process.poll() is None, self.messages()
            try:
                assert condition() is not False
                return
            except Exception as error:
                assert time.monotonic() < deadline, f"{error!r}\n{self.messages()}"
            time.sleep(0.1)

    def metric(self, name: str) -> float:
        """The highest value of a metric. The follower needs `METRICS`."""
        url = re.findall(r"http://[^/]+/metrics", self.messages())[0]
        lines = build_opener(ProxyHandler({})).open(url, timeout=PATIENCE).read().decode().splitlines()
        return max(float(line.split()[-1]) for line in lines if line.startswith(f"ddlake_{name}{{"))

    def fails(self, code: int) -> str:
        assert self.process.wait(PATIENCE) == code, self.messages()
        return self.messages()

    def kill(self) -> None:
        assert self.process.poll() is None, self.messages()
        self.process.kill()
        self.process.wait()


@contextmanager
def following(*arguments: str | Path) -> Iterator[Follower]:
    """Unless it has ended by then, Ctrl-C must end it without an error."""
    follower = Follower(*arguments)
    try:
        yield follower
        if follower.process.returncode is None:
            follower.process.send_signal(signal.SIGINT)
            follower.fails(0)
    finally:
        follower.process.kill()


class Database:
    def __init__(self, server: Postgres, lake: Path) -> None:
        self.server = server
        self.lake = lake
        self.name = f"db_{uuid.uuid4().hex[:8]}"
        server.sql(f"CREATE DATABASE {self.name}")
        self.url = f"postgres://test:{PASSWORD}@127.0.0.1:{server.port}/{self.name}"
        self.arguments: list[str | Path] = ["replicate", self.url, "--into", lake]

    def connect(self) -> psycopg.Connection[Row]:
        return psycopg.connect(self.url, autocommit=True)

    def sql(self, *transactions: str) -> list[Row]:
        """Gives the rows of the last."""
        with self.connect() as connection:
            for statements in transactions:
                cursor = connection.execute(statements.encode())
            return sorted(cursor.fetchall(), key=repr) if cursor.description else []

    def replicate(self, *options: str, code: int = 0) -> str:
        return run(*self.arguments, *options, code=code)

    def table(self, name: str) -> Path:
        return self.lake / "public" / name

    def progress(self) -> Any:
        return json.loads((self.lake / "_ddlake" / "replication" / f"{self.name}.json").read_text())

    def assert_equal(self, *tables: str) -> None:
        for name in tables:
            got = Counter(map(repr, rows(self.table(name))))
            wanted = Counter(map(repr, self.sql(f"SELECT * FROM {name}")))
            lacking, extra = ([row[:200] for row in own][:5] for own in (wanted - got, got - wanted))
            assert not lacking and not extra, f"{name} lacks {lacking}, and should not have {extra}"

    def pgbench(self, *arguments: str) -> list[str]:
        return [str(self.server.programs / "pgbench"), *arguments, self.url]

    def prepare_pgbench(self, scale: int) -> None:
        subprocess.run(self.pgbench("--initialize", f"--scale={scale}"), check=True, capture_output=True)
        self.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")

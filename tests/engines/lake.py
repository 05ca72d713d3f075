"""A table as a user of `ddlake` sees it."""

import json
import os
import random
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

# A row's values in the order of the columns, each as JSON has it.
Row = tuple[Any, ...]

# Seconds after which a command, or a sink that should have committed, counts as stuck.
PATIENCE = 60

UPSERT = "merge_keys=id"
COPY_ON_WRITE = "deletion_vectors=false"


def in_order(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row[0], repr(row)))


def from_json(lines: Iterable[str]) -> list[Row]:
    return in_order(tuple(json.loads(line).values()) for line in lines)


def assert_same(rows: list[Row], expected: list[Row], reader: str) -> None:
    """Names only a few rows, since pytest's own comparison of two long lists takes hours."""
    if rows != expected:
        got, wanted = Counter(map(repr, rows)), Counter(map(repr, expected))
        raise AssertionError(f"{reader} lacks {list(wanted - got)[:10]}, and should not have {list(got - wanted)[:10]}")


def command(*arguments: str | Path) -> list[str]:
    """An argument such as `merge_keys=id` gets its `--set`."""
    words = [os.environ["DDLAKE"]]
    for argument in arguments:
        is_option = isinstance(argument, str) and "=" in argument and not argument.startswith("-")
        words += ["--set", str(argument)] if is_option else [str(argument)]
    return words


def attempt(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=PATIENCE)


def ddlake(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    ran = attempt(*arguments)
    if ran.returncode != 0:
        raise AssertionError(f"ddlake {arguments[0]} exited with {ran.returncode}: {ran.stderr}")
    return ran


def refusal(*arguments: str | Path) -> str:
    """The message of a command that must end with an error of its own, and not with a panic or a signal."""
    ran = attempt(*arguments)
    if not 2 <= ran.returncode <= 6:
        raise AssertionError(f"ddlake {arguments[0]} should refuse, and exited with {ran.returncode}: {ran.stderr}")
    return ran.stderr


def extreme_integers(count: int) -> pa.Table:
    """Rows with integers over the whole range of 32 and of 64 bits, with both ends side by side, and a few nulls."""
    rng = random.Random(0)

    def column(bits: int) -> list[int | None]:
        least, most = -(1 << (bits - 1)), (1 << (bits - 1)) - 1
        edges = {1: least, 2: most, 3: least, 4: None}
        return [edges.get(row % 1001, rng.randint(least, most)) for row in range(count)]

    return pa.table({"id": range(count), "narrow": pa.array(column(32), pa.int32()), "wide": column(64)})


class Table:
    """A table's folder, and beside it a folder of input files. In an f-string it is Spark's name for the table."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "_delta_log"
        self.inbox = path.with_name(f"{path.name}-input")
        self.inbox.mkdir(exist_ok=True)

    def __str__(self) -> str:
        return f"delta.`{self.path}`"

    def put(self, rows: str | pa.Table) -> Path:
        """Adds the next input file: CSV whose lines are given between spaces, or Parquet."""
        partial = self.inbox / ".partial"
        partial.touch()
        if isinstance(rows, str):
            partial.write_text("\n".join(rows.split()) + "\n")
        else:
            pq.write_table(rows, partial)
        number = len(list(self.inbox.iterdir()))
        return partial.rename(self.inbox / f"{number}.{'csv' if isinstance(rows, str) else 'parquet'}")

    def load(self, rows: str | pa.Table, *options: str) -> None:
        self.put(rows)
        ddlake("load", self.inbox, "--table", self.path, *options)

    def refuses(self, rows: str | pa.Table, *options: str) -> str:
        """The message with which a load refuses the rows. Their file is then taken away."""
        file = self.put(rows)
        message = refusal("load", self.inbox, "--table", self.path, *options)
        file.unlink()
        return message

    def rows(self, *flags: str) -> list[Row]:
        return from_json(ddlake("read", self.path, "--format", "jsonl", *flags).stdout.splitlines())

    def version(self) -> int:
        return max((int(path.stem) for path in self.log.glob("[0-9]" * 20 + ".json")), default=-1)

    def actions(self, version: int, kind: str) -> list[dict[str, Any]]:
        actions = map(json.loads, (self.log / f"{version:020}.json").read_text().splitlines())
        return [action[kind] for action in actions if kind in action]

    def add_file(self, file: Path) -> None:
        """Commits a data file that lies in the table's folder."""
        add = {"path": file.name, "partitionValues": {}, "size": file.stat().st_size, "modificationTime": 1}
        (self.log / f"{self.version() + 1:020}.json").write_text(json.dumps({"add": add | {"dataChange": True}}))

    def stored_files(self) -> set[Path]:
        """The data and deletion-vector files in the folder, live or not."""
        files = [*self.path.rglob("part-*.parquet"), *self.path.rglob("deletion_vector_*.bin")]
        return {file for file in files if "_change_data" not in file.parts}

    def encodings(self) -> set[str]:
        """The encodings of the last column in the data files."""
        groups = (pq.read_metadata(file).row_group(0) for file in self.path.rglob("part-*.parquet"))
        return {name for group in groups for name in group.column(group.num_columns - 1).encodings}

    def optimize(self) -> None:
        """Fails if there was nothing to rewrite, since the test would then show nothing."""
        before = self.version()
        ddlake("optimize", self.path)
        assert self.version() > before, "optimize rewrote nothing"

    def vacuum(self) -> None:
        ddlake("vacuum", self.path, "--retain", "0s", "--force")

    @contextmanager
    def follow(self, *options: str, source: Path | None = None) -> Iterator["Sink"]:
        """A live `ddlake load --follow`. Unless the test has seen it fail, it must last to the end, and stop well."""
        settle = [] if source else ["--settle", "0s"]
        words = command("load", source or self.inbox, "--table", self.path, "--follow", *settle, *options)
        errors = self.path.with_name(f"{self.path.name}.stderr")
        with errors.open("w") as stderr, subprocess.Popen(words, stderr=stderr) as process:
            try:
                sink = Sink(self, process, errors)
                yield sink
                if not sink.has_failed:
                    sink.assert_alive()
                    process.send_signal(signal.SIGINT)
                    assert process.wait(PATIENCE) == 0, errors.read_text()
            finally:
                process.kill()


class Sink:
    def __init__(self, table: Table, process: subprocess.Popen[bytes], errors: Path) -> None:
        self.table = table
        self.process = process
        self.errors = errors
        self.has_failed = False

    def assert_alive(self) -> None:
        if self.process.poll() is not None:
            raise AssertionError(f"the sink exited with {self.process.returncode}: {self.errors.read_text()}")

    def until(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            self.assert_alive()
            assert time.monotonic() < deadline, f"still not so: {what}"
            time.sleep(0.05)

    def feed(self, rows: str) -> None:
        """Adds an input file, and waits for the commit that names it. The rows must change the table."""
        start = self.table.version() + 1
        file = str(self.table.put(rows).resolve())

        def is_committed() -> bool:
            versions = range(start, self.table.version() + 1)
            infos = (info for version in versions for info in self.table.actions(version, "commitInfo"))
            return any(file in info.get("ddlake", {}).get("inputs", []) for info in infos)

        self.until(f"{file} is committed", is_committed)

    def failure(self) -> tuple[int, str]:
        """Waits for the sink to stop by itself, and gives its exit code and messages."""
        self.has_failed = True
        return self.process.wait(PATIENCE), self.errors.read_text()

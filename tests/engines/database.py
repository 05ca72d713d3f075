"""A PostgreSQL on loopback, and Debezium's connector for it."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lake import PATIENCE

PASSWORD = "test-password"


class Postgres:
    def __init__(self, programs: Path, *settings: str) -> None:
        self.programs = programs
        self.folder = Path(tempfile.mkdtemp())
        # The server refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port: int = free.getsockname()[1]
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
        self.control(
            "initdb", "--username=test", "--auth=scram-sha-256", "--pwfile=password", "--no-sync", "-E", "UTF8"
        )
        usual = "wal_level=logical listen_addresses=127.0.0.1 unix_socket_directories= fsync=off timezone=UTC"
        options = "".join(f" -c {setting}" for setting in [*usual.split(), "max_replication_slots=50", *settings])
        self.control("pg_ctl", "start", "--log=log", f"--options=-p {self.port}{options}")

    def restart(self, mode: str = "fast") -> None:
        self.control("pg_ctl", "restart", "--log=log", f"--mode={mode}")

    def control(self, program: str, *arguments: str) -> None:
        words = [str(self.programs / program), "--pgdata=data", *arguments]
        subprocess.run(words, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def stop(self) -> None:
        self.control("pg_ctl", "stop", "--mode=immediate")
        shutil.rmtree(self.folder)

    def client(self) -> list[str]:
        url = f"postgresql://test:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        return [str(self.programs / "psql"), url, "--no-psqlrc", "-qAt", "--set=ON_ERROR_STOP=1"]

    def sql(self, script: str) -> list[str]:
        """Runs each statement in a transaction of its own, and gives the lines of the results."""
        ran = subprocess.run(self.client(), input=script, capture_output=True, text=True, timeout=PATIENCE)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout.splitlines()


class Connector:
    """Writes the events of one table, which has a text column `note`, to files in a folder."""

    def __init__(self, jars: Path, postgres: Postgres, table: str, folder: Path, properties: dict[str, str]) -> None:
        self.jars = jars
        self.postgres = postgres
        self.table = table
        self.folder = folder
        self.log = folder.with_name(f"{table}.log")
        self.process: subprocess.Popen[bytes] | None = None
        self.properties = {
            "name": table,
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "offset.storage.file.filename": str(folder.with_name(f"{table}.offsets")),
            "database.hostname": "127.0.0.1",
            "database.port": str(postgres.port),
            "database.user": "test",
            "database.password": PASSWORD,
            "database.dbname": "postgres",
            "topic.prefix": "shop",
            "plugin.name": "pgoutput",
            "slot.name": table,
            "publication.name": table,
            "publication.autocreate.mode": "filtered",
            "table.include.list": f"public.{table}",
            "poll.interval.ms": "50",
            **properties,
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        """It is killed at the end, so a next run sends again what it had not acknowledged."""
        source = Path(__file__).with_name("debezium") / "Capture.java"
        words = ["java", "-XX:TieredStopAtLevel=1", "-cp", f"{self.jars}/*", str(source), str(self.folder)]
        with (
            self.log.open("w") as log,
            subprocess.Popen(words, stdin=subprocess.PIPE, stdout=log, stderr=log) as process,
        ):
            try:
                assert process.stdin
                process.stdin.write("".join(f"{key}={value}\n" for key, value in self.properties.items()).encode())
                process.stdin.close()
                self.process = process
                self.until("it streams", lambda: "Processing messages" in self.log.read_text())
                yield
            finally:
                process.kill()

    def until(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 3 * PATIENCE
        while not condition():
            assert self.process and self.process.poll() is None, self.log.read_text()[-3000:]
            assert time.monotonic() < deadline, f"still not so: {what}"
            time.sleep(0.1)

    def events(self) -> str:
        files = sorted(self.folder.glob("*.jsonl"), key=lambda file: int(file.stem))
        return "".join(file.read_text() for file in files)

    def catch_up(self) -> None:
        """Changes row 0, and waits for that event."""
        mark = f"mark-{time.monotonic_ns()}"
        self.postgres.sql(
            f"INSERT INTO {self.table} (id, note) VALUES (0, '{mark}') ON CONFLICT (id) DO UPDATE SET note = '{mark}'"
        )
        self.until("the last change has come", lambda: mark in self.events())

"""One server and one broker for the whole run, and a database for each test."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("replicas")

from broker import Broker  # noqa: E402
from database import Postgres  # noqa: E402
from replicas import Database  # noqa: E402


def installed(variable: str) -> Path:
    if variable not in os.environ:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {variable}")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    server = Postgres(installed("DDLAKE_POSTGRES"), "max_replication_slots=100")
    yield server
    server.stop()


@pytest.fixture
def database(postgres: Postgres, tmp_path: Path) -> Database:
    return Database(postgres, tmp_path / "lake")


@pytest.fixture(scope="session")
def broker() -> Iterator[Broker]:
    own = Broker(installed("DDLAKE_KAFKA"), "-XX:TieredStopAtLevel=1")
    yield own
    own.stop()


@pytest.fixture
def table(tmp_path: Path) -> Path:
    return tmp_path / "table"


@pytest.fixture
def examples() -> Path:
    return installed("DDLAKE_EXAMPLES")

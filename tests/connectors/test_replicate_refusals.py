"""What cannot be followed stops with its cause and a cure that works. And logins."""

import os
import re
import shutil
from pathlib import Path

import pytest
from broker import certificate
from database import PASSWORD, Postgres
from replicas import Database, following, rows, run

TABLE = "CREATE TABLE t (id int PRIMARY KEY, n int, m int); INSERT INTO t VALUES (1, 1, 1)"
SLOTS = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"


def cure(message: str) -> str:
    """The last text in backticks."""
    return str(re.findall("`([^`]*)`", message)[-1])


def test_a_wrong_wal_level(postgres: Postgres, tmp_path: Path) -> None:
    server = Postgres(postgres.programs, "wal_level=replica")
    try:
        assert "ALTER SYSTEM SET wal_level = logical" in Database(server, tmp_path).replicate(code=2)
    finally:
        server.stop()


def test_missing_rights_are_named_one_by_one(database: Database) -> None:
    user = f"{database.name}_user"
    database.sql(TABLE, f"CREATE ROLE {user} LOGIN PASSWORD '{PASSWORD}'")
    arguments = ["replicate", database.url.replace("test:", f"{user}:"), "--into", str(database.lake)]
    for right in ("REPLICATION", "GRANT SELECT", "CREATE PUBLICATION"):
        [statements] = [own for own in re.findall("`([^`]*)`", run(*arguments, code=2)) if right in own]
        database.sql(statements)
    run(*arguments)
    database.assert_equal("t")


def test_a_table_without_an_identity_is_never_left_published(database: Database) -> None:
    database.sql("CREATE TABLE t (n int); INSERT INTO t VALUES (1)")
    assert "ALTER TABLE public.t REPLICA IDENTITY FULL" in database.replicate(code=2)
    assert database.sql("UPDATE t SET n = 2", "SELECT * FROM pg_publication") == database.sql(SLOTS) == []
    database.sql("ALTER TABLE t ADD PRIMARY KEY (n)")
    with following(*database.arguments) as follower:
        follower.until(lambda: database.assert_equal("t"))
        database.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")
        assert "no replica identity" in follower.fails(2)
    database.sql("UPDATE t SET n = 3", "ALTER TABLE t REPLICA IDENTITY FULL")
    database.replicate()
    database.assert_equal("t")


@pytest.mark.parametrize(
    ("change", "cause", "code"),
    [
        ("ALTER TABLE t DROP m", "`m` was dropped", 3),
        ("ALTER TABLE t DROP m, ADD m int", "`m` was dropped", 3),
        ("ALTER TABLE t RENAME m TO k", "`m` was renamed to `k`", 3),
        (f"DROP TABLE t; {TABLE}", "dropped and made anew", 3),
        (f"SELECT pg_drop_replication_slot(({SLOTS}))", "is gone", 6),
        (f"SELECT pg_current_xact_id(), pg_replication_slot_advance(({SLOTS}), pg_current_wal_lsn())", "gone past", 6),
    ],
)
def test_what_breaks_the_stream_keeps_the_table(database: Database, change: str, cause: str, code: int) -> None:
    database.sql(TABLE)
    database.replicate()
    database.sql("INSERT INTO t VALUES (2)", change, "INSERT INTO t VALUES (3)")
    message = database.replicate(code=code)
    assert cause in message and rows(database.table("t")) == [(1, 1, 1)]
    database.replicate(cure(message).removeprefix("--set ").strip("'"))
    database.sql("INSERT INTO t VALUES (4)")
    database.replicate()
    database.assert_equal("t")


def test_a_table_that_comes_back_from_a_backup_is_noticed(database: Database, tmp_path: Path) -> None:
    database.sql(TABLE)
    database.replicate()
    shutil.copytree(database.table("t"), tmp_path / "backup")
    database.sql("INSERT INTO t VALUES (2)")
    database.replicate()
    shutil.rmtree(database.table("t"))
    shutil.copytree(tmp_path / "backup", database.table("t"))
    assert "gone past" in database.replicate(code=6)


def test_a_value_that_delta_cannot_hold(database: Database) -> None:
    database.sql("CREATE TABLE t (id int PRIMARY KEY, n numeric(4,1))")
    database.replicate()
    database.sql("INSERT INTO t VALUES (1, 'NaN')")
    database.replicate(cure(database.replicate(code=3)).removeprefix("--set ").strip("'"))
    assert rows(database.table("t")) == [(1, "NaN")]


def test_an_infinite_key_is_not_the_last_day(database: Database) -> None:
    database.sql("CREATE TABLE t (d date PRIMARY KEY); INSERT INTO t VALUES ('infinity'), ('9999-12-31')")
    assert "as_text=public.t.d" in database.replicate(code=3)
    assert "names t.e, which is no" in database.replicate("source.postgres.as_text=T.d,t.e")
    assert rows(database.table("t")) == [("9999-12-31",), ("infinity",)]


@pytest.mark.parametrize("change", ["SET (publish = 'insert')", "SET TABLE t WHERE (id > 1)"])
def test_a_publication_that_is_narrowed_stops_a_follower(database: Database, change: str) -> None:
    database.sql(TABLE)
    with following(*database.arguments) as follower:
        follower.until(lambda: database.assert_equal("t"))
        database.sql(f"ALTER PUBLICATION {database.progress()['slot']} {change}", "UPDATE t SET n = 2")
        database.replicate(cure(follower.fails(6)).removeprefix("--set ").strip("'"))
    database.sql("UPDATE t SET n = 3")
    database.replicate()
    database.assert_equal("t")


@pytest.mark.parametrize(
    "change", ["DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n)", "RENAME id TO k", "ALTER m TYPE date USING NULL"]
)
def test_a_history_that_cannot_go_on_is_begun_again(database: Database, tmp_path: Path, change: str) -> None:
    database.sql(TABLE)
    database.replicate("write_mode=history")
    database.sql(f"ALTER TABLE t {change}")
    assert "away, which begins another" in database.replicate("write_mode=history", code=3)
    database.table("t").rename(tmp_path / "old")
    database.replicate("write_mode=history")
    assert rows(database.table("t"), "n, valid_to") == [(1, None)]


def test_a_misplaced_url_does_not_show_its_password(database: Database) -> None:
    assert "unexpected argument" in database.replicate(database.url, code=2)


def test_a_second_run_leaves_the_first_alone_and_one_flag_removes_all(database: Database) -> None:
    database.sql(TABLE)
    with following(*database.arguments) as follower:
        follower.until(lambda: database.assert_equal("t"))
        assert "another run is using the slot" in database.replicate(code=6)
        database.sql("INSERT INTO t VALUES (2)")
        follower.until(lambda: database.assert_equal("t"))
    database.replicate("--drop-slot")
    assert database.sql("SELECT * FROM pg_publication") == database.sql(SLOTS) == []
    assert not any(PASSWORD.encode() in own.read_bytes() for own in database.lake.rglob("*") if own.is_file())


def test_tls_and_passwords_as_libpq_has_them(
    postgres: Postgres, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    server = Postgres(postgres.programs)
    try:
        database, data = Database(server, tmp_path / "lake"), server.folder / "data"
        database.sql(TABLE)
        monkeypatch.setenv("HOME", str(tmp_path))
        url = f"postgres://test@localhost:{server.port}/{database.name}?hostaddr=127.0.0.1"

        def replicate(parameters: str, code: int = 0) -> str:
            return run("replicate", url + parameters, "--into", database.lake, code=code)

        assert "set PGPASSWORD" in replicate("", code=2)
        assert "check the user and the password" in replicate("&password=wrong", code=2)
        passwords = tmp_path / ".pgpass"
        passwords.write_text(f"localhost:*:*:test:{PASSWORD}\n")
        passwords.chmod(0o644)
        assert "mode 600" in replicate("", code=2)
        passwords.chmod(0o600)
        assert "has no TLS" in replicate("&sslmode=require", code=2)

        own, client = certificate(data, "server"), certificate(data, "client", "test")
        for path in data.glob("*.key"):
            os.chown(path, data.stat().st_uid, -1)
        database.sql("ALTER SYSTEM SET ssl = on", "ALTER SYSTEM SET ssl_ca_file = 'client.crt'")
        (data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")
        server.restart()
        for accepted in ("", "&sslmode=allow", f"&sslmode=verify-full&sslrootcert={own}&channel_binding=require"):
            replicate(accepted)
        assert "pg_hba.conf" in replicate("&sslmode=disable", code=2)
        assert "handshake failed" in replicate(f"&sslmode=require&sslrootcert={client}", code=2)
        replicate(f"&sslmode=verify-ca&sslrootcert={own}&host=other&password={PASSWORD}")
        assert "mismatch" in replicate(f"&sslmode=verify-full&sslrootcert={own}&host=other", code=2)

        passwords.unlink()
        (data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 cert\n")
        server.restart()
        replicate(f"&sslcert={client}&sslkey={client.with_suffix('.key')}")
        assert rows(database.table("t")) == [(1, 1, 1)]
    finally:
        server.stop()

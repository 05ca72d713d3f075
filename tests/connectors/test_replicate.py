"""A database's ordinary life."""

import json
import os
import random
import subprocess
import time
from datetime import date, datetime
from pathlib import Path

import pytest
from database import PASSWORD
from replicas import METRICS, Database, Follower, following, rows, run

# Too long and too random to stay in its row.
LARGE = "(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 200))"
BENCH = ["pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history"]


def test_common_types_arrive_alike_by_copy_and_by_stream(database: Database) -> None:
    exact = {
        "bool": "true",
        "int2": "-32768",
        "int4": "2147483647",
        "int8": "-9223372036854775808",
        "float4": "0.15625",
        "float8": "0.1::float8 + 0.2",
        "numeric(38,10)": "-1234567890123456789012345678.0123456789",
        "price": "1.5",
        "text": r"E'tab\t line\n\r \\N back\\ é😀'",
        "varchar(9)": "''",
        "char(4)": "'ab'",
        "bytea": r"'\x00ff5c0a'",
        "date": "'0001-01-01'",
        "timestamp": "'1969-12-31 23:59:59.000001'",
        "int4[]": "'{1,NULL,-3}'",
        "text[]": r"""ARRAY['a,b', '"', 'NULL', NULL, '', E'\\{']""",
        "price[]": "'{}'",
        "bytea[]": r"ARRAY['\x01'::bytea]",
    }
    as_text = {
        "numeric": "1e50 + 0.1",
        "uuid": "gen_random_uuid()",
        "jsonb": """'{"a": [1, "b"]}'""",
        "mood": "'glad'",
        "time": "'24:00'",
        "interval": "'1 year 2 days'",
        "inet": "'10.0.0.0/8'",
        "int4range": "'[1,5)'",
        "int4[][]": "'{{1,2},{3,4}}'",
    }
    types = [*exact, *as_text, "timestamptz"]
    values = ", ".join([*exact.values(), *as_text.values(), "'2024-06-01 12:00:00.5+02'"])
    database.sql(
        "CREATE DOMAIN price AS numeric(9,2); CREATE TYPE mood AS ENUM ('glad')",
        f"ALTER DATABASE {database.name} SET datestyle = 'SQL, DMY'",
        f"ALTER DATABASE {database.name} SET timezone = 'Asia/Kolkata'",
        f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'c{nth} {own}' for nth, own in enumerate(types))})",
    )
    for first in (1, 3):
        database.sql(f"INSERT INTO t VALUES ({first}, {values}); INSERT INTO t VALUES ({first + 1})")
        database.replicate()
    casts = {"price[]": "::numeric[]", **dict.fromkeys(as_text, "::text")}
    columns = ", ".join(f"c{nth}{casts.get(own, '')}" for nth, own in enumerate(types))
    expected = database.sql("SET datestyle = ISO; SET timezone = UTC", f"SELECT id, {columns} FROM t")
    assert rows(database.table("t")) == expected


def test_infinite_times_become_the_first_and_last(database: Database) -> None:
    database.sql("CREATE TABLE t (id int PRIMARY KEY, d date, t timestamp)")
    database.sql("INSERT INTO t VALUES (1, '-infinity', 'infinity')")
    database.replicate()
    assert rows(database.table("t")) == [(1, date.min, datetime.max)]


@pytest.mark.parametrize("mode", ["upsert", "history"])
def test_random_changes_with_large_values_new_keys_and_truncates(database: Database, mode: str) -> None:
    rng = random.Random(0)
    tables = ["keyed", "whole", "indexed", *(["keyless"] if mode == "upsert" else [])]
    for name in tables:
        database.sql(f"CREATE TABLE {name} (id int NOT NULL, n int, a text, b text)")
    database.sql(
        "ALTER TABLE keyed ADD PRIMARY KEY (id); ALTER TABLE whole ADD PRIMARY KEY (id), REPLICA IDENTITY FULL",
        "CREATE UNIQUE INDEX i ON indexed (id); ALTER TABLE indexed REPLICA IDENTITY USING INDEX i",
        "ALTER TABLE IF EXISTS keyless REPLICA IDENTITY FULL",
    )

    def statement() -> str:
        name, key, other = rng.choice(tables), rng.randrange(6), rng.randrange(6)
        choices = {
            f"INSERT INTO {name} VALUES ({key}, 0, {LARGE}, {LARGE}) ON CONFLICT DO NOTHING": 8,
            f"INSERT INTO {name} VALUES ({key}, 0, 'same', NULL) ON CONFLICT DO NOTHING": 2,
            f"UPDATE {name} SET n = n + 1 WHERE id >= {key}": 6,
            f"UPDATE {name} SET b = {LARGE} WHERE id = {key}": 3,
            f"UPDATE {name} SET id = {other} WHERE id = {key} AND {other} NOT IN (SELECT id FROM {name})": 5,
            f"DELETE FROM {name} WHERE id = {key}": 3,
            f"TRUNCATE {name}": 0.4,
        }
        return rng.choices(list(choices), list(choices.values()))[0]

    for _ in range(8):
        database.sql(*("; ".join(statement() for _ in range(rng.randint(1, 9))) for _ in range(12)))
        assert "copied again" not in database.replicate(f"write_mode={mode}")
        for name in tables if mode == "history" else []:
            current = [row[:4] for row in rows(database.table(name)) if row[5] is None]
            assert current == database.sql(f"SELECT * FROM {name}")
        database.assert_equal(*(tables if mode == "upsert" else []))


def test_a_history_has_every_change_with_the_time_of_its_commit(database: Database) -> None:
    database.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0)")
    database.replicate("write_mode=history")
    updates = [f"UPDATE t SET n = {n} WHERE id = 1" for n in (1, 2, 3)]
    database.sql(*updates, "ALTER TABLE t ALTER n TYPE bigint", "UPDATE t SET n = 1e10 WHERE id = 1")
    database.sql("DELETE FROM t WHERE id = 1")
    assert "copied again" in database.replicate("write_mode=history")
    versions = sorted(rows(database.table("t")), key=lambda row: (row[0], row[2]))
    assert [row[:2] for row in versions] == [(1, 0), (1, 1), (1, 2), (1, 3), (1, 10**10), (2, 0)]
    assert [row[3] for row in versions[:4]] == [row[2] for row in versions[1:5]]
    assert abs(versions[4][3].timestamp() - time.time()) < 600 and versions[5][3] is None


@pytest.mark.parametrize("is_following", [True, False])
def test_columns_are_added_and_widened(database: Database, is_following: bool) -> None:
    database.sql("CREATE TABLE t (id int PRIMARY KEY, n numeric(4,1)); INSERT INTO t VALUES (1, 1.5), (2, 2.5)")
    steps = [
        ("ALTER TABLE t ADD seen timestamp; UPDATE t SET seen = now() WHERE id = 1", False),
        ("ALTER TABLE t ADD state text NOT NULL DEFAULT 'new'", True),
        ("ALTER TABLE t ADD chance float8 DEFAULT random()", True),
        ("ALTER TABLE t ALTER id TYPE bigint; INSERT INTO t VALUES (1e10, 3)", True),
        ("ALTER TABLE t ALTER n TYPE numeric(12,4); UPDATE t SET n = 0.0001 WHERE id = 2", True),
        ("ALTER TABLE t ALTER n TYPE numeric(12,4) USING n * 2", True),
        ("CREATE INDEX ON t (n); ALTER TABLE t ALTER state DROP DEFAULT; UPDATE t SET n = 7 WHERE id = 1", False),
    ]
    database.replicate()
    if is_following:
        with following(*database.arguments) as follower:
            for step, _ in steps:
                database.sql(step)
                follower.until(lambda: database.assert_equal("t"))
        return
    for step, is_copied in steps:
        database.sql("UPDATE t SET n = n + 1 WHERE id = 1", step)
        assert ("copied again" in database.replicate()) == is_copied, step
        database.assert_equal("t")


def test_partitions_come_and_go(database: Database) -> None:
    database.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id)",
        "CREATE TABLE a PARTITION OF t FOR VALUES FROM (0) TO (10); INSERT INTO t VALUES (1, 1), (2, 2)",
    )
    steps = [
        (["CREATE TABLE b PARTITION OF t FOR VALUES FROM (10) TO (20)", "UPDATE t SET id = 11 WHERE id = 1"], 0),
        (["CREATE TABLE c (n int, id int NOT NULL); INSERT INTO c VALUES (5, 21)"], 0),
        (["ALTER TABLE t ATTACH PARTITION c FOR VALUES FROM (20) TO (30)"], 1),
        (["INSERT INTO t VALUES (22, 6); UPDATE t SET n = n + 1"], 1),
        (["TRUNCATE b"], 2),
        (["ALTER TABLE t DETACH PARTITION a"], 3),
        (["TRUNCATE t; INSERT INTO t VALUES (12, 0)"], 3),
    ]
    with following(*database.arguments, "--tables", "t") as follower:
        follower.until(lambda: database.assert_equal("t"))
        for transactions, copies in steps:
            database.sql(*transactions)
            follower.until(lambda: database.assert_equal("t"))
            assert follower.messages().count("copied again") == copies, follower.messages()


ATTACH = "ALTER TABLE t ATTACH PARTITION b FOR VALUES FROM (10) TO (20)"
LIKE = "CREATE TABLE b (LIKE t)"


@pytest.mark.parametrize(
    ("transactions", "is_copied"),
    [
        (["ALTER TABLE t DETACH PARTITION a", "UPDATE a SET id = 2", "ALTER TABLE t ATTACH PARTITION a DEFAULT"], True),
        (["CREATE TABLE c (LIKE t)", "INSERT INTO c VALUES (11)", f"ALTER TABLE c RENAME TO b; {ATTACH}"], True),
        ([f"BEGIN; {LIKE}; SAVEPOINT s; INSERT INTO b VALUES (11); RELEASE s; {ATTACH}; COMMIT"], True),
        (
            [
                f"{LIKE} PARTITION BY RANGE (id); CREATE TABLE c PARTITION OF b DEFAULT",
                "INSERT INTO b VALUES (11)",
                ATTACH,
            ],
            True,
        ),
        ([f"{LIKE}; {ATTACH}", "INSERT INTO t VALUES (11)"], False),
        (["CREATE TABLE b PARTITION OF t DEFAULT; INSERT INTO t VALUES (11)"], False),
        (["ALTER TYPE mood RENAME VALUE 'glad' TO 'happy'"], True),
        (["ALTER TYPE mood ADD VALUE 'sad'", "INSERT INTO t VALUES (2, 'sad')"], False),
        (["ALTER TYPE pair ADD ATTRIBUTE b int"], True),
    ],
)
def test_ddl_that_changes_rows_unseen(database: Database, transactions: list[str], is_copied: bool) -> None:
    database.sql(
        "CREATE TYPE mood AS ENUM ('glad'); CREATE TYPE pair AS (a int)",
        "CREATE TABLE t (id int PRIMARY KEY, m mood, p pair) PARTITION BY RANGE (id)",
        "CREATE TABLE a PARTITION OF t FOR VALUES FROM (0) TO (10); INSERT INTO t VALUES (1, 'glad', ROW(1))",
    )
    database.replicate()
    database.sql(*transactions)
    assert ("copied again" in database.replicate()) == is_copied
    database.assert_equal("t")


def test_a_column_that_is_no_longer_generated_has_its_values(database: Database) -> None:
    database.sql("CREATE TABLE t (id int PRIMARY KEY, g int GENERATED ALWAYS AS (2 * id) STORED)")
    for change in ("INSERT INTO t VALUES (1)", "ALTER TABLE t ALTER g DROP EXPRESSION"):
        database.sql(change)
        database.replicate()
    database.assert_equal("t")


def test_a_history_keeps_the_values_from_before_a_rename_or_a_drop(database: Database) -> None:
    database.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b int); INSERT INTO t VALUES (1, 1, 1)")
    database.replicate("write_mode=history")
    database.sql("UPDATE t SET a = 2, b = 2", "ALTER TABLE t DROP a", "ALTER TABLE t RENAME b TO c")
    database.sql("UPDATE t SET c = 3")
    assert database.replicate("write_mode=history", "source.postgres.resnapshot=t").count("copied again") == 1
    assert rows(database.table("t"), "a, b, c") == [(1, 1, None), (2, None, 2), (None, None, 3)]
    database.sql("ALTER TABLE t ADD d int", "UPDATE t SET d = 4")
    database.replicate("write_mode=history")
    assert rows(database.table("t"), "count(*), count(valid_to), sum(d)") == [(4, 3, 4)]


def test_tables_are_added_left_out_and_taken_again(database: Database) -> None:
    database.sql("CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a VALUES (1)")
    with following(*database.arguments) as follower:
        follower.until(lambda: database.progress()["tables"] != {})
        database.sql("CREATE TABLE b AS SELECT 1 AS id")
        follower.until(lambda: "public.b has no replica identity" in follower.messages())
        database.sql("ALTER TABLE b ADD PRIMARY KEY (id)", "INSERT INTO a VALUES (2); INSERT INTO b VALUES (2)")
        follower.until(lambda: database.assert_equal("a", "b"))
    database.sql("INSERT INTO a VALUES (3); INSERT INTO b VALUES (3)")
    assert "public.b is no longer replicated" in database.replicate("--tables", "A")
    assert "public.b is copied again" in database.replicate()
    database.assert_equal("a", "b")


def test_names_stay_names(database: Database) -> None:
    database.sql("""CREATE SCHEMA ".."; CREATE TABLE ".."."a/b'" ("Id" int PRIMARY KEY, "select" text)""")
    for key in (1, 2):
        database.sql(f"""INSERT INTO ".."."a/b'" VALUES ({key}, 'x')""")
        database.replicate()
    assert rows(database.lake / "~2E~2E" / "a~2Fb~27") == [(1, "x"), (2, "x")]


def test_a_transaction_that_outgrows_memory_is_one_version(database: Database) -> None:
    database.sql("CREATE TABLE t (id int PRIMARY KEY, n int, a text); ALTER TABLE t ALTER a SET STORAGE EXTERNAL")
    database.replicate()
    insert = "INSERT INTO t SELECT i, 0, repeat(md5(i::text), 300) FROM generate_series(1, 20000) i"
    database.sql(f"{insert}; UPDATE t SET n = id WHERE id % 3 = 0")
    assert "added 20000 and removed 0" in database.replicate("memory_limit=32MiB")
    summary = "count(*), sum(n), sum(length(a)), count(DISTINCT substr(a, 1, 32))"
    assert rows(database.table("t"), summary) == database.sql(f"SELECT {summary} FROM t")


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_follower_outlives_a_restart_of_the_server(database: Database, mode: str) -> None:
    database.sql("CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL")
    with following(*database.arguments) as follower:
        for _ in range(2):
            database.sql("INSERT INTO t VALUES (1), (1)")
            follower.until(lambda: database.assert_equal("t"))
            database.server.restart(mode)
        database.sql("INSERT INTO t VALUES (2)")
        follower.until(lambda: database.assert_equal("t"))


def test_a_follower_outlives_a_refused_login(database: Database) -> None:
    user = f"{database.name}_user"
    database.sql("CREATE TABLE t (id int PRIMARY KEY)", f"CREATE ROLE {user} SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
    with following(
        "replicate", database.url.replace("test:", f"{user}:"), "--into", database.lake, METRICS
    ) as follower:
        follower.until(lambda: database.assert_equal("t"))
        end_sessions = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{user}'"
        database.sql(f"ALTER ROLE {user} NOLOGIN", end_sessions, "INSERT INTO t VALUES (1)")
        follower.until(lambda: follower.metric("restarts_total") >= 3)
        database.sql(f"ALTER ROLE {user} LOGIN")
        follower.until(lambda: database.assert_equal("t"))


def test_a_quiet_table_does_not_hold_the_slot_back(database: Database) -> None:
    database.sql("CREATE TABLE quiet (id int PRIMARY KEY); CREATE TABLE other (n int)")
    with following(*database.arguments, "--tables", "quiet") as follower:
        follower.until(database.progress)
        [(end,)] = database.sql("INSERT INTO other VALUES (1)", "SELECT pg_current_wal_flush_lsn()::text")
        passed = f"SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots WHERE database = current_database()"
        follower.until(lambda: database.sql(passed) == [(True,)])
        follower.kill()
    database.sql("INSERT INTO quiet VALUES (1)")
    assert "copied again" not in database.replicate("--tables", "quiet")
    database.assert_equal("quiet")


def test_the_lag_is_in_bytes_of_the_log_and_in_the_age_of_the_oldest_commit(database: Database) -> None:
    database.sql("CREATE TABLE t (id int PRIMARY KEY)")
    database.replicate()
    database.sql("INSERT INTO t SELECT generate_series(1, 1000)")
    time.sleep(2)
    with following(*database.arguments, METRICS, "trigger=1h") as follower:
        follower.until(lambda: follower.metric("input_backlog") > 50_000 and follower.metric("input_lag_seconds") >= 2)
        assert not rows(database.table("t"))
    with following(*database.arguments, METRICS) as follower:
        database.sql("INSERT INTO t VALUES (0)")
        follower.until(lambda: len(rows(database.table("t"))) == 1001)
        follower.until(lambda: follower.metric("input_backlog") == follower.metric("lag_seconds") == 0)


def test_a_row_is_deleted_in_the_database_and_then_purged_beside_the_follower(database: Database) -> None:
    database.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a-secret'), (2, 'b')")
    table = database.table("t")
    with following(*database.arguments) as follower:
        follower.until(lambda: len(rows(table)) == 2)
        assert database.name in run("delete", table, "--where=id = 1", code=2)
        database.sql("DELETE FROM t WHERE id = 1")
        follower.until(lambda: len(rows(table)) == 1)
        run("delete", table, "--where=id = 1", "--purge")
        assert [path for path in database.lake.rglob("*") if path.is_file() and b"a-secret" in path.read_bytes()] == []
        database.sql("UPDATE t SET v = 'c'")
        follower.until(lambda: database.assert_equal("t"))
    database.sql("INSERT INTO t VALUES (3, 'd')")
    database.replicate()
    database.assert_equal("t")


def test_one_table_is_an_input_of_load(database: Database, table: Path) -> None:
    database.sql("CREATE TABLE t (id int PRIMARY KEY, day int)")
    for key in (1, 2):
        database.sql(f"INSERT INTO t VALUES ({key}, 7)")
        run("load", f"{database.url}?table=public.t", "--table", table, "partition_columns=day")
    assert rows(table, "id, day") == [(1, 7), (2, 7)]
    run("replicate", database.url, "--into", table, "--drop-slot")


def balances(database: Database, versions: dict[str, int]) -> set[int]:
    columns = dict(zip(BENCH, ["abalance", "bbalance", "tbalance", "delta"], strict=True))
    return {rows(database.table(own), f"sum({columns[own]})", version)[0][0] or 0 for own, version in versions.items()}


def test_kills_under_pgbench_lose_nothing_and_split_no_transaction(database: Database) -> None:
    rng, states = random.Random(0), []
    database.prepare_pgbench(1)
    load = database.pgbench("--no-vacuum", "--client=4", "--rate=300", "--time=3000")
    with subprocess.Popen(load, stdout=subprocess.DEVNULL) as bench:
        try:
            kills = int(os.environ.get("KILLS", "100"))
            for kill in range(kills):
                # The tellers are added once the stream is under way.
                tables = [own for own in BENCH if kill > kills // 4 or own != "pgbench_tellers"]
                follower = Follower(*database.arguments, "--tables", ",".join(tables), f"-w{rng.randint(1, 3)}")
                time.sleep(rng.uniform(0.02, 1.5 if kill % 10 else 4))
                follower.kill()
                if database.lake.joinpath("_ddlake/replication").exists():
                    states.append(database.progress()["tables"])
        finally:
            bench.terminate()
    database.replicate()
    database.assert_equal(*BENCH)

    named = [{name.removeprefix("public."): own["version"] for name, own in state.items()} for state in states if state]
    # An epoch at which several tables have a version is a common state too.
    by_epoch: dict[int, dict[str, int]] = {}
    for name in BENCH:
        listed = subprocess.check_output([os.environ["DDLAKE"], "history", database.table(name), "--json"])
        for own in map(json.loads, listed.splitlines()):
            if own["upper"] is not None and own["rows_added"]:
                by_epoch.setdefault(own["upper"], {})[name] = own["version"]
    common = [own for own in by_epoch.values() if len(own) > 1]
    assert len(named) > kills // 2 and len(common) > kills
    for versions in [*named, *rng.sample(common, kills)]:
        assert len(balances(database, versions)) == 1, versions

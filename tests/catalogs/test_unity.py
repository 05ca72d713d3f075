"""External and catalog-managed tables in the open-source Unity Catalog server."""

import itertools
import json
import os
import random
import shutil
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlparse

import pytest
from lake import UPSERT, Row, Table, attempt, ddlake, from_json, refusal
from servers import Exchange, Unity, as_reply, moto_server, proxy, unity_server
from spark_session import Spark
from stores import HOST, S3_KEYS, Reply

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def unity(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Unity]:
    with unity_server(tmp_path_factory.mktemp("unity")) as server:
        server.call("catalogs", {"name": "main", "storage_root": tmp_path_factory.mktemp("managed").as_uri()})
        server.call("schemas", {"name": "sales", "catalog_name": "main"})
        yield server


@pytest.fixture(scope="module")
def spark(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Spark]:
    spark = Spark(Path(os.environ["DDLAKE_SPARK_4"]), tmp_path_factory.mktemp("spark"))
    yield spark
    spark.stop()


class Named:
    """A table by its name, and a folder of input files."""

    def __init__(self, unity: Unity, folder: Path) -> None:
        self.unity, self.files = unity, Table(folder / "table")
        self.name, self.catalog = f"main.sales.t{next(NUMBERS)}", f"catalog=http://{HOST}:{unity.port}"

    def load(self, rows: str, *options: str) -> str:
        self.files.put(rows)
        return ddlake("load", self.files.inbox, "--table", self.name, self.catalog, *options).stderr

    def rows(self, *options: str) -> list[Row]:
        return from_json(ddlake("read", self.name, self.catalog, "--format", "jsonl", *options).stdout.splitlines())

    def folder(self) -> Path:
        return Path(urlparse(self.unity.delta(self.name)["metadata"]["location"]).path)

    def columns(self) -> list[str]:
        return [column["name"] for column in self.unity.call(f"tables/{self.name}")["columns"]]

    def ratify(self, actions: list[dict[str, object]]) -> None:
        """Commits as another engine does, and leaves the commit unpublished."""
        table = self.unity.delta(self.name)
        version, now = table["latest-table-version"] + 1, int(time.time() * 1000) + 1000
        file = self.folder() / f"_delta_log/_staged_commits/{version:020}.{uuid.uuid4()}.json"
        info = {"commitInfo": {"inCommitTimestamp": now, "txnId": str(uuid.uuid4())}}
        file.write_text("".join(json.dumps(action) + "\n" for action in [info, *actions]))
        commit = {"version": version, "timestamp": now, "file-name": file.name, "file-size": file.stat().st_size}
        update = {"action": "add-commit", "commit": commit | {"file-modification-timestamp": now}}
        same = {"type": "assert-table-uuid", "uuid": table["metadata"]["table-uuid"]}
        self.unity.delta(self.name, {"requirements": [same], "updates": [update]})


@pytest.fixture
def named(unity: Unity, tmp_path: Path) -> Named:
    return Named(unity, tmp_path)


def without_catalog(folder: Path, copy: Path) -> Table:
    """A copy of a managed table's published log, as a plain table, which Spark can read without the catalog."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*checkpoint*", "_staged_commits"))
    for commit in copy.glob("_delta_log/*.json"):
        commit.write_text(commit.read_text().replace('"catalogManaged",', ""))
    return Table(copy)


def test_an_external_table_is_registered_and_then_found_by_every_command(spark: Spark, named: Named) -> None:
    files, name, catalog = named.files, named.name, named.catalog
    files.put("id,v 1,a 2,a")
    ddlake("load", files.inbox, "--table", files.path, f"table_name={name}", catalog, UPSERT)
    assert named.folder() == files.path
    spark.sql(f"UPDATE {files} SET v = 'spark' WHERE id = 2")
    named.load("id,v,n 1,b,7", UPSERT, "schema_evolution=true")
    assert named.columns() == ["id", "v", "n"]
    for command in [["optimize"], ["vacuum"], ["verify"], ["history"], ["advise"], ["changes", "--from", "1"]]:
        ddlake(command[0], name, catalog, *command[1:])
    spark.agrees(files, named.rows())
    assert named.rows() == [(1, "b", 7), (2, "spark", None)]

    ddlake("restore", name, catalog, "--version", "1")
    assert (named.rows(), named.columns()) == ([(1, "a"), (2, "a")], ["id", "v"])
    assert "table_path" in refusal("load", files.inbox, "--table", files.inbox / "t", f"table_name={name}", catalog)


def test_an_existing_table_is_registered_even_if_nothing_is_new(named: Named) -> None:
    named.files.load("id 1")
    ddlake("load", named.files.inbox, "--table", named.files.path, f"table_name={named.name}", named.catalog)
    assert named.rows() == [(1,)]


def test_a_managed_table_commits_through_the_catalog(spark: Spark, named: Named, tmp_path: Path) -> None:
    options = [UPSERT, "checkpoint_interval=2", "cluster_columns=id", "delta.enableRowTracking=true", "-w2"]
    for value in "abcd":
        named.load(f"id,v 1,{value} {ord(value)},{value}", *options)
    named.load("id,v,n 1,e,5", *options, "schema_evolution=true")
    ddlake("optimize", named.name, named.catalog)
    ddlake("vacuum", named.name, named.catalog, "--retain", "0s", "--force")
    ddlake("verify", named.name, named.catalog)
    expected = [(1, "e", 5), *((ord(value), value, None) for value in "abcd")]
    assert named.rows() == spark.rows(without_catalog(named.folder(), tmp_path / "copy")) == expected
    assert named.columns() == ["id", "v", "n"]
    assert named.unity.delta(named.name)["latest-table-version"] == Table(tmp_path / "copy").version()
    assert list(named.folder().glob("_delta_log/*.checkpoint.parquet"))
    assert "set `catalog`" in refusal("load", named.files.inbox, "--table", named.folder())


@pytest.mark.parametrize("is_managed", [True, False])
def test_the_catalog_takes_arrays_and_maps(named: Named, is_managed: bool) -> None:
    where = ["--table", named.name] if is_managed else ["--table", str(named.files.path), f"table_name={named.name}"]
    options = [*where, named.catalog, "schema_evolution=true"]
    (named.files.inbox / "1.jsonl").write_text('{"tags": [{"a": 1}]}\n')
    ddlake("load", named.files.inbox, *options)
    (named.files.inbox / "2.jsonl").write_text('{"tags": [], "counts": {"b": 2}}\n')
    assert "WARN" not in ddlake("load", named.files.inbox, *options, "schema=counts map<string, long>").stderr
    assert (named.columns(), len(named.rows())) == (["tags", "counts"], 2)


def test_a_file_that_the_catalog_has_not_ratified_is_no_version(named: Named) -> None:
    named.load("id 1")
    table = Table(named.folder())
    (add,) = table.actions(table.version(), "add")
    stray = table.log / f"{table.version() + 1:020}.json"
    stray.write_text(json.dumps({"remove": {"path": add["path"], "dataChange": True}}) + "\n")
    assert named.rows() == [(1,)]
    named.files.put("id 2")
    assert "delete that file" in refusal("load", named.files.inbox, "--table", named.name, named.catalog)
    stray.unlink()
    named.load("id 3")
    assert named.rows() == [(1,), (2,), (3,)]


def test_log_cleanup_removes_staged_commits(named: Named) -> None:
    for key in range(3):
        named.load(f"id {key}", "checkpoint_interval=2", "delta.logRetentionDuration=0 seconds", "auto_vacuum=false")
    staged = named.folder() / "_delta_log/_staged_commits"
    before = len(list(staged.iterdir()))
    ddlake("vacuum", named.name, named.catalog, "--retain", "0s", "--force")
    assert len(list(staged.iterdir())) < before
    assert len(named.rows()) == 3


def test_a_commit_that_is_ratified_and_not_published_counts(named: Named) -> None:
    named.load("id,v 1,a", UPSERT)
    folder = named.folder()
    (add,) = Table(folder).actions(Table(folder).version(), "add")
    named.ratify([{"remove": {"path": add["path"], "deletionTimestamp": 1, "dataChange": True}}])
    published = Table(folder).version()
    assert (named.rows(), Table(folder).version()) == ([], published)
    assert len(ddlake("history", named.name, named.catalog, "--json").stdout.splitlines()) >= published
    named.load("id,v 2,b", UPSERT)
    assert named.rows() == [(2, "b")]
    assert len(list(folder.glob("_delta_log/*.json"))) == Table(folder).version() + 1


def test_every_row_is_committed_once_whatever_becomes_of_the_catalogs_replies(named: Named) -> None:
    dice, fates = random.Random(1), list[str]()

    def unreliable(exchange: Exchange) -> Reply | None:
        if not exchange.body:
            return None if dice.random() < 0.1 else exchange.send()
        fates.append(["reply lost", "done, then 500", "request lost", "a gateway's page", "passed"][len(fates) % 5])
        reply = None if fates[-1] in ("request lost", "a gateway's page") else exchange.send()
        page = as_reply(200, "Please log in") if exchange.is_commit() else None
        unknown = as_reply(500, {"error": {"type": "CommitStateUnknownException", "message": "?"}})
        return {"passed": reply, "done, then 500": unknown, "a gateway's page": page}.get(fates[-1])

    catalog = f"catalog={proxy(named.unity.port, unreliable)}"
    for key in range(12):
        named.files.put(f"id {key}")
    ddlake("load", named.files.inbox, "--table", named.name, catalog)
    assert named.rows() == [(key,) for key in range(12)]
    assert fates.count("reply lost") > 3


def test_two_writers_and_a_reader_share_a_managed_table(named: Named, tmp_path: Path) -> None:
    named.load("id 0")
    copy, writers = Table(tmp_path / "copy"), [Table(tmp_path / name) for name in "ab"]
    with copy.follow(named.catalog, source=Path(named.name)) as follower:
        for key in range(1, 21):
            writers[key % 2].put(f"id {key}")
        with ThreadPoolExecutor() as pool:
            loads = [
                ("load", own.inbox, "--table", named.name, named.catalog, f"app_id={own.path.name}") for own in writers
            ]
            list(pool.map(lambda words: ddlake(*words), loads))
        expected = [(key,) for key in range(21)]
        assert named.rows() == expected
        follower.until("the copy is whole", lambda: copy.version() > 0 and copy.rows() == expected)


def test_a_query_reads_and_writes_by_name(named: Named, tmp_path: Path) -> None:
    named.load("id,n 1,2 1,3")
    script = tmp_path / "sums.sql"
    script.write_text(f"INSERT INTO {named.name}_sums SELECT id, sum(n) AS n FROM t GROUP BY id")
    ddlake("sql", script, f"--input=t={named.name}", named.catalog)
    named.name += "_sums"
    assert named.rows() == [(1, 5)]


def test_no_maintenance_is_done_where_the_catalog_allows_none(named: Named) -> None:
    """The open-source server allows all of it, so the proxy takes that out of its replies."""

    def strict(exchange: Exchange) -> Reply:
        code, _, content = exchange.send()
        return as_reply(code, json.loads(content) | {"allowed-maintenance-operations": []})

    named.catalog = f"catalog={proxy(named.unity.port, strict)}"
    for key in range(20):
        named.files.put(f"id {key}")
    assert "keeps compaction or vacuum for itself" in named.load("id 20", UPSERT)
    for command in ["optimize", "vacuum"]:
        assert "catalog does not let" in refusal(command, named.name, named.catalog)
    assert "OPTIMIZE" not in ddlake("history", named.name, named.catalog).stdout
    assert len(named.rows()) == 21


def test_a_wrong_name_or_a_dropped_table_is_an_error(named: Named) -> None:
    assert "no such table" in refusal("read", named.name, named.catalog)
    assert "CATALOG.SCHEMA.TABLE" in refusal("read", "sales.t", named.catalog)
    named.files.put("id 1")
    assert "nowhere" in refusal("load", named.files.inbox, "--table", "main.nowhere.t", named.catalog)
    named.load("id 2")

    def drops(exchange: Exchange) -> Reply:
        if exchange.is_commit():
            named.unity.call(f"tables/{named.name}", method="DELETE")
        return exchange.send()

    named.files.put("id 3")
    catalog = f"catalog={proxy(named.unity.port, drops)}"
    assert "dropped" in refusal("load", named.files.inbox, "--table", named.name, catalog)


def test_the_catalogs_credentials_are_used_and_renewed_and_never_shown(named: Named, tmp_path: Path) -> None:
    """The server's test credentials never expire, so the proxies give each a name and a life of two seconds."""
    expiry: dict[str, float] = {}
    used, token = set(), "the-catalogs-token"

    def vends(exchange: Exchange) -> Reply:
        if exchange.headers.get("authorization") != f"Bearer {token}":
            return as_reply(401, {"error": {"message": f"{exchange.headers.get('authorization')} is not valid"}})
        code, _, content = exchange.send()
        reply, session = json.loads(content), f"session-{uuid.uuid4()}"
        expiry[session] = time.time() + 2
        for credential in reply.get("storage-credentials", []):
            credential["config"]["s3.session-token"] = session
            credential["expiration-time-ms"] = int(expiry[session] * 1000)
        if credential := reply.get("aws_temp_credentials"):
            credential["session_token"], reply["expiration_time"] = session, int(expiry[session] * 1000)
        return as_reply(code, reply)

    def checks(exchange: Exchange) -> Reply:
        session = exchange.headers["x-amz-security-token"]
        used.add(session)
        if exchange.path.endswith(".json") and exchange.body:
            time.sleep(0.3)
        return exchange.send() if time.time() < expiry[session] else as_reply(403, f"{session} has expired")

    with moto_server(tmp_path) as port:
        store = [
            f"storage.aws_endpoint={proxy(port, checks)}",
            "storage.aws_allow_http=true",
            "storage.aws_region=us-east-1",
        ]
        named.catalog, file = f"catalog={proxy(named.unity.port, vends)}", tmp_path / "token"
        file.write_text(token + "\n")
        for key in range(12):
            named.files.put(f"id {key}")
        where = ["--table", "s3://lake/t", f"table_name={named.name}", named.catalog, f"catalog.token_file={file}"]
        logged = ddlake("load", named.files.inbox, *where, *store, "--log-level", "info").stderr
        assert len(named.rows(*store, f"catalog.token={token}")) == 12
        assert len(used) > 6

        logged += refusal("read", named.name, named.catalog, *store, "catalog.token=another-token")
        expired = [f"storage.aws_endpoint={proxy(port, lambda own: as_reply(403, own.headers))}", *store[1:]]
        logged += attempt("read", named.name, named.catalog, *expired, f"catalog.token={token}").stderr
        assert logged.count("<hidden>") >= 2
        assert not any(secret in logged for secret in [token, "another-token", "session-", S3_KEYS["secretKey"]])

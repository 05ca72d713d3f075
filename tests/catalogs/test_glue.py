"""Tables in AWS Glue, as moto serves it together with S3."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from deltalake import DeltaTable
from lake import UPSERT, Table, ddlake, from_json, refusal
from servers import aws_client, aws_options, moto_server


@pytest.fixture(scope="module")
def port(tmp_path_factory: pytest.TempPathFactory) -> Iterator[int]:
    with moto_server(tmp_path_factory.mktemp("moto")) as port:
        glue = aws_client("glue", port)
        glue.create_database(DatabaseInput={"Name": "sales", "LocationUri": "s3://lake/sales/"})
        glue.create_database(DatabaseInput={"Name": "bare"})
        yield port


def options(port: int) -> list[str]:
    store = aws_options(port)
    return [
        "catalog=glue",
        f"catalog.aws_endpoint={store['aws_endpoint']}",
        *(f"storage.{k}={v}" for k, v in store.items()),
    ]


def entry(port: int, name: str) -> Any:
    return aws_client("glue", port).get_table(DatabaseName="sales", Name=name)["Table"]


def test_a_new_table_is_registered_as_athena_needs_it(port: int, tmp_path: Path) -> None:
    files = Table(tmp_path / "table")
    files.put("id,Day,v 1,7,a")
    load = ["load", str(files.inbox), "--table", "sales.Orders", UPSERT, "partition_columns=day", *options(port)]
    ddlake(*load)
    found = entry(port, "orders")
    assert (found["TableType"], found["Parameters"]["table_type"]) == ("EXTERNAL_TABLE", "DELTA")
    storage = found["StorageDescriptor"]
    assert storage["Location"] == storage["SerdeInfo"]["Parameters"]["path"] == "s3://lake/sales/orders"
    assert found["PartitionKeys"] == [{"Name": "day", "Type": "bigint"}]

    files.put("id,Day,v,price 2,7,b,1.5")
    ddlake(*load, "schema_evolution=true")
    columns = entry(port, "orders")["StorageDescriptor"]["Columns"]
    assert [(own["Name"], own["Type"]) for own in columns] == [("id", "bigint"), ("v", "string"), ("price", "double")]
    ddlake("optimize", "sales.orders", *options(port))
    assert DeltaTable(storage["Location"], storage_options=aws_options(port)).count() == 2

    aws_client("glue", port).delete_table(DatabaseName="sales", Name="orders")
    assert "after a DROP" in refusal(*load)
    assert "after a DROP" in refusal("read", "sales.orders", *options(port))
    ddlake("load", files.inbox, "--table", storage["Location"], "table_name=sales.orders", UPSERT, *options(port))
    ddlake("verify", "sales.orders", *options(port))


def test_sparks_entry_is_found_and_left_as_it_is(port: int, tmp_path: Path) -> None:
    files = Table(tmp_path / "table")
    files.put("id 1")
    ddlake("load", files.inbox, "--table", "s3://lake/of-spark", *options(port))
    storage = {
        "Columns": [{"Name": "col", "Type": "array<string>"}],
        "Location": "s3://lake/sales/events-__PLACEHOLDER__",
        "SerdeInfo": {"Parameters": {"path": "s3a://lake/of-spark"}},
    }
    table = {"Name": "events", "StorageDescriptor": storage, "Parameters": {"spark.sql.sources.provider": "delta"}}
    aws_client("glue", port).create_table(DatabaseName="sales", TableInput=table)
    files.put("id 2")
    ddlake("load", files.inbox, "--table", "sales.events", *options(port))
    read = ddlake("read", "sales.events", "--format", "jsonl", *options(port))
    assert from_json(read.stdout.splitlines()) == [(1,), (2,)]
    assert entry(port, "events")["StorageDescriptor"]["Columns"] == storage["Columns"]


def test_what_is_no_delta_table_or_has_no_place_is_refused(port: int, tmp_path: Path) -> None:
    files = Table(tmp_path / "table")
    files.put("id 1")
    table = {"Name": "plain", "StorageDescriptor": {"Location": "s3://lake/plain"}}
    aws_client("glue", port).create_table(DatabaseName="sales", TableInput=table)
    for name, cause in [("sales.plain", "other than a Delta"), ("bare.t", "`table_path`"), ("nowhere.t", "database")]:
        assert cause in refusal("load", files.inbox, "--table", name, *options(port))

"""Reads and changes tables that Spark made, and compares their rows with those that Spark's `to_json` gave."""

import base64
import datetime
import json
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from golden import load, run


def parsed(value: object, kind: pa.DataType) -> object:
    """A value of Spark's JSON, as `to_pylist` would give it."""
    if value is None:
        return None
    if pa.types.is_struct(kind) and isinstance(value, dict):
        return {field.name: parsed(value[field.name], field.type) for field in kind}
    if pa.types.is_map(kind) and isinstance(value, dict):
        return list(value.items())
    if pa.types.is_timestamp(kind):
        return datetime.datetime.fromisoformat(str(value))
    if pa.types.is_date(kind):
        return datetime.date.fromisoformat(str(value))
    if pa.types.is_binary(kind):
        return base64.b64decode(str(value))
    if pa.types.is_floating(kind):
        return float(str(value))
    return value


def read(ddlake: str, table: Path, *flags: str) -> pa.Table:
    run(ddlake, "read", table, "--output", table.with_name("rows.parquet"), *flags)
    return pq.read_table(table.with_name("rows.parquet")).sort_by("id")


def assert_holds(rows: pa.Table, expected: list[dict[str, object]], name: str) -> None:
    wanted = pa.Table.from_pylist([parsed(row, pa.struct(rows.schema)) for row in expected], rows.schema)
    # As texts, since NaN differs from itself.
    if repr(rows.to_pylist()) != repr(wanted.to_pylist()):
        raise AssertionError(f"{name}: {rows.to_pylist()} is not {wanted.to_pylist()}")


def check(ddlake: str, table: Path) -> None:
    expected = json.loads(table.with_suffix(".json").read_text(), parse_float=Decimal)
    rows = read(ddlake, table)
    # Arrow has a variant as its bytes, so these are compared as JSON.
    if table.name == "variant":
        load(ddlake, table, rows.slice(0, 1), "merge_keys=id")
        run(ddlake, "optimize", table)
        run(ddlake, "read", table, "--output", table.with_name("rows.jsonl"))
        found = map(json.loads, table.with_name("rows.jsonl").read_text().splitlines())
        assert sorted(found, key=lambda row: row["id"]) == expected
        return
    assert_holds(rows, expected, table.name)
    first = rows.slice(0, 1).drop_columns(["g"] if table.name == "identity" else [])
    load(ddlake, table, first, "merge_keys=id", "checkpoint_interval=1")
    for command in ["optimize", "verify"]:
        run(ddlake, command, table)
    assert_holds(read(ddlake, table), expected, table.name)


def check_all(ddlake: str, folder: str) -> int:
    """Gives the number of tables."""
    tables = sorted(rows.with_suffix("") for rows in Path(folder).glob("*.json"))
    for table in tables:
        check(ddlake, table)
    return len(tables)

"""Reads and changes tables that Spark made, and compares their rows with those that Spark's `to_json` gave."""

import base64
import datetime
import json
import subprocess
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from golden import load, run

# The tables that a writer refuses, and the feature that it names.
UNWRITABLE = {
    "check_constraint": "checkConstraints",
    "generated": "generatedColumns",
    "identity": "identityColumns",
    "variant": "variant",
}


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


def assert_refused(word: str, *command: object) -> None:
    ran = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if ran.returncode == 0 or word not in ran.stderr:
        raise AssertionError(f"{command} should be refused for {word}: {ran.stderr}")


def check(ddlake: str, table: Path) -> None:
    expected = json.loads(table.with_suffix(".json").read_text(), parse_float=Decimal)
    if table.name == "variant":
        assert_refused("variant", ddlake, "load", table, "--table", table.with_name("copy"))
    rows = read(ddlake, table, *(["--columns", "id,v,n"] if table.name == "variant" else []))
    assert_holds(rows, expected, table.name)
    if table.name in UNWRITABLE:
        pq.write_table(rows, table.with_name("input.parquet"))
        assert_refused(UNWRITABLE[table.name], ddlake, "load", table.with_name("input.parquet"), "--table", table)
        return
    load(ddlake, table, rows.slice(0, 1), "merge_keys=id", "checkpoint_interval=1")
    for command in ["optimize", "verify"]:
        run(ddlake, command, table)
    assert_holds(read(ddlake, table), expected, table.name)


def check_all(ddlake: str, folder: str) -> int:
    """Gives the number of tables."""
    tables = sorted(rows.with_suffix("") for rows in Path(folder).glob("*.json"))
    for table in tables:
        check(ddlake, table)
    return len(tables)

"""The peers, and the digest by which tables are checked.

usage: peers.py FUNCTION ARGUMENTS, where the arguments are a JSON array

A folder holds the inputs, and gets the peer's table. Every clock starts with the rows in memory and the table open.
"""

import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import polars
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import ColumnProperties, DeltaTable, WriterProperties, write_deltalake
from readers import duck

# Dictionaries only where values repeat, as the sink chooses by itself. That is faster than the default.
TUNED = WriterProperties(
    compression="SNAPPY",
    column_properties={
        name: ColumnProperties(dictionary_enabled=False) for name in ("id", "customer", "cents", "note")
    },
)

TPCH = {
    "customer": ["c_custkey", "c_mktsegment"],
    "orders": ["o_orderkey", "o_custkey", "o_orderdate", "o_shippriority"],
    "lineitem": ["l_orderkey", "l_extendedprice", "l_discount", "l_shipdate"],
}
QUERY_3 = """
SELECT l_orderkey, sum(l_extendedprice * (100 - l_discount))::BIGINT AS revenue, o_orderdate, o_shippriority
FROM customer, orders, lineitem
WHERE c_mktsegment = 'BUILDING' AND c_custkey = o_custkey AND l_orderkey = o_orderkey
  AND o_orderdate < 9204 AND l_shipdate > 9204
GROUP BY l_orderkey, o_orderdate, o_shippriority"""


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(table: Path, epochs: Iterable[Callable[[], object]]) -> object:
    before = size(table)
    seconds = [timed(epoch) for epoch in epochs]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"seconds": seconds, "total_seconds": sum(seconds), "bytes": size(table) - before, "peak_memory": peak}


def updates(folder: str) -> list[pa.Table]:
    rows = pq.read_table(f"{folder}/updates.parquet")
    return [rows.filter(pc.field("rev") == epoch + 1) for epoch in range(pc.max(rows["rev"]).as_py())]


def merge(folder: str, shape: str) -> object:
    path, first = Path(folder, "table"), pq.ParquetFile(f"{folder}/first.parquet").read()
    partitions = ["day"] if shape == "Partitioned" else None
    properties = {"delta.enableChangeDataFeed": "true"} if shape == "ChangeFeed" else None
    write_deltalake(path, first, partition_by=partitions, configuration=properties, writer_properties=TUNED)
    del first
    table = DeltaTable(path)

    def epoch(rows: pa.Table) -> None:
        # Unstreamed, MERGE may use the source's statistics to skip files.
        merger = table.merge(rows, "t.id = s.id", "s", "t", writer_properties=TUNED, streamed_exec=False)
        merger.when_matched_update_all().when_not_matched_insert_all().execute()

    return measure(path, [partial(epoch, rows) for rows in updates(folder)])


def append_all(folder: str) -> object:
    path, rows = Path(folder, "table"), pq.read_table(f"{folder}/first.parquet")
    return measure(path, [lambda: write_deltalake(path, rows, writer_properties=TUNED)])


def append_each(folder: str) -> object:
    path, epochs = Path(folder, "table"), updates(folder)
    table = DeltaTable.create(path, epochs[0].schema)
    return measure(path, [partial(write_deltalake, table, rows, mode="append") for rows in epochs])


def query_3(folder: str) -> object:
    """Ten epochs, whose changes are applied off the clock. Then checks the dataflow's table against the last epoch."""
    db, path = duck(), Path(folder, "recomputed")

    def load(epoch: int) -> None:
        for name, columns in TPCH.items():
            named = ", ".join(f'"1"."{nth}" AS {column}' for nth, column in enumerate(columns))
            rows = f'SELECT {named} FROM read_parquet($1) WHERE "0" <= $2 AND "2" ='
            query = f"CREATE OR REPLACE TABLE {name} AS FROM ({rows} 1 EXCEPT ALL {rows} -1) ORDER BY 1"
            db.execute(query, [f"{folder}/{name}.parquet", epoch])

    def differs(table: Path) -> bool:
        return sorted(db.execute("FROM delta_scan(?)", [str(table)]).fetchall()) != sorted(db.sql(QUERY_3).fetchall())

    def epochs() -> Iterable[Callable[[], object]]:
        for epoch in range(1, 11):
            load(epoch)
            yield lambda: write_deltalake(table, db.execute(QUERY_3).to_arrow_table(), mode="overwrite")

    load(0)
    write_deltalake(path, db.execute(QUERY_3).to_arrow_table())
    table = DeltaTable(path)
    measured = measure(path, epochs())
    is_wrong = differs(path)
    load(1 << 30)
    if is_wrong or differs(Path(folder, "table")):
        sys.exit("a table is not the query's answer")
    return measured


def sum_by_customer(query: str, files: str, table: str) -> object:
    """The seconds of a query over files and of writing its result, once DuckDB has started."""
    db, sums = duck(), f"SELECT customer, cents::BIGINT AS cents FROM ({query.replace('events', repr(files))})"
    return timed(lambda: write_deltalake(table, db.sql(sums).to_arrow_table()))


def sums_digest(table: str) -> object:
    return duck().execute("SELECT sum((customer + 1) * cents)::VARCHAR FROM delta_scan(?)", [table]).fetchall()[0][0]


def readers(table: str, fresh: str) -> object:
    """Each reader's seconds on two tables."""
    db = duck()
    scans: dict[str, Callable[[str], object]] = {
        "DuckDB, all columns": lambda path: db.execute("SELECT max(COLUMNS(*)) FROM delta_scan(?)", [path]).fetchall(),
        "DuckDB, one column": lambda path: db.execute("SELECT sum(cents) FROM delta_scan(?)", [path]).fetchall(),
        "Polars, all columns": lambda path: polars.scan_delta(path).max().collect(),
        "Polars, one column": lambda path: polars.scan_delta(path).select(polars.sum("cents")).collect(),
        "`deltalake`, all columns": lambda path: DeltaTable(path).scan().read_all(),
    }
    return [
        [name, *(statistics.median(timed(partial(scan, path)) for _ in range(5)) for path in (table, fresh))]
        for name, scan in scans.items()
    ]


def digest(table: str, storage: dict[str, str]) -> object:
    """The count of a table's rows, and the sum of what `mix` in workload.rs makes of each."""
    db = duck()
    if storage:
        db.register("found", pa.table(DeltaTable(table, storage_options=storage).scan().read_all()))
    elif Path(table, "_delta_log").exists():
        db.table_function("delta_scan", [table]).create_view("found")
    else:
        db.read_parquet(f"{table}/*.parquet").create_view("found")
    note = " + ".join(f"('0x' || substr(note, {first}, 8))::BIGINT" for first in (1, 9, 17, 25))
    mix = f"(id + 1) * ({note} + customer + cents + day + rev + length(status)) % 1000000007"
    return db.sql(f"SELECT count(*), sum({mix}) FROM found").fetchone()


def narrow_digest(table: str) -> object:
    return duck().execute("SELECT count(*), sum(id), sum(id * rev) FROM delta_scan(?)", [table]).fetchone()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))), flush=True)
    # The threads of `deltalake` can abort the interpreter as it shuts down.
    os._exit(0)

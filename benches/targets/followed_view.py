"""Appends small batches to a table of events, and prints the seconds until a view that follows it has each.

usage: followed_view.py FOLDER FOLLOWER, where the follower is `spark` or the path of `ddlake`
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from deltalake import write_deltalake
from spark_merge import session

EPOCH_EVENTS = 1000
EPOCHS = 40
# Spark needs this many epochs to reach its full speed.
WARM_UP = 20


@contextmanager
def ddlake(program: str, events: Path) -> Iterator[None]:
    command = [program, "sql", "view.sql", f"--input=events={events}", "--follow"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as running:
        try:
            yield
        finally:
            running.terminate()


@contextmanager
def structured_streaming(events: Path, table: Path) -> Iterator[None]:
    spark = session()
    spark.sql(f"CREATE TABLE delta.`{table}` (customer long, cents long) USING delta")

    def merge(changed: Any, _: int) -> None:
        # MERGE reads its source twice, which would compute the aggregate twice.
        changed.persist().createOrReplaceTempView("changed")
        changed.sparkSession.sql(f"""MERGE INTO delta.`{table}` t USING changed s ON t.customer = s.customer
            WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *""")
        changed.unpersist()

    sums = spark.readStream.format("delta").load(str(events)).groupBy("customer").sum("cents").toDF("customer", "cents")
    query = sums.writeStream.outputMode("update").option("checkpointLocation", "checkpoint").foreachBatch(merge).start()
    try:
        yield
    finally:
        query.processAllAvailable()
        query.stop()
        spark.stop()


def commit_file(table: Path, version: int) -> Path:
    return table / "_delta_log" / f"{version:020}.json"


def changes(table: Path) -> Iterator[float]:
    """The times at which commits that change rows are seen."""
    for version in range(1, sys.maxsize):
        while not commit_file(table, version).exists():
            time.sleep(0.001)
        seen = time.time()
        if '"dataChange":true' in commit_file(table, version).read_text():
            yield seen


def main(folder: str, follower: str) -> None:
    os.chdir(folder)
    events, table, rows = Path(folder, "source"), Path(folder, "table"), pq.read_table("events")
    first = rows.num_rows - EPOCHS * EPOCH_EVENTS
    write_deltalake(events, rows.slice(0, first))
    seconds, seen = [], changes(table)
    with structured_streaming(events, table) if follower == "spark" else ddlake(follower, events):
        next(seen)
        for epoch in range(EPOCHS):
            # Each epoch finds the follower idle, and at another point of its polling.
            time.sleep(0.5 + epoch / 1000)
            write_deltalake(events, rows.slice(first + epoch * EPOCH_EVENTS, EPOCH_EVENTS), mode="append")
            seconds.append(next(seen) - commit_file(events, epoch + 1).stat().st_ctime)
    print(json.dumps(seconds[WARM_UP:]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # The threads of `deltalake` can abort the interpreter as it shuts down.
    os._exit(0)

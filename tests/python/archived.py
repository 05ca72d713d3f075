"""Keeps views over files that are deleted once they are read, through kills, and compares each with DuckDB's answer.

`customer` is a Delta table that changes. Every other input is a folder that gains Parquet files.
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
from deltalake import write_deltalake
from views import QUERIES, SIZES, change, differences, rows, script

ROUNDS = 4


def check(ddlake: str, lake: Path, seed: int) -> None:
    rng, folders = random.Random(seed), [table for table in SIZES if table != "customer"]
    write_deltalake(lake / "customer", rows(rng, "customer", list(range(SIZES["customer"]))))
    inputs = [f"--input=customer={lake}/customer", *(f"--input={table}={lake}/in/{table}" for table in folders)]
    command = [ddlake, "sql", str(script(lake)), *inputs]
    for nth in range(ROUNDS):
        for table in folders if nth == 0 else rng.sample(folders, 3):
            added = rows(rng, table, list(range(SIZES[table]))[nth::ROUNDS] or [0])
            (lake / "in" / table).mkdir(parents=True, exist_ok=True)
            pq.write_table(added, lake / "in" / table / f"{nth}.parquet")
            write_deltalake(lake / table, added, mode="append")
        change(rng, lake, "customer")
        for flags in ([], ["--follow", "--settle=0s"]):
            with subprocess.Popen([*command, *flags, f"--workers={rng.randint(1, 3)}"]) as running:
                time.sleep(rng.uniform(0, 3))
                running.kill()
        # A file of random rows may well repeat an earlier one.
        run = [*command, "--on-duplicate=load", f"--workers={rng.randint(1, 3)}"]
        said = subprocess.run(run, stderr=subprocess.PIPE, text=True, check=False)
        wrong, filled = differences(lake)
        if said.returncode or "read again" in said.stderr or wrong:
            raise AssertionError("\n\n".join([said.stderr, *wrong]))
        for file in list(lake.glob("in/*/*")):
            file.unlink()
    if len(filled) < len(QUERIES) * 2 // 3:
        raise AssertionError(f"only these views have a row: {filled}")


if __name__ == "__main__":
    check(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
    # Some readers' threads abort the interpreter as it shuts down.
    os._exit(0)

"""Prints the seconds of Spark's MERGE, with deletion vectors, for each epoch of a folder's updates.

usage: spark_merge.py FOLDER SHAPE
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

SETTINGS = {
    "spark.master": "local[2]",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.memory": "6g",
    "spark.ui.enabled": "false",
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.databricks.delta.properties.defaults.enableDeletionVectors": "true",
    # The defaults would make hundreds of tasks for two cores.
    "spark.sql.shuffle.partitions": "2",
    "spark.databricks.delta.snapshotPartitions": "2",
}


def session() -> Any:
    installation = os.environ.get("DDLAKE_SPARK_4") or sys.exit("Spark is not installed; install Java 17 and Maven")
    sys.path.insert(0, installation)
    os.environ.update(SPARK_HOME=f"{installation}/pyspark", SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    # It lies in a folder of its own, where the type checker does not look.
    return importlib.import_module("pyspark.sql").SparkSession.builder.config(map=SETTINGS).getOrCreate()


def main(folder: str, shape: str) -> None:
    os.chdir(folder)
    spark = session()
    table = Path(folder, "table")
    features = "CLUSTER BY (id) TBLPROPERTIES ('delta.enableRowTracking' = true)" if shape == "Tracked" else ""
    spark.read.parquet("first.parquet").createTempView("first")
    spark.sql(f"CREATE TABLE delta.`{table}` USING delta {features} AS SELECT * FROM first")
    if shape == "Tracked":
        spark.sql(f"ALTER TABLE delta.`{table}` ADD CONSTRAINT paid CHECK (cents >= 0)")
    updates, seconds = spark.read.parquet("updates.parquet"), []
    for epoch in range(1, updates.selectExpr("max(rev)").first()[0] + 1):
        updates.where(f"rev = {epoch}").localCheckpoint().createOrReplaceTempView("updates")
        began = time.perf_counter()
        spark.sql(f"""MERGE INTO delta.`{table}` t USING updates s ON t.id = s.id
            WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *""")
        seconds.append(time.perf_counter() - began)
    spark.stop()
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])

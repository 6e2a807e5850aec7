"""Writes DataFrames on two executor processes, and records what happened for the tests."""

import json
import os
import sys
import time
from pathlib import Path

from pyspark import TaskContext
from pyspark.sql import SparkSession

from tile_assets import TileAssetsError, tfrecord
from tile_assets._src.cli.main import main

MASTER = "local-cluster[2,1,1024]"
SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    # Far less than the rows take, so they cannot pass through the driver.
    "spark.driver.maxResultSize": "1m",
    "spark.ui.showConsoleProgress": "false",
}
COLUMNS = [
    "id",
    "if(id = 7, null, id / 3) label",
    "if(id = 8, null, float(id)) single",
    "concat('né ', id) `a.name`",
    "id % 2 = 0 even",
    "unhex('ff00') raw",
    "array_repeat(array(int(id), 1), int(id % 3 + 1)) edges",
    "array_repeat('w', int(id % 2)) words",
    "array_repeat(float(id), 2000) wide",
]
BAD_COLUMNS = {
    "null": "if(id = 3, null, id) x",
    "ragged": "if(id = 3, array(array(1), array(1, 2)), array(array(1))) x",
    "struct": "struct(id) x",
}


def drive(root, tables):
    def fail_once(rows):
        """Partition 1 dies in its first attempt, after it has written shards."""
        task = TaskContext.get()
        for index, row in enumerate(rows):
            if (task.partitionId(), task.attemptNumber(), index) == (1, 0, 95):
                while len(list(root.glob("retried/.*/*.part"))) < 9:  # The others make eight.
                    time.sleep(0.05)
                (root / "failed").touch()
                os._exit(1)
            yield row

    spark = SparkSession.builder.master(MASTER).config(map=SETTINGS).getOrCreate()
    frame = spark.range(0, 300, 1, 3).selectExpr(*COLUMNS)
    options = {"examples_per_file": 30, "float64": "keep"}
    tfrecord.write(frame, root / "plain", **options)
    unlucky = spark.createDataFrame(frame.rdd.mapPartitions(fail_once), frame.schema)
    tfrecord.write(unlucky, root / "retried", **options)
    tfrecord.write(frame.where("id % 1000 > 500"), root / "empty")

    errors = {}
    for name, column in BAD_COLUMNS.items():
        try:
            tfrecord.write(spark.range(0, 4, 1, 2).selectExpr(column), root / "bad")
        except TileAssetsError as error:
            errors[name] = str(error)
    (root / "errors.json").write_text(json.dumps(errors))

    for records in ("rows", "graphs"):
        main(
            [
                *("export", "--out", tables, "--to", str(root / records), "--records", records),
                *sys.argv[3:],
                *("--engine", "spark", "--master", MASTER),
                *(f"--spark-conf={key}={value}" for key, value in SETTINGS.items()),
            ],
            standalone_mode=False,
        )
    spark.stop()


if __name__ == "__main__":
    drive(Path(sys.argv[1]), sys.argv[2])

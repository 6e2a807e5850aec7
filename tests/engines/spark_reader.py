"""Reads tables with Spark alone, and prints a line for each that matches what Polars reads."""

import sys
from pathlib import Path

import polars as pl
from pyspark.sql import SparkSession

TYPES = {
    "String": "string",
    "Int32": "int",
    "Int64": "bigint",
    "Float32": "float",
    "Float64": "double",
    "Boolean": "boolean",
    "Binary": "binary",
    "List(Int32)": "array<int>",
}
COMPARED = (0, 1, -2, -1)

spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
out = Path(sys.argv[1])
for folder in (*out.glob("tile_xla/*"), *out.glob("layout_xla_random/*")):
    frame, expected = spark.read.parquet(str(folder)), pl.read_parquet(folder)
    assert frame.dtypes == [(name, TYPES[str(dtype)]) for name, dtype in expected.schema.items()]
    rows = frame.where("split = 'train'").select([frame.columns[at] for at in COMPARED]).collect()
    wanted = [tuple(row[at] for at in COMPARED) for row in expected.filter(split="train").rows()]
    assert sorted(map(repr, map(tuple, rows))) == sorted(map(repr, wanted))
    print("read")

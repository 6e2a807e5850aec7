"""Real Spark with two executor processes."""

import json
import os
import time

import numpy as np
import pytest

from tests.invoking import invoke
from tests.tfrecord.compare import contents, plainly
from tile_assets import TileAssetsError, tfrecord

pytestmark = pytest.mark.slow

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
OPTIONS = {"examples_per_file": 30, "float64": "keep"}
EXPORT = [
    *("--collection", "tile_xla", "--collection", "layout_nlp_random", "--split", "valid"),
    *("--examples-per-file", "400", "--compression", "gzip"),
]


@pytest.fixture(scope="module")
def frame(spark):
    return spark.range(0, 300, 1, 3).selectExpr(*COLUMNS)


@pytest.fixture(scope="module")
def plain(frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    tfrecord.write(frame, folder, **OPTIONS)
    return folder


def test_executors_write_a_dataframe_and_its_counts(plain):
    expected = [
        {
            "id": i,
            "label": None if i == 7 else i / 3,
            "single": None if i == 8 else i,
            "a.name": f"né {i}",
            "even": i % 2 == 0,
            "raw": b"\xff\x00",
            "edges": [[i, 1]] * (i % 3 + 1),
            "words": ["w"] * (i % 2),
            "wide": np.full(2000, i),
        }
        for i in range(300)
    ]
    assert plainly(tfrecord.read(plain)) == plainly(expected)
    description = json.loads((plain / "train_feature_desc.json").read_text())
    assert [shard["records"] for shard in description["shards"]] == [30, 30, 30, 10] * 3
    features = tfrecord.describe(plain)
    assert (features["edges"].shape, features["wide"].shape) == ((None, 2), (2000,))
    assert (features["single"].type, features["label"].type) == ("float32", "float64")
    assert "NaN" in features["single"].note


def test_a_task_that_dies_and_is_retried_changes_nothing(spark, frame, plain, tmp_path):
    from pyspark import TaskContext

    def fail_once(rows):
        """Partition 1 dies in its first attempt, after it has written shards."""
        task = TaskContext.get()
        for index, row in enumerate(rows):
            if (task.partitionId(), task.attemptNumber(), index) == (1, 0, 95):
                while len(list(tmp_path.glob("retried/.*/*.part"))) < 9:  # The others make eight.
                    time.sleep(0.05)
                (tmp_path / "failed").touch()
                os._exit(1)
            yield row

    unlucky = spark.createDataFrame(frame.rdd.mapPartitions(fail_once), frame.schema)
    tfrecord.write(unlucky, tmp_path / "retried", **OPTIONS)
    assert (tmp_path / "failed").exists()
    assert contents(tmp_path / "retried") == contents(plain)


def test_an_empty_dataframe_gives_no_shards(frame, tmp_path):
    tfrecord.write(frame.where("id % 1000 > 500"), tmp_path)
    assert list(contents(tmp_path)) == ["train_feature_desc.json"]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("if(id = 3, null, id)", "In record 1 of partition 1, the feature 'x' is or holds a null"),
        (
            "if(id = 3, array(array(1), array(1, 2)), array(array(1)))",
            "In record 1 of partition 1, the feature 'x' is ragged",
        ),
        ("struct(id)", "The column 'x' is struct<id:bigint>"),
    ],
)
def test_bad_rows_and_columns_are_named_without_a_java_trace(spark, tmp_path, column, message):
    with pytest.raises(TileAssetsError, match=f"^{message}"):
        tfrecord.write(spark.range(0, 4, 1, 2).selectExpr(f"{column} x"), tmp_path)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("records", ["rows", "graphs"])
def test_both_engines_export_the_same_files(spark, sample_out, tmp_path, records):
    def export(to, *flags):
        options = ["--out", sample_out, "--to", tmp_path / to, "--records", records]
        return invoke("export", *options, *EXPORT, *flags)

    export("local")
    export("spark", "--engine", "spark")
    assert contents(tmp_path / "spark") == contents(tmp_path / "local")
    assert export("spark").count("already current") == 2

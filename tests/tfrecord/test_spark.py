"""Real Spark with two executor processes. The driver is `spark_driver.py`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests import needs
from tests.tfrecord.compare import contents, plainly
from tile_assets import tfrecord

pytestmark = pytest.mark.slow

needs.extra("pyspark")
needs.program("java")

EXPORT = [
    *("--collection", "tile_xla", "--collection", "layout_nlp_random", "--split", "valid"),
    *("--examples-per-file", "400", "--compression", "gzip"),
]


@pytest.fixture(scope="module")
def written(sample_out, tmp_path_factory):
    root = tmp_path_factory.mktemp("spark")
    driver = needs.ROOT / "tests" / "tfrecord" / "spark_driver.py"
    environment = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    subprocess.run(
        [sys.executable, driver, root, sample_out, *EXPORT],
        env=os.environ | environment,
        cwd=root,
        check=True,
        timeout=400,
    )
    return root


def test_executors_write_a_dataframe_and_its_counts(written):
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
    assert plainly(tfrecord.read(written / "plain")) == plainly(expected)
    description = json.loads((written / "plain" / "train_feature_desc.json").read_text())
    assert [shard["records"] for shard in description["shards"]] == [30, 30, 30, 10] * 3
    features = tfrecord.describe(written / "plain")
    assert (features["edges"].shape, features["wide"].shape) == ((None, 2), (2000,))
    assert (features["single"].type, features["label"].type) == ("float32", "float64")
    assert "NaN" in features["single"].note


def test_a_task_that_dies_and_is_retried_changes_nothing(written):
    assert (written / "failed").exists()
    assert contents(written / "retried") == contents(written / "plain")


def test_an_empty_dataframe_gives_no_shards(written):
    assert list(contents(written / "empty")) == ["train_feature_desc.json"]


def test_bad_rows_and_columns_are_named_without_a_java_trace(written):
    errors = json.loads((written / "errors.json").read_text())
    assert errors["null"].startswith(
        "In record 1 of partition 1, the feature 'x' is or holds a null"
    )
    assert errors["ragged"].startswith("In record 1 of partition 1, the feature 'x' is ragged")
    assert errors["struct"].startswith("The column 'x' is struct<id:bigint>")
    assert contents(written / "bad") == {}


@pytest.mark.parametrize("records", ["rows", "graphs"])
def test_both_engines_export_the_same_files(written, sample_out, tmp_path, records):
    def export_locally(to):
        options = ["--out", sample_out, "--to", to, "--records", records, *EXPORT]
        command = [sys.executable, "-m", "tile_assets", "export", *options]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    export_locally(tmp_path)
    assert contents(written / records) == contents(tmp_path)
    assert export_locally(written / records).count("already current") == 2

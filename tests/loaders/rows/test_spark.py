"""Real PySpark, in a process of its own so that the driver's memory can be set."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests import needs
from tests.loaders.rows.writing import joined
from tile_assets import TileAssetsError
from tile_assets.spark import CachedFrame, to_batches

pytestmark = pytest.mark.slow

needs.extra("pyspark")
needs.program("java")

DRIVER = """
import os, pathlib, pickle, sys
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
from pyspark.ml.functions import array_to_vector
from pyspark.sql import SparkSession
from pyspark.sql.functions import expr
from tile_assets import TileAssetsError
from tile_assets.spark import to_batches

settings = {
    "spark.driver.memory": "480m",
    "spark.driver.maxResultSize": "1m",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.sql.shuffle.partitions": "3",
}
spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
cache = pathlib.Path(sys.argv[1])
clips = spark.range(0, 50, 1, 4).selectExpr(
    "id",
    "transform(sequence(0, 3), i -> transform(sequence(0, 29), "
    "j -> float(id * 120 + i * 30 + j))) clip",
    "id % 7 `graph.id`",
)
large = spark.range(0, 80_000, 1, 4).selectExpr("id", "array_repeat(id, 1000) wide")
vectors = spark.range(3).select(array_to_vector(expr("array(double(id), 0.5d)")).alias("v"))
found = {
    "heap": spark._jvm.Runtime.getRuntime().maxMemory(),
    "clips": to_batches(clips, cache, batch_size=8, shape={"clip": (4, 2, 5, 3)}),
    "groups": to_batches(clips, cache, columns=["id"], group_by="graph.id", batch_size=16),
    "large": to_batches(large, cache, memory="100MB"),
    "empty": to_batches(clips.where("id < 0"), cache),
    "vectors": to_batches(vectors, cache, shuffle=False),
    "fields": to_batches(
        clips.selectExpr("struct(id, id % 7 as g) s"), cache, columns=["s.id"], group_by="s.g"
    ),
    "errors": [],
}
for options in ({"columns": ["clips"]}, {"batchsize": 1}):
    try:
        to_batches(clips, cache / "failed", **options)
    except TileAssetsError as error:
        found["errors"].append(str(error))
try:
    to_batches(clips.selectExpr("assert_true(id < 49) is null ok"), cache / "failed")
except Exception as error:
    found["errors"].append(str(error))
spark.stop()
pathlib.Path("found.pickle").write_bytes(pickle.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spark")
    command = [sys.executable, "-c", DRIVER, folder / "cache [1] 100%"]
    subprocess.run(command, cwd=folder, check=True, timeout=600)
    return pickle.loads((folder / "found.pickle").read_bytes())


def test_an_array_of_arrays_becomes_5d_on_each_rank(found):
    ranks = [list(found["clips"].open(rank=rank, world_size=3)) for rank in range(3)]
    batches = [batch for rank in ranks for batch in rank]
    order = joined(batches, "id")
    expected = np.arange(50 * 120, dtype=np.float32).reshape(50, 4, 2, 5, 3)
    assert [len(rank) for rank in ranks] == [3, 3, 3]
    assert sorted(order) == list(range(50))
    np.testing.assert_array_equal(joined(batches, "clip"), expected[order], strict=True)


def test_a_frame_larger_than_the_driver_arrives_whole_through_a_small_handle(found):
    assert len(pickle.dumps(found["large"])) < 1000
    seen, size = [], 0
    for batch in found["large"].open():
        assert (batch["wide"] == batch["id"][:, None]).all()
        seen += batch["id"].tolist()
        size += batch["wide"].nbytes
    assert sorted(seen) == list(range(80_000))
    assert size > found["heap"]


def test_scattered_groups_are_brought_together(found):
    graphs = [graph for batch in found["groups"].open() for graph in set(batch["id"] % 7)]
    assert sorted(graphs) == list(range(7))


def test_vectors_and_empty_frames_work(found):
    assert joined(found["vectors"].open(), "v").tolist() == [[0, 0.5], [1, 0.5], [2, 0.5]]
    assert (found["empty"].rows, list(found["empty"].open())) == (0, [])


def test_a_failure_is_explained_and_leaves_nothing(found):
    column, option, job = found["errors"]
    assert "Did you mean clip?" in column
    assert "Did you mean batch_size?" in option
    assert "is not true" in job
    assert not list((found["clips"].path.parent / "failed").iterdir())


def test_deleting_removes_only_its_own_folder(tmp_path):
    (folder := tmp_path / f"batches-{'0' * 32}").mkdir()
    (other := tmp_path / "mine.txt").touch()
    with CachedFrame(folder, 0, {}) as cached:
        pass
    cached.delete()
    with pytest.raises(TileAssetsError, match="not written by to_batches"):
        CachedFrame(tmp_path, 0, {}).delete()
    assert list(tmp_path.iterdir()) == [other]
    with pytest.raises(TileAssetsError, match="it was deleted"):
        cached.open()


def test_only_a_spark_frame_is_taken(tmp_path):
    with pytest.raises(TileAssetsError, match="needs a Spark DataFrame"):
        to_batches({"a": [1]}, tmp_path)


def test_a_structs_fields_go_by_the_names_that_batches_gives_them(found):
    (batch,) = found["fields"].open()
    assert (sorted(batch["s.id"]), len(batch["group_sizes"])) == (list(range(50)), 7)

"""From a real Spark frame to batches."""

import pickle
from datetime import date, datetime

import numpy as np
import pytest

from tests.loaders.rows.writing import joined
from tile_assets import Batches, TileAssetsError
from tile_assets.spark import CachedFrame, to_batches

pytestmark = pytest.mark.slow


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache [1] 100%"


@pytest.fixture
def clips(spark):
    return spark.range(0, 50, 1, 4).selectExpr(
        "id",
        "transform(sequence(0, 3), i -> transform(sequence(0, 29), "
        "j -> float(id * 120 + i * 30 + j))) clip",
        "id % 7 `graph.id`",
    )


def test_an_array_of_arrays_becomes_5d_on_each_rank(clips, cache):
    cached = to_batches(clips, cache, batch_size=8, shape={"clip": (4, 2, 5, 3)})
    cached = pickle.loads(pickle.dumps(cached))
    ranks = [list(cached.open(rank=rank, world_size=3)) for rank in range(3)]
    batches = [batch for rank in ranks for batch in rank]
    order = joined(batches, "id")
    expected = np.arange(50 * 120, dtype=np.float32).reshape(50, 4, 2, 5, 3)
    assert [len(rank) for rank in ranks] == [3, 3, 3]
    assert sorted(order) == list(range(50))
    np.testing.assert_array_equal(joined(batches, "clip"), expected[order], strict=True)


def test_a_frame_larger_than_the_driver_arrives_whole_through_a_small_handle(spark, cache):
    large = spark.range(0, 80_000, 1, 4).selectExpr("id", "array_repeat(id, 1000) wide")
    cached = to_batches(large, cache, memory="100MB")
    assert len(pickle.dumps(cached)) < 1000
    seen, size = [], 0
    for batch in cached.open():
        assert (batch["wide"] == batch["id"][:, None]).all()
        seen += batch["id"].tolist()
        size += batch["wide"].nbytes
    assert sorted(seen) == list(range(80_000))
    assert size > spark._jvm.Runtime.getRuntime().maxMemory()


def test_scattered_groups_are_brought_together(clips, cache):
    cached = to_batches(clips, cache, columns=["id"], group_by="graph.id", batch_size=16)
    graphs = [graph for batch in cached.open() for graph in set(batch["id"] % 7)]
    assert sorted(graphs) == list(range(7))


def test_vectors_and_empty_frames_work(spark, clips, cache):
    from pyspark.ml.functions import array_to_vector

    arrays = spark.range(3).selectExpr("array(double(id), 0.5d) v")
    vectors = to_batches(arrays.select(array_to_vector(arrays.v).alias("v")), cache, shuffle=False)
    assert joined(vectors.open(), "v").tolist() == [[0, 0.5], [1, 0.5], [2, 0.5]]
    empty = to_batches(clips.where("id < 0"), cache)
    assert (empty.rows, list(empty.open())) == (0, [])


def test_a_failure_is_explained_and_leaves_nothing(clips, cache):
    with pytest.raises(TileAssetsError, match=r"Did you mean clip\?"):
        to_batches(clips, cache, columns=["clips"])
    with pytest.raises(TileAssetsError, match=r"Did you mean batch_size\?"):
        to_batches(clips, cache, batchsize=1)
    with pytest.raises(Exception, match="is not true"):
        to_batches(clips.selectExpr("assert_true(id < 49) is null ok"), cache)
    assert not list(cache.iterdir())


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


def test_a_structs_fields_go_by_the_names_that_batches_gives_them(clips, cache):
    structs = clips.selectExpr("struct(id, id % 7 as g) s")
    (batch,) = to_batches(structs, cache, columns=["s.id"], group_by="s.g").open()
    assert (sorted(batch["s.id"]), len(batch["group_sizes"])) == (list(range(50)), 7)


@pytest.mark.parametrize("mode", ["LEGACY", "CORRECTED"])
def test_early_dates_in_sparks_old_calendar_are_refused_and_all_others_are_right(
    spark, tmp_path, mode
):
    session = spark.newSession()
    session.conf.set("spark.sql.session.timeZone", "UTC")
    for kind in ("datetime", "int96"):
        session.conf.set(f"spark.sql.parquet.{kind}RebaseModeInWrite", mode)
    written = {
        "early_day": date(1000, 1, 1),
        "early_time": datetime(1000, 1, 1, 12),
        "day": date(1582, 10, 15),
        "time": datetime(1900, 1, 1),
    }
    literals = [
        f"{'timestamp' if 'time' in name else 'date'} '{value}' {name}"
        for name, value in written.items()
    ]
    session.range(1).selectExpr(*literals).write.parquet(str(path := tmp_path / "dates"))
    for name, value in written.items():
        if mode == "LEGACY" and name.startswith("early"):
            with pytest.raises(TileAssetsError, match=f"'{name}' of .* old calendar"):
                Batches(path, columns=[name])
        else:
            (batch,) = Batches(path, columns=[name])
            assert batch[name].astype(np.datetime64(value).dtype).tolist() == [value]

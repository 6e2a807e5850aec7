"""Whatever takes a path gives the same with a URL."""

import os

import numpy as np
import polars as pl
import pytest

from tests import needs
from tests.building import build, build_part, copy_output, files_in, forget_objects
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_source
from tests.snapshots.crashing import seen
from tile_assets import (
    Batches,
    GraphBatches,
    TileAssetsError,
    baseline,
    load_arrays,
    scan,
    tfrecord,
)
from tile_assets._src.storage.object_cache import cached_object
from tile_assets._src.storage.uri import resolve_uri

pytestmark = pytest.mark.slow


@pytest.fixture
def there(bucket, source, out):
    """The tables of `out`, built by another machine."""
    save(layout_path(tile_source(source, 4, 2, 1), "big"), layout_arrays(configs=3000))
    build(source, out)
    build(str(copy_output(source, resolve_uri(bucket) / "my npz")), f"{bucket}/my tables+é")
    forget_objects()
    return f"{bucket}/my tables+é"


def test_tables_arrays_and_batches(there, out):
    for collection in ("tile_xla", "layout_xla_random"):
        assert seen(there, None, collection) == seen(out, None, collection) != {}
    np.testing.assert_equal(load_arrays("train_001", out=there), load_arrays("train_001", out=out))
    for make in (
        lambda place: Batches.from_table(out=place, batch_size=5, scale="standard"),
        lambda place: Batches(f"{place}/tile_xla/config", batch_size=5, columns="config_id"),
        lambda place: Batches(f"{place}/tile_xla/edge/*=valid/*.parquet", columns="from"),
        lambda place: GraphBatches("train", "tile_xla", place, graphs=2, configs=3),
        lambda place: GraphBatches("train", "layout_xla_random", place, configs=3),
    ):
        expected = list(make(out))
        assert expected
        np.testing.assert_equal(list(make(there)), expected)


def test_batches_fetch_ranges_within_a_budget_and_notice_a_replaced_object(bucket, tmp_path):
    values = np.random.default_rng(0).random((4, 200_000))
    frame = pl.DataFrame(dict(zip("abcd", values, strict=True)))
    frame.write_parquet(tmp_path / "a.parquet", row_group_size=90_000)
    (path := resolve_uri(bucket) / "a.parquet").write_bytes(tmp_path / "a.parquet")
    for memory in ("300kB", "1GB"):
        batches = Batches(str(path), columns=["b", "d"], shuffle=False, memory=memory)
        found = np.concatenate([batch["d"] for batch in batches])
        np.testing.assert_allclose(found, values[3], rtol=1e-6)
    frame.reverse().write_parquet(tmp_path / "a.parquet", row_group_size=90_000)
    path.write_bytes(tmp_path / "a.parquet")
    with pytest.raises(TileAssetsError, match="has changed since it was opened"):
        list(batches)


def test_a_loaders_workers(there, out):
    needs.extra("torch")
    from tile_assets.torch import BatchLoader

    def epoch(place, **options):
        loader = BatchLoader(GraphBatches("train", out=place, graphs=1, configs=3), **options)
        return [batch["config_feat"].tolist() for batch in loader]

    assert epoch(there, num_workers=1) == epoch(out)


def test_exports_and_their_readers(there, out, bucket, tmp_path):
    for tables, to in ((there, f"{bucket}/a"), (there, tmp_path / "b"), (out, tmp_path / "c")):
        invoke("export", "--out", tables, "--to", to, "--collection", "tile_xla")
    before = files_in(f"{bucket}/a")
    invoke("export", "--out", there, "--to", f"{bucket}/a", "--collection", "tile_xla")
    assert files_in(f"{bucket}/a") == before
    *found, expected = (
        list(tfrecord.read(folder, collection="tile_xla"))
        for folder in (f"{bucket}/a", tmp_path / "b", tmp_path / "c")
    )
    assert expected
    np.testing.assert_equal(found, [expected] * 2)
    tfrecord.write(({"n": n} for n in range(9)), f"{bucket}/mine", compression="gzip")
    assert [each["n"] for each in tfrecord.read(f"{bucket}/mine/*.tfrecord*")] == list(range(9))


def test_a_tensorflow_dataset(bucket):
    needs.extra("tensorflow")
    tfrecord.write(({"n": n} for n in range(9)), bucket)
    assert sorted(int(each["n"]) for each in tfrecord.dataset(bucket)) == list(range(9))


def test_a_model_and_its_submission(there, out, bucket, tmp_path):
    needs.extra("lightgbm")
    for place, to in ((there, f"{bucket}/s.csv"), (out, tmp_path / "s.csv")):
        invoke("train", "--out", place, "--collection", "tile_xla", "--rounds", 3)
        invoke("submit", "--out", place, "--to", to)
    assert resolve_uri(f"{bucket}/s.csv").read_bytes() == (tmp_path / "s.csv").read_bytes()
    model = baseline.train("tile_xla", out=there, rounds=2)
    model.save(f"{bucket}/model")
    assert (
        baseline.load(f"{bucket}/model")
        .predict("valid", out=there)
        .equals(model.predict("valid", out=there))
    )


def test_dagster_builds_there_and_keeps_its_instance_away(there, source):
    build_part(None, there, "train", tables=["training"], max_configs=2)
    build_part(None, there, files=["train/train_000"])
    assert len(scan("training", "train", out=there).collect()) == 8
    assert not [path for path in files_in(there) if "dagster" in path.parts]


def test_old_copies_go_and_a_users_files_beside_them_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_ASSETS_CACHE", str(tmp_path))
    (folder := tmp_path / "objects").mkdir()
    for name in ("thesis.txt", "a" * 64):
        (folder / name).touch()
        os.utime(folder / name, (0, 0))
    cached_object("b" * 64)
    assert os.listdir(folder) == ["thesis.txt"]

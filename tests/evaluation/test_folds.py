"""Folds, and `files=` across splits."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import tile_assets as ta
from tests.building import build
from tests.loaders.rows.writing import joined
from tests.npz_files import save, tile_arrays, tile_path

pytestmark = pytest.mark.slow

SIZES = {"a": 6, "b": 5, "c": 4, "d": 3, "e": 2, "f": 2, "g": 1, "h": 1}
IDS = [f"{program}_{at}" for program, count in SIZES.items() for at in range(count)]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Programs span train and valid, and g and h have a kernel in common."""
    source = tmp_path_factory.mktemp("folds")
    for at, name in enumerate(IDS):
        twin = {"config_runtime": np.arange(1, 13)} if name == "h_0" else {}
        arrays = tile_arrays(at - bool(twin), **twin)
        save(tile_path(source, name, "valid" if at % 3 else "train"), arrays)
    save(tile_path(source, "hidden", "test"), tile_arrays(99, labelled=False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tile_assets._src.snapshots.sharding.SHARD_FILES", 6)
        build(source, source / "out")
    return source / "out"


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("k", [2, 3, 4])
def test_folds_part_programs_and_identical_graphs_about_evenly(out, k, seed):
    folds = ta.folds(k, out=out, seed=seed)
    assert sorted(name for fold in folds for name in fold.valid) == IDS
    for train, valid in folds:
        assert sorted(train + valid) == IDS
        assert not {name[0] for name in train} & {name[0] for name in valid}
        assert ("g_0" in valid) == ("h_0" in valid)
        assert abs(len(valid) - len(IDS) / k) <= 2


def test_folds_follow_their_seed(out):
    assert ta.folds(3, out=out) == ta.folds(3, "tile_xla", out, seed=0)
    assert len({str(ta.folds(3, out=out, seed=seed)[0].valid) for seed in range(8)}) > 1


def test_a_kernel_that_all_programs_share_is_left_out_of_train(source, tmp_path, caplog):
    for at, program in enumerate("abcd"):
        save(tile_path(source, f"{program}_shared"), tile_arrays(9))
        save(tile_path(source, f"{program}_own"), tile_arrays(at))
    build(source, tmp_path / "out")
    for train, valid in ta.folds(2, out=tmp_path / "out"):
        others = set("abcd") - {name[0] for name in valid}
        assert (len(valid), train) == (4, [f"{program}_own" for program in sorted(others)])
    assert "up to 2 files" in caplog.text


def test_too_few_programs_are_refused(out):
    with pytest.raises(ta.TileAssetsError, match=r"9 folds need.*8 programs"):
        ta.folds(9, out=out)


@pytest.mark.parametrize("table", ["training", "examples", "node", "edge"])
def test_scan_takes_files_from_any_split_and_takes_several_splits(out, table):
    everything, chosen = ta.scan(table, out=out).collect(), ["a_0", "a_1", "f_1", "hidden"]
    expected = everything.filter(pl.col("file_id").is_in(chosen))
    assert ta.scan(table, out=out, files=iter(chosen)).collect().equals(expected)
    assert ta.scan(table, "train", out=out, files=chosen).collect().equals(expected.drop("split"))
    both = ta.scan(table, ["train", "valid"], out=out).collect()
    assert both.equals(everything.filter(pl.col("split") != "test"))


@pytest.mark.parametrize("options", [{}, {"group_by": "file_id"}, {"memory": "2kB"}])
def test_batches_of_a_fold_have_its_rows_once_over_all_ranks(out, options):
    files, options = ta.folds(3, out=out)[0].train, options | {"batch_size": 13, "out": out}
    ranks = [
        ta.Batches.from_table(files=files, columns=["label"], rank=rank, world_size=2, **options)
        for rank in range(2)
    ]
    assert len(list(ranks[0])) == len(list(ranks[1]))
    labels = ta.scan("training", out=out).collect().filter(pl.col("file_id").is_in(files))["label"]
    assert sorted(y for each in ranks for y in joined(each, "label")) == sorted(labels)
    assert len(joined(ta.Batches.from_table(split=["train", "valid"], out=out), "y")) == 12 * len(
        IDS
    )


def test_a_folds_scaling_is_of_its_training_files_on_both_sides(out):
    fold = ta.folds(3, out=out)[1]
    train = ta.Batches.from_table(out=out, files=fold.train, scale="standard", drop_constant=True)
    valid = ta.Batches.from_table(out=out, files=fold.valid, scale=train.scaling, shuffle=False)
    seen, unseen = (ta.scan("training", out=out, files=files).collect() for files in fold)
    varying = [name for name in ta.feature_names(out=out) if seen[name].n_unique() > 1]
    assert train.columns["x"] == valid.columns["x"] == varying
    seen, unseen = (rows[varying].to_numpy().astype(float) for rows in (seen, unseen))
    assert_allclose(joined(valid, "x"), (unseen - seen.mean(0)) / seen.std(0), atol=1e-3)


def test_feature_names_have_nothing_that_leaks(out):
    assert ta.feature_names(out=out) == ta.Batches.from_table(out=out).columns["x"]
    assert len(ta.feature_names("config", out=out)) == 24
    assert not {"file_id", "node_id", "node_opcode"} & set(ta.feature_names("node", out=out))

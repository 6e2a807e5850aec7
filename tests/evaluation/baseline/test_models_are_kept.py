"""A stored model is never overwritten, and goes only when its snapshot would."""

import shutil

import pytest

from tests import needs
from tests.building import DAY, build, set_clocks, status
from tests.invoking import invoke
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets import Project, TileAssetsError, baseline

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def built(source, out):
    needs.extra("lightgbm")
    build(tile_source(source, 6, 2), out, max_configs=10)


def train(out, *flags, rounds=2):
    return invoke(
        "train", "--out", out, "--param", "min_data_in_leaf=2", "--rounds", rounds, *flags
    )


def stored(out, pattern="ranker.txt"):
    return {path: path.read_bytes() for path in (out / "_state/models").rglob(pattern)}


def test_other_snapshots_and_parameters_get_models_of_their_own(out):
    build(None, out, seed=1)
    train(out)
    first = stored(out) | stored(out, "*.parquet")
    baseline.predict(out=out, snapshot=1)
    train(out, "--snapshot", 1)
    train(out, rounds=3)
    assert first.items() <= (stored(out) | stored(out, "*.parquet")).items()
    assert (len(stored(out)), len(stored(out, "*.parquet"))) == (3, 3)
    assert [each["behind"] for each in status(out)["models"]] == [[], []]
    assert len(status(out)["other_models"]) == 4

    three_rounds = baseline.predict(out=out)
    assert "Making" not in train(out)
    (path,) = (path for path in first if path.name == "ranker.txt")
    assert baseline.predict(out=out).equals(baseline.load(path, out).predict())
    assert not baseline.predict(out=out).equals(three_rounds)


def test_gc_keeps_the_newest_model_recent_ones_and_those_of_kept_snapshots(out, monkeypatch):
    project, models = Project(out=out), []
    project.tag("first")
    for seed in (1, 2, 3):
        train(out)
        models += stored(out).keys() - set(models)
        build(None, out, seed=seed)
    project.gc()
    assert stored(out).keys() == set(models)
    set_clocks(monkeypatch, 8 * DAY)
    assert project.gc()["snapshots"] == [2, 3]
    assert stored(out).keys() == {models[0], models[2]}
    assert len(stored(out, "*.parquet")) == 2


def test_replacing_the_sample_keeps_its_model(source, tmp_path):
    build(needs.SAMPLE, out := tmp_path / "sample", collections="tile_xla", splits="train")
    train(out)
    before = stored(out)
    build(source, out)
    assert stored(out) == before != {}


def test_a_model_never_predicts_from_another_snapshot_of_its_number(source, out, tmp_path):
    trained = baseline.train(out=out, rounds=2, snapshot=1)
    trained.save(tmp_path / "model.txt")
    loaded = baseline.load(tmp_path / "model.txt", out, snapshot=1)
    shutil.rmtree(out / "_state/snapshots")
    save(tile_path(source, "valid_000", "valid"), tile_arrays(9))
    assert build(source, out).snapshot == 1
    for model in (trained, loaded):
        with pytest.raises(TileAssetsError, match=r"snapshot 1 .* no longer has"):
            model.predict()

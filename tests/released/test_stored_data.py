"""What d63c20b stored opens whole, and gives the results that it gave then."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from tests import needs
from tests.building import build, files_in, status, tables
from tests.invoking import invoke
from tests.released.stored_data import TRAIN_FLAGS, labels_in, loaders, summary, widest
from tile_assets import Project, baseline, hlo, scan


@pytest.fixture
def then(tmp_path):
    """Unpacks the stored data, and returns the results that the release gave."""
    with tarfile.open(Path(__file__).with_name("d63c20b.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "results.json").read_text())


def first_labels(out):
    return scan("training", "train", out=out, snapshot="first").collect()["label"].to_list()


def test_the_tag_opens_without_the_source_and_outlasts_builds_and_gc(then, source, out, tmp_path):
    moved = source.rename(tmp_path / "moved")
    assert first_labels(out) == then["first_labels"]
    build(moved, out, prune=True, seed=1)
    Project(out=out).gc("0s")
    assert first_labels(out) == then["first_labels"]
    assert Project(out=out).status(verify=True)["damaged"] == []


def test_only_a_feature_and_what_follows_it_is_rebuilt_and_has_the_same_rows(then, source, out):
    before = tables(out)
    rebuilt = build(source, out, features=[widest]).rebuilt
    assert {name.partition("/")[2] for name in rebuilt} == {"widest", "training", "column_stats"}
    after = tables(out)
    assert all(after[n].equals(rows) for n, rows in before.items() if "layouts" not in rows.columns)


def test_models_predict_the_same_and_are_not_trained_again(then, source, out, tmp_path):
    needs.extra("lightgbm")
    shutil.rmtree(source)
    before = files_in(out / "_state/models")
    saved = baseline.load(tmp_path / "saved_model.txt", out, snapshot="first")
    assert saved.predict()["prediction"].to_list() == pytest.approx(then["saved_predictions"])
    kept = baseline.predict(out=out)
    assert kept["prediction"].to_list() == pytest.approx(then["kept_predictions"])
    assert len(set(then["kept_predictions"])) > 1
    invoke("train", "--out", out, *TRAIN_FLAGS)
    assert files_in(out / "_state/models") == before
    assert {len(each["behind"]) for each in status(out)["models"]} == {0}


def test_the_export_reads_the_same_and_is_current(then, source, out, tmp_path):
    shutil.rmtree(source)
    assert labels_in(tmp_path / "export") == then["exported_labels"]
    printed = invoke("export", "--out", out, "--to", tmp_path / "export", "--compression", "gzip")
    assert printed.count("already current") == 4


@pytest.mark.parametrize("with_saved_scalings", [False, True])
def test_loader_states_resume_and_scalings_apply(then, source, out, with_saved_scalings):
    shutil.rmtree(source)
    scalings = {name: saved["scaling"] for name, saved in then["loaders"].items()}
    for name, loader in loaders(out, with_saved_scalings and scalings).items():
        saved = then["loaders"][name]
        loader.load_state_dict(saved["state"])
        rest = [summary(batch) for batch in loader]
        assert [each["labels"] for each in rest] == [each["labels"] for each in saved["rest"]] != []
        sums = [each["features"] for each in saved["rest"]]
        assert [each["features"] for each in rest] == pytest.approx(sums, rel=1e-5)


def test_an_imported_program_is_not_imported_twice(then, tmp_path):
    needs.extra("jaxlib")
    (before,) = (tmp_path / "imported").rglob("*.npz")
    (module,) = hlo.read(tmp_path / "product.hlo")
    assert module.save(tmp_path / "imported", "tile_mine", "test") == before
    assert list((tmp_path / "imported").rglob("*.npz")) == [before]

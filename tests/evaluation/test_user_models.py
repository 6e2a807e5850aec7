"""Users' models, from the command line."""

import sys
from types import ModuleType

import polars as pl
import pytest

import tile_assets as ta
from tests import needs
from tests.building import build
from tests.invoking import invoke
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets import TileAssetsError

SETTINGS = {"sign": 1, "fault": None}
FACTOR = {"value": 1}


@ta.model(kinds=["tile"])
def by_size(collection, out, snapshot):
    """Smaller tiles are faster."""
    if SETTINGS["fault"] == "raises":
        raise ValueError("no GPU")
    with open("checkpoint.txt", "a") as log:
        log.write("trained\n")
    rows = ta.scan("examples", ["valid", "test"], collection, out, snapshot=snapshot).collect()
    rows = rows.with_columns(prediction=SETTINGS["sign"] * pl.col("output_bounds_0"))
    return rows[1:] if SETTINGS["fault"] == "incomplete" else rows


@ta.feature(per="graph")
def scaled(node):
    return node.group_by("file_id").agg(scaled=pl.len() * FACTOR["value"])


@pytest.fixture
def project(source, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = ModuleType("mine")
    module.project = ta.Project(tile_source(source, 3, 2, 1), out, features=scaled, models=by_size)
    monkeypatch.setitem(sys.modules, "mine", module)
    monkeypatch.setenv("TILE_ASSETS_PROJECT", "mine:project")
    module.project.build()
    return module.project


def test_a_model_is_trained_again_only_when_its_code_or_its_tables_change(
    project, source, out, tmp_path, monkeypatch
):
    def runs():
        invoke("train", "--model", "by_size")
        return (tmp_path / "checkpoint.txt").read_text().count("trained")

    assert project.status()["models"] == []
    assert (runs(), runs()) == (1, 1)
    assert [each["behind"] for each in project.status()["models"]] == [[], []]
    monkeypatch.setitem(SETTINGS, "sign", -1)
    assert "is behind its code. Run `tile-assets train --model by_size`" in repr(project.status())
    assert (runs(), runs()) == (2, 2)
    save(tile_path(source, "new_0"), tile_arrays(9))
    project.build()
    assert (runs(), runs()) == (3, 3)

    invoke("submit", "--model", "by_size", "--to", tmp_path / "ours.csv")
    ta.write_submission(by_size("tile_xla", out, None).filter(split="test"), "direct.csv", out=out)
    assert (tmp_path / "ours.csv").read_text() == (tmp_path / "direct.csv").read_text()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raises", "raised ValueError in by_size"), ("incomplete", "ranked only in part: valid_000")],
)
def test_a_failing_model_is_named_and_keeps_its_predictions(
    project, out, monkeypatch, fault, message
):
    invoke("train", "--model", "by_size")
    before = {path: path.read_bytes() for path in out.glob("_state/models/**/*.*")}
    monkeypatch.setitem(SETTINGS, "fault", fault)
    printed = invoke("train", "--model", "by_size", code=1)
    assert "The model by_size" in printed
    assert message in printed
    assert {path: path.read_bytes() for path in out.glob("_state/models/**/*.*")} == before != {}


def test_training_on_tables_that_are_behind_the_code_needs_a_snapshot(project, monkeypatch):
    needs.extra("lightgbm")
    monkeypatch.setitem(FACTOR, "value", 2)
    for command in (["train"], ["train", "--model", "by_size"], ["submit", "--to", "s.csv"]):
        assert "scaled is new, changed or removed" in (printed := invoke(*command, code=1))
        assert "--snapshot 1" in printed
        invoke(*command, "--snapshot", 1)


def test_a_removed_feature_is_behind_too(project, source, out):
    sys.modules["mine"].project = ta.Project(source, out, models=by_size)
    assert "scaled is new, changed or removed" in invoke("train", "--model", "by_size", code=1)


def test_a_wrong_declaration_is_refused(source, out):
    def scores(collection): ...

    for mistake, message in [
        (lambda: ta.Project(models=[scores]), "is not a model"),
        (lambda: ta.Project(models=[ta.model(scores)]), "has the name of another"),
        (lambda: ta.model(save), "takes path, arrays"),
    ]:
        with pytest.raises(TileAssetsError, match=message):
            mistake()
    build(tile_source(source), out)
    assert "There is no model 'gnn'" in invoke("train", "--model", "gnn", "--out", out, code=1)

"""Definitions that were loaded before an edit build nothing, and say so."""

import importlib
import sys

import pytest

from tests.building import build, run
from tests.npz_files import tile_source
from tile_assets import scan

pytestmark = pytest.mark.slow

PROJECT = """\
import pathlib, tile_assets as ta
SIZE = int(pathlib.Path("size.txt").read_text())

@ta.feature(per="graph")
def size(file):
    return file.select("file_id", size=SIZE * 1)

project = ta.Project("source", "out", features=[size])
"""


@pytest.fixture
def loaded(site, source, out, tmp_path, monkeypatch):
    (tmp_path / "size.txt").write_text("1")
    (tmp_path / "running.py").write_text(PROJECT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    features = importlib.import_module("running").project.features
    build(tile_source(source), out, features=features)
    site.define(features=features)
    yield site
    del sys.modules["running"]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("running.py", PROJECT.replace("* 1", "* 2 + 0"), "running.py has changed"),
        ("size.txt", "2", "size has been built with other code or values"),
    ],
    ids=["code", "data that is read on import"],
)
def test_after_an_edit_sensors_and_runs_stand_down(loaded, tmp_path, file, text, cause):
    (tmp_path / file).write_text(text)
    run("build", "--project", "running:project")
    for sensor in ("source_changes", "table_states"):
        tick = loaded.tick(sensor)
        assert tick.run_requests == []
        assert cause in tick.skip_message
        assert "Reload the code location" in tick.skip_message
    assert not loaded.materialize("train").success
    assert set(scan("size", out=loaded.out).collect()["size"]) == {2}


def test_a_comment_stops_nothing(loaded, tmp_path, source):
    (tmp_path / "running.py").write_text(f"# A comment.\n{PROJECT}")
    tile_source(source, 4)
    assert loaded.obey(loaded.tick()) == [True]

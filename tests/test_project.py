import ast
import errno
import json
import os
import pydoc
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from unittest.mock import Mock

import pytest

import tile_assets as ta
from tests import needs
from tests.building import run
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_path, tile_source
from tile_assets._src.build.task import make_shard
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.report.page import report_page

PROJECT = """
import polars as pl
import tile_assets as ta

@ta.feature(per="graph")
def widest(node: pl.DataFrame) -> pl.DataFrame:
    return node.group_by("file_id").agg(widest=pl.col("shape_dimensions_product").max())

@ta.feature(per="config", kinds=["tile"])
def tiles(config: pl.DataFrame, widest: pl.DataFrame) -> pl.DataFrame:
    return config.join(widest, on="file_id").select(
        "file_id", "config_id", tiles=pl.col("widest") / (1 + pl.col("output_bounds_product"))
    )

project = ta.Project(source="source", out="out", features=[widest, tiles], max_configs=5)
"""


@pytest.mark.slow
def test_a_result_and_a_status_read_well_and_hold_their_facts(source, out):
    project = ta.Project(tile_source(source), out, max_configs=4)
    assert "not built yet" in repr(project.build(dry_run=True))
    assert not out.exists()
    result = project.build()
    assert (result.snapshot, result.rebuilt["tile_xla/training"]) == (1, 1)
    assert all(
        text in repr(result) for text in ("tile_xla/training", "--max-configs 4", "Snapshot: 1")
    )
    assert project.status() == json.loads(invoke("status", "--out", out, "--json"))
    assert repr(project.status()) + "\n" == invoke("status", "--out", out)
    assert "max_configs=4" in repr(project)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": 3}, "3 is not a path"),
        ({"max_configs": "all"}, "max_configs is 'all'"),
        ({"max_configs": -1}, "greater than or equal to 0"),
        ({"seed": 1.5}, "seed is 1.5"),
        ({"dedupe": "no"}, "dedupe is 'no'. Pass True or False"),
        ({"on_bad_file": "ignore"}, "Use fail, skip"),
        ({"collections": ["mine"]}, "tile_<name>"),
        ({"splits": ["val"]}, "Did you mean valid"),
        ({"engine": "ray"}, "Use local, spark"),
        ({"workers": "2"}, "workers is '2'"),
        ({"memory": "lots"}, "such as 500MB"),
    ],
)
def test_a_wrong_argument_is_explained(source, out, options, message):
    with pytest.raises(ta.TileAssetsError, match=message):
        ta.Project(**{"source": tile_source(source), "out": out} | options).build()
    assert not out.exists()


@pytest.mark.slow
def test_a_script_with_no_main_guard_builds_in_worker_processes(source, out, tmp_path):
    tile_source(source, 1200)
    (tmp_path / "script.py").write_text(PROJECT + "print('ran'); print(project.build())")
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("ran\n")) == (0, 1), done.stderr
    assert all(line.startswith("Skipped") for line in done.stderr.splitlines())
    assert ta.scan("training", out=out).collect()["tiles"].count() == 6000
    # The same code, imported under another name in another process, is the same feature.
    (tmp_path / "mine.py").write_text(PROJECT)
    assert "Nothing is stale" in run("status", "--project", "mine:project", cwd=tmp_path)


@pytest.mark.slow
def test_a_notebook_builds_shows_progress_and_rebuilds_an_edited_cell(source, out, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    tile_source(source)
    edited = PROJECT.replace(".max()", ".min()")
    cells = [PROJECT, "project.build()", edited, "project.status()", "project.build().rebuilt"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        "".join(output.get("text") or output["data"]["text/plain"] for output in cell.outputs)
        for cell in notebook.cells
    ]
    assert "tile_xla:   0%|" in shown[1]
    assert "Snapshot: 1" in shown[1]
    assert "widest, 1 of 1 shard: its code changed" in shown[3]
    assert "tile_xla/tiles" in shown[4]
    assert "tile_xla/node" not in shown[4]


@pytest.mark.slow
def test_commands_take_a_project_and_flags_override_it(source, out, tmp_path):
    tile_source(source)
    (tmp_path / "mine.py").write_text(PROJECT)
    assert "--seed 3 --max-configs 5" in run(
        "build", "--project", "mine:project", "--seed", 3, cwd=tmp_path
    )
    options = {"cwd": tmp_path, "env": os.environ | {"TILE_ASSETS_PROJECT": "mine:project"}}
    assert "tiles" in run("peek", "tiles", **options)
    assert "--max-configs 0" in run("build", "--out", "other", "--max-configs", 0, **options)
    assert len(ta.scan("training", out=tmp_path / "other").collect()) == 36


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.py", "Write module:name"),
        ("mine.py:project", "Write module:name"),
        ("absent:project", "No module named 'absent'"),
        ("json:nothing", "has no attribute 'nothing'"),
        ("json:dumps", "Name a tile_assets.Project"),
    ],
)
def test_a_project_that_cannot_be_loaded_is_explained(name, message):
    assert message in invoke("status", "--project", name, code=1)


def test_help_opens_with_the_public_names_and_has_readable_signatures():
    text = pydoc.render_doc(ta, renderer=pydoc.plaintext)
    opening = text[: text.index("PACKAGE CONTENTS")]
    assert all(name in opening for name in ta.__all__ if name[0] != "_")
    signatures = [line for line in text.splitlines() if "(" in line and ": " in line]
    assert len(signatures) > 12
    assert [line for line in signatures if "typing." in line or "tile_assets._" in line] == []


def test_no_two_modules_or_classes_share_a_name():
    places = defaultdict(list)
    for path in (needs.ROOT / "tile_assets").rglob("[!_]*.py"):
        if path.parent.name != "cli":  # Those are named after their commands.
            places[path.name].append(path)
    for path in (needs.ROOT / "tile_assets").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_the_other_public_functions_explain_a_wrong_argument_too(tmp_path, sample_out):
    records, transforms = [{"a": [1]}], ta.transforms
    ta.tfrecord.write(records, tmp_path)
    for mistake in [
        *(
            partial(read, source)
            for read in (ta.tfrecord.read, ta.tfrecord.describe)
            for source in (None, 0)
        ),
        partial(ta.tfrecord.read, tmp_path, split=0),
        partial(ta.tfrecord.read, tmp_path, split=["train"]),
        partial(ta.tfrecord.read, tmp_path, collection=0),
        partial(ta.tfrecord.write, records, tmp_path, split=None),
        partial(ta.tfrecord.write, records, tmp_path, names="ab"),
        partial(ta.tfrecord.write, records, tmp_path, names={"a": 1}),
        partial(ta.Batches.from_table, out=sample_out, pad=0),
        partial(transforms.Invert, "high"),
        partial(transforms.MinMax, None, 1),
        partial(transforms.MinMax, [0, 0], [1, 1, 1]),
        partial(transforms.Standardize, "mean", 1),
        partial(transforms.Threshold, None),
        partial(transforms.BlockReduce, [[1]]),
        partial(transforms.BlockReduce, [[1], [1, 2]]),
    ]:
        with pytest.raises(ta.TileAssetsError):
            mistake()


@pytest.mark.slow
def test_a_build_imports_no_dagster_and_leaves_its_process_as_it_was(source, out):
    for index in range(12):  # Enough for worker processes.
        save(layout_path(source, f"p{index}"), layout_arrays(index))
    script = """
import gc, os, sys
import polars, tile_assets as ta
gc.freeze()
before = dict(os.environ), list(sys.path), gc.isenabled()
ta.Project(*sys.argv[1:], workers=2).build()
assert (dict(os.environ), list(sys.path), gc.isenabled()) == before
assert gc.get_freeze_count() > 0 and "dagster" not in sys.modules and "loky" in sys.modules
"""
    environment = {k: v for k, v in os.environ.items() if k != "DAGSTER_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", script, source, out], env=environment, check=True)
    assert not (out / "_state/dagster").exists()


@pytest.mark.parametrize("scope", [{"collections": ["tile_xla"]}, {"splits": ["valid"]}])
def test_status_and_the_report_keep_to_the_projects_collections_and_splits(source, out, scope):
    save(layout_path(tile_source(source, 2, 1), "a"), layout_arrays())
    project = ta.Project(source, out, **scope)
    project.build()
    assert project.status()["current"]
    assert "not up to date" not in report_page(open_snapshot(out, None), project)
    assert not ta.Project(source, out).status()["current"]


def test_a_bad_file_fails_its_own_collection_alone(source, out):
    save(layout_path(source, "good"), layout_arrays())
    tile_path(tile_source(source), "bad").touch()
    with pytest.raises(ta.TileAssetsError, match=r"(?s)bad\.npz: it is empty.*on_bad_file='skip'"):
        ta.Project(source, out).build()
    assert ta.scan("training", None, "layout_xla_random", out).collect().height == 9


def test_an_io_error_that_may_pass_is_retried_and_a_full_disk_is_not(source, out, monkeypatch):
    def flaky(*arguments):
        if errors:
            raise OSError(errors.pop(), "trouble")
        return make_shard(*arguments)

    errors, waits = [errno.EIO, errno.EIO], []
    monkeypatch.setattr("tile_assets._src.build.run.make_shard", flaky)
    # Not `time.sleep` itself: other threads call it too, such as that of a Spark session.
    clock = Mock(wraps=time, sleep=waits.append)
    monkeypatch.setattr("tile_assets._src.build.builder.time", clock)
    assert ta.Project(tile_source(source), out).build().snapshot == 1
    errors.append(errno.ENOSPC)
    with pytest.raises(ta.TileAssetsError, match="Finished shards are kept"):
        ta.Project(source, out, seed=1).build()
    assert waits == [1, 3]


def test_a_misspelt_option_is_refused():
    with pytest.raises(TypeError, match=r"no option 'collection'\. Did you mean collections"):
        ta.Project(collection="tile_xla")
    with pytest.raises(TypeError, match="only source and out by position"):
        ta.Project("source", "out", [])

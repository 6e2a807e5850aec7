"""What a release wrote keeps opening. Each archive is an output of one format version."""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tests import needs
from tests.building import assert_same_tables, build, flip_a_bit, run, status, tables
from tests.invoking import invoke
from tests.npz_files import (
    graph_arrays,
    layout_arrays,
    layout_path,
    save,
    tile_arrays,
    tile_path,
    tile_source,
)
from tests.snapshots.crashing import at_every_step, seen
from tile_assets import (
    Batches,
    GraphBatches,
    Project,
    TileAssetsError,
    baseline,
    load_arrays,
    load_graph,
    scan,
)
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.run import convert_old_layouts
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.store import FORMAT_VERSION

HERE = Path(__file__).parent
LAYOUT = "layout_xla_random"


def unpack(version, folder):
    with tarfile.open(HERE / f"format_{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def everything(out):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in out.rglob("*")
    }


def assert_resumes(version, out):
    saved = json.loads((HERE / f"format_{version}_loader.json").read_text())
    batches = Batches.from_table(out=out, batch_size=2)
    batches.load_state_dict(saved["state"])
    assert [batch["y"].tolist() for batch in batches] == saved["rest"] != []


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_opens_without_its_source_and_without_a_write(tmp_path, source, out, version):
    unpack(version, tmp_path)
    moved, before = source.rename(tmp_path / "moved"), everything(out)
    for collection in ("tile_xla", "layout_xla_random"):
        with np.load(moved.joinpath(*collection.split("_"), "train/made_up.npz")) as arrays:
            loaded = load_arrays("made_up", "train", collection, out)
            assert all(np.array_equal(loaded[key], arrays[key]) for key in arrays)
        examples = scan("examples", "train", collection, out).collect()
        assert len(examples) == len(loaded["config_runtime"])
        assert ("halved" in examples.columns) == (version > 1)
        assert len(load_graph("made_up", "train", collection, out)) == 6
    assert_resumes(version, out)
    assert len(next(iter(Batches.from_table(out=out, scale="standard")))["y"]) == 5
    invoke("report", "--out", out, "--to", tmp_path / "report.html")
    found = Project(moved, out).status(verify=True)
    assert (found["format_version"], found["current"]) == (version, True)
    assert Project(out=out).history()[0]["settings"]["max_configs"] == 5
    assert everything(out) == before


@pytest.mark.slow
def test_format_2_keeps_its_tags_and_builds_on(tmp_path, source, out):
    unpack(2, tmp_path)
    build(source, out, prune=True)
    build(source, tmp_path / "clean", max_configs=5)
    assert_same_tables(out, tmp_path / "clean")
    assert scan("training", out=out, snapshot="three").collect()["halved"].len() == 3


@pytest.mark.slow
def test_the_first_build_migrates_format_1_and_makes_nothing_again(tmp_path, source, out):
    unpack(1, tmp_path)
    (model := out / "_state/models/tile_xla/ranker.txt").parent.mkdir(parents=True)
    model.write_text("tree")
    before, open_already = tables(out), Batches.from_table(out=out)
    expected = next(iter(open_already))["y"].tolist()
    held = scan("training", out=out).filter(pl.col("config_id") > 0).select("label")
    labels = held.collect()
    result = build(source, out)
    assert (result.snapshot, result.rebuilt) == (2, {})
    after = tables(out)
    assert all(after[n].equals(rows) for n, rows in before.items() if "layouts" not in rows.columns)
    assert (status(out)["format_version"], status(out)["settings"]["max_configs"]) == (3, 5)
    assert "Nothing is stale" in repr(status(out))
    assert not (out / "_state/manifest").exists()
    assert_resumes(1, out)

    open_already.set_epoch(0)
    assert next(iter(open_already))["y"].tolist() == expected
    assert held.collect().equals(labels)
    save(tile_path(source, "made_up"), tile_arrays(3))
    build(source, out)
    with pytest.raises(TileAssetsError, match="is damaged"):  # It had opened the plain files.
        held.collect()
    assert (model.read_text(), status(out)["models"][0]["behind"]) == ("tree", ["train/training"])


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_dying_at_every_step_of_a_migration(tmp_path, source, out, version):
    unpack(version, tmp_path)

    def migrate(folder):
        if version == 1:
            assert build(source, folder).rebuilt == {}
        else:  # Its feature is not at hand, so only the conversion runs.
            convert_old_layouts(Pipeline.open(Project(out=folder)), ["layout_xla_random"])

    expected = [seen(out), seen(out, collection="layout_xla_random")]
    with at_every_step(out, tmp_path) as steps:
        migrate(out)
    assert len(steps) > 30 // version**2
    for left in steps:
        assert [seen(left), seen(left, collection="layout_xla_random")] == expected
    for left in steps[::4]:
        migrate(left)
        assert [seen(left), seen(left, collection="layout_xla_random")] == expected
        assert (
            "choice"
            in Snapshot.manifest(open_snapshot(left, None), "layout_xla_random", "train").tables
        )
        if version == 1:
            assert_same_tables(left, out)


@pytest.mark.parametrize("harm", ["flipped", "cut", "no records"])
@pytest.mark.slow
def test_a_harmed_output_of_format_1_is_never_misread_and_is_mended(tmp_path, source, out, harm):
    unpack(1, tmp_path)
    expected, path = seen(out), next(out.glob("tile_xla/training/*/*"))
    shutil.copytree(out, out := tmp_path / "harmed")
    path = next(out.glob("tile_xla/training/*/*"))
    if harm == "no records":
        shutil.rmtree(out / "_state/manifest")
        assert len(load_arrays("made_up", out=out)["node_feat"]) == 6
        assert len(scan("training", out=out).collect()) == 5
    else:
        flip_a_bit(path) if harm == "flipped" else path.write_bytes(path.read_bytes()[:-50])
        with pytest.raises(TileAssetsError, match="is damaged"):
            scan("training", out=out).collect()
    build(source, out)
    assert seen(out) == expected


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs the command of the release that wrote format 1."""
    return command_of("00fd46b", tmp_path_factory.mktemp("released"))


def command_of(commit, folder):
    needs.extra("bs4")  # Earlier releases depend on it.
    git = [needs.program("git"), "-C", needs.ROOT, "archive", "-o", folder / "code.tar", commit]
    if subprocess.run(git, capture_output=True).returncode:
        pytest.skip("this copy of the project lacks its git history")
    with tarfile.open(folder / "code.tar") as archive:
        archive.extractall(folder, filter="data")
    return lambda *arguments, code=0: run(*arguments, cwd=folder, code=code)


@pytest.mark.slow
def test_the_old_program_hands_over_a_partial_output_and_then_refuses_it(
    released, source, out, tmp_path
):
    save(layout_path(tile_source(source, 130, 2), "a"), layout_arrays())
    released("build", "--source", source, "--out", out, "--seed", 3, "--max-configs", 4)
    released("export", "--out", out, "--to", tmp_path / "records", "--split", "valid")
    save(tile_path(source, "train_129"), tile_arrays(nodes=9))
    tile_path(source, "z_bad").touch()
    released("build", "--out", out, code=1)

    assert len(load_graph("train_129", out=out)) == 9
    with pytest.raises(TileAssetsError, match="cannot be joined"):
        scan("examples", "train", out=out)
    assert list(status(out)["collections"]["tile_xla"]["bad_files"]) == ["train/z_bad"]
    exported = invoke("export", "--out", out, "--to", tmp_path / "records", "--split", "valid")
    assert "already current" in exported

    tile_path(source, "z_bad").unlink()
    later = ("opcode_counts", "node_sums", "graph_features", "training", "column_stats")
    assert build(None, out).rebuilt == {f"tile_xla/{name}": 1 for name in later}
    build(source, tmp_path / "clean", seed=3, max_configs=4)
    assert_same_tables(out, tmp_path / "clean")
    before = everything(out)
    for arguments in (("build", "--force"), ("build", "--prune"), ("peek", "node")):
        assert "format version 3" in released(*arguments, "--out", out, code=1)
    assert everything(out) == before


@pytest.mark.slow
def test_a_table_that_the_old_program_left_half_built_is_not_built(released, source, out):
    released("build", "--source", tile_source(source, 130, 130), "--out", out)
    for left_out in (
        "tile_xla/training/*/shard-00001*",
        "_state/manifest/*/*/training/*00001*",
        "tile_xla/column_stats/*/*",
        "_state/manifest/*/*/column_stats/*",
    ):
        for path in list(out.glob(left_out)):
            path.unlink()
    for split in ("train", "valid"):
        with pytest.raises(TileAssetsError, match="is not built"):
            scan("training", split, out=out)
    assert set(build(None, out).rebuilt) == {"tile_xla/training", "tile_xla/column_stats"}
    assert len(scan("training", out=out).collect()) == 260 * 12


@pytest.mark.slow
def test_a_model_of_format_1_opens_with_todays_sign_and_is_fitted_again_once(released, source, out):
    needs.extra("lightgbm")
    released("build", "--source", tile_source(source, 9, 1), "--out", out)
    released("train", "--out", out)
    folder = out / "_state/models/tile_xla"
    then = pl.read_parquet(folder / "predictions_valid.parquet")
    assert then["prediction"].n_unique() > 1
    assert baseline.load(folder / "ranker.txt", out).predict().equals(then)
    assert "Nothing is stale" in repr(status(out))
    assert "Making tile_xla/ranker.txt" in invoke("train", "--out", out)
    assert "Making" not in invoke("train", "--out", out)
    assert status(out)["format_version"] == 1


@pytest.mark.slow
def test_format_2_layouts_are_converted_from_the_tables_and_nothing_becomes_stale(
    source, out, tmp_path
):
    needs.extra("lightgbm")
    (tmp_path / "code").mkdir()
    released, layout = command_of("d63c20b", tmp_path / "code"), "layout_xla_random"
    files = {"a": layout_arrays(1, 300), "b": layout_arrays(2), "empty": layout_arrays(configs=0)}
    for name, arrays in files.items():
        save(layout_path(source, name), arrays)
    save(layout_path(source, "c", "valid"), layout_arrays(3))
    layout_path(source, "bad").touch()
    export = ("export", "--out", out, "--to", tmp_path / "records", "--records", "graphs")
    released("build", "--source", source, "--out", out, "--on-bad-file", "skip")
    released("train", "--out", out, "--rounds", 2)
    released(*export)
    batches = GraphBatches("train", layout, out, graphs=1, configs=4)
    next(steps := iter(batches))
    state, rest = batches.state_dict(), [batch["node_config_feat"] for batch in steps]
    old = seen(out, collection=layout)

    build(source, tmp_path / "clean", on_bad_file="skip")
    moved = source.rename(tmp_path / "moved")
    assert "A build converts it to format 3" in repr(status(out))
    with pytest.raises(TileAssetsError, match="nothing was changed"):
        build(tmp_path / "mistyped", out)
    assert build(None, out).snapshot == 2
    assert seen(out, collection=layout) == seen(out, 1, layout) == old
    assert old == seen(tmp_path / "clean", collection=layout)
    plain = tables(out)
    assert all(plain[name].equals(rows) for name, rows in tables(tmp_path / "clean").items())
    assert "format version 3" in released("status", "--out", out, code=1)

    Project(out=out).gc("0s")
    resumed = GraphBatches("train", layout, out, graphs=1, configs=4)
    resumed.load_state_dict(state)
    assert all(map(np.array_equal, (batch["node_config_feat"] for batch in resumed), rest))
    assert [each["behind"] for each in status(out, moved)["models"]] == [[], []]
    (ranker,) = out.glob("_state/models/**/ranker.txt")
    (predictions,) = out.glob("_state/models/**/predictions_valid.parquet")
    assert baseline.load(ranker, out).predict().equals(pl.read_parquet(predictions))
    assert invoke(*export, "--collection", layout).count("already current") == 2
    assert build(moved, out, collections=layout).rebuilt == {}
    assert Project(out=out).status(verify=True)["damaged"] == []


@pytest.mark.slow
def test_a_damaged_layout_file_of_format_2_is_never_misread_and_is_built_again(
    tmp_path, source, out
):
    unpack(2, tmp_path)
    expected = scan("config", None, "layout_xla_random", out).collect()
    flip_a_bit(next(out.glob("layout_xla_random/config/*/*")))
    convert_old_layouts(Pipeline.open(Project(out=out)), ["layout_xla_random"])
    with pytest.raises(TileAssetsError, match="is damaged"):
        scan("config", None, "layout_xla_random", out).collect()
    build(source, out, prune=True)
    assert scan("config", None, "layout_xla_random", out).collect().equals(expected)


@pytest.fixture(scope="module")
def format_2(tmp_path_factory):
    """A source, and its output from the release, with a feature that is called `choice`.

    The two files have the same configs for different nodes.
    """
    folder = tmp_path_factory.mktemp("format_2")
    released, source = command_of("d63c20b", folder), folder / "source"
    save(layout_path(source, "x"), layout_arrays())
    save(layout_path(source, "x", "valid"), layout_arrays(node_config_ids=np.array([0, 3, 5])))
    (folder / "old.py").write_text(OLD_PROJECT)
    released("build", "--project", "old:project")
    return folder


OLD_PROJECT = """
import json, pathlib, tile_assets as ta

@ta.feature(per="graph")
def choice(node):
    return node.group_by("file_id").len("nodes")

project = ta.Project("source", "out", features=[choice])

if __name__ == "old" and not pathlib.Path("out").exists():
    project.build()
    where = {"collection": "layout_xla_random", "out": "out"}
    batches = ta.Batches.from_table("config", **where, columns="config_id", batch_size=2)
    next(steps := iter(batches))
    saved = batches.state_dict(), [batch["config_id"].tolist() for batch in steps]
    pathlib.Path("state.json").write_text(json.dumps(saved))
"""


def converted(out):
    convert_old_layouts(Pipeline.open(Project(out=out)), [LAYOUT])


@pytest.mark.slow
def test_format_2_keeps_its_nodes_a_feature_called_choice_and_a_state_of_config(format_2, out):
    shutil.copytree(format_2 / "out", out)
    state, rest = json.loads((format_2 / "state.json").read_text())
    for _ in range(2):
        for split, nodes in (("train", [4, 1, 2]), ("valid", [0, 3, 5])):
            found = scan("choice", split, LAYOUT, out).collect()["node_id"]
            assert found.unique(maintain_order=True).to_list() == nodes
        assert scan("choice_feature", "train", LAYOUT, out).collect().rows() == [("x", 6)]
        assert scan("examples", "train", LAYOUT, out).collect()["nodes"].to_list() == [6] * 9
        where = {"collection": LAYOUT, "out": out}
        batches = Batches.from_table("config", **where, columns="config_id", batch_size=2)
        batches.load_state_dict(state)
        assert [batch["config_id"].tolist() for batch in batches] == rest
        converted(out)
    assert f"{LAYOUT}/choice_feature/split=train" in tables(out)
    build(format_2 / "source", out, prune=True)
    assert "nodes" not in scan("training", "train", LAYOUT, out).collect_schema()


@pytest.mark.slow
@pytest.mark.parametrize("table", ["config", "node"])
def test_a_lost_file_of_format_2_is_restored_from_its_plain_copy(format_2, out, table):
    shutil.copytree(format_2 / "out", out)
    expected = seen(out, collection=LAYOUT)
    open_snapshot(out, None).shard_file(LAYOUT, table, "valid", shard_of(out)).path.unlink()
    converted(out)
    assert seen(out, 1, LAYOUT) == seen(out, 2, LAYOUT) == expected


def shard_of(out):
    return next(iter(open_snapshot(out, None).table(LAYOUT, "node", "valid").parts))


@pytest.mark.slow
def test_a_conversion_that_stops_before_the_plain_folders_is_finished(format_2, out, monkeypatch):
    shutil.copytree(format_2 / "out", out)
    with monkeypatch.context() as patch:
        target = "tile_assets._src.migrations.layout_conversion.update_plain_folders"
        patch.setattr(target, lambda *_: None)
        converted(out)
    assert "layouts" in tables(out)[f"{LAYOUT}/config/split=train"].columns
    converted(out)
    assert "choices" in tables(out)[f"{LAYOUT}/config/split=train"].columns


@pytest.mark.slow
def test_a_graph_with_an_uncalled_computation_gets_its_call_tree_once(source, out, tmp_path):
    (tmp_path / "code").mkdir()
    leftover = graph_arrays(["parameter", "negate"] * 2, [(1, 0), (3, 2)], [1, 3])
    save(tile_path(tile_source(source, 1, 1), "leftover"), tile_arrays(**leftover))
    command_of("d63c20b", tmp_path / "code")("build", "--source", source, "--out", out)
    assert "call trees to find again (1): leftover" in repr(status(out))
    assert build(source, out).rebuilt["tile_xla/computation"] == 1
    rows = scan("computation", "train", out=out, files=["leftover"]).collect()
    assert (rows["call_depth"].to_list(), build(source, out).rebuilt) == ([-1, 0], {})

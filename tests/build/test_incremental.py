import json
import os
import shutil
from dataclasses import replace

import pytest

from tests.building import (
    assert_same_tables,
    build,
    build_part,
    copy_output,
    rewritten,
    stale,
    stamps,
    status,
    stored_copy,
    table_files,
    tables,
)
from tests.needs import SAMPLE
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import Project, TileAssetsError, scan
from tile_assets._src.tables import registry
from tile_assets._src.tables.registry import BUILT_IN, _built_in

pytestmark = pytest.mark.usefixtures("small_shards")
EVERY_TABLE = sorted(set(BUILT_IN) - {"choice"})


@pytest.fixture
def before(source, out, small_shards):
    build(tile_source(source, 6, 1), out)
    return stamps(out)


def test_touching_and_copying_rebuild_nothing(source, out, tmp_path, before):
    os.utime(tile_path(source, "train_001"))
    build(source, out)
    shutil.copytree(source, tmp_path / "moved")
    build(tmp_path / "moved", out)
    assert (rewritten(out, before), status(out)["snapshot"]) == ([], 1)
    shutil.copytree(out, tmp_path / "copy")
    copied = stamps(tmp_path / "copy")
    build(None, tmp_path / "copy")
    assert stamps(tmp_path / "copy") == copied


def test_unchanged_files_are_not_opened(out, before, monkeypatch):
    build(None, out)  # Files that were hashed just as they were written are hashed once more.
    monkeypatch.setattr("tile_assets._src.sources.discovery.SourceFile.opened", None)
    assert build(None, out).rebuilt == {}


def test_a_swap_that_keeps_size_and_time_is_caught(source, out):
    path = save(tile_path(source, "a"), tile_arrays(1), compressed=False)
    status = path.stat()
    build(source, out)
    save(path, tile_arrays(2), compressed=False)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_mtime_ns) == (status.st_size, status.st_mtime_ns)
    build(source, out)
    assert (
        scan("config", out=out).collect()["config_runtime"].to_list()
        == tile_arrays(2)["config_runtime"].tolist()
    )


@pytest.mark.parametrize(
    ("change", "name"),
    [("changed", "train_003"), ("added", "train_002b"), ("removed", "train_002")],
)
def test_one_file_rewrites_one_parquet_file_a_table(source, out, before, change, name):
    if change == "removed":
        tile_path(source, name).unlink()
    else:
        save(tile_path(source, name), tile_arrays(99, nodes=7))
    assert stale(out) == {f"files {change}": [name]}
    assert stamps(out) == before
    assert f"files {change} (1): {name}" in repr(build(source, out))
    assert rewritten(out, before) == EVERY_TABLE
    assert status(out)["current"]


@pytest.mark.parametrize("setting", [{"seed": 1}, {"max_configs": 3}, {"dedupe": True}])
def test_a_setting_rebuilds_only_training_and_its_statistics_and_is_remembered(
    out, before, setting
):
    assert next(iter(stale(out, "training", **setting))).startswith(
        f"{next(iter(setting))} changed"
    )
    assert build(None, out, **setting).rebuilt == {
        "tile_xla/training": 4,
        "tile_xla/column_stats": 1,
    }
    assert set(rewritten(out, before)) <= {"training", "column_stats"}
    after = stamps(out)
    build(None, out)
    assert stamps(out) == after


@pytest.mark.parametrize("table", ["node", "node_sums", "training"])
@pytest.mark.parametrize("harm", ["deleted", "truncated", "replaced"])
def test_a_damaged_table_file_alone_is_rebuilt(out, before, table, harm):
    first, second, _ = sorted(out.glob(f"tile_xla/{table}/split=train/*"))
    content, stored = first.read_bytes(), stored_copy(first)
    for path in (first, stored):
        if harm == "deleted":
            path.unlink()
        else:
            path.write_bytes(content[:-9] if harm == "truncated" else second.read_bytes())
    assert list(stale(out, table)) == ["a table file is missing or altered"]
    result = build(None, out)
    assert (result.snapshot, result.rebuilt) == (1, {f"tile_xla/{table}": 1})
    assert first.read_bytes() == stored.read_bytes() == content


def test_a_deleted_plain_file_is_restored_without_a_rebuild(out, before):
    path = next(out.glob("tile_xla/node/split=train/*"))
    content = path.read_bytes()
    path.unlink()
    assert list(stale(out, "node")) == ["a table file is missing or altered"]
    assert (build(None, out).rebuilt, path.read_bytes()) == ({}, content)


def test_force_makes_everything_again_and_keeps_the_files_that_come_out_the_same(out, before):
    stored = sorted(out.glob("_state/files/*/*"))
    result = build(None, out, force=True)
    assert (sum(result.rebuilt.values()), result.snapshot) == (len(before), 1)
    assert (stamps(out), sorted(out.glob("_state/files/*/*"))) == (before, stored)


@pytest.mark.parametrize("lost", ["files/*/*.json", "snapshots/*", "cache/*", "**/*.json"])
def test_lost_records_cost_a_rebuild_and_nothing_else(source, out, before, lost):
    expected = tables(out)
    for path in list(out.glob(f"_state/{lost}")):
        path.unlink()
    build(source, out)
    assert all(rows.equals(expected[name]) for name, rows in tables(out).items())
    assert scan("examples", out=out).collect().height == 84
    assert status(out)["current"]


def test_a_new_version_rebuilds_its_own_table_and_those_after(out, before, monkeypatch, request):
    declared = [
        replace(table, version="2") if table.name == "graph_features" else table
        for table in registry._DECLARED
    ]
    monkeypatch.setattr(registry, "_DECLARED", declared)
    _built_in.cache_clear()
    request.addfinalizer(_built_in.cache_clear)
    assert list(stale(out, "graph_features")) == ["its code changed"]
    rebuilt = {name.split("/")[1] for name in build(None, out).rebuilt}
    assert rebuilt == {"graph_features", "training", "column_stats"}


def test_a_redraw_reuses_the_shards_that_it_leaves_alone(source, out, before):
    for index in range(8):
        save(tile_path(source, f"zebra_{index}"), tile_arrays(index))
    assert build(source, out).rebuilt["tile_xla/training"] == 4
    assert len(list(out.glob("tile_xla/training/split=train/*"))) == 7


def test_a_layout_file_is_a_shard_of_its_own(source, out):
    for name in "ab":
        save(layout_path(source, name), layout_arrays(ord(name)))
    build(source, out)
    before = stamps(out)
    save(layout_path(source, "c"), layout_arrays())
    layout_path(source, "a").unlink()
    build(source, out)
    assert rewritten(out, before) == sorted(BUILT_IN)
    assert set(scan("training", None, "layout_xla_random", out).collect()["file_id"]) == {"b", "c"}


def test_a_single_file_converts_alone_and_a_later_table_completes_the_split(source, out, tmp_path):
    tile_source(source, 6)
    for name in ("train_002", "train_003"):
        build_part(source, out, files=[f"train/{name}"])
        assert len(table_files(out)) == 5
    assert scan("file", out=out).collect()["file_id"].to_list() == ["train_002", "train_003"]
    build_part(source, out, "train", tables=["column_stats"])
    build(source, tmp_path / "clean")
    assert_same_tables(out, tmp_path / "clean")


def test_a_missing_source_or_split_removes_nothing_unless_pruned(source, out, before):
    note = out / "tile_xla/node/split=valid/notes.txt"
    note.write_text("mine")
    shutil.rmtree(source / "tile/xla/valid")
    with pytest.raises(TileAssetsError, match=r"tile_xla valid was built.*prune=True"):
        build(source, out)
    (source / "empty").mkdir()
    for folder, cause in (("gone", "does not exist"), ("empty", "holds no npz files")):
        with pytest.raises(TileAssetsError, match=cause):
            build(source / folder, out, prune=True)
    assert stamps(out) == before
    build(None, out, prune=True)
    assert stamps(out) == {name: stamp for name, stamp in before.items() if "split=train" in name}
    assert note.read_text() == "mine"


def test_other_data_replaces_a_synthetic_sample_whole_and_never_the_reverse(
    source, out, sample_out
):
    copy_output(sample_out, out)
    build(tile_source(source, 2, 1), out, splits=["train"])
    assert {name.split("/")[0] + name[-12:] for name in tables(out)} == {"tile_xla/split=train"}
    assert scan("file", out=out).collect()["file_id"].to_list() == ["train_000", "train_001"]
    with pytest.raises(TileAssetsError, match="never mix"):
        build(SAMPLE / "tile" / "xla", out)
    build(SAMPLE / "tile" / "xla", out, splits="valid", prune=True)
    assert {name[-12:] for name in tables(out)} == {"/split=valid"}


def test_a_split_of_dead_links_counts_as_unmounted_even_when_skipping(source, out, tmp_path):
    disk = tile_source(tmp_path / "disk", 2)
    (source / "tile/xla/train").mkdir(parents=True)
    for path in disk.glob("tile/xla/train/*"):
        tile_path(source, path.stem).symlink_to(path)
    save(tile_path(source, "local", "valid"), tile_arrays())
    build(source, out, on_bad_file="skip")
    before = stamps(out)
    shutil.rmtree(disk)
    with pytest.raises(TileAssetsError, match="tile_xla train was built"):
        build(source, out)
    assert stamps(out) == before


def test_files_put_into_a_sample_are_named_and_a_sample_with_none_of_its_own_is_not_one(
    source, out, capsys
):
    shutil.copytree(SAMPLE, source)
    own = list(source.rglob("*.npz"))
    save(tile_path(source, "mine"), tile_arrays())
    Project(source, out).build(dry_run=True)
    assert "has gained mine.npz" in capsys.readouterr().err
    for path in own:
        path.unlink()
    assert "synthetic" not in repr(build(source, out))


def test_a_newer_format_is_refused(out, before):
    path = out / "_state" / "output.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99, "new": 1}))
    for use in (lambda: build(None, out), lambda: scan("file", out=out)):
        with pytest.raises(TileAssetsError, match=r"format version 99.*Upgrade"):
            use()

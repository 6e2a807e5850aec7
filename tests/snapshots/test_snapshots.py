import json
import os
from datetime import timedelta

import polars as pl
import pytest

from tests.building import (
    DAY,
    build,
    build_part,
    copy_output,
    files_in,
    flip_a_bit,
    forget_objects,
    refused_when_collected,
    set_clocks,
    stamps,
    status,
)
from tests.invoking import invoke
from tests.needs import SAMPLE
from tests.npz_files import layout_arrays, save, tile_arrays, tile_path, tile_source
from tile_assets import Batches, Project, TileAssetsError, load_arrays, load_graph, scan
from tile_assets._src.snapshots import stored_file
from tile_assets._src.snapshots.store import Store
from tile_assets._src.storage.local_path import LocalPath


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Snapshot 2 has another seed than 1, and 3 has other files than 2."""
    folder = tmp_path_factory.mktemp("three")
    source = tile_source(folder / "source", 3, 1)
    build(source, folder / "out", max_configs=4)
    build(source, folder / "out", seed=1)
    save(tile_path(source, "train_000"), tile_arrays(9, nodes=4))
    tile_path(source, "train_001").rename(tile_path(source, "train_009"))
    build(source, folder / "out")
    return folder / "out"


@pytest.fixture
def copied(three, out):
    return copy_output(three, out)


def epoch(batches):
    return [batch["y"].tolist() for batch in batches]


def test_readers_take_a_number_or_a_tag(copied):
    assert Project(out=copied).tag("before", 2) == 2
    for snapshot, nodes in ((None, 4), ("latest", 4), (2, 6), ("1", 6), ("before", 6)):
        where = {"out": copied, "snapshot": snapshot}
        assert len(load_arrays("train_000", **where)["node_feat"]) == nodes
        assert len(load_graph("train_000", **where)) == nodes
        assert scan("examples", "train", **where).collect()["node_count"][0] == nodes
        assert (
            next(iter(Batches.from_table(**where, columns="node_count", shuffle=False)))[
                "node_count"
            ][0]
            == nodes
        )
    assert "train_001" in invoke("peek", "file", "--out", copied, "--snapshot", "before")
    assert "6 nodes" in invoke("show", "train_000", "--out", copied, "--snapshot", 1)
    invoke("report", "--out", copied, "--snapshot", 1)
    assert "Snapshot 1, built" in (page := (copied / "report.html").read_text())
    assert "train was drawn with <code>seed 0," in page
    with pytest.raises(TileAssetsError, match=r"no snapshot befor. Did you mean before"):
        scan("file", out=copied, snapshot="befor")


def test_history_and_diff_say_what_changed(three):
    history = Project(out=three).history()
    assert [(each["snapshot"], each["settings"]["seed"]) for each in history] == [
        (3, 1),
        (2, 1),
        (1, 0),
    ]
    assert "seed changed from 0 to 1" in history[1]["changes"][0]
    assert "files changed (1): train_000" in invoke("history", "--out", three)
    assert json.loads(invoke("history", "--out", three, "--json")) == history
    assert Project(out=three).diff(1, 2) == {
        "snapshots": [1, 2],
        "settings": {"seed": [0, 1]},
        "files": {},
        "tables": {
            "tile_xla/training/train": [12, 12],
            "tile_xla/column_stats/train": [302, 302],
            "tile_xla/training/valid": [4, 4],
        },
    }
    assert Project(out=three).diff(2)["files"] == {
        "tile_xla/train/train_000": "changed",
        "tile_xla/train/train_001": "removed",
        "tile_xla/train/train_009": "added",
    }
    assert "tile_xla/node/train: 18 rows -> 16 rows" in invoke("diff", 2, 3, "--out", three)
    assert "the same" in invoke("diff", 3, 3, "--out", three)


def test_a_tag_is_never_moved_by_mistake(copied):
    assert "names snapshot 3" in invoke("tag", "v1", "--out", copied)
    invoke("tag", "v1", 3, "--out", copied)
    assert "already names snapshot 3" in invoke("tag", "v1", 1, "--out", copied, code=1)
    for name in ("7", "latest", "../up", ""):
        assert "cannot be a tag" in invoke("tag", name, "--out", copied, code=1)
    assert "no snapshot 9" in invoke("tag", "v2", 9, "--out", copied, code=1)
    assert "(v1)" in invoke("history", "--out", copied)
    assert "no longer" in invoke("tag", "v1", "--delete", "--out", copied)
    assert "no tag 'v1'" in invoke("tag", "v1", "--delete", "--out", copied, code=1)


def test_gc_keeps_tags_the_latest_and_what_was_lately_the_latest(copied, monkeypatch):
    project, held = Project(out=copied), scan("training", out=copied, snapshot=2)
    batches = Batches.from_table(out=copied, snapshot=2)
    project.tag("first", 1)
    assert project.gc()["snapshots"] == []
    before = files_in(copied)
    assert "Would remove 1 snapshot (2)" in invoke(
        "gc", "--out", copied, "--older-than", "0s", "--dry-run"
    )
    assert files_in(copied) == before
    assert "not an age" in invoke("gc", "--out", copied, "--older-than", "7", code=1)

    gone = project.gc(timedelta(0))
    assert (gone["snapshots"], gone["bytes"] > 100_000) == ([2], True)
    assert [entry["snapshot"] for entry in project.history()] == [3, 1]
    assert project.status(verify=True)["damaged"] == []
    forget_objects()
    refused_when_collected(held, "Snapshot 2 has been removed by gc")
    for read in (lambda: epoch(batches), lambda: scan("node", out=copied, snapshot=2)):
        with pytest.raises(TileAssetsError, match="Snapshot 2 has been removed by gc"):
            read()


def test_builds_collect_a_snapshot_a_week_after_it_was_replaced(copied, monkeypatch):
    for days, seed, kept in ((6, 2, [4, 3, 2, 1]), (8, 3, [5, 4, 3]), (100, 4, [6, 5])):
        set_clocks(monkeypatch, days * DAY)
        build(None, copied, seed=seed)
        assert [entry["snapshot"] for entry in Project(out=copied).history()] == kept


@pytest.mark.disk_only
def test_shared_files_take_the_disk_once(copied):
    assert build(None, copied, seed=2).rebuilt["tile_xla/training"] == 2
    assert "tile_xla/training" not in build(None, copied, seed=1).rebuilt
    by_inode = {path.stat().st_ino: path for path in copied.glob("_state/files/*/*.parquet")}
    stored = [path.read_bytes() for path in by_inode.values()]
    stats = {path.read_bytes() for path in copied.glob("tile_xla/column_stats/*/*")}
    assert len(stored) == len(set(stored))
    assert stats <= set(stored)


def test_readers_outlive_builds(source, out, small_shards):
    build(tile_source(source, 5), out, max_configs=4)
    frames = [scan(table, "train", out=out) for table in ("training", "examples")]
    rows, batches = (
        [frame.collect() for frame in frames],
        Batches.from_table(out=out, batch_size=2, memory="6kB"),
    )
    expected = epoch(batches)
    batches.set_epoch(0)
    steps = iter(batches)
    first, state = next(steps), batches.state_dict()

    save(tile_path(source, "train_004"), tile_arrays(9, nodes=4, configs=3))
    build(source, out, seed=1)
    assert epoch([first, *steps]) == expected
    build(source, out, force=True)
    batches.set_epoch(0)
    assert epoch(batches) == expected
    assert all(frame.collect().equals(then) for frame, then in zip(frames, rows, strict=True))

    resumed = Batches.from_table(out=out, batch_size=2, memory="6kB")
    assert (resumed.snapshot, state["snapshot"]) == (2, 1)
    resumed.load_state_dict(json.loads(json.dumps(state)))
    assert (resumed.snapshot, epoch(resumed)) == (1, expected[1:])
    resumed.set_epoch(0)
    assert epoch(resumed) == expected
    with pytest.raises(TileAssetsError, match="data has changed"):
        Batches.from_table(out=out, batch_size=2, memory="6kB", snapshot=2).load_state_dict(state)
    Project(out=out).gc("0s")
    with pytest.raises(TileAssetsError, match="Snapshot 1 has been removed by gc"):
        Batches.from_table(out=out, batch_size=2, memory="6kB").load_state_dict(state)


def test_a_stop_at_a_bad_file_leaves_later_tables_behind_and_unjoined(source, out):
    build(tile_source(source), out)
    held = scan("examples", "train", out=out)
    expected, training = held.collect(), scan("training", out=out).collect()
    save(tile_path(source, "train_000"), tile_arrays(9, nodes=4))
    tile_path(source, "bad").touch()
    with pytest.raises(TileAssetsError, match=r"bad.npz"):
        build(source, out, max_configs=2)
    assert Project(out=out).history()[0]["settings"]["max_configs"] == 500

    assert len(load_graph("train_000", out=out)) == 4
    assert held.collect().equals(expected)
    assert scan("training", out=out).collect().equals(training)
    with pytest.raises(TileAssetsError, match="cannot be joined"):
        scan("examples", out=out)
    behind = [
        n
        for n, t in status(out)["collections"]["tile_xla"]["tables"].items()
        if t["train"]["behind"]
    ]
    assert behind == ["opcode_counts", "node_sums", "graph_features", "training", "column_stats"]
    assert "36 (behind)" in repr(status(out))


def test_statistics_of_another_sample_never_scale_it(copied):
    build_part(None, copied, "train", tables=["training"], seed=7)
    with pytest.raises(TileAssetsError, match="column_stats missing, or older"):
        Batches.from_table(out=copied, scale="standard")


@pytest.mark.parametrize("policy", ["fail", "skip"])
def test_a_build_in_which_no_file_is_good_changes_no_table_and_no_setting(copied, tmp_path, policy):
    before, remembered = stamps(copied), dict(status(copied))
    for split in ("train", "valid"):
        save(tmp_path / "my_layouts" / split / "x.npz", layout_arrays())
    with pytest.raises(TileAssetsError, match="layout file in a tile folder"):
        build(tmp_path / "my_layouts", copied, seed=5, on_bad_file=policy, prune=policy == "skip")
    assert (stamps(copied), status(copied)) == (before, remembered)


def test_the_loser_of_a_race_builds_on_the_winners_snapshot(source, out, monkeypatch):
    tile_source(source, 2, 1)
    overtaken_by(monkeypatch, lambda: build(source, out, splits="valid"))
    result = build(source, out, splits="train")
    assert (result.snapshot, result.rebuilt["tile_xla/node"]) == (2, 1)
    assert scan("file", out=out).collect()["split"].to_list() == ["train", "train", "valid"]
    assert status(out)["current"]


def test_a_flipped_bit_is_named_by_every_reader_and_mended_by_a_build(copied):
    held, batches = scan("training", "train", out=copied), Batches.from_table(out=copied)
    expected = held.collect()
    flip_a_bit(path := next(copied.glob("tile_xla/training/split=train/*")), 0.002)
    refused_when_collected(held, f"{path.name} is damaged")
    for read in (lambda: epoch(batches), lambda: Batches.from_table(out=copied)):
        with pytest.raises(TileAssetsError, match=f"{path.name} is damaged"):
            read()
    assert f"Damaged: {path.relative_to(copied)}" in invoke(
        "status", "--out", copied, "--verify", code=1
    )
    assert build(None, copied).snapshot == 3
    assert held.collect().equals(expected)
    assert "Every file matches" in invoke("status", "--out", copied, "--verify")


@pytest.mark.disk_only
def test_damage_that_no_time_stamp_shows_is_found_by_scan_and_verify_and_then_repaired(
    copied, monkeypatch
):
    def blind(path, real=LocalPath.status):
        return real(path)._replace(signature=str(path.stat().st_ino))

    monkeypatch.setattr(LocalPath, "status", blind)
    build(None, copied)
    flip_a_bit(path := max(copied.glob("tile_xla/edge/split=train/*")))
    stored_file._hash_of.cache_clear()  # As in the next process.
    with pytest.raises((TileAssetsError, pl.exceptions.ComputeError), match="is damaged"):
        scan("edge", "train", out=copied).collect()
    assert status(copied)["current"]
    assert Project(out=copied).status(verify=True)["damaged"] == [str(path.relative_to(copied))]
    assert build(None, copied).rebuilt == {"tile_xla/edge": 1}
    assert Project(out=copied).status(verify=True)["damaged"] == []


@pytest.mark.disk_only
def test_a_file_that_is_harmed_before_its_commit_is_repaired_by_the_next_build(
    source, out, monkeypatch
):
    def harm():
        flip_a_bit(max(out.glob("_state/files/*/*.parquet"), key=lambda path: path.stat().st_size))

    overtaken_by(monkeypatch, harm)
    build(tile_source(source), out)
    with pytest.raises(TileAssetsError, match="is damaged"):
        scan("training", out=out).collect()
    assert build(source, out).rebuilt["tile_xla/training"] == 1
    assert Project(out=out).status(verify=True)["damaged"] == []


def overtaken_by(monkeypatch, other):
    def commit(store, parent, **changes):
        monkeypatch.undo()
        other()
        return store.commit(parent, **changes)

    monkeypatch.setattr(Store, "commit", commit)


def test_a_slower_build_does_not_undo_the_source_or_settings_of_a_later_one(
    source, out, tmp_path, monkeypatch
):
    build(tile_source(source, 1), out)
    tile_source(source, 2)
    other = tile_source(tmp_path / "other", 4)
    overtaken_by(monkeypatch, lambda: build(other, out, max_configs=2))
    assert build(None, out).snapshot == 2
    assert (len(scan("training", out=out).collect()), status(out)["source"]) == (8, str(other))


def test_a_sample_that_loses_a_race_does_not_replace_real_tables(source, out, monkeypatch):
    overtaken_by(monkeypatch, lambda: build(tile_source(source), out))
    with pytest.raises(TileAssetsError, match="never mix"):
        build(SAMPLE, out, collections="tile_xla", splits="valid")
    with pytest.raises(TileAssetsError):
        build_part(SAMPLE, out, "train", tables=["training"])
    assert scan("file", out=out).collect()["file_id"].to_list() == [
        "train_000",
        "train_001",
        "train_002",
    ]


@pytest.mark.disk_only
def test_a_build_whose_lease_was_collected_starts_again(source, out, monkeypatch):
    def put_after_a_long_sleep(lease, content):
        monkeypatch.undo()
        os.utime(next(out.glob("_state/leases/*")), (0, 0))
        Project(out=out).gc()
        return lease.put(content)

    monkeypatch.setattr("tile_assets._src.snapshots.lease.Lease.put", put_after_a_long_sleep)
    assert build(tile_source(source), out).snapshot == 1
    assert Project(out=out).status(verify=True)["current"]


def test_a_damaged_record_never_costs_rows(source, out, small_shards):
    build(tile_source(source, 5, 1), out)
    Project(out=out).tag("first")
    before, records = stamps(out), list(out.glob("_state/files/*/*.json"))
    flip_a_bit(next(path for path in records if b'"train_002":' in path.read_bytes()))
    moved = source.rename(source.with_name("moved"))
    with pytest.raises(TileAssetsError):
        build_part(None, out, "train", tables=["training"], force=True)

    manifest = json.loads((out / "_state/snapshots/00000001.json").read_text())["manifests"]
    flip_a_bit(out / "_state" / manifest["tile_xla"]["valid"][0])
    with pytest.raises(TileAssetsError, match="manifest of tile_xla valid is damaged"):
        build(moved, out, splits="train")
    assert stamps(out) == before
    build(moved, out)
    assert len(scan("training", out=out).collect()) == 72
    with pytest.raises(TileAssetsError, match="Snapshot 1 has a damaged manifest"):
        Project(out=out).gc("0s")
    Project(out=out).tag("first", delete=True)
    assert Project(out=out).gc("0s")["snapshots"] == [1]

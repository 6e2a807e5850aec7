"""Whenever a build, a migration or a gc dies, a split is wholly as it was or wholly new."""

import errno
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from tests.building import (
    assert_same_tables,
    build,
    copy_output,
    files_in,
    read_parquet,
    stamps,
    status,
    table_files,
    tables,
)
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tests.snapshots.crashing import at_every_step, seen
from tile_assets import Batches, Project, TileAssetsError, feature, scan
from tile_assets._src.storage import local_files
from tile_assets._src.storage.uri import resolve_uri

pytestmark = pytest.mark.slow


def assert_each_files_rows_once(out, old, new, may_lack_rows):
    """In the plain folders, as other tools see them."""
    now = tables(out)
    for folder in out.glob("tile_xla/*"):
        parts = [read_parquet(path.read_bytes()) for path in folder.glob("split=*/*.parquet")]
        assert len({tuple(part.schema.items()) for part in parts}) <= 1
    assert may_lack_rows or now.keys() >= old.keys()
    for name, rows in now.items():
        if "file_id" in rows.columns:
            if any(name in state and rows.equals(state[name]) for state in (old, new)):
                continue
            found, *states = (
                state[name].partition_by("file_id", as_dict=True) if name in state else {}
                for state in (now, old, new)
            )
            assert may_lack_rows or found.keys() >= states[0].keys() & states[1].keys()
            for file_id, part in found.items():
                assert any(file_id in state and part.equals(state[file_id]) for state in states)


def store_listing(out):
    for folder in ("snapshots", "files"):
        yield from (str(path.relative_to(out)) for path in files_in(out / "_state" / folder))


def assert_tidy(out):
    """Once collected, the store holds nothing but the latest snapshot's files."""
    Project(out=out).gc("0s")
    stored = {path.read_bytes() for path in out.glob("_state/files/*/*") if path.suffix != ".json"}
    assert stored == {path.read_bytes() for path in table_files(out)}
    assert [*out.glob("_state/leases/*"), *out.glob("_state/staging/*")] == []


def first_build(source, out):
    resolve_uri(out).remove_tree()
    return {}


def edit(source, out):
    save(tile_path(source, "train_000"), tile_arrays(7))
    tile_path(source, "train_002").unlink()
    return {}


def redraw(source, out):
    for index in range(6):
        save(tile_path(source, f"train_002_{index}"), tile_arrays(index))
    return {}


@feature(per="graph")
def nodes(node):
    return node.group_by("file_id").agg(nodes=pl.len())


def add_a_column(source, out):
    return {"features": [nodes]}


@pytest.mark.parametrize("change", [first_build, edit, redraw, add_a_column])
def test_dying_at_every_step_of_a_build(source, out, tmp_path, small_shards, change):
    build(tile_source(source, 3, change is add_a_column), out)
    options = change(source, out)
    mine = out / "tile_xla/training/split=train/backup/shard-00000-00000000-000000.parquet"
    resolve_uri(mine).parent.make_folder()
    mine.write_text("mine")
    build(source, tmp_path / "clean", **options)
    old, new = tables(out), tables(tmp_path / "clean")
    whole = [seen(out), seen(tmp_path / "clean")]

    with at_every_step(out, tmp_path, thinned=True) as steps:
        build(source, out, workers=1, **options)

    # Readers never open the plain folders, so steps that change only those look the same to them.
    stores = {frozenset(store_listing(left)): left for left in steps}
    ages = [whole.index(seen(left)) for left in stores.values()]
    assert ages == sorted(ages)
    assert set(ages) == {0, 1}
    cannot_swap = not isinstance(out, Path) and change in (redraw, add_a_column)
    for left in steps:
        assert_each_files_rows_once(left, old, new, may_lack_rows=cannot_swap)
    rebuilt = []
    for left in (*steps[:: max(4, len(steps) // 6)], out):
        rebuilt.append(sum(build(source, left, **options).rebuilt.values()))
        assert_same_tables(left, tmp_path / "clean")
        assert seen(left) == whole[1]
        assert_tidy(left)
        assert (left / mine.relative_to(out)).read_text() == "mine"
    assert rebuilt == sorted(rebuilt, reverse=True), "finished shards were built again"
    assert rebuilt[0] > rebuilt[-1] == 0


def test_dying_at_every_step_of_a_gc(source, out, tmp_path):
    for seed in range(4):
        build(tile_source(source), out, seed=seed, max_configs=3)
    Project(out=out).tag("kept", 2)
    expected = {number: seen(out, number) for number in range(1, 5)}

    with at_every_step(out, tmp_path) as steps:
        Project(out=out).gc("0s")

    assert len(steps) > 6
    for left in (*steps, out):
        numbers = [entry["snapshot"] for entry in Project(out=left).history()]
        assert {2, 4} <= set(numbers)
        assert all(seen(left, number) == expected[number] for number in numbers)
        Project(out=left).gc("0s")
        assert len(list(left.glob("_state/files/*/*"))) == len(list(out.glob("_state/files/*/*")))


@pytest.mark.disk_only
def test_what_a_commit_names_is_flushed_before_it(source, out, monkeypatch):
    def fsync(descriptor):
        flushed.add(os.fstat(descriptor).st_ino)

    def link(draft, target, **options):
        if "snapshots" in str(target):
            named = [draft, *out.glob("_state/files/**/*"), out / "_state/files", out / "_state"]
            unflushed.append([path for path in named if os.stat(path).st_ino not in flushed])
        return real_link(draft, target, **options)

    flushed, unflushed, real_link = set(), [], os.link
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "link", link)
    build(tile_source(source), out)
    assert unflushed == [[]]
    assert (out / "_state/snapshots").stat().st_ino in flushed


@pytest.mark.disk_only
def test_a_file_system_with_no_hard_links_or_swaps(
    source, out, tmp_path, small_shards, monkeypatch
):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(local_files, "swap_folders", lambda *_: False)
    build(tile_source(source), out)
    redraw(source, out)
    assert build(source, out).snapshot == 2
    build(source, tmp_path / "clean")
    assert_same_tables(out, tmp_path / "clean")
    assert_tidy(out)


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    """An output of six shards, and a source in which every file has since changed."""
    folder = tmp_path_factory.mktemp("changed")
    source = tile_source(folder / "source", 12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tile_assets._src.snapshots.sharding.SHARD_FILES", 2)
        build(source, folder / "old")
        for index, path in enumerate(source.rglob("*.npz")):
            save(path, tile_arrays(index, configs=300))
        build(source, folder / "new")
    return folder


PAUSING_COMMAND = """
import select, sys
from tile_assets._src.build.progress import TerminalReporter
from tile_assets._src.cli.main import run
from tile_assets._src.snapshots import sharding

def pause(reporter, label, done, total):
    if done == 1 < total:
        print("paused", flush=True)
        while not select.select([sys.stdin], [], [], 0.1)[0]:  # Ctrl-C wakes no endless wait.
            pass

sharding.SHARD_FILES, TerminalReporter.progress = 2, pause
run()
"""


def paused(out, *arguments):
    """A build that has finished one shard, and goes on once its input is closed."""
    flags = map(str, ("--out", out, "--workers", 1, *arguments))
    process = subprocess.Popen(
        [sys.executable, "-c", PAUSING_COMMAND, "build", *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert "paused\n" in process.stdout
    return process


@pytest.mark.server
def test_a_killed_first_build_is_not_built_and_its_finished_shards_are_reused(
    changed, out, small_shards
):
    process = paused(out, "--source", changed / "source")
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    for read in (scan, Batches.from_table):
        with pytest.raises(TileAssetsError, match="is not built"):
            read("training", "train", out=out)
    assert table_files(out) == []
    assert build(None, out).rebuilt["tile_xla/training"] == 5
    assert_same_tables(out, changed / "new")
    assert_tidy(out)


@pytest.mark.server
def test_ctrl_c_stops_a_build_without_a_traceback(changed, out):
    copy_output(changed / "old", out)
    process = paused(out)
    process.send_signal(signal.SIGINT)
    process.wait()
    printed, _ = process.communicate()
    assert process.returncode == 130
    assert "Interrupted" in printed
    assert "Traceback" not in printed
    assert seen(out) == seen(changed / "old")


@pytest.mark.server
def test_gc_beside_a_running_build_takes_nothing_that_it_needs(changed, out):
    copy_output(changed / "old", out)
    with paused(out) as process:
        Project(out=out).gc("0s")
        process.stdin.close()
        while process.poll() is None:
            Project(out=out).gc("0s")
        assert (process.stdout.read().count("Done"), process.returncode) == (1, 0)
    assert seen(out) == seen(changed / "new")


@pytest.mark.disk_only
def test_a_write_that_the_disk_refuses(source, out, tmp_path):
    build(tile_source(source), out)
    before = stamps(out)
    save(tile_path(source, "large"), tile_arrays(configs=200_000))
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, hard))
    try:
        with pytest.raises(TileAssetsError, match=os.strerror(errno.EFBIG)):
            build(None, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert (stamps(out), status(out)["snapshot"]) == (before, 1)
    assert build(None, out).snapshot == 2
    assert_tidy(out)


@pytest.mark.server
def test_two_commands_on_one_new_output(changed, out):
    with (
        paused(out, "--source", changed / "source") as first,
        paused(out, "--source", changed / "source") as second,
    ):
        first.stdin.close()
        second.stdin.close()
        assert (first.wait(), second.wait()) == (0, 0)
    assert_same_tables(out, changed / "new")
    assert len(Project(out=out).history()) == 1

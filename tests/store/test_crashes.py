"""Whenever a build dies, readers see each file's rows wholly old or wholly new, and once."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import polars as pl
import pyarrow.parquet as pq
import pytest

from tests.building import (
    assert_same_tables,
    command,
    refresh_all,
    run,
    stamps,
    table_files,
    tables,
)
from tests.needs import ROOT
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets._engines.local import LocalEngine
from tile_assets._pipeline import derive, stages
from tile_assets._pipeline.base_plan import Scope
from tile_assets._pipeline.refresh import refresh
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import TILE
from tile_assets._schema.tables import Column, tables_of
from tile_assets._store import disk
from tile_assets._store.output import Output


def assert_old_or_new(out, old, new):
    now = tables(out)
    for folder in out.glob("tile_xla/*"):
        assert len({pq.read_schema(path) for path in folder.glob("split=*/*.parquet")}) <= 1
    assert now.keys() >= old.keys()
    for name, rows in now.items():
        key = rows.columns[0]
        states = [
            state[name].partition_by(key, as_dict=True) if name in state else {}
            for state in (old, new)
        ]
        found = rows.partition_by(key, as_dict=True) if key == "file_id" else {}
        assert key != "file_id" or found.keys() >= states[0].keys() & states[1].keys()
        for file_id, part in found.items():
            assert any(file_id in state and part.equals(state[file_id]) for state in states), (
                name,
                file_id,
            )


def assert_tidy(out):
    leftovers = [
        *out.glob("_state/scratch/**/*"),
        *out.glob("_state/staged/**/*"),
        *out.rglob("*.draft"),
    ]
    assert [path for path in leftovers if path.is_file()] == []


def edit(source, monkeypatch):
    save(tile_path(source, "train_000"), tile_arrays(7))
    tile_path(source, "train_002").unlink()


def redraw(source, monkeypatch):
    monkeypatch.setattr("tile_assets._store.sharding._SLACK", 2)
    for index in range(4):
        save(tile_path(source, f"train_002_{index}"), tile_arrays(index))


def widen_a_table(source, monkeypatch):
    table = tables_of("tile")["graph_features"]
    wider = replace(table, columns=(*table.columns, Column("extra", pl.Int32(), "")))
    training = tables_of("tile")["training"]
    monkeypatch.setitem(tables_of("tile"), "graph_features", wider)
    monkeypatch.setitem(
        tables_of("tile"),
        "training",
        replace(training, columns=(*training.columns, wider.columns[-1])),
    )
    make, narrow = derive.graph_features, {"graph_features": table}
    monkeypatch.setattr("tile_assets._features.graph_stats.tables_of", lambda _: narrow)
    monkeypatch.setattr(
        derive, "graph_features", lambda *frames: make(*frames).with_columns(extra=1)
    )
    stages.code_version.cache_clear()


@pytest.mark.parametrize("change", [edit, redraw, widen_a_table])
def test_dying_at_every_publishing_step_in_turn(
    source, out, tmp_path, monkeypatch, request, small_shards, change
):
    request.addfinalizer(stages.code_version.cache_clear)
    refresh_all(tile_source(source, 3, change is widen_a_table), out)
    mine = out / "tile_xla/graph_features/split=train/backup" / table_files(out)[0].name
    mine.parent.mkdir()
    mine.write_text("mine")
    old = tables(out)
    change(source, monkeypatch)
    refresh_all(source, tmp_path / "clean")
    new, steps = tables(tmp_path / "clean"), []

    def snapshotting(step):
        def take(*paths):
            # What a kill -9 just before this step would leave behind.
            steps.append(
                shutil.copytree(
                    out, tmp_path / f"step{len(steps)}", ignore=shutil.ignore_patterns("scratch")
                )
            )
            (steps[-1] / "_state/scratch/tile_xla/train/base").mkdir(parents=True)
            (steps[-1] / "_state/scratch/tile_xla/train/base/half_written").touch()
            return step(*paths)

        return take

    with monkeypatch.context() as patch:
        for name in ("move", "remove", "exchange"):
            patch.setattr(disk, name, snapshotting(getattr(disk, name)))
        refresh_all(source, out, engine=LocalEngine(1))
    assert len(steps) > 10

    rebuilt = []
    for left in (*steps, out):
        assert_old_or_new(left, old, new)
        outcomes = refresh_all(source, left)
        rebuilt.append(
            sum(outcome.rebuilt for done in outcomes.values() for outcome in done.values())
        )
        assert_same_tables(left, tmp_path / "clean")
        assert_tidy(left)
        assert (left / mine.relative_to(out)).read_text() == "mine"
    assert rebuilt == sorted(rebuilt, reverse=True), "finished shards were built again"
    assert rebuilt[0] > rebuilt[-1] == 0


def test_a_crash_just_after_a_redraw_loses_no_rows_to_a_later_single_file(
    source, out, small_shards, monkeypatch
):
    refresh_all(tile_source(source, 2), out)
    tile_source(source, 9)
    with monkeypatch.context() as patch:
        patch.setattr(Output, "save_split_record", None)
        with pytest.raises(TypeError):
            refresh_all(source, out)
    save(tile_path(source, "a_new"), tile_arrays())
    tile_path(source, "train_004").write_bytes(b"")
    refresh(
        Warehouse.open(None, out),
        TILE,
        stages.BASE_TABLES,
        ["train"],
        Scope(only=frozenset(["train/a_new"])),
    )
    assert tables(out)["tile_xla/node/split=train"]["file_id"].n_unique() == 10


def test_a_file_system_that_cannot_swap_folders(source, out, tmp_path, small_shards, monkeypatch):
    refresh_all(tile_source(source), out)
    redraw(source, monkeypatch)
    monkeypatch.setattr(disk, "_swapped", lambda *_: False)
    refresh_all(source, out)
    refresh_all(source, tmp_path / "clean")
    assert_same_tables(out, tmp_path / "clean")
    assert_tidy(out)


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    """An output, and a source in which every file has since changed."""
    folder = tmp_path_factory.mktemp("changed")
    source = tile_source(folder / "source", 420)
    refresh_all(source, folder / "old")
    for index, path in enumerate(source.rglob("*.npz")):
        save(path, tile_arrays(index, configs=300))
    refresh_all(source, folder / "new")
    return folder


def started(arguments, out):
    """A process that has just published something."""
    before = stamps(out)
    process = subprocess.Popen(
        arguments, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    while process.poll() is None and stamps(out) == before:
        time.sleep(0.002)
    return process


def test_real_kills(changed, out):
    shutil.copytree(changed / "old", out)
    old, new = tables(out), tables(changed / "new")
    script = "import sys; from tests.building import refresh_all; refresh_all(None, sys.argv[1])"
    codes = []
    for delay in (0, 0.01, 0.1, 0.2):
        process = started([sys.executable, "-c", script, out], out)
        time.sleep(delay)
        process.kill()
        process.communicate()
        codes.append(process.returncode)
        assert_old_or_new(out, old, new)
    assert codes[0] == -signal.SIGKILL
    refresh_all(None, out)
    assert_same_tables(out, changed / "new")
    assert_tidy(out)


def test_ctrl_c_stops_a_build_without_a_traceback(changed, out):
    shutil.copytree(changed / "old", out)
    # The build cannot finish while this lock is held, so only the signal can end it.
    with Output(out).locking("tile_xla", {("training", "train"): False}):
        process = started(command("build", "--out", out), out)
        process.send_signal(signal.SIGINT)
        printed, _ = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "Interrupted" in printed
    assert "Traceback" not in printed
    assert_old_or_new(out, tables(changed / "old"), tables(changed / "new"))


def test_a_write_that_the_disk_refuses(changed, out):
    shutil.copytree(changed / "old", out)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, hard))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            refresh_all(None, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert_old_or_new(out, tables(changed / "old"), tables(changed / "new"))
    assert_tidy(out)
    refresh_all(None, out)
    assert_same_tables(out, changed / "new")


def test_two_commands_on_one_new_output(changed, out):
    arguments = ("build", "--source", changed / "source", "--out", out)
    with subprocess.Popen(
        command(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as first:
        run(*arguments)
    assert first.returncode == 0
    assert_same_tables(out, changed / "new")


def test_a_build_waits_only_for_the_same_table_of_the_same_split_and_says_so(source, out):
    class Listener:
        def note(self, message):
            notes.append(message)
            waiting.set()

        def progress(self, *_):
            pass

    notes, waiting = [], threading.Event()
    refresh_all(tile_source(source, 1, 1), out)
    warehouse = replace(Warehouse.open(None, out), observer=Listener())
    target = next(path for path in table_files(out) if "node_sums/split=train" in str(path))
    target.unlink()
    second = threading.Thread(
        target=refresh, args=(warehouse, TILE, stages.STAGES["node_sums"], ["train"])
    )
    with Output(out).locking("tile_xla", {("base", "train"): True, ("node_sums", "train"): False}):
        refresh(warehouse, TILE, stages.STAGES["node_sums"], ["valid"])
        refresh(warehouse, TILE, stages.STAGES["opcode_counts"], ["train"])
        assert notes == []
        second.start()
        assert waiting.wait(60)
        assert not target.exists()
    second.join()
    assert notes == ["Waiting for another build that is using node_sums of tile_xla train."]
    assert target.exists()

"""No ordinary mistake costs a snapshot, or makes its name stand for other rows."""

import errno
import json
import os
import shutil
import time

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.building import DAY, build, files_in, set_clocks, table_files
from tests.invoking import invoke
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets import Batches, GraphBatches, Project, TileAssetsError, feature, scan
from tile_assets._src.storage import local_files

pytestmark = pytest.mark.disk_only


@pytest.fixture
def tagged(source, out):
    """Snapshot 1 is tagged `first`. Returns its rows."""
    build(tile_source(source), out, max_configs=4)
    Project(out=out).tag("first")
    return rows(out)


def rows(out, snapshot=None):
    return scan("training", "train", out=out, snapshot=snapshot).collect()


def numbers(out):
    return [entry["snapshot"] for entry in Project(out=out).history()]


def overwrite_plain_files(out):
    for path in out.glob("tile_xla/training/split=train/*.parquet"):
        pq.write_table(pa.table({"mine": [1]}), path)


def plain_rows(out):
    return pl.read_parquet(out / "tile_xla/training/split=train/*.parquet", hive_partitioning=False)


def test_overwriting_a_plain_file_harms_no_snapshot(tagged, out):
    overwrite_plain_files(out)
    assert rows(out).equals(tagged)
    build(None, out, max_configs=2)
    assert rows(out, "first").equals(tagged)


def test_the_next_build_restores_an_edited_plain_file_without_rebuilding(tagged, out):
    overwrite_plain_files(out)
    assert build(None, out).rebuilt == {}
    assert plain_rows(out).equals(tagged)


def test_the_first_build_separates_the_links_of_every_split(source, out):
    build(tile_source(source, 3, 1), out)
    stored = {path.read_bytes(): path for path in out.glob("_state/files/*/*.parquet")}
    for path in table_files(out):
        original = stored[path.read_bytes()]
        path.unlink()
        os.link(original, path)
    expected = rows(out)
    assert build(None, out, splits="valid").rebuilt == {}
    assert {path.stat().st_nlink for path in table_files(out)} == {1}
    overwrite_plain_files(out)
    assert rows(out).equals(expected)


def test_without_plain_folders_a_disk_holds_the_tables_once(tagged, out):
    size = sum(path.stat().st_size for path in table_files(out))
    before = disk_use(out)
    build(None, out, plain_folders=False)
    assert (table_files(out), before - disk_use(out)) == ([], size)
    assert rows(out).equals(tagged)


def disk_use(out):
    return sum(
        {path.stat().st_ino: path.stat().st_size for path in out.rglob("*.parquet")}.values()
    )


def test_a_kill_between_two_renames_keeps_the_users_files(tagged, out, monkeypatch):
    @feature(per="graph")
    def nodes(node):
        return node.group_by("file_id").agg(nodes=pl.len())

    def replace(source, target):
        if str(target) == str(out / "tile_xla/training"):
            raise OSError(errno.ENOSPC, "stopped here")
        real_replace(source, target)

    (mine := out / "tile_xla/training/notes.txt").write_text("mine")
    real_replace = os.replace
    monkeypatch.setattr(local_files, "swap_folders", lambda *_: False)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        with pytest.raises(TileAssetsError, match="stopped here"):
            build(None, out, features=[nodes])
    build(None, out, features=[nodes])
    assert mine.read_text() == "mine"
    assert "nodes" in plain_rows(out).columns


def deny_listing(folder, monkeypatch):
    """Root may list any folder, so the refusal is made here."""

    def refusing(real):
        def call(path=".", *arguments):
            if path in (folder, str(folder)):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
            return real(path, *arguments)

        return call

    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


def link_to_nowhere(path):
    path.rename(path.parent.parent / "elsewhere")
    path.symlink_to("unmounted")


HARMS = {
    "an empty tag": lambda state, _: (state / "tags/first").write_text(""),
    "a damaged tag": lambda state, _: (state / "tags/first").write_bytes(b"\0\xff"),
    "a tag with another digit": lambda state, _: (state / "tags/first").write_text("2"),
    "a tag that is a dead link": lambda state, _: link_to_nowhere(state / "tags/first"),
    "tags that are a dead link": lambda state, _: link_to_nowhere(state / "tags"),
    "tags that cannot be listed": lambda state, patch: deny_listing(state / "tags", patch),
    "snapshots that cannot be listed": lambda state, patch: deny_listing(
        state / "snapshots", patch
    ),
    "leases that cannot be listed": lambda state, patch: deny_listing(state / "leases", patch),
}


@pytest.mark.parametrize("harm", HARMS)
def test_gc_removes_nothing_when_it_cannot_tell_what_is_in_use(tagged, out, monkeypatch, harm):
    build(None, out, seed=1)
    before = files_in(out / "_state/files").keys()
    with monkeypatch.context() as patch:
        HARMS[harm](out / "_state", patch)
        invoke("gc", "--out", out, "--older-than", "0s", code=1)
    assert files_in(out / "_state/files").keys() == before
    assert rows(out, 1).equals(tagged)


def test_a_damaged_tag_stops_a_builds_collection_and_can_be_made_again(
    tagged, out, monkeypatch, capsys
):
    build(None, out, seed=1)
    (out / "_state/tags/first").write_text("")
    set_clocks(monkeypatch, 8 * DAY)
    build(None, out, seed=2)
    assert "The tag first is damaged" in capsys.readouterr().err
    assert numbers(out) == [3, 2, 1]
    invoke("tag", "first", "--delete", "--out", out)
    invoke("tag", "first", 1, "--out", out)
    assert Project(out=out).gc("0s")["snapshots"] == [2]
    assert rows(out, "first").equals(tagged)


def test_a_lease_that_cannot_be_parsed_still_protects_its_files(tagged, out):
    lease = "0123456789abcdef"
    (out / "_state/leases" / lease).write_text("")
    (written := out / "_state/files" / lease / "part.parquet").parent.mkdir()
    written.write_text("rows")
    Project(out=out).gc("0s")
    assert written.exists()


def test_prune_does_not_take_an_unreachable_split_for_a_removed_one(source, out):
    build(tile_source(source, 2, 1), out)
    link_to_nowhere(source / "tile/xla/valid")
    with pytest.raises(TileAssetsError, match="is unknown, so its tables were kept"):
        build(source, out, prune=True)
    assert len(scan("file", "valid", out=out).collect()) == 1


def start_the_numbers_again(source, out):
    shutil.rmtree(out / "_state/snapshots")
    save(tile_path(source, "train_000"), tile_arrays(9))
    assert build(source, out).snapshot == 1


@pytest.mark.parametrize("has_recorded_id", [True, False])
def test_a_tag_never_names_another_snapshot_of_its_number(tagged, source, out, has_recorded_id):
    if not has_recorded_id:
        shutil.rmtree(out / "_state/tag_ids", ignore_errors=True)
    start_the_numbers_again(source, out)
    with pytest.raises(TileAssetsError, match=r"The tag first names a snapshot 1 .* no longer has"):
        rows(out, "first")
    assert Project(out=out).history()[0]["tags"] == []
    Project(out=out).tag("first", delete=True)
    assert Project(out=out).tag("first") == 1
    assert rows(out, "first").equals(rows(out))


@pytest.mark.parametrize("make", [Batches.from_table, GraphBatches])
def test_a_loader_state_never_moves_to_another_snapshot_of_its_number(source, out, make):
    build(tile_source(source, 3, 1), out)
    state = json.loads(json.dumps(make(split="valid", out=out).state_dict()))
    train_state = make(out=out).state_dict()
    start_the_numbers_again(source, out)
    build(source, out, seed=1)

    resumed = make(split="valid", out=out)
    resumed.load_state_dict(state)  # Its own rows are the same, so it stays on the latest.
    assert resumed.snapshot == 2
    with pytest.raises(TileAssetsError, match=r"snapshot 1 .* no longer has"):
        make(out=out).load_state_dict(train_state)


def test_a_slow_clock_does_not_shorten_the_grace(tagged, out, monkeypatch):
    Project(out=out).tag("first", delete=True)
    real_time = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real_time() - 30 * DAY)
        build(None, out, seed=1)
    # As if the disk were that machine's own.
    os.utime(out / "_state/snapshots/00000002.json", (real_time() - 30 * DAY,) * 2)
    assert Project(out=out).gc()["snapshots"] == []
    build(None, out, seed=2)
    assert numbers(out) == [3, 2, 1]
    set_clocks(monkeypatch, 8 * DAY)
    assert Project(out=out).gc()["snapshots"] == [1, 2]


@pytest.mark.parametrize("days", [-30, 30])
def test_the_storages_clock_overrules_a_wrong_one(source, out, monkeypatch, days):
    real_time = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real_time() + min(days, 0) * DAY)
        for seed in range(2):
            build(tile_source(source), out, seed=seed)
    monkeypatch.setattr(time, "time", lambda: real_time() + max(days, 0) * DAY)
    assert Project(out=out).gc()["snapshots"] == []


def test_one_date_in_the_future_does_not_stop_collection(tagged, out, monkeypatch):
    with monkeypatch.context() as patch:
        set_clocks(patch, 365 * DAY)
        build(None, out, seed=1)
    for seed in (2, 3):
        build(None, out, seed=seed)
    set_clocks(monkeypatch, 8 * DAY)
    assert Project(out=out).gc()["snapshots"] == [2, 3]


def test_gc_keeps_a_store_folder_that_was_moved_behind_a_link(tagged, out, tmp_path):
    (folder,) = (out / "_state/files").iterdir()
    folder.symlink_to(folder.rename(tmp_path / "larger_disk"))
    Project(out=out).gc("0s")
    assert rows(out, "first").equals(tagged)

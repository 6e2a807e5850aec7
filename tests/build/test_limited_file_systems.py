"""Stand-ins for a Kaggle input folder, a mounted Drive and a network mount without locks."""

import errno
import fcntl
import os
import shutil
import stat

import pytest

from tests.building import assert_same_tables, build, status
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import Batches, GraphBatches, Project, TileAssetsError, scan


def refuse(monkeypatch, module, name, code):
    def refused(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(module, name, refused)


def use(out):
    assert len(scan("training", "train", out=out).collect()) == 48
    assert sum(len(batch["y"]) for batch in Batches.from_table(out=out)) == 48
    assert len(list(GraphBatches(out=out, graphs=1))) == 4


def test_a_build_writes_nothing_in_its_source(source, out, tmp_path):
    def state():
        return {path: path.stat().st_ctime_ns for path in (source, *source.rglob("*"))}

    tile_source(source / "npz_all" / "npz", 4, 1)
    save(layout_path(source / "npz_all" / "npz", "one"), layout_arrays())
    for path in state():
        path.chmod(0o555)
    before = state()
    try:
        build(source, out)
        assert status(out)["current"]
        use(out)
        assert state() == before  # The modes alone would not stop root.
    finally:
        for path in before:
            path.chmod(0o755)


def test_an_output_without_links_modes_or_folder_swaps_works(source, out, tmp_path, monkeypatch):
    def fsync(descriptor, original=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        original(descriptor)

    with monkeypatch.context() as drive:
        for name in ("link", "symlink", "chmod", "chown"):
            refuse(drive, os, name, errno.ENOTSUP)
        drive.setattr(os, "fsync", fsync)
        drive.setattr("tile_assets._src.storage.local_files.swap_folders", lambda *_: False)
        build(tile_source(source, 3, 1), out)
        Project(out=out).tag("first")
        tile_source(source, 4, 1)
        build(source, out)
        (next(out.glob("tile_xla/node/split=train/*")).parent / "notes.txt").write_text("mine")
        save(tile_path(source, "train_000"), tile_arrays(77))
        build(source, out)
        Project(out=out).gc("0s")
        use(out)
        invoke("export", "--out", out, "--to", tmp_path / "records")
    assert len(scan("file", out=out, snapshot="first").collect()) == 4
    next(out.rglob("notes.txt")).unlink()
    build(source, tmp_path / "plain")
    assert_same_tables(out, tmp_path / "plain")


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_an_output_without_locks_is_refused_and_a_copy_there_can_be_read(
    source, out, tmp_path, monkeypatch, code
):
    def flock(file, operation, original=fcntl.flock):
        if str(file.name).startswith(str(out)):
            raise OSError(code, os.strerror(code))
        original(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(TileAssetsError, match=r"without locks.*local disk or a bucket"):
        build(tile_source(source, 4, 1), out)
    assert not list(out.rglob("*.parquet"))
    build(source, tmp_path / "local")
    shutil.copytree(tmp_path / "local", out, dirs_exist_ok=True)
    use(out)

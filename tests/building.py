"""Ways to build tables and to look at them, for tests."""

import os
import shutil
import subprocess
import sys
import time
from functools import lru_cache
from pathlib import Path
from unittest.mock import Mock

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tile_assets import Project, TileAssetsError
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.run import build_collection
from tile_assets._src.build.scope import Scope
from tile_assets._src.storage.uri import resolve_uri

DAY = 86_400


def set_clocks(monkeypatch, seconds):
    """Move this machine's clock and the storage's ahead of the true time."""
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 + seconds)
    monkeypatch.setattr("tile_assets._src.storage.keyed.Storage.now", lambda _: time.time())
    monkeypatch.setattr("tile_assets._src.snapshots.lease._LEASE_SECONDS", 999 * DAY)


def later(monkeypatch, seconds, *modules):
    """Stop the clock of these modules alone, so many seconds from now."""
    clock = Mock(wraps=time, time=Mock(return_value=time.time() + seconds))
    for module in modules:
        monkeypatch.setattr(module, "time", clock)


def dead_pid():
    """The id of a process that has ended."""
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        return process.pid


def build(source, out, *, force=False, prune=False, **options):
    return Project(source, out, **options).build(force=force, prune=prune)


def status(out, source=None, **options):
    return Project(source, out, **options).status()


def stale(out, table="node", split="train", collection="tile_xla", **options):
    return status(out, **options)["collections"][collection]["tables"][table][split]["stale"]


def build_part(source, out, *splits, tables=None, files=None, force=False, **options):
    """Build some tables, or convert some files, as a run of those assets alone would."""
    pipeline = Pipeline.open(Project(source, out, **options))
    scope = Scope(tables and frozenset(tables), force=force)
    if files:
        scope = Scope(frozenset(["file"]), only=frozenset(files))
        splits = sorted({key.partition("/")[0] for key in files})
    outcome = build_collection(pipeline, "tile_xla", splits, scope)
    outcome.require_success("tile_xla")


def copy_output(out, to):
    """As `cp -a` does, keeping hard links, and without Dagster's history."""
    if not (isinstance(out, Path) and isinstance(to, Path)):
        return copy_objects(out, to)
    seen = {}

    def copy(source, target):
        first = seen.setdefault(os.stat(source).st_ino, target)
        (shutil.copy2(source, target) if first == target else os.link(first, target))

    return shutil.copytree(
        out, to, copy_function=copy, ignore=shutil.ignore_patterns("dagster", "*.draft")
    )


def files_in(folder):
    """Each with its signature, on disk or in a bucket."""
    return {path: status.signature for path, status in resolve_uri(folder).files().items()}


def copy_objects(folder, to):
    for path in files_in(folder):
        if "dagster" not in path.parts:
            target = resolve_uri(to) / str(path.relative_to(folder))
            target.parent.make_folder()
            target.write_bytes(path.read_bytes())
    return to


def forget_objects():
    """As on a machine that has fetched nothing from a bucket."""
    shutil.rmtree(Path(os.environ["TILE_ASSETS_CACHE"], "objects"), ignore_errors=True)


def stored_copy(plain):
    """The file in the store that a plain file is a copy of."""
    content = plain.read_bytes()
    (found,) = [p for p in plain.parents[3].glob("_state/files/*/*") if p.read_bytes() == content]
    return found


def flip_a_bit(path, at=0.3):
    """In place, and with the file's time put back. For a plain file, in the store's copy too."""
    whole = path.read_bytes()
    content = bytearray(whole)
    content[int(len(content) * at)] ^= 16
    is_plain = path.parent.name.startswith("split=")
    stored = resolve_uri(path.parents[3] / "_state/files").files() if is_plain else {}
    stored[path] = resolve_uri(path).status()
    for each in stored:
        times = isinstance(each, Path) and each.stat()
        if stored[each].size == len(whole) and each.read_bytes() == whole:
            each.write_bytes(bytes(content))
            if isinstance(each, Path):
                os.utime(each, ns=(times.st_atime_ns, times.st_mtime_ns))
    if not isinstance(path, Path):
        forget_objects()


def command(*arguments, module="tile_assets"):
    return [sys.executable, "-m", module, *map(str, arguments)]


def run(*arguments, module="tile_assets", code=0, **options):
    """Run a command in a process of its own, and return all that it printed."""
    done = subprocess.run(
        command(*arguments, module=module),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        **options,
    )
    assert done.returncode == code, done.stdout[-4000:]
    return done.stdout


def table_files(out):
    out = resolve_uri(out)
    top = out if isinstance(out, Path) else out.listed()
    return sorted(top.glob("[!_]*/*/split=*/*.parquet"))


@lru_cache(256)
def read_parquet(content):
    return pl.read_parquet(content)


def tables(out):
    """Every table as a plain reader sees it, by `<collection>/<table>/split=<split>`."""
    found = {}
    for path in table_files(out):
        name = path.parent.relative_to(resolve_uri(out)).as_posix()
        found.setdefault(name, []).append(read_parquet(path.read_bytes()))
    return {name: pl.concat(frames) for name, frames in found.items()}


def assert_same_tables(left, right, ignoring=()):
    ours, theirs = tables(left), tables(right)
    assert ours.keys() == theirs.keys()
    assert ours
    for name, frame in ours.items():
        pair = (frame.drop(ignoring, strict=False), theirs[name].drop(ignoring, strict=False))
        if not pair[0].equals(pair[1]) or pair[0].schema != pair[1].schema:
            assert_frame_equal(*pair, check_exact=True)


def stamps(out):
    return {
        path.relative_to(out).as_posix(): (path.stat().st_ino, path.stat().st_mtime_ns)
        if isinstance(path, Path)
        else path.status()
        for path in table_files(out)
    }


def rewritten(out, before):
    """The tables of the files written since `stamps`, once for each file."""
    return sorted(
        name.split("/")[1] for name, now in stamps(out).items() if before.get(name) != now
    )


def refused_when_collected(rows, message):
    """Polars 1 wraps our error, or meets the bad file first and raises one of its own."""
    if pl.__version__.startswith("1."):
        expected = pytest.raises((pl.exceptions.ComputeError, FileNotFoundError))
    else:
        expected = pytest.raises(TileAssetsError, match=message)
    with expected:
        rows.collect()

"""Ways to build tables and to look at them, for tests."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import polars as pl
from polars.testing import assert_frame_equal

from tile_assets._pipeline.base_plan import Scope
from tile_assets._pipeline.outcome import bad_files, bad_files_error
from tile_assets._pipeline.refresh import refresh
from tile_assets._pipeline.stages import STAGES
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import COLLECTIONS, SPLITS


def refresh_all(source, out, *, splits=SPLITS, force=False, engine=None, **settings):
    """The functions that the assets call, in their order, without Dagster's seconds of start-up."""
    warehouse = Warehouse.open(source, out, **settings)
    warehouse = replace(warehouse, engine=engine or warehouse.engine)
    warehouse.require_source(list(COLLECTIONS), splits)
    outcomes = {}
    for name in warehouse.source.folders:
        for stage in STAGES.values():
            done = refresh(warehouse, COLLECTIONS[name], stage, splits, Scope(force=force))
            if bad := bad_files(done):
                raise bad_files_error(name, bad)
            outcomes[name, stage.name] = done
    return outcomes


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
    return sorted(Path(out).glob("[!_]*/*/split=*/*.parquet"))


def tables(out):
    """Every table as a plain reader sees it, by `<collection>/<table>/split=<split>`."""
    found = {}
    for path in table_files(out):
        name = path.parent.relative_to(out).as_posix()
        found.setdefault(name, []).append(pl.read_parquet(path.read_bytes()))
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
        for path in table_files(out)
    }


def rewritten(out, before):
    """The tables of the files written since `stamps`, once for each file."""
    return sorted(
        name.split("/")[1] for name, now in stamps(out).items() if before.get(name) != now
    )

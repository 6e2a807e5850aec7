"""Two real users of one group share an output and a cache."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import needs
from tests.npz_files import tile_source

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users"),
]

GROUP, FIRST, SECOND = 61_000, 61_001, 61_002
WORK = """
import sys
import polars as pl
import tile_assets as ta
from tile_assets._src.cli.main import main

@ta.feature(per="graph")
def nodes(node):
    return node.group_by("file_id").agg(nodes=pl.len())

seed = int(sys.argv[1])
project = ta.Project("source", "out", seed=seed, max_configs=3, features=[nodes] * (seed % 2))
project.build(prune=True)
project.tag(f"seed_{seed}")
project.tag(f"seed_{seed}", delete=True)
project.gc("0s")
for command in (["export", "--to", "out/records"], ["report"], ["sync"])[: 2 if seed % 2 else 3]:
    main([*command, "--out", "out"], standalone_mode=False)
print(len(ta.scan("training", out="out").collect()), len(list(ta.GraphBatches(out="out"))))
"""
READ = "import tile_assets as ta; print(len(list(ta.GraphBatches(out='out'))))"


@pytest.fixture
def folder():
    """Not under pytest's folder, which only its owner may enter."""
    top = Path(tempfile.mkdtemp())
    top.chmod(0o755)
    tile_source(top / "source")
    for name in ("out", "cache"):
        (top / name).mkdir()
        os.chown(top / name, FIRST, GROUP)
        (top / name).chmod(0o770)
    yield top
    shutil.rmtree(top)


def run_as(user, folder, umask, *arguments):
    """The user may read anything, since Python may be in root's home, and write only by right."""
    may_read = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    identity = [f"--reuid={user}", f"--regid={user}", f"--groups={GROUP}", *may_read]
    done = subprocess.run(
        [needs.program("setpriv"), *identity, sys.executable, "-B", "-c", *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"TILE_ASSETS_CACHE": "cache", "HOME": str(folder), "TMPDIR": "/tmp"},
        umask=umask,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines()[-1]


def test_two_users_take_turns_to_build_and_read(folder):
    turns = [(FIRST, 0o002, 0), (SECOND, 0o077, 2), (SECOND, 0o022, 3), (FIRST, 0o022, 4)]
    for user, umask, seed in turns:
        assert run_as(user, folder, umask, WORK, seed) == "9 1"
        for path in (*(folder / "out").rglob("*"), *(folder / "cache").rglob("*")):
            if not any(part.startswith("dagster") for part in path.parts):
                assert (path.stat().st_gid, bool(path.stat().st_mode & stat.S_IRGRP)) == (
                    GROUP,
                    True,
                ), path


def test_another_users_old_files_in_a_cache_for_everyone_are_read(folder):
    (folder / "cache").chmod(0o1777)
    build = "import tile_assets as ta; ta.Project('source', 'out').build();"
    assert run_as(FIRST, folder, 0o022, build + READ) == "1"
    cached = list((folder / "cache").glob("*.arrays"))
    for path in cached:
        os.utime(path, (path.stat().st_mtime - 2 * 86_400,) * 2)
    assert run_as(SECOND, folder, 0o022, READ) == "1"
    assert {path.stat().st_uid for path in cached} == {FIRST}

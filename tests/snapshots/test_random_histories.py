"""Any sequence of edits, builds, kills, tags and collections ends as a clean build would."""

import itertools
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from tests.building import assert_same_tables, build, build_part, table_files
from tests.npz_files import save, tile_arrays, tile_path
from tests.snapshots.crashing import as_if_killed, before_every_step, seen
from tile_assets import Project, TileAssetsError

NAMES = [f"f{index:02}" for index in range(24)]


class History:
    def __init__(self, folder, out, seed):
        self.folder, self.random, self.count = folder, random.Random(seed), itertools.count()
        self.source, self.out = folder / "source", out
        self.settings = {"max_configs": 5, "on_bad_file": "skip"}
        self.tagged, self.shards = {}, []
        save(tile_path(self.source, "f10_always"), tile_arrays())
        self.build()

    def write(self):
        for name in self.random.sample(NAMES, 2):
            arrays = tile_arrays(self.random.randrange(4), nodes=self.random.choice([0, 6, 6]))
            save(tile_path(self.source, name), arrays)

    def grow(self):
        for index in range(self.random.randint(10, 16)):
            save(tile_path(self.source, NAMES[index]), tile_arrays(index))

    def shrink(self):
        for path in sorted(self.source.rglob("f??.npz"))[self.random.choice([0, 1]) :]:
            path.unlink()

    def choose(self):
        self.settings |= {"seed": self.random.randrange(3), "dedupe": self.random.random() < 0.5}

    def lose_a_plain_file(self):
        self.random.choice(table_files(self.out)).unlink()

    def convert_one_file(self):
        name = self.random.choice(sorted(self.source.rglob("*.npz"))).stem
        build_part(None, self.out, files=[f"train/{name}"])

    def stop_at_bad_files(self):
        with suppress(TileAssetsError):
            build(None, self.out, on_bad_file="fail")

    def kill(self):
        """Goes on from a copy that was taken at one of a build's steps."""
        self.write()
        steps, at, left = (
            itertools.count(),
            self.random.randrange(45),
            self.out.parent / f"out{next(self.count)}",
        )
        with before_every_step(
            self.out, lambda: next(steps) == at and as_if_killed(self.out, left)
        ):
            build(None, self.out, workers=1, **self.settings)
        self.out = left if left.exists() else self.out

    def tag(self):
        self.build()
        Project(out=self.out).tag(name := f"tag{next(self.count)}")
        self.tagged[name] = seen(self.out)

    def collect(self):
        Project(out=self.out).gc("0s")

    def build(self):
        build(self.source, self.out, **self.settings)
        self.shards.append(sum("file" in path.parts for path in table_files(self.out)))
        shutil.rmtree(clean := self.folder / "clean", ignore_errors=True)
        build(self.source, clean, **self.settings)
        assert_same_tables(self.out, clean)
        assert seen(self.out) == seen(clean)
        assert {name: seen(self.out, name) for name in self.tagged} == self.tagged
        assert Project(out=self.out).status(verify=True)["current"]


@pytest.mark.slow
def test_any_history_ends_as_a_clean_build_would_and_keeps_its_tags(tmp_path, out, small_shards):
    history = History(tmp_path, out, seed=int(not isinstance(out, Path)))
    steps = [name for name in vars(History) if name[0] != "_"] + ["kill", "collect", "write"]
    for name in (
        "grow",
        "tag",
        *history.random.sample(steps, len(steps)),
        "shrink",
        "collect",
        "build",
    ):
        getattr(history, name)()
    assert max(history.shards) >= 3 + max(history.shards[0], history.shards[-1]), "no redraw"

"""A plan is a pure function of the listing, the stored split and the tables."""

import copy
import shutil

from tests.building import build
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets import Project
from tile_assets._src.build import split_state
from tile_assets._src.build.planner import plan_split


def test_a_plan_reads_no_file_and_changes_no_argument(source, out, small_shards, monkeypatch):
    def record(*arguments):
        calls.append(arguments)
        return plan_split(*arguments)

    build(tile_source(source, 6), out)
    save(tile_path(source, "train_003"), tile_arrays(99))
    calls = []
    monkeypatch.setattr(split_state, "plan_split", record)
    Project(source, out).status()
    shutil.rmtree(source)
    shutil.rmtree(out)

    ((listing, stored, target, made),) = calls
    before = copy.deepcopy((listing, stored, made))
    plan = plan_split(listing, stored, target, made)
    (task,) = plan.tasks
    assert "train_003" in [file.file_id for file in task.read]
    assert plan.reasons["file"] == {"files changed": ["train_003"]}
    assert (listing, stored, made) == before
    assert plan_split(listing, stored, target, made) == plan

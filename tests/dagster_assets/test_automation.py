import shutil
import subprocess
import sys
import time
from unittest.mock import Mock

import dagster as dg
import pytest

from tests.building import build, materialize
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import TileAssetsError, feature, scan
from tile_assets._build.pipeline import Options
from tile_assets._dagster import automation, instance, sensors, steps
from tile_assets._dagster.automation import Automation
from tile_assets._dagster.code_location import build_definitions
from tile_assets._dagster.file_assets import file_partitions
from tile_assets._machine import this_process

pytestmark = pytest.mark.slow


def spans(tick):
    return [
        (request.job_name, *(value for tag, value in request.tags.items() if "partition" in tag))
        for request in tick.run_requests
    ]


def trained_on(out):
    return set(scan("training", out=out).collect()["file_id"])


def states(site):
    while site.tick("file_partition_states").asset_events:
        pass
    shown = [
        site.instance.get_status_by_partition(
            dg.AssetKey(["tile_xla", asset]), site.partitions, file_partitions("tile_xla")
        )
        for asset in ("raw_npz", "converted_npz")
    ]
    assert shown[0] == shown[1]
    return {
        key[-3:]: status and status.name
        for key, status in (shown[0] or dict.fromkeys(site.partitions)).items()
    }


def test_the_sensor_asks_for_one_run_for_the_splits_that_changed(site, source, out):
    tile_source(source, 150, 2, 1)
    save(layout_path(source, "x", "valid"), layout_arrays())
    tick = site.tick()
    assert spans(tick) == [
        ("tile_xla_tables", "train", "test"),
        ("layout_xla_random_tables", "valid"),
    ]
    assert len(site.partitions) == 153
    assert site.tick().run_requests == []
    assert site.obey(tick) == [True, True]
    tile_path(source, "train_000").touch()
    assert site.tick().run_requests == []

    tile_path(source, "valid_000", "valid").unlink()
    tick = site.tick()
    assert spans(tick) == [("tile_xla_tables", "valid")]
    assert "valid/valid_000" not in site.partitions
    site.obey(tick)
    assert len(trained_on(out)) == 152


def test_an_idle_tick_plans_nothing(site, source, out, monkeypatch):
    build(tile_source(source), out)
    site.tick()
    monkeypatch.setattr(sensors, "split_statuses", None)
    assert site.tick().skip_message


def test_a_file_that_is_still_being_copied_is_left_alone(site, source, out, monkeypatch):
    def let_time_pass():
        clock = Mock(wraps=time, time=Mock(return_value=time.time() + 100))
        monkeypatch.setattr(automation, "time", clock)
        monkeypatch.setattr(steps, "time", clock)

    site.define(Automation(settle_seconds=100))
    tile_source(source, 1)
    time.sleep(0.05)
    let_time_pass()
    time.sleep(0.05)
    tile_path(source, "partial").write_bytes(b"PK\x03\x04")
    assert site.obey(site.tick()) == [True]
    assert (site.partitions, trained_on(out)) == (["train/train_000"], {"train_000"})
    assert site.tick().run_requests == []

    save(tile_path(source, "partial"), tile_arrays())
    let_time_pass()
    assert site.obey(site.tick()) == [True]
    assert trained_on(out) == {"train_000", "partial"}


def test_a_bad_file_fails_once_and_the_view_shows_every_files_state(site, source, out, monkeypatch):
    monkeypatch.setattr(sensors, "_FILES_A_TICK", 2)
    tile_source(source, 4)
    tile_path(source, "train_001").write_text("<html>")
    tick = site.tick()
    assert set(states(site).values()) == {None}
    assert site.obey(tick) == [False]
    assert site.obey(site.tick()) == [True]
    assert [site.tick().run_requests for _ in range(2)] == [[], []]
    assert len(trained_on(out)) == 3

    assert len(site.tick("file_partition_states").asset_events) == 2
    assert states(site) == {
        "000": "MATERIALIZED",
        "001": "FAILED",
        "002": "MATERIALIZED",
        "003": "MATERIALIZED",
    }

    save(tile_path(source, "train_001"), tile_arrays(1))
    save(tile_path(source, "train_002"), tile_arrays(2))
    tile_path(source, "train_003").write_text("")
    assert site.obey(site.tick()) == [False]
    monkeypatch.undo()
    events = site.tick("file_partition_states").asset_events
    assert sorted(event.partition[-3:] for event in events) == ["001", "001", "002", "002"]
    assert states(site) == {
        "000": "MATERIALIZED",
        "001": "MATERIALIZED",
        "002": "MATERIALIZED",
        "003": "FAILED",
    }


def test_removing_a_bad_file_clears_the_failure(site, source, out):
    build(tile_source(source), out)
    tile_path(source, "bad").touch()
    assert site.obey(site.tick()) == [False]
    assert site.tick().run_requests == []
    tile_path(source, "bad").unlink()
    assert site.obey(site.tick()) == [True]
    assert site.tick().run_requests == []


def test_a_split_that_cannot_be_rebuilt_holds_up_no_other(site, source, out):
    build(tile_source(source, 1, 2, 1), out)
    tile_path(source, "valid_000", "valid").write_bytes(b"")
    site.obey(site.tick())
    next(out.glob("tile_xla/edge/split=valid/*")).write_bytes(b"")
    for split in ("train", "test"):
        save(tile_path(source, f"new_{split}", split), tile_arrays())
    assert site.obey(site.tick()) == [True, True, False]
    assert {"new_train", "new_test"} <= trained_on(out)


def test_a_collection_that_was_pruned_leaves_the_view(site, source, out):
    save(layout_path(tile_source(source), "x"), layout_arrays())
    site.obey(site.tick())
    shutil.rmtree(source / "layout")
    training = dg.AssetKey(["layout_xla_random", "training"])
    site.tick()
    assert site.instance.get_materialized_partitions(training) == {"train"}
    build(source, out, prune=True)
    site.tick()
    assert site.instance.get_materialized_partitions(training) == set()
    assert site.instance.get_dynamic_partitions("layout_xla_random_files") == []


def test_converting_a_file_by_hand_leads_to_the_rest_of_its_split(site, source, out):
    build(tile_source(source), out)
    site.tick()
    save(tile_path(source, "train_001"), tile_arrays(configs=2))
    assert site.materialize("train/train_001", job="tile_xla_files").success
    assert site.obey(site.tick()) == [True]
    assert scan("training", out=out).collect().height == 26


def test_a_vanished_source_or_split_is_left_as_it_was(site, source, out):
    build(tile_source(source, 1, 1, 1), out)
    site.tick()
    shutil.rmtree(source / "tile/xla/valid")
    for split in ("train", "test"):
        save(tile_path(source, "new", split), tile_arrays())
    assert spans(site.tick()) == [("tile_xla_tables", "train"), ("tile_xla_tables", "test")]
    shutil.rmtree(source)
    assert "does not exist" in site.tick().skip_message
    assert "does not exist" in site.nightly().skip_message
    assert len(site.partitions) == 5


def test_the_schedule_backfills_what_is_missing_or_stale_and_then_skips(site, source, out):
    materialize(tile_source(source, 2, 1), out, "train", "valid")  # On another instance.
    tick = site.nightly()
    assert spans(tick) == [("tile_xla_tables", "train", "valid")]
    assert site.obey(tick) == [True]
    assert site.nightly().skip_message == "Every partition of tile_xla is current."
    assert "no files for layout_nlp_random" in site.nightly("layout_nlp_random").skip_message

    next(out.glob("tile_xla/training/split=valid/*")).write_bytes(b"")
    tick = site.nightly()
    assert spans(tick) == [("tile_xla_tables", "valid")]
    assert site.obey(tick) == [True]
    assert len(trained_on(out)) == 3


def test_the_schedule_takes_its_cron_and_zone_from_the_environment():
    chosen = Automation.from_environment(
        {"TILE_ASSETS_CRON": "30 4 * * 1", "TILE_ASSETS_TIMEZONE": "Asia/Tokyo"}
    )
    found = {
        (s.cron_schedule, s.execution_timezone)
        for s in build_definitions(Options(), chosen).schedules
    }
    assert found == {("30 4 * * 1", "Asia/Tokyo")}
    for name in ("TILE_ASSETS_CRON", "TILE_ASSETS_TIMEZONE", "TILE_ASSETS_SETTLE_SECONDS"):
        with pytest.raises(TileAssetsError, match=name):
            build_definitions(Options(), Automation.from_environment({name: "soon"}))


def test_the_sensor_waits_for_a_live_build_and_clears_away_a_killed_one(site, source):
    tile_source(source)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as build:
        tags = {instance.PROCESS_TAG: f"{this_process().rpartition(':')[0]}:{build.pid}"}
        run = site.instance.add_run(
            dg.DagsterRun("tile_xla_tables", tags=tags, status=dg.DagsterRunStatus.STARTED)
        )
        assert site.tick().run_requests == []
        build.kill()
    assert len(site.tick().run_requests) == 1
    assert site.instance.get_run_by_id(run.run_id).is_failure


def test_automation_follows_a_named_collection_and_a_projects_features(site, source, out):
    @feature(per="graph")
    def nodes(node):
        return node.group_by("file_id").len("nodes")

    save(source / "tile/mine/train/a.npz", tile_arrays())
    build(source, out, collections="tile_mine", features=[nodes])
    save(source / "tile/mine/train/b.npz", tile_arrays(nodes=4))
    site.define(Automation(settle_seconds=0))
    assert "features that this build lacks" in site.tick().skip_message

    site.define(Automation(settle_seconds=0), features=[nodes])
    assert (
        spans(site.nightly("tile_mine"))
        == spans(tick := site.tick())
        == [("tile_mine_tables", "train")]
    )
    assert site.obey(tick) == [True]
    assert site.instance.get_dynamic_partitions("tile_mine_files") == ["train/a", "train/b"]
    assert set(scan("training", "train", "tile_mine", out).collect()["nodes"]) == {6, 4}

import os
import shutil
import subprocess
import sys
import time

import pytest

from tests import needs
from tests.building import build, later, status, stored_copy
from tests.dagster.sites import QUIET, Site, key, spans
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import TileAssetsError, baseline, feature, features, scan, score
from tile_assets._src.dagster import automation, reconcile, steps
from tile_assets._src.dagster.code_location import own_location
from tile_assets._src.options import Options

pytestmark = pytest.mark.slow


def trained_on(out):
    return set(scan("training", out=out).collect()["file_id"])


def file_states(site):
    site.settle("file_partition_states")
    shown = site.shown("tile_xla/raw_npz")
    assert shown == site.shown("tile_xla/converted_npz")
    return {name[-3:]: status for name, status in shown.items()}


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
    site.tick()
    monkeypatch.setattr(automation, "split_statuses", None)
    assert site.tick().skip_message


def wait_for_the_next_file_time(folder):
    """The kernel dates files by a coarse clock, which no test can replace."""
    start = time.time_ns()
    while folder.stat().st_ctime_ns <= start:
        os.utime(folder)


def test_a_file_that_is_still_being_copied_is_left_alone(site, source, out, monkeypatch):
    def let_time_pass():
        later(monkeypatch, 100, automation, steps)

    site.define(settle_seconds=100)
    tile_source(source, 1)
    wait_for_the_next_file_time(source)
    let_time_pass()
    wait_for_the_next_file_time(source)
    tile_path(source, "partial").write_bytes(b"PK\x03\x04")
    assert site.obey(site.tick()) == [True]
    assert (site.partitions, trained_on(out)) == (["train/train_000"], {"train_000"})
    assert site.tick().run_requests == []

    save(tile_path(source, "partial"), tile_arrays())
    let_time_pass()
    assert site.obey(site.tick()) == [True]
    assert trained_on(out) == {"train_000", "partial"}


def test_a_bad_file_fails_once_and_the_view_shows_every_files_state(site, source, out, monkeypatch):
    monkeypatch.setattr(reconcile, "_EVENTS_PER_TICK", 2)
    tile_source(source, 4)
    tile_path(source, "train_001").write_text("<html>")
    tick = site.tick()
    assert file_states(site) == {}
    assert site.obey(tick) == [False]
    assert site.obey(site.tick()) == [True]
    assert [site.tick().run_requests for _ in range(2)] == [[], []]
    assert len(trained_on(out)) == 3

    tick = site.tick("file_partition_states")
    assert (len(tick.asset_events), spans(tick)) == (2, [("tile_xla_files", "train/train_001")])
    assert site.obey(tick) == [False]
    assert file_states(site) == {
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
    tick = site.tick("file_partition_states")
    assert [event.partition[-3:] for event in tick.asset_events] == ["002", "002"]
    # A run replaces the failed run of the repaired file, and with it the banner on its partition.
    assert [partition[-3:] for _, partition in spans(tick)] == ["001", "003"]
    assert site.obey(tick) == [True, False]
    assert file_states(site) == {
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
    stored_copy(next(out.glob("tile_xla/edge/split=valid/*"))).write_bytes(b"")
    for split in ("train", "test"):
        save(tile_path(source, f"new_{split}", split), tile_arrays())
    assert site.obey(site.tick()) == [True, True, False]
    assert {"new_train", "new_test"} <= trained_on(out)


def test_every_failure_of_a_range_clears_once_the_file_is_replaced(site, source):
    tile_source(source, 3, 1, 1)
    site.obey(site.tick())
    site.tick()
    tile_path(source, "train_001").write_bytes(tile_path(source, "train_001").read_bytes()[:99])
    assert not site.materialize("train", "valid", "test").success
    assert set(site.shown("tile_xla/training").values()) == {"FAILED"}
    tick = site.tick()
    assert spans(tick) == [("tile_xla_tables", "valid", "test")]
    site.obey(tick)
    assert site.shown("tile_xla/training")["train"] == "FAILED"
    save(tile_path(source, "train_001"), tile_arrays())
    site.settle("source_changes")
    assert set(site.shown("tile_xla/training").values()) == {"MATERIALIZED"}


def test_a_run_that_fails_is_tried_again_ever_more_slowly(site, source, monkeypatch):
    @feature(per="graph")
    def moody(node):
        assert (source / "mood").exists()
        return node.group_by("file_id").len("nodes")

    tile_source(source)
    site.define(features=[moody])
    found = []
    for seconds in (0, 30, 70, 150, 200):
        later(monkeypatch, seconds, reconcile)
        found.append(site.obey(site.tick()))
    assert found == [[False], [], [False], [], [False]]
    (source / "mood").touch()
    later(monkeypatch, 500, reconcile)
    assert site.obey(site.tick()) == [True]


def test_a_bad_file_is_named_for_as_long_as_it_is_left_out(site, source, out):
    def report(*flags):
        invoke("report", "--out", out, *flags)
        return (out / "report.html").read_text()

    build(tile_source(source), out)
    tile_path(source, "cut").write_bytes(b"PK\x03\x04")
    assert site.obey(site.tick()) == [False]
    assert "No bad file was left out" not in report()
    save(tile_path(source, "good"), tile_arrays())
    assert site.obey(site.tick()) == [True]
    assert site.check_results("tile_xla/file", "no_skipped_files") == {"train": "FAILED"}
    assert "<code>train/cut</code>" in report()

    tile_path(source, "cut").unlink()
    assert site.obey(site.tick()) == [True]
    assert site.check_results("tile_xla/file", "no_skipped_files") == {"train": "SUCCEEDED"}
    assert "No bad file was left out" in report()
    assert "<code>train/cut</code>" in report("--snapshot", 2)


def test_a_skipped_file_shows_as_failed_too(site, source, out):
    tile_path(tile_source(source, 1), "bad").touch()
    build(source, out, on_bad_file="skip")
    site.tick()
    assert file_states(site) == {"000": "MATERIALIZED", "bad": "FAILED"}


def test_what_a_command_built_reaches_the_view_once(site, source, out):
    build(tile_source(source, 3, 1), out)
    site.settle("table_states")
    both = dict.fromkeys(("train", "valid"), "SUCCEEDED")
    assert site.shown("tile_xla/training") == dict.fromkeys(both, "MATERIALIZED")
    assert site.check_results("tile_xla/file", "no_leakage") == both

    shutil.copy(tile_path(source, "train_000"), tile_path(source, "twin", "valid"))
    site.materialize("valid")
    (request,) = site.settle("table_states")  # The run told of valid, but train has a twin too.
    assert request.tags["dagster/partition"] == "train"
    assert {check.asset_key for check in request.asset_check_keys} == {key("tile_xla/file")}
    assert site.check_results("tile_xla/file", "no_leakage") == dict.fromkeys(both, "FAILED")


def test_no_asset_before_a_first_run_is_without_an_event_unless_it_is_needed(site, source):
    """That is when Dagster warns that the run may fail."""
    tile_source(source)
    site.settle("table_states")
    specs = {spec.key: spec for spec in site.defs.resolve_all_asset_specs()}
    upstream = {
        dep.asset_key
        for spec in specs.values()
        for dep in spec.deps
        if specs[dep.asset_key].group_name != spec.group_name
    }
    bare = {each for each in upstream if not site.instance.get_latest_materialization_event(each)}
    assert {each.path[0] for each in bare} == {"tile_xla"}
    assert key("tile_xla/converted_npz") not in bare
    assert site.shown("layout_nlp_random/training") == site.shown("tile_xla/converted_npz") == {}


def test_a_pruned_collection_shows_no_rows_and_keeps_its_history(site, source, out):
    def rows():
        site.tick()
        site.settle("table_states")
        metadata = site.latest("layout_xla_random/training", "train").metadata
        return metadata["dagster/partition_row_count"].value

    save(layout_path(tile_source(source), "x"), layout_arrays())
    site.obey(site.tick())
    shutil.rmtree(source / "layout")
    assert rows() > 0
    build(source, out, prune=True)
    assert rows() == 0
    assert site.instance.get_dynamic_partitions("layout_xla_random_files") == []
    assert len(site.instance.fetch_materializations(key("layout_xla_random/edge"), 9).records) == 2


def test_the_sensors_leave_another_outputs_history_alone(site, source, instance, tmp_path):
    save(layout_path(tile_source(source, 1), "x"), layout_arrays())
    site.obey(site.tick())
    theirs = site.latest("layout_xla_random/training", "train")
    save(tile_path(tmp_path / "other", "mine"), tile_arrays())
    other = Site(tmp_path / "other", tmp_path / "other_out", instance)
    for sensor in ("source_changes", "file_partition_states", "table_states"):
        other.settle(sensor)
    assert site.latest("layout_xla_random/training", "train") == theirs
    assert instance.get_dynamic_partitions("layout_xla_random_files") == ["train/x"]
    assert site.partitions == ["train/train_000", "train/mine"]


def test_a_request_builds_the_same_thing_on_a_machine_with_other_defaults(
    site, source, out, instance, tmp_path, monkeypatch, on_disk
):
    monkeypatch.setenv("TILE_ASSETS_OUT", str(out))
    monkeypatch.setenv("TILE_ASSETS_SOURCE", str(tile_source(source)))
    here = Site(None, None, instance)
    ticks = here.tick(), here.nightly()
    monkeypatch.setenv("TILE_ASSETS_OUT", str(tmp_path / "elsewhere"))
    monkeypatch.delenv("TILE_ASSETS_SOURCE")
    assert [here.obey(tick) for tick in ticks] == [[True], [True]]
    assert (len(trained_on(out)), (tmp_path / "elsewhere").exists()) == (3, False)


def test_converting_a_file_by_hand_leads_to_the_rest_of_its_split(site, source, out):
    build(tile_source(source), out)
    site.tick()
    save(tile_path(source, "train_001"), tile_arrays(configs=2))
    assert site.materialize("train/train_001", job="tile_xla_files").success
    assert site.obey(site.tick()) == [True]
    assert scan("training", out=out).collect().height == 26


def test_a_vanished_source_or_split_is_left_as_it_was(site, source, out, on_disk):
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


def test_the_schedule_backfills_what_is_missing_or_stale_and_then_skips(site, source, out, on_disk):
    build(tile_source(source, 2, 1), out)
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
    chosen = {"TILE_ASSETS_CRON": "30 4 * * 1", "TILE_ASSETS_TIMEZONE": "Asia/Tokyo"}
    found = {
        (s.cron_schedule, s.execution_timezone) for s in own_location(Options(), chosen).schedules
    }
    assert found == {("30 4 * * 1", "Asia/Tokyo")}
    for name in ("TILE_ASSETS_CRON", "TILE_ASSETS_TIMEZONE", "TILE_ASSETS_SETTLE_SECONDS"):
        with pytest.raises(TileAssetsError, match=name):
            own_location(Options(), {name: "soon"})


def test_the_sensor_waits_for_a_live_build_but_not_for_a_killed_one(site, source, out):
    tile_source(source)
    script = (
        "import sys; from tile_assets._src.read.output import open_store\n"
        "from tile_assets._src.snapshots.lease import leased\n"
        "with leased(open_store(sys.argv[1]), 'tile_xla'): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, out], **pipes) as build:
        build.stdout.readline()
        assert site.tick().run_requests == []
        build.kill()
    assert len(site.tick().run_requests) == 1


def test_the_ui_shows_only_the_collections_that_the_project_names(site, source, out):
    save(layout_path(tile_source(source), "x"), layout_arrays())
    build(source, out)
    site.define(collections=["tile_xla"])
    keys = {spec.key.path[0] for spec in site.defs.resolve_all_asset_specs()}
    assert keys == {"tile_xla", "submission"}
    site.settle("table_states")
    assert {each.path[0] for each in site.instance.all_asset_keys()} == {"tile_xla"}


def test_a_failure_clears_beside_a_skipped_file_and_where_the_source_has_no_files(
    site, source, out
):
    tile_path(tile_source(source, 1), "bad").touch()
    build(source, out, on_bad_file="skip")
    for collection in ("tile_xla", "layout_nlp_random"):
        site.materialize("train", "valid", job=f"{collection}_tables", max_configs="ten")
        assert site.shown(f"{collection}/training") == {"train": "FAILED", "valid": "FAILED"}
    site.settle("source_changes")
    site.settle("table_states")
    for collection in ("tile_xla", "layout_nlp_random"):
        assert set(site.shown(f"{collection}/training").values()) == {"MATERIALIZED"}


def test_a_feature_that_was_added_since_loading_is_kept_up_but_not_shown(site, source, out):
    build(tile_source(source), out, features=[features.tile_costs])
    save(tile_path(source, "new"), tile_arrays())
    assert site.settle("table_states")
    assert not site.instance.has_asset_key(key("tile_xla/tile_costs"))
    assert site.obey(site.tick()) == [True]
    assert "new" in scan("tile_costs", out=out).collect()["file_id"]


def test_automation_follows_a_named_collection_and_a_projects_features(site, source, out, on_disk):
    @feature(per="graph")
    def nodes(node):
        return node.group_by("file_id").len("nodes")

    save(source / "tile/mine/train/a.npz", tile_arrays())
    build(source, out, collections="tile_mine", features=[nodes])
    save(source / "tile/mine/train/b.npz", tile_arrays(nodes=4))
    site.define(features=[nodes])
    assert (
        spans(site.nightly("tile_mine"))
        == spans(tick := site.tick())
        == [("tile_mine_tables", "train")]
    )
    assert site.obey(tick) == [True]
    assert site.instance.get_dynamic_partitions("tile_mine_files") == ["train/a", "train/b"]
    assert set(scan("training", "train", "tile_mine", out).collect()["nodes"]) == {6, 4}


def test_a_model_that_a_command_trained_is_shown_once_and_the_sensor_trains_none(site, source, out):
    needs.extra("lightgbm")

    def shown():
        site.settle("table_states")
        assets = [key(f"tile_xla/{name}") for name in ("ranker", "predictions", "scores")]
        return [site.instance.fetch_materializations(each, 9).records for each in assets]

    build(tile_source(source, 8, 2), out)
    assert (shown(), status(out)["models"]) == ([[], [], []], [])
    invoke("train", "--out", out)
    (ranker,), _, (scores,) = shown()
    assert ranker.asset_materialization.metadata["feature_importances"].records
    expected = score(baseline.predict(out=out), out=out).overall["top_1_slowdown"]
    assert scores.asset_materialization.metadata["top_1_slowdown"].value == expected

    job = site.defs.resolve_implicit_global_asset_job_def()
    assets = [key(f"tile_xla/{name}") for name in ("ranker", "predictions", "scores")]
    job.execute_in_process(QUIET, instance=site.instance, asset_selection=assets)
    assert list(map(len, shown())) == [2, 2, 2]
    invoke("train", "--out", out, "--rounds", 2)
    assert list(map(len, shown())) == [3, 3, 3]

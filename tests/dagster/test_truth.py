"""What an instance shows when something is wrong."""

import shutil

import dagster as dg
import pytest

from tests.building import build, flip_a_bit, status
from tests.dagster.sites import key
from tests.invoking import invoke
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets import feature, scan
from tile_assets._src.dagster.steps import range_tags

pytestmark = pytest.mark.slow


@feature(per="graph")
def nodes(node):
    return node.group_by("file_id").len("nodes")


@feature(per="graph")
def broken(node):
    raise ValueError("not yet")


def overview(site, asset, check):
    """The one result that an asset's overview shows."""
    wanted = dg.AssetCheckKey(key(asset), check)
    record = site.instance.event_log_storage.get_latest_asset_check_execution_by_key([wanted])
    return record[wanted].event.dagster_event.event_specific_data


def failure(result):
    return result.get_step_failure_events()[0].step_failure_data.user_failure_data.description


def test_a_split_that_the_source_has_lost_keeps_its_rows_and_is_named(site, source, out, on_disk):
    build(tile_source(source, 1, 1), out)
    site.settle("table_states")
    assert overview(site, "tile_xla/file", "split_in_source").passed
    shutil.rmtree(source / "tile/xla/valid")
    site.settle("table_states")
    assert site.check_results("tile_xla/file", "split_in_source") == {
        "train": "SUCCEEDED",
        "valid": "FAILED",
    }
    assert not overview(site, "tile_xla/file", "split_in_source").passed
    site.settle("source_changes")
    for said in (
        site.tick().skip_message,
        site.nightly().skip_message,
        invoke("status", "--out", out),
    ):
        assert "tile_xla valid is built, but the source has no files for it" in said
        assert "--prune" in said
    assert len(scan("file", "valid", out=out).collect()) == 1


def test_a_run_cannot_change_the_source_unless_the_project_does(site, source, out, tmp_path):
    build(tile_source(source, 1, 1), out)
    other = tile_source(tmp_path / "other", 2)
    said = failure(site.materialize("train", source=str(other)))
    assert "change the project's source" in said
    assert (status(out)["snapshot"], status(out)["source"]) == (1, str(source))

    site.source = other
    site.define()
    result = site.materialize("train")
    log = " ".join(entry.user_message for entry in site.instance.all_logs(result.run_id))
    assert "All splits of tile_xla will follow it. Snapshot 1 has the old tables" in log
    assert len(scan("file", "train", out=out).collect()) == 2


def test_a_check_that_fails_in_any_split_shows_as_failed(site, source, out):
    tile_source(source, 1, 1, 1)
    shutil.copy(tile_path(source, "valid_000", "valid"), tile_path(source, "copy"))
    save(tile_path(source, "test_000", "test"), tile_arrays(7, nodes=9))
    assert site.materialize("train", "valid", "test").success
    assert site.check_results("tile_xla/file", "no_leakage")["test"] == "SUCCEEDED"
    shown = overview(site, "tile_xla/file", "no_leakage")
    assert not shown.passed
    assert {"train/copy", "valid/valid_000"} <= set(shown.metadata["file_ids"].value)
    assert "has the warning no_leakage" in invoke("status", "--out", out)

    tile_path(source, "copy").unlink()
    save(tile_path(source, "valid_000", "valid"), tile_arrays(8, nodes=11))
    site.materialize("train")
    site.materialize("valid")
    site.settle("table_states")
    assert overview(site, "tile_xla/file", "no_leakage").passed


@pytest.mark.parametrize("is_built", [True, False])
def test_a_feature_that_raises_fails_only_itself_and_what_follows(site, source, out, is_built):
    tile_source(source, 2)
    if is_built:
        build(source, out)
    site.define(features=[broken])
    assert "not yet" in failure(site.materialize("train"))
    tables = ("file", "node", "config", "graph_features", "broken", "training", "column_stats")
    failed = [name for name in tables if site.shown(f"tile_xla/{name}") == {"train": "FAILED"}]
    # A failed build commits nothing, so tables that were never built are not shown as made.
    assert failed == ["broken", "training", "column_stats"] if is_built else failed == [*tables]


def test_a_feature_that_the_project_has_lost_is_a_failed_run(site, source, out, on_disk):
    build(tile_source(source, 1), out, features=[nodes])
    (request,) = site.tick().run_requests
    result = site.run(request.job_name, request.tags, **request.run_config)
    assert "that this build lacks: nodes" in failure(result)
    assert "prune" in failure(result)
    assert site.shown("tile_xla/training") == {"train": "FAILED"}
    assert site.tick().run_requests == []
    assert site.obey(site.nightly()) == [False]
    build(source, out, prune=True)
    site.obey(site.tick())
    site.settle("table_states")
    assert site.shown("tile_xla/training") == {"train": "MATERIALIZED"}


def test_a_new_features_event_has_its_columns(site, source):
    tile_source(source, 1)
    site.define(features=[nodes])
    assert site.materialize("train").success
    for table in ("nodes", "training"):
        schema = site.latest(f"tile_xla/{table}", "train").metadata["dagster/column_schema"].value
        assert "nodes" in [column.name for column in schema.columns]


def test_a_check_says_when_it_compared_nothing(site, source):
    tile_source(source, 0, 1)
    assert site.materialize("valid").success
    shown = overview(site, "tile_xla/node", "opcodes_seen_in_train")
    assert shown.metadata["note"].value == "Nothing was compared, since train is not built."


def test_a_sensors_run_that_is_edited_cannot_change_the_source_but_can_use_another_output(
    site, source, out, tmp_path
):
    def edited(**places):
        config = {"warehouse": {"config": {name: str(path) for name, path in places.items()}}}
        return site.run(request.job_name, request.tags, resources=config)

    tile_source(source, 1)
    (request,) = site.tick().run_requests
    build(source, out)
    site.source, other = None, tile_source(tmp_path / "other", 3)
    site.define()
    assert f"run `tile-assets build --source {other}`" in failure(edited(source=other, out=out))
    assert edited(source=other, out=tmp_path / "new").success
    assert [len(scan("file", out=each).collect()) for each in (out, tmp_path / "new")] == [1, 3]


@pytest.mark.parametrize("repair", ["run", "command"])
def test_a_blocking_failure_shows_until_its_repair_and_stops_no_other_split(
    site, source, out, repair
):
    build(tile_source(source, 1, 1), out)
    site.settle("table_states")
    flip_a_bit(next(out.glob("tile_xla/node/split=valid/*.parquet")))
    checks = [dg.AssetCheckKey(key("tile_xla/node"), "schema")]
    for split in ("valid", "train"):
        site.run("tile_xla_tables", range_tags([split]), checks=checks)
    assert site.check_results("tile_xla/node", "schema") == {
        "train": "SUCCEEDED",
        "valid": "FAILED",
    }
    assert not overview(site, "tile_xla/node", "schema").passed
    assert site.materialize("train").success
    shown = overview(site, "tile_xla/node", "schema")
    assert (shown.passed, shown.severity.name) == (False, "ERROR")
    if repair == "run":
        assert site.materialize("valid").success
    else:
        assert site.settle("table_states") == []
        build(source, out)
        assert site.settle("table_states")
    assert overview(site, "tile_xla/node", "schema").passed
    assert set(site.check_results("tile_xla/node", "schema").values()) == {"SUCCEEDED"}


def test_the_table_sensor_does_not_clear_the_failure_for_a_lost_feature(site, source, out, on_disk):
    build(tile_source(source, 1), out, features=[nodes])
    site.settle("source_changes")
    site.settle("table_states")
    assert site.shown("tile_xla/training")["train"] == "FAILED"


def test_a_repaired_file_gets_one_run_and_then_an_event(site, source, on_disk):
    path = tile_path(tile_source(source, 2), "train_000")
    path.write_bytes(b"")
    site.obey(site.tick())
    site.obey(site.tick("file_partition_states"))
    save(path, tile_arrays())
    site.obey(site.tick())
    (request,) = site.tick("file_partition_states").run_requests
    nowhere = {"warehouse": {"config": {"source": str(source / "absent")}}}
    assert not site.run(request.job_name, request.tags, resources=nowhere).success
    assert site.settle("file_partition_states") == []
    assert set(site.shown("tile_xla/converted_npz").values()) == {"MATERIALIZED"}

import errno

import dagster as dg
import numpy as np
import polars as pl
import pytest

from tests.building import assert_same_tables, build, stamps, status, table_files
from tests.npz_files import save, tile_arrays, tile_path, tile_source, worked_example
from tile_assets import scan, tfrecord
from tile_assets._build import run, task
from tile_assets._dagster.partitions import sync_partitions
from tile_assets._schema.collections import OFFICIAL
from tile_assets._tables.inputs import Shard
from tile_assets.definitions import defs

pytestmark = pytest.mark.slow

BASE = {"file", "node", "edge", "config", "computation"}
AGGREGATES = {"opcode_counts", "node_sums", "graph_features"}
LINEAGE = {
    "raw_npz": set(),
    "converted_npz": {"raw_npz"},
    **{table: {"converted_npz"} for table in BASE},
    "opcode_counts": {"node"},
    "node_sums": {"node"},
    "graph_features": BASE - {"file"},
    "training": {"config", "node", *AGGREGATES},
    "column_stats": {"training"},
    "tfrecords": {"training"},
    "ranker": {"training", "column_stats"},
    "predictions": {"ranker", "config", *AGGREGATES},
    "scores": {"predictions"},
}


def metadata(result, table):
    events = [event.materialization for event in result.get_asset_materialization_events()]
    return {
        event.partition: event.metadata for event in events if event.asset_key.path[-1] == table
    }


def failed_checks(result):
    return {
        f"{check.asset_key.path[-1]}/{check.check_name}": check.metadata["file_ids"].value
        for check in result.get_asset_check_evaluations()
        if not check.passed
    }


def failure(result):
    (event,) = result.get_step_failure_events()
    return event.step_failure_data.user_failure_data.description


@pytest.mark.parametrize("collection", OFFICIAL)
def test_the_asset_graph(collection):
    specs = {
        spec.key.path[-1]: spec
        for spec in defs.resolve_all_asset_specs()
        if spec.key.path[0] == collection
    }
    assert {
        name: {dep.asset_key.path[-1] for dep in spec.deps} for name, spec in specs.items()
    } == LINEAGE
    assert all(spec.description for spec in specs.values())
    assert specs["raw_npz"].group_name == specs["converted_npz"].group_name == f"{collection}_files"
    for table in (*BASE, *AGGREGATES, "training", "column_stats"):
        spec = specs[table]
        assert (spec.group_name, spec.partitions_def.get_partition_keys()) == (
            collection,
            ["train", "valid", "test"],
        )
        assert all(column.description for column in spec.metadata["dagster/column_schema"].columns)
        for deps in spec.metadata.get("dagster/column_lineage").deps_by_column.values():
            for dep in deps:
                parent = specs[dep.asset_key.path[-1]].metadata["dagster/column_schema"]
                assert dep.column_name in {column.name for column in parent.columns}


def test_a_range_reports_each_split_and_skips_one_that_is_absent(site, source):
    tile_source(source, 3, 0, 1)
    result = site.materialize("train", "valid", "test", max_configs=5)
    assert result.success
    shown = metadata(result, "training")
    assert [
        shown[split]["dagster/partition_row_count"].value for split in ("train", "valid", "test")
    ] == [15, 0, 5]
    assert [
        shown["train"][name].value for name in ("source_files", "shards_rebuilt", "shards_reused")
    ] == [3, 1, 0]
    assert shown["train"]["snapshot"].value == 1
    assert shown["train"]["preview"].records[0].data["file_id"] == "train_000"
    assert all(
        "plot" in metadata(result, table)["train"]
        for table in ("training", "config", "opcode_counts")
    )

    save(tile_path(source, "![x](y) <b>"), tile_arrays())
    shown = metadata(site.materialize("train"), "node")["train"]
    assert shown["rebuilt_because"].value == {"files added": ["![x](y) <b>"]}
    assert not any(
        "![x]" in value.value
        for value in shown.values()
        if isinstance(value, dg.MarkdownMetadataValue)
    )


@pytest.mark.parametrize("table", ["edge", "node_sums", "training"])
def test_an_asset_materializes_alone_on_an_empty_output(site, source, out, table):
    tile_source(source)
    result = site.materialize("train", assets=[f"tile_xla/{table}"])
    assert [event.asset_key.path[-1] for event in result.get_asset_materialization_events()] == [
        table
    ]
    assert scan(table, out=out).collect()["file_id"].n_unique() == 3
    assert not (out / "tile_xla/column_stats").exists()


def test_file_partitions_record_versions_from_content_and_fail_one_by_one(site, source, out):
    tile_source(source, 4)
    tile_path(source, "train_001").write_text("<html>")
    save(tile_path(source, "train_003"), worked_example())
    keys = [f"train/train_00{index}" for index in range(4)]
    sync_partitions(site.instance, "tile_xla", keys)

    alone = site.materialize(keys[3], job="tile_xla_files", assets=["tile_xla/raw_npz"])
    assert "reduce calls computation 0" in metadata(alone, "raw_npz")[keys[3]]["structure"].value
    assert table_files(out) == []

    result = site.materialize(*keys[:3], job="tile_xla_files")
    assert "train/train_001.npz: it is an HTML" in failure(result)
    hashes = dict(
        scan("file", out=out).select("train/" + pl.col("file_id"), "content_hash").collect().rows()
    )
    assert list(hashes) == [keys[0], keys[2]]
    events = [event.materialization for event in result.get_asset_materialization_events()]
    assert [(event.partition, event.tags["dagster/data_version"]) for event in events] == [
        item for item in hashes.items() for _ in ("raw", "converted")
    ]
    assert site.materialize(keys[3], job="tile_xla_files").success


def test_passing_io_errors_are_retried_and_bad_input_and_a_full_disk_are_not(
    site, source, out, tmp_path, monkeypatch
):
    errors, attempts = [errno.EIO], []

    def flaky(writer, work):
        attempts.extend([work] * ("file" in work.make))
        if errors:
            raise OSError(errors.pop(), "trouble")
        return task.make_shard(writer, work)

    tile_source(source)
    with monkeypatch.context() as patch:
        patch.setattr(run, "make_shard", flaky)
        assert site.materialize("train").success
        assert len(attempts) == 2
        build(source, tmp_path / "clean")
        assert_same_tables(out, tmp_path / "clean")

        attempts.clear()
        tile_path(source, "bad").touch()
        errors.append(errno.ENOSPC)
        assert "Finished shards are kept" in failure(site.materialize("train"))
        assert "bad.npz: it is empty" in failure(site.materialize("train"))
        assert len(attempts) == 2


def spoil(change):
    """A change to the rows of the second file."""
    return lambda rows: pl.concat(
        change(part) if name == "train_001" else part
        for (name,), part in rows.partition_by("file_id", as_dict=True).items()
    )


FAULTS = {
    "edge/edges_in_range": spoil(lambda rows: rows.with_columns(pl.col("from") + 1)),
    "node/unique_keys": spoil(lambda rows: rows.with_columns(pl.col("node_id") // 2)),
    "config/row_counts": spoil(lambda rows: rows[:-1]),
    "node_sums/schema": lambda rows: rows.cast({"is_root": pl.Float32}),
    "opcode_counts/counts_sum_to_nodes": spoil(lambda r: r.with_columns(pl.col("^opcode.*$") * 0)),
    "training/every_file_present": spoil(lambda rows: rows.clear()),
    "training/labels_valid": spoil(lambda rows: rows.with_columns(label=np.inf)),
}


@pytest.mark.parametrize("check", FAULTS)
def test_each_blocking_check_catches_its_fault_and_the_shard_is_never_seen(
    site, source, out, monkeypatch, check
):
    def faulty(shard, table):
        rows = make(shard, table)
        return FAULTS[check](rows) if check.startswith(f"{table.name}/") else rows

    build(tile_source(source, 1), out)
    before, make = stamps(out), Shard.make
    monkeypatch.setattr(Shard, "make", faulty)
    tile_source(source)
    result = site.materialize("train")
    offenders = [f"train/train_00{index}" for index in (range(3) if "schema" in check else [1])]
    assert failed_checks(result) == {check: offenders}
    assert not result.success
    assert stamps(out) == before
    found = status(out)
    assert (found["snapshot"], found["current"]) == (1, False)
    assert found["collections"]["tile_xla"]["failed_checks"] == {check: offenders}


def test_verdicts_on_unchanged_shards_are_reported_without_checking_again(
    site, source, monkeypatch
):
    tile_source(source)
    checks = len(site.materialize("train").get_asset_check_evaluations())
    monkeypatch.setattr(task, "run_checks", None)
    again = site.materialize("train")
    assert again.success
    assert len(again.get_asset_check_evaluations()) == checks > 30


def test_each_warning_check_names_its_files_and_stops_nothing(site, source):
    def adds(seed, **changes):
        return tile_arrays(seed, **{"node_opcode": np.full(6, 2)} | changes)

    save(tile_path(source, "original"), adds(0))
    save(tile_path(source, "twin", "valid"), adds(0, configs=3))
    save(tile_path(source, "novel", "valid"), adds(1, node_opcode=np.arange(2, 8)))
    save(tile_path(source, "corrupt"), adds(2, config_runtime=np.array([3, *range(900, 911)])))
    save(tile_path(source, "spread"), adds(3, config_runtime=3 ** np.arange(12)))
    save(tile_path(source, "rootless"), adds(4, node_feat=np.zeros((6, 140))))
    tile_path(source, "empty").touch()
    result = site.materialize("train", "valid", on_bad_file="skip")
    assert result.success
    assert failed_checks(result) == {
        "file/no_skipped_files": ["train/empty"],
        "file/no_leakage": ["train/original", "valid/twin"],
        "node/opcodes_seen_in_train": ["valid/novel"],
        "config/plausible_runtimes": ["train/corrupt"],
        "computation/conventional_graphs": ["train/rootless"],
    }


def test_the_export_asset_follows_the_tables(site, source, out):
    def export():
        result = site.materialize("train", job="__ASSET_JOB", assets=["tile_xla/tfrecords"])
        return metadata(result, "tfrecords")["train"]["shards_rebuilt"].value

    def requested(cursor):
        selection = dg.AssetSelection.groups("tfrecord")
        return dg.evaluate_automation_conditions(site.defs, site.instance, selection, cursor=cursor)

    tile_source(source)
    idle = requested(None)
    site.materialize("train")
    assert requested(idle.cursor).get_requested_partitions(
        dg.AssetKey(["tile_xla", "tfrecords"])
    ) == {"train"}
    assert [export(), export()] == [1, 0]
    tile_path(source, "train_000").unlink()
    site.materialize("train")
    assert export() == 1
    assert len(list(tfrecord.read(out / "_tfrecord"))) == 24

import ast
import errno
import re
import sys
import tarfile
from collections import Counter
from pathlib import Path

import dagster as dg
import numpy as np
import polars as pl
import pytest

from tests import needs
from tests.building import assert_same_tables, build, flip_a_bit, stamps, status, table_files
from tests.dagster.sites import key
from tests.npz_files import save, tile_arrays, tile_path, tile_source, worked_example
from tile_assets import scan, tfrecord
from tile_assets._src.build import run, task
from tile_assets._src.schema.collections import OFFICIAL
from tile_assets._src.tables.inputs import Shard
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
    "scores": {"predictions", "ranker"},
    "comparison": {"scores"},
}
LAYOUT_LINEAGE = {
    "choice": {"converted_npz"},
    **{name: {"choice", *LINEAGE[name]} for name in ("training", "predictions")},
}


def metadata(result, table):
    events = [event.materialization for event in result.get_asset_materialization_events()]
    return {
        event.partition: event.metadata for event in events if event.asset_key.path[-1] == table
    }


def failed_checks(result):
    found = {}
    for check in result.get_asset_check_evaluations():
        if check.partition and not check.passed:
            name, files = (
                f"{check.asset_key.path[-1]}/{check.check_name}",
                check.metadata["file_ids"],
            )
            assert all(file.startswith(check.partition) for file in files.value)
            found[name] = found.get(name, []) + files.value
    return found


def reported(result):
    return [(e.asset_key.path[-1], e.partition) for e in result.get_asset_materialization_events()]


def log(site, result):
    return "\n".join(entry.user_message for entry in site.instance.all_logs(result.run_id))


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
    expected = LINEAGE if collection.startswith("tile") else LINEAGE | LAYOUT_LINEAGE
    assert {
        name: {dep.asset_key.path[-1] for dep in spec.deps} for name, spec in specs.items()
    } == expected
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
    assert {each["dagster/row_count"].value for each in shown.values()} == {20}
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


@pytest.mark.parametrize(
    ("table", "before"),
    [("edge", BASE), ("node_sums", BASE), ("training", BASE | AGGREGATES)],
)
def test_an_asset_materializes_alone_and_reports_what_it_built(site, source, out, table, before):
    tile_source(source)
    for built in (before | {table}, {table}):
        result = site.materialize("train", assets=[f"tile_xla/{table}"])
        assert sorted(reported(result)) == [(name, "train") for name in sorted(built)]
    assert scan(table, out=out).collect()["file_id"].n_unique() == 3
    assert not (out / "tile_xla/column_stats").exists()


def test_file_partitions_record_versions_from_content_and_fail_one_by_one(site, source, out):
    tile_source(source, 4)
    tile_path(source, "train_001").write_text("<html>")
    save(tile_path(source, "train_003"), worked_example())
    keys = [f"train/train_00{index}" for index in range(4)]
    site.instance.add_dynamic_partitions("tile_xla_files", keys)

    alone = site.materialize(keys[3], job="tile_xla_files", assets=["tile_xla/raw_npz"])
    assert "reduce calls computation 0" in metadata(alone, "raw_npz")[keys[3]]["structure"].value
    assert table_files(out) == []

    result = site.materialize(*keys[:3], job="tile_xla_files")
    assert "train/train_001.npz: it is an HTML" in failure(result)
    hashes = dict(
        scan("file", out=out).select("train/" + pl.col("file_id"), "content_hash").collect().rows()
    )
    assert list(hashes) == [keys[0], keys[2]]
    events = [event.materialization for event in result.get_asset_materialization_events()][-4:]
    assert [(event.partition, event.tags["dagster/data_version"]) for event in events] == [
        item for item in hashes.items() for _ in ("raw", "converted")
    ]
    result = site.materialize(keys[3], job="tile_xla_files")
    assert {name for name, split in reported(result) if split == "train"} == BASE


def test_passing_io_errors_are_retried_and_bad_input_and_a_full_disk_are_not(
    site, source, out, tmp_path, monkeypatch
):
    errors, attempts = [errno.EIO], []

    def flaky(writer, builder, work):
        attempts.extend([work] * ("file" in work.make))
        if errors:
            raise OSError(errors.pop(), "trouble")
        return task.make_shard(writer, builder, work)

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


def test_check_results_on_unchanged_shards_are_reported_without_checking_again(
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


def test_each_split_has_its_own_data_version_and_verdict(site, source):
    def versions():
        splits = ("train", "valid")
        return [site.latest("tile_xla/node", s).tags["dagster/data_version"] for s in splits]

    tile_source(source, 3, 1)
    result = site.materialize("train", "valid", "test")
    assert {
        each.partition: (each.metadata["files"].value, each.metadata["rows"].value)
        for each in result.get_asset_check_evaluations()
        if (each.asset_key, each.check_name) == (key("tile_xla/training"), "labels_valid")
    } == {"train": (3, 36), "valid": (1, 12), "test": (0, 0)}
    train, valid = versions()
    assert train != valid

    tile_path(source, "bad").touch()
    save(tile_path(source, "more"), tile_arrays())
    site.materialize("train", on_bad_file="skip")
    site.materialize("valid")
    assert [now == then for now, then in zip(versions(), (train, valid), strict=True)] == [
        False,
        True,
    ]
    assert site.check_results("tile_xla/file", "no_skipped_files") == {
        "train": "FAILED",
        "valid": "SUCCEEDED",
        "test": "SUCCEEDED",
    }


def test_checks_alone_read_what_is_built_and_build_nothing(site, source, out):
    checks = [
        c.key for a in defs.assets for c in a.check_specs if c.asset_key.path[0] == "tile_xla"
    ]
    tile_source(source, 3, 1)
    assert site.run("tile_xla_tables", {}, checks=checks).get_asset_check_evaluations() == []
    assert table_files(out) == []

    site.materialize("train", "valid", max_configs=5)
    site.materialize("valid", max_configs=3)  # Train keeps its five, and is checked for five.
    save(tile_path(source, "new"), tile_arrays())
    before = stamps(out)
    result = site.run("tile_xla_tables", {}, checks=checks)
    assert result.success
    assert (reported(result), stamps(out)) == ([], before)
    assert failed_checks(result) == {"node/opcodes_seen_in_train": ["valid/valid_000"]}
    partitions = Counter(each.partition for each in result.get_asset_check_evaluations())
    assert partitions == {
        "train": len(checks),
        "valid": len(checks),
        None: 1,
    }  # None: the overview.

    flip_a_bit(next(out.glob("tile_xla/training/split=valid/*")))
    ours = [check for check in checks if check.asset_key == key("tile_xla/training")]
    assert "`force: true` in the Launchpad" in failure(site.run("tile_xla_tables", {}, checks=ours))
    assert site.check_results("tile_xla/training", "schema") == {
        "train": "SUCCEEDED",
        "valid": "FAILED",
    }


def test_checks_alone_find_rows_that_a_build_let_through(site, source, monkeypatch):
    def faulty(shard, table):
        rows = make(shard, table)
        return FAULTS["training/labels_valid"](rows) if table.name == "training" else rows

    make = Shard.make
    tile_source(source)
    with monkeypatch.context() as patch:
        patch.setattr(Shard, "make", faulty)
        patch.setattr(task, "run_checks", lambda *_: {})
        site.materialize("train", assets=["tile_xla/training"])
    check = dg.AssetCheckKey(key("tile_xla/training"), "labels_valid")
    result = site.run("tile_xla_tables", {"dagster/partition": "train"}, checks=[check])
    assert failed_checks(result) == {"training/labels_valid": ["train/train_001"]}


def test_checks_alone_run_on_what_the_first_release_wrote(site, tmp_path):
    with tarfile.open(needs.ROOT / "tests/migrations/format_1.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    site.out = next((tmp_path / "old").rglob("_state")).parent
    site.define()
    check = dg.AssetCheckKey(key("tile_xla/training"), "every_file_present")
    assert site.run("tile_xla_tables", {}, checks=[check]).success
    assert site.check_results("tile_xla/training", "every_file_present")["train"] == "SUCCEEDED"


def test_a_new_setting_says_what_it_made_stale_and_where_the_old_tables_are(site, source, out):
    build(tile_source(source, 3, 1, 1), out)
    told = log(site, site.materialize("train", max_configs=10))
    assert "max_configs is now 10, and was 500. The output remembers" in told
    assert "tile_xla/training of valid, test. Snapshot 1 has the old tables" in told
    site.define(max_configs=10)
    assert "project has its own max_configs" in log(site, site.materialize("test", max_configs=3))
    site.materialize("test")
    site.define()
    assert "remembers" not in log(site, site.materialize("valid", max_configs="remembered"))
    assert scan("training", "valid", out=out).collect().height == 10


def test_an_error_names_the_launchpads_key(site, source):
    tile_path(tile_source(source), "a --force b").touch()
    told = failure(site.materialize("train"))
    assert "train/a --force b.npz" in told
    assert "or use `on_bad_file: skip` in the Launchpad to build without it" in told
    assert "max_configs is 'ten'" in failure(site.materialize("train", max_configs="ten"))


def test_no_message_that_a_step_can_raise_spells_a_flag_by_itself():
    package = Path(run.__file__).parent.parent
    folders = ("build", "engines", "snapshots", "tables", "tfrecord", "evaluation", "dagster")
    paths = [package / "sources/discovery.py"]
    paths += [path for folder in folders for path in (package / folder).rglob("*.py")]
    # A quoted command is right anywhere, and so is a flag that is joined into one.
    texts = [
        re.sub("`[^`]*`|`tile-assets .*|^ --[a-z]+ $", "", node.value)
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    assert len(texts) > 1000
    assert [text for text in texts if re.search(r"(?<!\S)--[a-z-]+", text)] == []


@pytest.mark.parametrize("splits", [["train"], ["train", "valid"]])
def test_later_steps_of_the_same_run_get_their_tables(site, source, out, splits):
    tile_source(source, 3, 1)
    assets = ["tile_xla/training", "tile_xla/tfrecords"]
    result = site.materialize(*splits, job="__ASSET_JOB", assets=assets)
    assert (
        len(list(tfrecord.read(out / "_tfrecord", split=splits[-1]))) == (36, 12)[len(splits) - 1]
    )
    assert "did not" not in log(site, result)
    version = site.latest("tile_xla/training", "train").tags["dagster/data_version"]
    site.materialize("train")
    assert site.latest("tile_xla/training", "train").tags["dagster/data_version"] == version


def test_a_model_asset_reports_the_stale_ones_that_it_makes(site, source, out):
    needs.extra("lightgbm")
    build(tile_source(source, 3, 1, 1), out)
    for expected in (["ranker", "predictions", "scores"], ["scores"]):
        result = site.materialize(job="__ASSET_JOB", assets=["tile_xla/scores"])
        assert [name for name, _ in reported(result)] == expected


def test_without_lightgbm_the_model_group_says_what_to_install_and_does_not_retry(
    site, source, out, monkeypatch
):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    tile_source(source, 3, 1, 1)
    site.define()
    assert site.materialize("train", "valid", "test").success
    group = [
        s.key.to_user_string() for s in defs.resolve_all_asset_specs() if s.group_name == "model"
    ]
    result = site.materialize(job="__ASSET_JOB", assets=group)
    assert "pip install '.[model]'" in failure(result)
    assert not any(event.is_step_up_for_retry for event in result.all_events)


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

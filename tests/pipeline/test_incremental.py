import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.building import assert_same_tables, refresh_all, rewritten, stamps, table_files, tables
from tests.needs import SAMPLE
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import TileAssetsError, scan
from tile_assets._pipeline import stages
from tile_assets._pipeline.base_plan import Scope
from tile_assets._pipeline.refresh import refresh
from tile_assets._pipeline.survey import survey
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import COLLECTIONS, SPLITS, TILE
from tile_assets._schema.tables import tables_of
from tile_assets._sources.discovery import Source

pytestmark = pytest.mark.usefixtures("small_shards")
EVERY_TABLE = sorted(tables_of("tile"))


@pytest.fixture
def before(source, out, small_shards):
    refresh_all(tile_source(source, 6, 1), out)
    return stamps(out)


def reasons(out, stage="base", **changes):
    return dict(survey(Warehouse.open(None, out, **changes))[0].plans[stage].reasons)


def test_touching_and_copying_rebuild_nothing(source, out, tmp_path, before):
    os.utime(tile_path(source, "train_001"))
    refresh_all(source, out)
    shutil.copytree(source, tmp_path / "moved")
    refresh_all(tmp_path / "moved", out)
    assert rewritten(out, before) == []
    shutil.copytree(out, tmp_path / "copy")
    copied = stamps(tmp_path / "copy")
    refresh_all(None, tmp_path / "copy")
    assert stamps(tmp_path / "copy") == copied


def test_unchanged_files_are_not_opened(out, before, monkeypatch):
    refresh_all(None, out)  # Files that were hashed just as they were written are hashed once more.
    monkeypatch.setattr("tile_assets._sources.discovery.SourceFile.opened", None)
    assert not any(
        outcome.rebuilt for done in refresh_all(None, out).values() for outcome in done.values()
    )


def test_a_swap_that_keeps_size_and_time_is_caught(source, out):
    path = save(tile_path(source, "a"), tile_arrays(1), compressed=False)
    status = path.stat()
    refresh_all(source, out)
    save(path, tile_arrays(2), compressed=False)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_mtime_ns) == (status.st_size, status.st_mtime_ns)
    refresh_all(source, out)
    assert (
        scan("config", out=out).collect()["config_runtime"].to_list()
        == tile_arrays(2)["config_runtime"].tolist()
    )


@pytest.mark.parametrize(
    ("change", "name"),
    [("changed", "train_003"), ("added", "train_002b"), ("removed", "train_002")],
)
def test_one_file_rewrites_one_parquet_file_a_table(source, out, before, change, name):
    if change == "removed":
        tile_path(source, name).unlink()
    else:
        save(tile_path(source, name), tile_arrays(99))
    assert reasons(out) == {f"files {change}": [name]}
    assert stamps(out) == before
    outcomes = refresh_all(source, out)
    assert outcomes["tile_xla", "base"]["train"].reasons == {f"files {change}": [name]}
    assert rewritten(out, before) == EVERY_TABLE
    assert not any(found.stale for found in survey(Warehouse.open(None, out)))


@pytest.mark.parametrize("setting", [{"seed": 1}, {"max_configs": 3}, {"dedupe": True}])
def test_a_setting_rewrites_only_training_and_its_statistics_and_is_remembered(
    out, before, setting
):
    assert next(iter(reasons(out, "training", **setting))).startswith(
        f"{next(iter(setting))} changed"
    )
    refresh_all(None, out, **setting)
    assert set(rewritten(out, before)) == {"training", "column_stats"}
    after = stamps(out)
    refresh_all(None, out)
    assert stamps(out) == after


@pytest.mark.parametrize("table", ["node", "node_sums", "training"])
@pytest.mark.parametrize("harm", ["deleted", "truncated", "replaced"])
def test_a_harmed_table_file_alone_is_rebuilt(out, before, table, harm):
    first, second, _ = sorted(out.glob(f"tile_xla/{table}/split=train/*"))
    content = first.read_bytes()
    first.unlink()
    if harm != "deleted":
        first.write_bytes(content[:-9] if harm == "truncated" else second.read_bytes())
    refresh_all(None, out)
    assert rewritten(out, before) == [table]
    assert first.read_bytes() == content


def test_force_rewrites_everything(out, before):
    refresh_all(None, out, force=True)
    assert len(rewritten(out, before)) == len(before)


def test_a_lost_manifest_costs_a_rebuild_and_nothing_else(source, out, before):
    expected = tables(out)
    shutil.rmtree(out / "_state" / "manifest")
    refresh_all(source, out)
    assert all(rows.equals(expected[name]) for name, rows in tables(out).items())


def test_new_code_rebuilds_its_own_tables_and_those_after(
    out, before, monkeypatch, tmp_path, request
):
    package = shutil.copytree(str(stages._PACKAGE), tmp_path / "package")
    with (package / "_features/graph_stats.py").open("a") as module:
        module.write("CHANGED = True\n")
    monkeypatch.setattr(stages, "_PACKAGE", package)
    stages.code_version.cache_clear()
    request.addfinalizer(stages.code_version.cache_clear)
    assert list(reasons(out, "graph_features")) == ["its code changed"]
    refresh_all(None, out)
    assert set(rewritten(out, before)) == {"graph_features", "training", "column_stats"}


def test_every_feature_module_counts_towards_some_code_version():
    modules = {
        f"_features.{path.stem}"
        for path in Path(str(stages._PACKAGE), "_features").glob("[!_]*.py")
    }
    assert modules - {name for stage in stages.STAGES.values() for name in stage.modules} == {
        "_features.graphs"
    }


def test_a_redraw_reuses_the_shards_that_it_leaves_alone(source, out, before):
    for index in range(8):
        save(tile_path(source, f"zebra_{index}"), tile_arrays(index))
    outcome = refresh_all(source, out)["tile_xla", "training"]["train"]
    assert (len(outcome.records), outcome.rebuilt) == (7, 4)


def test_a_layout_file_is_a_shard_of_its_own(source, out):
    for name in "ab":
        save(layout_path(source, name), layout_arrays(ord(name)))
    refresh_all(source, out)
    before = stamps(out)
    save(layout_path(source, "c"), layout_arrays())
    layout_path(source, "a").unlink()
    refresh_all(source, out)
    assert rewritten(out, before) == EVERY_TABLE
    assert set(scan("training", None, "layout_xla_random", out).collect()["file_id"]) == {"b", "c"}


def test_a_single_file_converts_alone_and_a_later_table_completes_the_split(source, out, tmp_path):
    warehouse = Warehouse.open(tile_source(source, 6), out)
    for name in ("train_002", "train_003"):
        refresh(
            warehouse, TILE, stages.BASE_TABLES, ["train"], Scope(only=frozenset([f"train/{name}"]))
        )
        assert len(table_files(out)) == 5
    assert scan("file", out=out).collect()["file_id"].to_list() == ["train_002", "train_003"]
    refresh(warehouse, TILE, stages.COLUMN_STATS, SPLITS)
    refresh_all(source, tmp_path / "clean")
    assert_same_tables(out, tmp_path / "clean")


def test_a_missing_source_or_split_removes_nothing_unless_pruned(source, out, before):
    note = out / "tile_xla/node/split=valid/notes.txt"
    note.write_text("mine")
    shutil.rmtree(source / "tile/xla/valid")
    with pytest.raises(TileAssetsError, match=r"tile_xla valid was built.*--prune"):
        refresh_all(source, out)
    (source / "empty").mkdir()
    for folder, cause in (("gone", "does not exist"), ("empty", "holds no npz files")):
        with pytest.raises(TileAssetsError, match=cause):
            Warehouse.open(source / folder, out).prune(list(COLLECTIONS), SPLITS)
    assert stamps(out) == before
    Warehouse.open(None, out).prune(list(COLLECTIONS), SPLITS)
    assert stamps(out) == {name: stamp for name, stamp in before.items() if "split=train" in name}
    assert note.read_text() == "mine"


def test_other_data_replaces_a_synthetic_sample_whole_and_never_the_reverse(
    source, out, sample_out
):
    shutil.copytree(sample_out, out)
    refresh_all(tile_source(source, 2, 1), out, splits=["train"])
    assert {name.split("/")[0] + name[-12:] for name in tables(out)} == {"tile_xla/split=train"}
    assert scan("file", out=out).collect()["file_id"].to_list() == ["train_000", "train_001"]
    with pytest.raises(TileAssetsError, match="never mix"):
        refresh_all(SAMPLE / "tile" / "xla", out)


def test_a_split_of_dead_links_counts_as_unmounted_even_when_skipping(source, out, tmp_path):
    disk = tile_source(tmp_path / "disk", 2)
    (source / "tile/xla/train").mkdir(parents=True)
    for path in disk.glob("tile/xla/train/*"):
        tile_path(source, path.stem).symlink_to(path)
    save(tile_path(source, "local", "valid"), tile_arrays())
    refresh_all(source, out, on_bad_file="skip")
    before = stamps(out)
    shutil.rmtree(disk)
    with pytest.raises(TileAssetsError, match="tile_xla train was built"):
        refresh_all(source, out)
    assert stamps(out) == before


def test_files_put_into_a_sample_are_named_and_a_sample_with_none_of_its_own_is_not_one(source):
    shutil.copytree(SAMPLE, source)
    own = list(source.rglob("*.npz"))
    save(tile_path(source, "mine"), tile_arrays())
    assert Source(source).strangers() == ["mine.npz"]
    for path in own:
        path.unlink()
    assert Source(source).synthetic_id is None


def test_a_newer_format_is_refused(out, before):
    path = out / "_state" / "output.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2, "new": 1}))
    for use in (lambda: refresh_all(None, out), lambda: scan("file", out=out)):
        with pytest.raises(TileAssetsError, match=r"format version 2.*Upgrade"):
            use()


def test_any_sequence_of_changes_ends_as_a_clean_build_would(tmp_path):
    shardings, names = [], st.sampled_from([f"f{index:02}" for index in range(24)])

    class Source(RuleBasedStateMachine):
        @initialize()
        def start(self):
            self.folder = Path(tempfile.mkdtemp(dir=tmp_path))
            self.source, self.out = self.folder / "source", self.folder / "out"
            self.settings = {"max_configs": 5, "on_bad_file": "skip"}
            save(tile_path(self.source, "f10_always"), tile_arrays())
            shardings.append([])
            self.build()

        @rule(
            chosen=st.lists(names, min_size=1, max_size=2),
            seed=st.integers(0, 3),
            bad=st.booleans(),
        )
        def write(self, chosen, seed, bad):
            for name in chosen:
                save(tile_path(self.source, name), tile_arrays(seed, nodes=0 if bad else 6))

        @rule(count=st.integers(8, 16))
        def grow(self, count):
            for index in range(count):
                save(tile_path(self.source, f"f{index:02}"), tile_arrays(index))
            self.build()

        @rule(kept=st.sampled_from([0, 1, 7]))
        def shrink(self, kept):
            for path in sorted(self.source.rglob("f??.npz"))[kept:]:
                path.unlink()
            self.build()

        @rule(seed=st.integers(0, 2), dedupe=st.booleans())
        def choose(self, seed, dedupe):
            self.settings |= {"seed": seed, "dedupe": dedupe}

        @rule(index=st.integers(0, 99))
        def lose_a_table_file(self, index):
            if paths := table_files(self.out):
                paths[index % len(paths)].unlink()

        @rule(name=names, policy=st.sampled_from(["fail", "skip"]), whole=st.booleans())
        def convert_only(self, name, policy, whole):
            scope = Scope(only=None if whole else frozenset([f"train/{name}"]))
            refresh(
                Warehouse.open(None, self.out, on_bad_file=policy),
                TILE,
                stages.BASE_TABLES,
                ["train"],
                scope,
            )

        @rule()
        def build(self):
            outcomes = refresh_all(self.source, self.out, **self.settings)
            shardings[-1].append(len(outcomes["tile_xla", "base"]["train"].records))
            shutil.rmtree(self.folder / "clean", ignore_errors=True)
            refresh_all(self.source, self.folder / "clean", **self.settings)
            assert_same_tables(self.out, self.folder / "clean")

        def teardown(self):
            if hasattr(self, "out"):
                self.build()
                self.shrink(1)

    options = {
        "deadline": None,
        "derandomize": True,
        "database": None,
        "suppress_health_check": list(HealthCheck),
    }
    run_state_machine_as_test(
        Source,
        settings=settings(
            max_examples=5, stateful_step_count=10, phases=[Phase.generate], **options
        ),
    )
    steps = [(a, b) for counts in shardings for a, b in itertools.pairwise(counts)]
    assert any(b >= a + 3 for a, b in steps)
    assert any(a >= b + 3 for a, b in steps)

"""A feature is rebuilt when its values would change, and refused if they cannot be relied on."""

import os
import shutil
import sys
from collections import defaultdict

import numpy as np
import polars as pl
import pytest

import tile_assets as ta
from tests.building import build, stale, status, tables
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import TileAssetsError
from tile_assets._src.engines.local_engine import LocalEngine


@ta.feature(per="config")
def hidden(config):
    """No fingerprint sees the environment."""
    return config.select("file_id", "config_id", hidden=float(os.environ["HIDDEN"]))


def values(out, column, collection="tile_xla"):
    return set(ta.scan("training", None, collection, out).collect()[column])


def test_a_change_that_only_a_run_shows_rebuilds_every_collection(source, out, monkeypatch):
    save(layout_path(tile_source(source, 2, 1), "x"), layout_arrays())
    monkeypatch.setenv("HIDDEN", "1")
    build(source, out, features=[hidden])
    assert build(source, out, features=[hidden]).rebuilt == {}
    monkeypatch.setenv("HIDDEN", "1.001")
    assert not status(out, features=[hidden])["current"]
    assert list(stale(out, "hidden", features=[hidden])) == [
        "it gives other values for its stored sample"
    ]
    build(source, out, features=[hidden], collections="tile_xla")
    assert set(build(source, out, features=[hidden]).rebuilt) == {
        f"layout_xla_random/{table}" for table in ("hidden", "training", "column_stats")
    }
    assert values(out, "hidden") == values(out, "hidden", "layout_xla_random") == {1.001}
    assert "as it gives other values" in str(ta.Project(out=out).history()[0]["changes"])


@pytest.mark.parametrize("loss", ["removed", "damaged"])
def test_a_feature_whose_sample_is_lost_is_rebuilt(source, out, monkeypatch, loss):
    monkeypatch.setenv("HIDDEN", "1")
    build(tile_source(source), out, features=[hidden])
    (sample,) = out.glob("_state/features/hidden/*")
    if loss == "removed":
        shutil.rmtree(sample.parent)
    else:
        sample.write_text(sample.read_text().replace("UEFSM", "UEFSm"))
    monkeypatch.setenv("HIDDEN", "2")
    build(source, out, features=[hidden])
    assert values(out, "hidden") == {2}
    assert build(source, out, features=[hidden]).rebuilt == {}


def test_a_cache_or_a_log_that_the_feature_fills_rebuilds_nothing(source, out, tmp_path):
    class Costs:
        def __init__(self):
            self.known, self.factor = {}, 2

    costs, calls, log = Costs(), [], tmp_path / "calls.log"

    @ta.feature(per="graph")
    def cost(node):
        calls.append(len(node))
        with log.open("a") as file:
            file.write("called\n")
        value = costs.known.setdefault("one", 1) * costs.factor
        return node.group_by("file_id").agg(cost=value)

    build(tile_source(source), out, features=[cost])
    for _ in range(2):
        assert build(source, out, features=[cost]).rebuilt == {}
        costs.known.clear()  # As in a new process.
    costs.factor = 3
    (reason,) = stale(out, "cost", features=[cost])
    assert reason.startswith("costs in ")
    assert reason.endswith(".factor changed")


def per_config(expression):
    def mine(config):
        return config.select("file_id", "config_id", mine=expression(len(config)))

    return ta.feature(per="config")(mine)


X = pl.col("output_bounds_product") + pl.col("config_id")
UNRELIABLE = {
    "unseeded": (lambda n: pl.Series(np.random.default_rng().random(n)), "two runs.*seed it"),
    "a share of the shard": (lambda n: X / X.sum(), r'alone than beside.*\.over\("file_id"\)'),
    "a position in the shard": (lambda n: pl.int_range(n), "alone than beside"),
    "seeded for the shard": (
        lambda n: pl.Series(np.random.default_rng(0).random(n)),
        "random numbers for each file",
    ),
    "only in a large shard": (lambda n: pl.lit(n > 110), "than for their whole shard"),
}


@pytest.mark.parametrize("case", UNRELIABLE)
def test_a_feature_that_is_random_or_depends_on_its_shard_is_refused(source, out, case):
    expression, message = UNRELIABLE[case]
    with pytest.raises(TileAssetsError, match=f"The feature mine .* values of mine .*{message}"):
        build(tile_source(source, 10), out, features=[per_config(expression)])
    assert tables(out) == {}


def test_a_dependence_on_the_shard_is_found_once_there_is_a_second_file(source, out):
    share = per_config(lambda n: X / X.sum())
    build(tile_source(source, 1), out, features=[share])
    save(tile_path(source, "second"), tile_arrays(1))
    with pytest.raises(TileAssetsError, match="alone than beside"):
        build(source, out, features=[share])


def test_a_share_of_its_own_file_is_accepted_and_a_layout_shard_is_one_file(source, out):
    build(tile_source(source), out, features=[per_config(lambda n: X / X.sum().over("file_id"))])
    totals = ta.scan("mine", "train", out=out).group_by("file_id").agg(pl.sum("mine")).collect()
    assert totals["mine"].to_list() == pytest.approx([1, 1, 1])
    for name in "xy":
        save(layout_path(source / "layouts", name), layout_arrays())
    build(source / "layouts", out / "layouts", features=[per_config(lambda n: pl.lit(n))])
    assert len(values(out / "layouts", "mine", "layout_xla_random")) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_sum_in_any_order_is_neither_refused_nor_rebuilt(source, out, dtype):
    @ta.feature(per="graph")
    def total(file):
        terms = np.random.default_rng(0).random(3000).astype(dtype)

        def added(numbers):
            return np.random.default_rng().permutation(numbers).cumsum()[-1]

        rows = [(n, added(terms), added(terms - terms.mean()) / 3000) for n in file["file_id"]]
        kind = pl.Float32 if dtype == "f4" else pl.Float64
        schema = {"file_id": pl.String, "total": kind, "about_zero": kind}
        return pl.DataFrame(rows, schema, orient="row")

    build(tile_source(source, 6), out, features=[total])
    assert len(values(out, "total")) > 1
    assert build(source, out, features=[total]).rebuilt == {}


def test_a_feature_that_needs_all_of_a_long_files_configs_is_built(source, out):
    @ta.feature(per="graph")
    def last(config):
        return config.group_by("file_id").agg(last=pl.col("config_id").get(299))

    save(tile_path(source, "long"), tile_arrays(configs=300))
    build(source, out, features=[last])
    assert values(out, "last") == {299}
    assert build(source, out, features=[last]).rebuilt == {}


@pytest.mark.slow
def test_workers_that_import_an_edited_module_are_stopped(
    source, out, tmp_path, small_shards, monkeypatch
):
    def map_in_processes(engine, function, tasks, memory=None):
        if len(tasks) > 1:
            engine.start_processes()
        return real_map(engine, function, tasks, memory)

    @ta.feature(per="graph")
    def sized(node):
        return node.group_by("file_id").agg(sized=sizes.size())

    real_map = LocalEngine.map
    monkeypatch.setattr(LocalEngine, "map", map_in_processes)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_sizes.py").write_text("def size(): return 1")
    sizes = __import__("edited_sizes")
    monkeypatch.setitem(sys.modules, "edited_sizes", sizes)
    (tmp_path / "edited_sizes.py").write_text("def size(): return 200")
    with pytest.raises(TileAssetsError, match=r"sized .* other values in a worker.*restart Python"):
        build(tile_source(source, 8), out, features=[sized], workers=2)
    assert tables(out) == {}


def test_a_table_that_lookups_extend_is_still_followed_and_has_one_version(source, out, tmp_path):
    weights = defaultdict(float, unseen=1.0)

    @ta.feature(per="graph")
    def weight(file):
        return file.select("file_id", weight=weights["looked up"])

    build(tile_source(source), out, features=[weight])
    build(source, tmp_path / "other", features=[weight])
    scaling = ta.Batches.from_table(out=out, scale="standard").scaling
    assert ta.Batches.from_table(out=tmp_path / "other", scale=scaling).scaling == scaling
    weights["unseen"] = 2.0
    assert "tile_xla/weight" in build(source, out, features=[weight]).rebuilt

"""Layouts as choices are right whatever the blocks, the hashes and the number of choices."""

import re
import subprocess
import sys

import duckdb
import numpy as np
import polars as pl
import pytest

import tile_assets as ta
from tests.building import assert_same_tables, build
from tests.needs import ROOT
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays
from tile_assets import TileAssetsError
from tile_assets._src.schema.names import LAYOUT_SLOTS
from tile_assets._src.sources import layout_encoder

LAYOUT = "layout_xla_random"
SOURCES = "tile_assets._src.sources"
NODES = [4, 1, 2]


def layouts(configs, distinct):
    rng = np.random.default_rng(0)
    pool = rng.integers(-1, 6, (distinct, 18)).astype(np.float32)
    pool[1:, 5], pool[0] = rng.integers(-128, 128, distinct - 1), -1
    return pool[rng.integers(distinct, size=(configs, len(NODES)))]


FILES = {"few": layouts(200, 7), "over 256": layouts(900, 400), "all distinct": layouts(900, 10**5)}
WAYS = {
    "small blocks": {f"{SOURCES}.npz._BLOCK": 1000, f"{SOURCES}.layout_encoder._BATCH_CODES": 50},
    "one hash for all": {
        f"{SOURCES}.npz._BLOCK": 5000,
        f"{SOURCES}.layout_encoder._WEIGHTS": np.zeros_like(layout_encoder._WEIGHTS),
    },
    "through files": {
        f"{SOURCES}.npz._BLOCK": 200,
        f"{SOURCES}.layout_encoder._MOST_LAYOUTS": 5,
        f"{SOURCES}.layout_encoder._BATCH_CODES": 100,
        f"{SOURCES}.layout_encoder._SPILL_BYTES": 8000,
        "tile_assets._src.schema.choices.MOST_HELD": 10,
        "tile_assets._src.schema.choices._MAPPED_BYTES": 200,
        "tile_assets._src.read.array_cache._PART_BYTES": 3000,
    },
}


def write(source, values):
    save(layout_path(source, "x"), layout_arrays(configs=len(values), node_config_feat=values))
    return source


def read(out, table):
    return ta.scan(table, "train", LAYOUT, out).collect()


@pytest.mark.parametrize("name", FILES)
def test_choices_are_numbered_by_first_use_and_stand_for_the_layouts(source, out, name):
    values = FILES[name].astype(np.int8)
    build(write(source, FILES[name]), out)
    numbers = [{} for _ in NODES]
    codes = [
        [
            own.setdefault(tuple(layout), len(own))
            for own, layout in zip(numbers, config, strict=True)
        ]
        for config in values.tolist()
    ]
    assert read(out, "choice").rows() == [
        ("x", node, number, *layout)
        for node, own in zip(NODES, numbers, strict=True)
        for layout, number in own.items()
    ]
    config = read(out, "config")
    width = "u1" if name == "few" else "<u2"
    assert [np.frombuffer(each, width).tolist() for each in config["choices"]] == codes
    assert config["layouts"].to_list() == [each.tobytes() for each in values]
    assert "layouts" not in pl.read_parquet(out / LAYOUT / "config").columns


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", FILES)
def test_every_way_gives_the_same_tables_and_batches(source, out, tmp_path, monkeypatch, name, way):
    def built(folder):
        monkeypatch.setenv("TILE_ASSETS_CACHE", str(folder.with_suffix(".cache")))
        build(source, folder, features=[ta.features.layout_costs], dedupe=True, max_configs=50)
        options = {"configs": 20, "dedupe": True}
        (scaled,) = ta.GraphBatches("train", LAYOUT, folder, scale="standard", **options)
        (plain,) = ta.GraphBatches("train", LAYOUT, folder, **options)
        chosen = values[plain["config_id"][0]].transpose(1, 0, 2)
        assert np.array_equal(plain["node_config_feat"], chosen)
        assert np.array_equal(ta.load_arrays("x", None, LAYOUT, folder)["node_config_feat"], values)
        assert read(folder, "config")["layouts"][-1] == values[-1].astype(np.int8).tobytes()
        return scaled["node_config_feat"]

    values = np.concatenate([FILES[name], FILES[name][:30]])
    write(source, values)
    usual = built(tmp_path / "usual")
    for setting, value in WAYS[way].items():
        monkeypatch.setattr(setting, value)
    np.testing.assert_allclose(built(out), usual, rtol=1e-5, atol=1e-6)
    assert_same_tables(out, tmp_path / "usual")


@pytest.mark.parametrize("way", [None, *WAYS])
@pytest.mark.parametrize("wrong", [0.5, 128, np.nan, -np.inf])
def test_one_wrong_value_near_the_end_is_found(source, out, monkeypatch, way, wrong):
    for setting, value in WAYS.get(way, {}).items():
        monkeypatch.setattr(setting, value)
    values = FILES["few"].copy()
    values[-2, 1, 17] = wrong
    with pytest.raises(TileAssetsError, match="needs whole numbers from -128 to 127"):
        build(write(source, values), out)


def test_a_negative_zero_is_the_same_choice(source, out):
    values = np.zeros((4, 3, 18), np.float32)
    values[1::2] = -0.0
    build(write(source, values), out)
    assert read(out, "choice")["choice_id"].to_list() == [0, 0, 0]


def test_layouts_are_expanded_only_for_those_who_ask(source, out, monkeypatch):
    def counting(choices, codes):
        expanded.append(len(codes))
        return expand(choices, codes)

    @ta.feature(per="graph")
    def configs(config):
        return config.group_by("file_id").len("configs")

    @ta.feature(per="config")
    def size(config):
        return config.select("file_id", "config_id", size=pl.col("layouts").bin.size())

    expanded, expand = [], layout_encoder.Choices.layouts
    monkeypatch.setattr(layout_encoder.Choices, "layouts", counting)
    build(write(source, FILES["few"]), out, features=[configs])
    config = ta.scan("config", "train", LAYOUT, out)
    assert config.select(pl.exclude("layouts")).collect().height == 200
    assert expanded == []
    config.filter(pl.col("config_id") < 3).collect()
    config.slice(100, 2).collect()
    assert sum(expanded) == 5
    build(source, out, features=[configs, size])
    assert set(read(out, "training")["size"]) == {54}


@pytest.mark.parametrize("name", ["few", "over 256"])
def test_the_changelogs_query_gives_the_layouts(source, out, name):
    build(write(source, FILES[name]), out)
    (query,) = re.findall(r"```sql\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.S)
    rows = duckdb.sql(query.replace("data/tables", str(out))).pl()
    found = rows.sort("config_id", "layout_index")[list(LAYOUT_SLOTS)].to_numpy()
    assert np.array_equal(found.reshape(FILES[name].shape), FILES[name])


ALLOCATIONS = """
import sys, tracemalloc, pyarrow as pa, tile_assets as ta
ta.Project, ta.GraphBatches
tracemalloc.start()
ta.Project(sys.argv[1], sys.argv[2], max_configs=20).build()
options = {"configs": 8, "scale": "minmax", "dedupe": True}
list(ta.GraphBatches("train", "layout_xla_random", sys.argv[2], **options))
print(tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory())
"""


@pytest.mark.slow
def test_a_file_of_distinct_layouts_is_built_and_loaded_in_less_memory_than_its_layouts(
    source, out
):
    values = np.random.default_rng(0).integers(-1, 3, (6000, 1500, 18), np.int8)
    arrays = layout_arrays(configs=1) | tile_arrays(nodes=1500, configs=6000, config_feat=None)
    arrays |= {"node_config_feat": values, "node_config_ids": np.arange(1500)}
    save(layout_path(source, "x"), arrays, compressed=False)
    printed = subprocess.check_output([sys.executable, "-c", ALLOCATIONS, source, out])
    assert int(printed) < values.nbytes


def test_a_feature_that_names_no_binary_column_gets_none(source, out):
    """Otherwise one that takes `layouts` by its type or its position would get `choices`."""

    @ta.feature(per="config")
    def unnamed(config):
        return config.with_columns(columns=config.width)

    save(layout_path(source, "net"), layout_arrays())
    build(source, out, features=[unnamed])
    assert set(ta.scan("unnamed", "train", "layout_xla_random", out).collect()["columns"]) == {2}


def test_a_feature_is_checked_on_a_sample_whose_choice_ids_take_two_bytes(source, out):
    @ta.feature(per="config", kinds="layout")
    def unseeded(config, choice):
        width = 2 if choice["choice_id"].max() > 255 else 1
        assert len(config["choices"][0]) == 3 * width
        noise = np.random.default_rng().random(len(config))
        return config.select("file_id", "config_id", noise=noise)

    save(layout_path(source, "net"), layout_arrays(configs=300))
    with pytest.raises(ta.TileAssetsError, match="different values of noise in two runs"):
        build(source, out, features=[unseeded])

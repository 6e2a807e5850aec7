"""Programs in memory give what a build of the same programs gives."""

import json
import os
import shutil
import sys

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import tile_assets as ta
from tests import needs
from tests.building import build
from tests.loaders.graphs.comparing import LAYOUT, assert_same, npz_files
from tests.loaders.graphs.featured import FEATURES, TILE_FEATURES, of_choices, of_nodes
from tests.npz_files import layout_arrays, tile_arrays, tile_source
from tile_assets import GraphBatches, TileAssetsError, feature, to_batch
from tile_assets.hlo import Module

CASES = [("tile_xla", TILE_FEATURES, None), (LAYOUT, FEATURES, 1)]
SETTINGS = {"factor": 2}


@feature(per="node")
def weighted(node):
    return node.select("file_id", "node_id", weight=pl.col("node_id") * SETTINGS["factor"])


@feature(per="config")
def boosted(config, weighted):
    boost = float(os.environ.get("BOOST", "1")) * pl.col("output_bounds_0")
    return config.select("file_id", "config_id", boost=boost)


def modules_of(source, collection):
    files = npz_files(source, collection)
    return [Module(name, arrays) for name, arrays in files.items() if len(arrays["config_runtime"])]


@pytest.mark.parametrize("scale", [None, "standard"])
@pytest.mark.parametrize(("collection", "features", "hops"), CASES)
def test_a_batch_equals_that_of_a_build(featured, collection, features, hops, scale):
    source, out = featured
    modules, shape = modules_of(source, collection), {"hops": hops, "segment_nodes": 4}
    configs = max(len(module.arrays["config_runtime"]) for module in modules)
    every = {"every_config": True, "configs": configs, "graphs": 99, "shuffle": False}
    built = GraphBatches(
        "train", collection, out, **shape, **every, scale=scale, drop_constant=bool(scale)
    )
    saved = scale and json.loads(json.dumps(built.scaling, sort_keys=True))
    ours = to_batch(modules, **shape, scale=saved, features=features, collection=collection)
    assert_same([ours | {"file_id": np.array([m.name for m in modules], object)}], built)


def test_a_scaling_keeps_its_columns_in_order_however_features_are_listed(tmp_path):
    source = tile_source(tmp_path)
    build(source, tmp_path / "out", features=[weighted, of_nodes])
    options = {"graphs": 3, "configs": 12, "shuffle": False, "scale": "minmax"}
    built = GraphBatches(out=tmp_path / "out", **options)
    saved = json.loads(json.dumps(built.scaling, sort_keys=True))
    batch = to_batch(modules_of(source, "tile_xla"), scale=saved, features=[of_nodes, weighted])
    for name in ("node_extra", "node_feat"):
        assert_array_equal(batch[name], next(iter(built))[name])


def test_a_program_has_the_id_that_saving_gives_it(tmp_path):
    modules = [Module("net", tile_arrays(seed)) for seed in range(2)]
    saved = [module.save(tmp_path, "tile_xla", "train").stem for module in modules]
    assert to_batch(modules)["file_id"].tolist() == saved
    assert len({to_batch([module.arrays])["file_id"][0] for module in modules}) == 2


def test_a_model_of_one_graph_has_no_graph_column_and_still_predicts(tmp_path):
    needs.extra("lightgbm")
    build(source := tile_source(tmp_path, 1), tmp_path / "out")
    model, (module,) = ta.baseline.train(out=tmp_path / "out"), modules_of(source, "tile_xla")
    assert_array_equal(model.predict_module(module), model.predict("train")["prediction"])


@pytest.mark.parametrize(("collection", "features", "_"), CASES)
def test_a_prediction_equals_that_of_a_build(featured, collection, features, _):
    needs.extra("lightgbm")
    source, out = featured
    model = ta.baseline.train(collection, out, rounds=30, params={"min_data_in_leaf": 1})
    predictions = model.predict("train")
    assert predictions["prediction"].n_unique() > 20
    for name, arrays in modules_of(source, collection):
        unmeasured = {key: each for key, each in arrays.items() if "runtime" not in key}
        found = model.predict_module(unmeasured, features=features)
        assert_array_equal(found, predictions.filter(file_id=name)["prediction"], strict=True)


def test_no_file_is_opened(featured):
    source, out = featured
    scaling = GraphBatches("train", LAYOUT, out, scale="standard").scaling
    modules, opened = modules_of(source, LAYOUT)[:1], []
    to_batch(modules, scale=scaling, features=FEATURES)  # This imports what it needs.
    watching = [opened]
    sys.addaudithook(
        lambda event, what: event == "open" and watching and watching[0].append(what[0])
    )
    to_batch(modules, scale=scaling, features=FEATURES)
    watching.clear()
    assert not opened


@pytest.fixture
def fitted(tmp_path):
    """A saved model and a scaling, with two features."""
    needs.extra("lightgbm")
    out = tmp_path / "out"
    build(tile_source(tmp_path), out, features=[weighted, boosted])
    ta.baseline.train(out=out, rounds=2).save(tmp_path / "model.txt")
    return tmp_path / "model.txt", out, GraphBatches(out=out, scale="standard").scaling


@pytest.mark.parametrize("has_output", [True, False])
def test_a_missing_or_edited_feature_is_refused(fitted, monkeypatch, has_output):
    path, out, scaling = fitted
    if not has_output:
        shutil.rmtree(out)
    model = ta.baseline.load(path, out)
    for use in (
        lambda features: model.predict_module(tile_arrays(), features=features),
        lambda features: to_batch([tile_arrays()], scale=scaling, features=features)["label"][0],
    ):
        assert len(use([boosted, weighted])) == 12
        with pytest.raises(TileAssetsError, match=r"not given: boosted\. Pass them"):
            use([weighted])
        with monkeypatch.context() as patch:
            patch.setitem(SETTINGS, "factor", 3)
            with pytest.raises(TileAssetsError, match=r"weighted has changed.*boost"):
                use([boosted, weighted])


def test_a_model_notices_a_change_that_only_the_sample_shows(fitted, monkeypatch):
    monkeypatch.setenv("BOOST", "7")
    with pytest.raises(TileAssetsError, match="boosted has changed"):
        ta.baseline.load(*fitted[:2]).predict_module(tile_arrays(), features=[weighted, boosted])


@pytest.mark.parametrize(
    ("modules", "options", "message"),
    [
        ([], {}, "no module"),
        (["a.npz"], {}, "'a.npz' is not a module"),
        ([tile_arrays(configs=0)], {}, "module_0 has no configs"),
        ([Module("net", tile_arrays(edge_index=None))], {}, "net cannot be used: it has no edge_"),
        ([tile_arrays(node_opcode=np.zeros(2))], {}, "module_0 cannot be .* node_opcode has 2"),
        ([tile_arrays(), layout_arrays()], {}, "module_1 has layout configs"),
        ([tile_arrays()], {"features": [of_choices]}, "of_choices .* is for layout collections"),
        ([layout_arrays()], {"features": [of_choices]}, "of_choices .* takes of_nodes"),
        ([tile_arrays()], {"features": [len]}, "is not a feature"),
        ([tile_arrays()], {"scale": "standard"}, "no tables to fit one on"),
        ([tile_arrays()], {"hops": 1}, "hops counts from configurable nodes"),
    ],
)
def test_bad_input_is_named(modules, options, message):
    with pytest.raises(TileAssetsError, match=message):
        to_batch(modules, **options)

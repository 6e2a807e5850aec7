"""`Batches.from_table`, against DuckDB on the same files."""

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.building import build
from tests.loaders.rows.writing import joined
from tests.npz_files import layout_arrays, layout_path, save
from tile_assets import Batches, TileAssetsError


def stored(out, split, names, collection="tile_xla"):
    files = sorted(map(str, (out / collection / "training" / f"split={split}").iterdir()))
    columns = duckdb.read_parquet(files).fetchnumpy()
    return np.column_stack([np.ma.filled(columns[name].astype(float), np.nan) for name in names])


@pytest.mark.parametrize("collection", ["tile_xla", "layout_nlp_random"])
def test_training_gives_features_and_label_and_nothing_that_leaks(sample_out, collection):
    batches = Batches.from_table("training", collection=collection, out=sample_out, shuffle=False)
    names = batches.columns["x"]
    assert "node_count" in names
    assert not [n for n in names if "runtime" in n or n in ("config_id", "file_id", "label")]
    expected = stored(sample_out, "train", [*names, "label"], collection)
    assert_array_equal(joined(batches, "x"), expected[:, :-1].astype(np.float32), strict=True)
    assert_array_equal(joined(batches, "y"), expected[:, -1], strict=True)


@pytest.mark.parametrize("collection", ["tile_xla", "layout_nlp_random"])
@pytest.mark.parametrize("table", ["node", "edge", "config"])
def test_other_tables_load_with_no_options(sample_out, table, collection):
    files = str(sample_out / collection / table / "split=train" / "*.parquet")
    found = joined(Batches.from_table(table, collection=collection, out=sample_out), "file_id")
    assert sorted(found) == sorted(duckdb.read_parquet(files).fetchnumpy()["file_id"])


def test_placeholder_labels_are_nan(sample_out):
    assert np.isnan(joined(Batches.from_table(split="test", out=sample_out), "y")).all()


@pytest.mark.parametrize("scale", ["standard", "minmax"])
def test_scaling_and_dropping_go_by_train_in_every_split(sample_out, scale):
    everything = Batches.from_table(out=sample_out).columns["x"]
    train = stored(sample_out, "train", everything)
    varies = train.min(axis=0) < train.max(axis=0)
    train = train[:, varies]
    batches = Batches.from_table(
        "training", "valid", out=sample_out, scale=scale, drop_constant=True, shuffle=False
    )
    assert batches.columns["x"] == np.array(everything)[varies].tolist() != everything
    origin, unit = (
        (train.mean(axis=0), train.std(axis=0))
        if scale == "standard"
        else (train.min(axis=0), np.ptp(train, axis=0))
    )
    valid = stored(sample_out, "valid", [*batches.columns["x"], "label"])
    assert_allclose(joined(batches, "x"), (valid[:, :-1] - origin) / unit, rtol=1e-4, atol=1e-4)
    assert_array_equal(joined(batches, "y"), valid[:, -1])


def test_float16_names_the_column_that_overflows_unless_it_is_scaled(sample_out):
    with pytest.raises(TileAssetsError, match=r"Column '\w+' holds .* overflow float16"):
        list(Batches.from_table(out=sample_out, dtype="float16"))
    scaled = joined(Batches.from_table(out=sample_out, dtype="float16", scale="minmax"), "x")
    assert (scaled.dtype, scaled.min(), scaled.max()) == ("float16", pytest.approx(0, abs=1e-5), 1)


@pytest.mark.parametrize("table", ["training", "config"])
def test_a_graph_stays_in_one_batch(sample_out, table):
    options = {"columns": ["file_id"], "group_by": "file_id", "batch_size": 100}
    graphs = [
        g for b in Batches.from_table(table, out=sample_out, **options) for g in set(b["file_id"])
    ]
    assert len(graphs) == len(set(graphs)) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": "trainig"}, "Did you mean training"),
        ({"split": "val"}, "no split 'val'"),
        ({"scale": "z"}, "no scale 'z'"),
        ({"table": "node", "scale": "minmax"}, "describes training"),
        ({}, "tile-assets build"),
    ],
)
def test_a_wrong_table_is_explained(tmp_path, options, message):
    with pytest.raises(TileAssetsError, match=message):
        Batches.from_table(out=tmp_path, **options)


def test_a_size_that_float32_rounds_is_a_feature_like_any_other(source, out):
    arrays = layout_arrays()
    arrays["node_feat"][:, 21:29] = (301, 303, 305, 0, 0, 0, 909, 301 * 303 * 305)
    save(layout_path(source, "odd"), arrays)
    build(source, out)
    batches = Batches.from_table(collection="layout_xla_random", out=out, shuffle=False)
    expected = stored(out, "train", batches.columns["x"], "layout_xla_random")
    assert (expected[:, 5] != expected[:, 5].astype(np.float32)).any()
    assert_array_equal(joined(batches, "x"), expected.astype(np.float32), strict=True)


def test_scaling_follows_a_rows_shape_and_axes(sample_out):
    names = ["node_count", "edge_count", "output_bounds_0", "output_bounds_1", "label", "config_id"]
    options = {"out": sample_out, "columns": {"x": names}, "scale": "standard", "shuffle": False}
    flat = joined(Batches.from_table(**options), "x")
    shaped = Batches.from_table(**options, shape={"x": (2, 3)}, axes={"x": (1, 0)})
    assert_array_equal(joined(shaped, "x"), flat.reshape(-1, 2, 3).transpose(0, 2, 1))
    with pytest.raises(TileAssetsError, match="no option 'path'"):
        Batches.from_table(out=sample_out, path="x")

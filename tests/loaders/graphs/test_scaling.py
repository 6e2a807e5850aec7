import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.loaders.graphs.comparing import LAYOUT, assert_same, npz_files
from tests.needs import SAMPLE
from tile_assets import GraphBatches, TileAssetsError


def signed_log(values):
    return np.sign(values) * np.log1p(np.abs(values.astype(np.float64)))


def scaled(values, files, array, method):
    rows = np.concatenate([file[array].reshape(-1, values.shape[-1]) for file in files])
    padding = -1 if array == "node_config_feat" else np.nan
    rows = np.ma.masked_where(rows == padding, signed_log(rows))
    spread = (rows.max(0) - rows.min(0)).filled(0)
    origin, unit = (rows.mean(0), rows.std(0)) if method == "standard" else (rows.min(0), spread)
    result = (signed_log(values) - origin.filled(0)) / np.where(spread > 0, unit, 1)
    return np.where(values == padding, padding, result)


@pytest.mark.parametrize("method", ["standard", "minmax"])
@pytest.mark.parametrize(
    ("collection", "array"), [("tile_xla", "config_feat"), (LAYOUT, "node_config_feat")]
)
@pytest.mark.parametrize("by_files", [False, True])
def test_statistics_are_of_train_or_of_the_files_given(odd, method, collection, array, by_files):
    files, where = npz_files(odd[0], collection), {"collection": collection, "out": odd[1]}
    if by_files:
        files = {name: files[name] for name in list(files)[:4]}
        fitted = GraphBatches(**where, fit_on=files, scale=method).scaling
    scale = json.loads(json.dumps(fitted)) if by_files else method
    (ours,), (plain,) = (GraphBatches("valid", **where, configs=9, scale=s) for s in (scale, None))
    for name in ("node_feat", array):
        assert ours[name].dtype == np.float32
        assert_allclose(ours[name], scaled(plain[name], files.values(), name, method), atol=1e-4)


def test_no_chosen_dimension_is_scaled_to_the_padding(odd):
    ours, plain = (GraphBatches("valid", LAYOUT, odd[1], scale=s) for s in ("standard", None))
    scaling = ours.scaling
    scaling["columns"]["node_config_feat"]["output_layout_0"] = [1, 1]  # Takes 0 to -1.
    (ours,), (plain,) = GraphBatches("valid", LAYOUT, odd[1], scale=scaling), plain
    assert (plain["node_config_feat"][..., 0] == 0).any()
    assert ((ours["node_config_feat"] == -1) == (plain["node_config_feat"] == -1)).all()


def test_the_places_of_absent_configs_keep_their_padding(odd):
    (tile,) = GraphBatches(out=odd[1], files=["few_0"], fit_on=["few_0"], scale="standard")
    (layout,) = GraphBatches(
        "train", LAYOUT, odd[1], files=["few"], fit_on=["few"], scale="standard"
    )
    assert not tile["config_feat"][0, 2:].any()
    assert (layout["node_config_feat"][:, 3:] == -1).all()


@pytest.mark.parametrize(
    ("collection", "array"), [("tile_xla", "config_feat"), (LAYOUT, "node_config_feat")]
)
def test_drop_constant_leaves_the_columns_that_vary_in_train(sample_out, collection, array):
    files, where = (
        npz_files(SAMPLE, collection).values(),
        {"collection": collection, "out": sample_out},
    )
    ours, plain = (GraphBatches("valid", **where, drop_constant=flag) for flag in (True, False))
    expected = list(plain)
    for name in ("node_feat", array):
        names = np.array(plain.columns[name])
        varies = np.ptp(np.concatenate([f[name].reshape(-1, len(names)) for f in files]), 0) > 0
        assert ours.columns[name] == names[varies].tolist() != names.tolist()
        for batch in expected:
            batch[name] = batch[name][..., varies]
    assert_same(ours, expected)


def test_a_scaling_of_other_features_is_refused(odd):
    scaling = GraphBatches(out=odd[1], scale="minmax").scaling
    with pytest.raises(TileAssetsError, match="fitted on other features"):
        GraphBatches("train", LAYOUT, odd[1], scale=scaling)

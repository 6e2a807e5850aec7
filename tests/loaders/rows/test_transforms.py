import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.loaders.rows.writing import write
from tile_assets import Batches, TileAssetsError
from tile_assets.transforms import BlockReduce, Invert, MinMax, SignedLog, Standardize, Threshold


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (MinMax([-3, 4], [1, 4]), [[0, 0], [1, 1]]),
        (Standardize([-1, 4], [2, 0]), [[-1, 0], [1, 1]]),
        (SignedLog(), [[-math.log(4), math.log(5)], [math.log(2), math.log(6)]]),
        (Invert(), [[4, -3], [0, -4]]),
        (Threshold(4), [[0, 4], [0, 5]]),
        (BlockReduce(2), [[0.5], [3]]),
        (BlockReduce(2, "max"), [[4], [5]]),
    ],
)
def test_transforms_keep_the_type_and_leave_their_input(transform, expected, dtype):
    values = np.array([[-3, 4], [1, 5]], dtype)
    found = transform(values)
    assert_allclose(found, expected, rtol=1e-3)
    assert found.dtype == dtype
    assert values.tolist() == [[-3, 4], [1, 5]]


@pytest.mark.parametrize("how", ["mean", "max"])
def test_blocks_of_bytes_match_a_loop_and_may_be_short_at_the_edge(how):
    images = np.random.default_rng(0).integers(200, 256, (2, 5, 8, 3), np.uint8)
    expected = np.empty((2, 3, 2, 3), np.uint8)
    for row, column in np.ndindex(3, 2):
        block = images[:, 2 * row : 2 * row + 2, 4 * column : 4 * column + 4]
        expected[:, row, column] = np.rint(getattr(block, how)(axis=(1, 2)))
    assert_array_equal(BlockReduce((2, 4, 1), how)(images), expected, strict=True)


def test_integers_never_wrap():
    values = np.array([0, 200], np.uint8)
    assert Invert()(values).tolist() == [255, 55]
    assert Threshold(300)(values).tolist() == [0, 0]
    assert Standardize(100, 50)(values).tolist() == [-2, 2]
    assert SignedLog()(np.array([-128], np.int8))[0] == pytest.approx(-math.log(129))
    with pytest.raises(TileAssetsError, match="does not fit uint8"):
        Invert(100)(values)


@pytest.fixture
def load(tmp_path):
    path = write(tmp_path / "a.parquet", {"small": [10, 200], "big": [0.0, 1e9]})

    def load(names, transforms, dtype=None):
        options = {"transforms": {"x": transforms}, "dtype": dtype, "shuffle": False}
        return next(iter(Batches(path, columns={"x": names}, **options)))["x"]

    return load


def test_a_chain_runs_in_order_and_in_the_chosen_dtype(load):
    seen = []

    def halve(values):
        seen.append(values.dtype)
        return values / np.float64(2)

    found = load("small", [halve, Invert(), Threshold(200)], "uint8")
    assert_array_equal(found, np.array([250, 0], np.uint8), strict=True)
    assert seen == ["uint8"]
    assert load("small", halve).dtype == "float32"


def test_scaling_lets_large_values_into_float16(load):
    found = load(["small", "big"], MinMax(0, [200, 1e9]), "float16")
    assert_array_equal(found, np.array([[0.05, 0], [1, 1]], np.float16), strict=True)
    with pytest.raises(TileAssetsError, match=r"column 'big' holds .* overflow float16"):
        load(["small", "big"], MinMax(0, 10), "float16")
    with pytest.raises(TileAssetsError, match=r"MinMax holds .* overflow float16"):
        load(["small"], [Invert(), MinMax(0, 1e-3)], "float16")


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (SignedLog, "not a transform"),
        (lambda values: None, "returned None"),
        (MinMax(0, 255), "uint8 cannot hold"),
        (MinMax([0, 0, 0], 1), "statistics of the shape"),
        (BlockReduce((2, 2)), "does not match"),
    ],
)
def test_a_transform_that_does_not_fit_is_explained(load, transform, message):
    with pytest.raises(TileAssetsError, match=message):
        load(["small"], transform, "uint8")

"""Columns, shapes and types."""

import datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from tests.loaders.rows.writing import joined, write
from tile_assets import Batches, TileAssetsError


@pytest.fixture
def load(tmp_path):
    def load(table, **options):
        (batch,) = Batches(write(tmp_path / "a.parquet", table), shuffle=False, **options)
        return batch

    return load


def test_a_list_in_a_mapping_is_one_contiguous_matrix(load):
    table = {"a": [1, 2], "b": [0.5, 1.5], "flag": [True, False], "v": [[7, 8], [9, 10]]}
    batch = load(table, columns={"x": ["b", "v", "a", "flag", "b"], "one": ["a"], "y": "a"})
    assert batch["x"].tolist() == [[0.5, 7, 8, 1, 1, 0.5], [1.5, 9, 10, 2, 0, 1.5]]
    assert batch["x"].flags.c_contiguous
    assert (batch["one"].shape, batch["y"].shape) == ((2, 1), (2,))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("uint8 uint8", "uint8"),
        ("uint8 int8", "int16"),
        ("float16 uint8", "float16"),
        ("float32 int64", "float32"),
        ("float32 float64", "float32"),
        ("float64 float64", "float64"),
    ],
)
def test_nothing_is_widened_to_float64(load, stored, expected):
    table = {name: np.ones(2, dtype) for name, dtype in zip("ab", stored.split(), strict=True)}
    assert load(table, columns={"x": ["a", "b"]})["x"].dtype == expected


def test_dtype_is_one_for_all_or_one_for_each(load):
    table = {"a": [1.0], "b": [2], "s": ["text"]}
    assert [v.dtype for v in load(table, dtype="float16").values()] == ["f2", "f2", object]
    assert [v.dtype for v in load(table, dtype={"a": np.uint8}).values()] == ["u1", "i8", object]


@pytest.mark.parametrize(
    ("value", "dtype", "cause"),
    [
        (np.float32(1e5), "float16", "overflow"),
        (np.int32(-70_000), "float16", "overflow"),
        (np.uint16(65_535), "float16", "overflow"),
        (1e39, "float32", "overflow"),
        (256, "uint8", "overflow"),
        (-1, "uint64", "overflow"),
        (2.0**63, "int64", "overflow"),
        (np.inf, "int32", "overflow"),
        (2, "bool", "overflow"),
        (0.5, "uint8", "cannot hold"),
        (np.nan, "int32", "cannot hold"),
    ],
)
def test_a_cast_that_would_change_a_value_names_the_column(load, value, dtype, cause):
    table = {"fine": [1] * 50, "big": np.array([value] + [0] * 49, np.array(value).dtype)}
    with pytest.raises(TileAssetsError, match=rf"a\.parquet: Column 'big' holds .*{cause}"):
        load(table, columns={"x": ["fine", "big"]}, dtype=dtype)


def test_the_limits_of_a_type_and_infinities_pass(load):
    values = [65_504.0, -np.inf, np.nan, 0.0]
    assert_array_equal(load({"a": values}, dtype="float16")["a"], values)
    assert load({"a": [0.0, 255.0]}, dtype="uint8")["a"].tolist() == [0, 255]


def test_nulls_are_nan_in_floats_and_an_error_in_integers(load):
    table = {"n": [1, None, 3], "flag": [None, True, False], "v": [[1, None], None, [3, 4]]}
    batch = load(table, dtype="float32")
    assert_array_equal(batch["n"], [1, np.nan, 3])
    assert_array_equal(batch["flag"], [np.nan, 1, 0])
    assert_array_equal(batch["v"], [[1, np.nan], [np.nan, np.nan], [3, 4]])
    for name in table:
        with pytest.raises(TileAssetsError, match=f"'{name}' has nulls"):
            load(table, columns=[name])


@pytest.mark.parametrize("writer", ["pyarrow", "polars"])
def test_nearly_constant_columns_are_not_taken_for_constant(tmp_path, writer):
    table = {name: np.zeros(15_000) for name in ("zero", "nan", "minus", "again")}
    table["nan"][7000], table["minus"][12_000] = np.nan, -0.0
    table["steps"] = np.repeat([1.0, 2.0, 1.0], 5000)
    table["null"] = [None if row == 11_000 else 0.0 for row in range(15_000)]
    path = write(tmp_path / "a.parquet", table, row_group_size=5000, compression="zstd")
    if writer == "polars":
        pl.DataFrame(table).write_parquet(path, row_group_size=5000)
    found = joined(Batches(path, columns={"x": list(table)}, shuffle=False), "x")
    assert_array_equal(found, np.array(list(table.values()), float).T)
    assert np.flatnonzero(np.signbit(found[:, 2])).tolist() == [12_000]


def test_nested_lists_become_arrays_with_a_shape_and_axis_order(load):
    values = np.arange(3 * 4 * 6, dtype=np.int16).reshape(3, 4, 6)
    table = {"v": pa.array(values.tolist(), pa.list_(pa.list_(pa.int16(), 6)))}
    assert_array_equal(load(table)["v"], values, strict=True)
    found = load(table, shape={"v": (4, -1, 3)}, axes={"v": (2, 0, 1)})["v"]
    assert_array_equal(found, values.reshape(3, 4, 2, 3).transpose(0, 3, 1, 2))
    assert found.flags.c_contiguous
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    assert_array_equal(load({"v": tensors})["v"], values)


def test_ragged_lists_are_padded_with_lengths_at_each_level(load):
    table = {"v": [[1, 2], None, [3]], "w": [[[1], [2, 3]], [], [[4]]]}
    batch = load(table, pad=True, pad_value=-1, dtype="int8")
    assert {name: values.tolist() for name, values in batch.items()} == {
        "v": [[1, 2], [-1, -1], [3, -1]],
        "v_lengths": [2, 0, 1],
        "w": [[[1, -1], [2, 3]], [[-1, -1], [-1, -1]], [[4, -1], [-1, -1]]],
        "w_lengths": [2, 0, 1],
        "w_lengths_1": [[1, 2], [0, 0], [1, 0]],
    }


@pytest.mark.parametrize("memory", ["8kB", "1MB"])
def test_shuffled_lists_and_text_stay_with_their_rows(tmp_path, memory):
    rows = range(500)
    table = {"id": rows, "v": [[n] * (n % 5) for n in rows], "s": [str(n) for n in rows]}
    path = write(
        tmp_path / "a.parquet", table | {"pair": [[n, -n] for n in rows]}, row_group_size=70
    )
    seen = []
    for batch in Batches(path, 16, pad=["v"], memory=memory):
        seen += batch["id"].tolist()
        for n, v, length, s, pair in zip(*batch.values(), strict=True):
            assert (v[:length].tolist(), s, pair.tolist()) == ([n] * (n % 5), str(n), [n, -n])
    assert sorted(seen) == list(rows)


def test_raggedness_is_refused_by_name_even_when_it_comes_late(tmp_path):
    write(tmp_path / "0.parquet", {"v": [[1, 2]]})
    ragged = write(tmp_path / "1.parquet", {"v": [[1], [2, 3, 4]]})
    with pytest.raises(TileAssetsError, match=r"'v' is ragged.*pad=True"):
        Batches(ragged)
    with pytest.raises(TileAssetsError, match=r"1\.parquet: Column 'v' is ragged"):
        list(Batches(tmp_path))


def test_bytes_times_and_decimals_come_as_numpy_has_them(load):
    day = datetime.datetime(2020, 1, 2)
    batch = load({"b": [b"a\0"], "t": [day], "d": [Decimal("1.25")]})
    assert [values.tolist() for values in batch.values()] == [[b"a\0"], [day], [1.25]]
    assert (batch["t"].dtype.kind, batch["d"].dtype) == ("M", "float32")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["lable"]}, "no column 'lable'.*Did you mean label"),
        ({"columns": 5}, "Pass a list of column names"),
        ({"axes": {"v": 0}}, "not an order"),
        ({"columns": []}, "columns is empty"),
        ({"columns": {"x": {"label", "v"}}}, "are a set"),
        ({"columns": {"x": []}}, "for the output 'x'"),
        ({"columns": [["label", "v"]]}, "Pass a list of column names"),
        ({"columns": {"x": ["label", "text"]}}, "'text' holds string"),
        ({"columns": ["record"]}, "'record' .* is a struct"),
        ({"dtype": "double-ish"}, "not a NumPy number type"),
        ({"dtype": {"w": "uint8"}}, "dtype names 'w'"),
        ({"shape": {"v": (3,)}}, r"shape \(2,\), which cannot become"),
        ({"shape": (2, 1)}, "must say which output"),
        ({"axes": {"v": (0, 1)}}, "not an order"),
        ({"pad": True, "shape": {"v": (2,)}}, "no fixed shape"),
        ({"pad": True, "pad_value": -1, "dtype": "uint8"}, "pad_value holds -1"),
        ({"pad": True, "columns": {"v": "v", "v_lengths": "label"}}, "its own 'v_lengths'"),
    ],
)
def test_bad_outputs_are_refused_at_once(tmp_path, options, message):
    table = {"label": [1.0], "text": ["a"], "v": [[1, 2]], "record": [{"a": 1}]}
    with pytest.raises(TileAssetsError, match=message):
        Batches(write(tmp_path / "a.parquet", table), **{"columns": ["v"], **options})

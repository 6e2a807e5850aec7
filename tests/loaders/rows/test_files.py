"""Files and folders as people really have them."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from tests.loaders.rows.writing import joined, write
from tile_assets import Batches, TileAssetsError


def read(path, name="id", **options):
    return joined(Batches(path, shuffle=False, **options), name).tolist()


def test_a_folder_skips_what_is_not_data_and_counts_naturally(tmp_path):
    for number in (10, 2):
        write(tmp_path / f"part-{number}.parquet", {"id": [number]})
    write(tmp_path / "sub" / "000000_0", {"id": [11]})
    for name in ("_metadata", ".part.parquet", "_temporary/0/part-1.parquet"):
        write(tmp_path / name, {"id": [-1]})
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.md").write_text("notes")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert read(tmp_path) == read(tmp_path / "*") == read(tmp_path / "**") == [2, 10, 11]
    assert read(tmp_path / "**" / "*.parquet") == [2, 10]
    assert read([tmp_path / "part-10.parquet", tmp_path]) == [10, 2, 11]


def test_brackets_in_an_existing_path_are_no_pattern(tmp_path):
    folder = tmp_path / "_run [1] 100%"
    file = write(folder / "a[0].parquet", {"id": [1]})
    write(folder / "a0.parquet", {"id": [2]})
    assert read(file) == [1]
    assert sorted(read(folder)) == sorted(read(f"{folder}/*.parquet")) == [1, 2]


def test_hive_folders_are_columns(tmp_path):
    write(tmp_path / "split=train" / "fold=1" / "a.parquet", {"id": [1, 2]})
    write(tmp_path / "split=a%20b" / "fold=2" / "a.parquet", {"id": [3]})
    assert read(tmp_path, "split") == ["a b", "train", "train"]
    assert read(tmp_path, "x", columns={"x": ["fold", "id"]}) == [[2, 3], [1, 1], [1, 2]]
    assert read(tmp_path, "group_sizes", group_by="split") == [1, 2]
    assert list(Batches(tmp_path / "split=train").columns) == ["id", "fold"]


def test_columns_are_matched_by_name_across_writers_and_types(tmp_path):
    write(tmp_path / "0.parquet", {"a": pa.array([1], pa.int8()), "s": ["p"], "a.b": [0.5]})
    pl.DataFrame(
        {"s": pl.Series(["q"], dtype=pl.Categorical), "a.b": [1.5], "a": [300], "extra": [0]}
    ).write_parquet(tmp_path / "1.parquet")
    write(tmp_path / "2.parquet", {"a": [2], "s": [None], "a.b": [None]})
    (batch,) = Batches(tmp_path, columns=["a", "s", "a.b"], shuffle=False)
    assert batch["a"].tolist() == [1, 300, 2]
    assert batch["s"].tolist() == ["p", "q", None]
    np.testing.assert_array_equal(batch["a.b"], [0.5, 1.5, np.nan])
    with pytest.raises(TileAssetsError, match=r"[02]\.parquet has no column 'extra'"):
        Batches(tmp_path)


def test_clashing_types_name_both_files(tmp_path):
    write(tmp_path / "0.parquet", {"id": [1]})
    write(tmp_path / "1.parquet", {"id": ["1"]})
    with pytest.raises(TileAssetsError, match=r"'id'.*string in .*1\.parquet") as error:
        Batches(tmp_path)
    assert "0.parquet" in str(error.value)


def test_files_without_rows_change_nothing(tmp_path):
    empty = write(tmp_path / "0.parquet", {"other": pa.array([], pa.string())})
    write(tmp_path / "1.parquet", {"id": [1]})
    assert read(tmp_path) == [1]
    assert list(Batches(empty)) == list(Batches(empty, group_by="other")) == []
    assert len(Batches(empty)) == 0


@pytest.mark.parametrize("kept", [0, 40])
def test_a_cut_off_file_is_named(tmp_path, kept):
    path = write(tmp_path / "cut.parquet", {"id": [1]})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(TileAssetsError, match=r"cut\.parquet cannot be read as Parquet"):
        Batches(tmp_path)


def test_a_damaged_page_is_named(tmp_path):
    path = write(tmp_path / "bad.parquet", {"id": np.arange(1000)})
    path.write_bytes(b"PAR1" + b"\xff" * 100 + path.read_bytes()[104:])
    with pytest.raises(TileAssetsError, match=r"bad\.parquet cannot be read"):
        read(path)


@pytest.mark.parametrize("name", ["", "missing", "*.parquet"])
def test_a_path_without_data_is_refused(tmp_path, name):
    with pytest.raises(TileAssetsError, match="no Parquet file at"):
        Batches(tmp_path / name)


@pytest.mark.parametrize("path", [None, pl.DataFrame({"a": [1]})])
def test_what_is_not_a_path_is_refused(path):
    with pytest.raises(TileAssetsError, match="reads paths"):
        Batches(path)

import json

import numpy as np
import pyarrow as pa
from click.testing import CliRunner

from tests.loaders.rows.writing import write
from tile_assets._src.cli.main import main


def inspect(*arguments):
    return CliRunner().invoke(main, ["inspect", *map(str, arguments)])


def test_the_smallest_lossless_dtype_covers_every_row_group(tmp_path):
    cases = {
        "uint8": [0.0, 255.0],
        "int8": [-128, 127],
        "int16": [200, -1],
        "float16": [1, None],
        "uint32": [0, 2**32 - 1],
        "float32": [0.5, 70_000.0],
        "int64": [-1, 2**53 + 1],
        "float64": [np.nan, 0.1],
        "bool": [True, False],
        "uint16": [[1, 2], [256]],
    }
    path = write(tmp_path / "a.parquet", cases | {"text": ["a", "b"]}, row_group_size=1)
    found = json.loads(inspect(path, "--json").stdout)
    assert [column["smallest_dtype"] for column in found["columns"]] == [*cases, None]
    assert (found["rows"], found["row_groups"]) == (2, 2)
    assert found["bytes_on_disk"] == path.stat().st_size
    assert found["numbers_as"]["float32"] == {"bytes": 21 * 4, "lossy_columns": 3}


def test_the_report_gives_sizes_by_dtype_and_copes_with_odd_files(tmp_path):
    write(tmp_path / "k=1" / "a.parquet", {"a": np.arange(1000) % 7, "r": [{"x": 1}] * 1000})
    write(tmp_path / "k=2" / "a.parquet", {"a": np.arange(1000) % 7})
    write(tmp_path / "k=3" / "a.parquet", {"a": pa.array([], pa.int64())})
    text = " ".join(inspect(tmp_path, "--columns").stdout.split())
    assert "2,000 rows of 3 columns, in 3 files" in text
    assert "int64 16.0 kB uint8 2.0 kB 1 a" in text
    assert "Not in every file: r." in text


def test_a_wrong_path_is_a_message(tmp_path):
    result = inspect(tmp_path / "nothing")
    assert result.exit_code == 1
    assert "no Parquet file" in result.stderr

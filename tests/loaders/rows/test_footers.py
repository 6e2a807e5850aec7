import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

from tests.loaders.rows.writing import ids, write
from tile_assets import Batches, TileAssetsError
from tile_assets._src.loaders.rows import catalog, footers

pytestmark = pytest.mark.slow


@pytest.fixture(params=["pyarrow", "polars", "duckdb"])
def path(request, tmp_path):
    rows = np.arange(2048 * 20)
    table = {"id": rows, "text": rows.astype(str), "v": [[n / 2, 1] for n in rows], "b": rows > 9}
    path = write(tmp_path / "a.parquet", table, row_group_size=300, write_page_index=True)
    if request.param == "polars":
        pl.read_parquet(path.read_bytes()).write_parquet(path, row_group_size=2048)
    elif request.param == "duckdb":
        duckdb.from_arrow(pq.read_table(path)).write_parquet(str(path), row_group_size=2048)
    return path


@pytest.mark.parametrize("share", [0, 0.3, 0.99])
def test_sections_hold_what_pyarrow_finds_in_the_whole_footer(path, share, monkeypatch):
    monkeypatch.setattr(footers, "_FIRST_READ", 50)
    whole = pq.read_metadata(path)
    with path.open("rb") as file:
        found = footers.sections(file.fileno(), int(whole.serialized_size * share))
        parts = [section.parse(file.fileno()) for section in found]
    assert all(part.schema.equals(whole.schema) for part in parts)
    groups = [group for part in parts for group in part.to_dict()["row_groups"]]
    assert groups == whole.to_dict()["row_groups"]
    assert share or len(parts) == whole.num_row_groups > 1


def test_a_footer_in_sections_gives_the_same_batches_and_state(path, monkeypatch):
    whole = Batches(path, memory="20MB")
    monkeypatch.setattr(catalog, "_footer_limit", lambda memory: 1000)
    cut = Batches(path, memory="20MB")
    assert len(cut._cursor.source.data.files) > 1
    assert ids(cut) == ids(whole)
    assert cut.state_dict() == whole.state_dict()


def test_a_damaged_large_footer_is_named(tmp_path):
    size = 3_000_000
    (tmp_path / "a.parquet").write_bytes(
        b"PAR1" + b"\x1c" * size + size.to_bytes(4, "little") + b"PAR1"
    )
    with pytest.raises(TileAssetsError, match=r"a\.parquet cannot be read"):
        Batches(tmp_path, memory="1MB")

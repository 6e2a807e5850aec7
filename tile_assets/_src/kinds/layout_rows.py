"""A layout file's rows of `config` and `choice`, and the column `layouts` that they stand for."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.kinds.duplicates import duplicate_pairs, short_rows
from tile_assets._src.kinds.kind import Sink
from tile_assets._src.schema.choices import Choices, as_binary
from tile_assets._src.schema.columns import as_columns
from tile_assets._src.schema.names import LAYOUT_SLOTS
from tile_assets._src.schema.runs import positions, repeated, runs
from tile_assets._src.sources.layout_encoder import encode_layouts
from tile_assets._src.utils.numbers import Ints, offsets

if TYPE_CHECKING:
    import pyarrow as pa


def write_layouts(
    file_id: str, runtimes: Ints, node_ids: Ints, blocks: Iterable[NDArray[Any]], sink: Sink
) -> Ints:
    """Pass a file's rows to `sink`, and return the `duplicate_pairs` of its configs."""
    identities: list[NDArray[Any]] = []
    counts = [len(runtimes)]
    columns = {"file_id": repeated([file_id], counts), "config_id": positions(counts)}
    keys = pl.DataFrame(columns | {"config_runtime": runtimes})

    def config_rows(batches: Iterable[NDArray[Any]]) -> Iterator["pa.Table"]:
        end, table = 0, keys.to_arrow()
        for codes in batches:
            first, end = end, end + len(codes)
            identities.append(short_rows(codes))
            yield table[first:end].append_column("choices", as_binary(codes))

    with encode_layouts(blocks, len(runtimes), len(node_ids)) as (choices, codes):
        tables = {"config": config_rows(codes), "choice": _choice_rows(file_id, node_ids, choices)}
        sink(tables, choices)
    return duplicate_pairs(np.concatenate(identities)) if identities else np.zeros((2, 0), np.int64)


def _choice_rows(file_id: str, node_ids: Ints, choices: Choices) -> Iterator["pa.Table"]:
    for nodes, values in choices.in_parts():
        counts = choices.counts[nodes]
        keys = {
            "file_id": repeated([file_id], [len(values)]),
            "node_id": np.repeat(node_ids[nodes].astype(np.int32), counts),
            "choice_id": positions(counts),
        }
        if len(values):
            yield pl.DataFrame(keys).hstack(as_columns(LAYOUT_SLOTS, [values])).to_arrow()


def read_choices(path: Path) -> Choices:
    """Read a shard of `choice`, which is one file's."""
    from tile_assets._src.parquet.arrow_io import row_groups

    return choices_in(row_groups(path, ["choice_id", *LAYOUT_SLOTS]))


def choices_in(batches: Iterable["pa.Table"]) -> Choices:
    """Take one file's rows of `choice`."""
    from tile_assets._src.parquet.arrow_io import matrix_of, vector

    return Choices.gather(
        (matrix_of(rows, LAYOUT_SLOTS, "i1"), np.flatnonzero(vector(rows["choice_id"], "i4") == 0))
        for rows in batches
    )


def with_layouts(config: pl.LazyFrame, choices_of: Callable[[str], Choices]) -> pl.LazyFrame:
    """Add `layouts`. Polars expands it only if a query uses it, and only for the rows it keeps."""
    cached = lru_cache(2)(choices_of)

    def expand(keys: pl.Series) -> pl.Series:
        rows, parts = keys.struct.unnest(), [pl.Series(dtype=pl.Binary)]
        file_ids, counts = runs(rows)
        for file_id, first, count in zip(file_ids, offsets(counts), counts, strict=False):
            choices = cached(file_id)
            codes = choices.codes_of(rows["choices"].slice(first, count).to_arrow())
            parts.append(pl.Series(as_binary(choices.layouts(codes))))
        return pl.concat(parts)

    layouts = pl.struct("file_id", "choices").map_batches(expand, pl.Binary, is_elementwise=True)
    return config.select(pl.exclude("choices"), layouts.alias("layouts"), "choices")

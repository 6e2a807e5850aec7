"""Labels, and the join of configs with their graph's features."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from tile_assets._schema.collections import Kind


def labels(kind: Kind, config: pl.DataFrame) -> pl.Series:
    """For rows of `config`. For layout they must be all the configs of one file."""
    # In NumPy, since Polars may multiply by a reciprocal, which rounds differently.
    runtime = config["config_runtime"].to_numpy()
    if kind == "tile":
        divisor = config["config_runtime_normalizers"].to_numpy()
    else:
        divisor = runtime.min(initial=np.iinfo(np.int64).max)
    ratios = np.divide(runtime, divisor, out=np.full(len(runtime), np.nan), where=runtime > 0)
    return pl.Series("label", ratios, nan_to_null=True)


def join_aggregates(aggregates: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """One row a graph. Raises if any table repeats or lacks a graph."""
    first, *others = aggregates
    for other in others:
        if len(other) != len(first):
            raise ValueError("The aggregate tables describe different files.")
        first = first.hstack(other[_rows_in(other, first, "1:1")].get_columns()[1:])
    return first


def join_graphs(configs: pl.DataFrame, graphs: pl.DataFrame) -> pl.DataFrame:
    """Each config with its graph's columns. Raises if a graph is missing or repeated."""
    if not len(configs):
        return configs.hstack(graphs.clear().get_columns()[1:])
    runs = configs["file_id"].rle().struct.unnest().rename({"value": "file_id"})
    graphs = graphs[_rows_in(graphs, runs, "m:1")]
    # Repeating is quicker than gathering, and equal columns, mostly zeros, can share the result.
    counts = runs["len"].to_numpy().astype(np.int64)
    shared: dict[tuple[str, bytes], pl.Series] = {}
    repeated = []
    for column in graphs.get_columns()[1:]:
        values = column.to_numpy()
        if (content := (values.dtype.str, values.tobytes())) not in shared:
            shared[content] = pl.Series(np.repeat(values, counts))
        repeated.append(shared[content].alias(column.name))
    return configs.hstack(repeated)


def _rows_in(
    table: pl.DataFrame, keys: pl.DataFrame, validate: pl._typing.JoinValidation
) -> pl.Series:
    rows = keys[["file_id"]].join(
        table[["file_id"]].with_row_index("row"),
        on="file_id",
        how="left",
        validate=validate,
        maintain_order="left",
    )
    if rows["row"].has_nulls():
        lost = rows.filter(pl.col("row").is_null())["file_id"].to_list()
        raise ValueError(f"An aggregate table has no row for {lost}.")
    return rows["row"]

"""Labels, and the join of configs with their graph's features."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from tile_assets._schema.collections import Kind


def label(kind: Kind) -> pl.Expr:
    """For rows of `config`. A layout frame must hold all the configs of its one file."""
    runtime = pl.col("config_runtime")
    divisor = (
        pl.col("config_runtime_normalizers") if kind == "tile" else runtime.min().over("file_id")
    )
    return pl.when(runtime > 0).then(runtime / divisor).alias("label")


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
    # Repeating values is several times quicker than gathering them row by row.
    counts = runs["len"].to_numpy().astype(np.int64)
    repeated = [
        pl.Series(column.name, np.repeat(column.to_numpy(), counts))
        for column in graphs.get_columns()[1:]
    ]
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

"""`ensemble`: several models' predictions as one."""

from __future__ import annotations  # So that `help` shows them as they are written.

import reprlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.evaluation.predictions import PREDICTIONS, Predictions, read_predictions
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.storage.uri import Location, is_location
from tile_assets._src.utils.numbers import Floats

_GRAPH = ["collection", "file_id"]
_KEYS = [*_GRAPH, "config_id"]
_FILE_ID = pl.col("file_id").str.strip_suffix(".npz")


def ensemble(
    predictions: Sequence[Predictions],
    weights: Sequence[float] | None = None,
    out: Location | None = None,
) -> pl.DataFrame:
    """Return each config's mean rank within its graph, as ordinary predictions.

    Ranks do not depend on the scale of a model's outputs. Tied configs share their mean rank.

    Args:
        predictions: Each model's, in any form that `score` takes. All must have the same graphs.
            Tile configs that one leaves out, as a submission does, share its last places.
        weights: How much each model counts. By default they count equally.
        out: The folder of the tables. Only a submission of your own collections needs it.
    """
    if not (isinstance(predictions, list | tuple) and predictions):
        raise TileAssetsError(
            f"predictions is {reprlib.repr(predictions)}. Pass a list of each model's predictions."
        )
    shares = _shares(weights, len(predictions))
    collections = open_snapshot(out, None).collections if any(map(is_location, predictions)) else []
    frames = [_without_padding(read_predictions(each, collections)) for each in predictions]
    frames = _with_collections([rows.with_columns(_FILE_ID) for rows in frames])
    every = pl.concat(rows[_KEYS] for rows in frames).unique().sort(_KEYS)
    ranks = [_ranks(every, rows, position) for position, rows in enumerate(frames)]
    return every.with_columns(prediction=shares @ np.array(ranks)).cast(PREDICTIONS)


def _with_collections(frames: Sequence[pl.DataFrame]) -> list[pl.DataFrame]:
    """Give predictions without a collection the one that the others have for the same file."""
    known = pl.concat(rows[_GRAPH] for rows in frames).drop_nulls().unique()
    is_ambiguous = known["file_id"].is_duplicated()
    if is_ambiguous.any() and any(rows["collection"].has_nulls() for rows in frames):
        raise TileAssetsError(
            f"{min(known['file_id'].filter(is_ambiguous))} is in several collections. Give all "
            "predictions a collection column."
        )
    by_file = dict(known["file_id", "collection"].rows())
    found = pl.col("file_id").replace_strict(by_file, default=None, return_dtype=pl.String)
    return [rows.with_columns(pl.col("collection").fill_null(found)) for rows in frames]


def _ranks(every: pl.DataFrame, rows: pl.DataFrame, position: int) -> Floats:
    """Rank each of `every` config. Tile configs that a model leaves out share its last places."""
    joined = every.join(rows, _KEYS, "left", nulls_equal=True, maintain_order="left")
    prediction = pl.col("prediction")
    may_lack = pl.col("collection").str.starts_with("tile_") & (prediction.count().over(_GRAPH) > 0)
    faults = {
        "repeats": joined.filter(joined[_KEYS].is_duplicated()),
        "lacks": joined.filter(prediction.is_null() & ~may_lack.fill_null(False)),
    }
    for fault, wrong in faults.items():
        if len(wrong):
            raise TileAssetsError(
                f"predictions[{position}] {fault} config {wrong['config_id'][0]} of "
                f"{wrong['file_id'][0]}. Every model must predict the same configs, once each. "
                "With a curation, those of `examples` are enough."
            )
    return joined.select(prediction.fill_null(np.inf).rank().over(_GRAPH)).to_series().to_numpy()


def _shares(weights: Sequence[float] | None, count: int) -> Floats:
    with suppress(TypeError, ValueError):
        values = np.ones(count) if weights is None else np.array(weights, np.float64)
        if values.shape == (count,) and values.min() >= 0 and 0 < values.sum() < np.inf:
            return values / float(values.sum())
    raise TileAssetsError(
        f"weights is {reprlib.repr(weights)}. Pass a number of at least 0 for each of the {count} "
        "models, and not only zeros."
    )


def _without_padding(rows: pl.DataFrame) -> pl.DataFrame:
    """Remove the zeros that fill up a submission's ranking, unless one is the only config 0."""
    is_repeat = ~pl.col("config_id").is_first_distinct().over("collection", "file_id")
    return rows.remove(pl.col("padding") & is_repeat)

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


def ensemble(
    predictions: Sequence[Predictions],
    weights: Sequence[float] | None = None,
    out: Location | None = None,
) -> pl.DataFrame:
    """Return each config's mean rank within its graph, as ordinary predictions.

    Ranks do not depend on the scale of a model's outputs. Tied configs share their mean rank.

    Args:
        predictions: Each model's, in any form that `score` takes. All must have the same configs.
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
    named = [rows for rows in frames if not rows["collection"].has_nulls()]
    graph = ["collection", "file_id"] if len(named) == len(frames) else ["file_id"]
    keys = [*graph, "config_id"]
    frames = [rows.sort(keys) for rows in frames]
    for position, rows in enumerate(frames):
        _require_same_configs(frames[0][keys], rows[keys], position)
    ranks = [rows.select(pl.col("prediction").rank().over(graph)).to_series() for rows in frames]
    blend = (named or frames)[0].sort(keys).with_columns(prediction=shares @ np.array(ranks))
    return blend.select(PREDICTIONS.names()).cast(PREDICTIONS)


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


def _require_same_configs(first: pl.DataFrame, rows: pl.DataFrame, position: int) -> None:
    faults = {
        "has more than once": rows.filter(rows.is_duplicated()),
        "lacks": first.join(rows, first.columns, how="anti"),
        "has, unlike the first,": rows.join(first, first.columns, how="anti"),
    }
    for fault, wrong in faults.items():
        if len(wrong):
            raise TileAssetsError(
                f"predictions[{position}] {fault} config {wrong['config_id'][0]} of "
                f"{wrong['file_id'][0]}. Every model must predict the same configs, once each. "
                "If several collections have that file, give all a collection column."
            )

"""The functions of `tile_assets.baseline`."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.evaluation.baseline.model import Model
from tile_assets._src.evaluation.baseline.ranker import fit
from tile_assets._src.evaluation.baseline.stored_baseline import StoredBaseline
from tile_assets._src.evaluation.baseline.train_config import ROUNDS, TrainConfig
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.read.selection import FileIds, Splits, file_ids
from tile_assets._src.storage.uri import Location


def train(
    collection: str = "tile_xla",
    out: Location | None = None,
    *,
    files: FileIds | None = None,
    columns: Sequence[str] | None = None,
    params: Mapping[str, Any] | None = None,
    rounds: int = ROUNDS,
    early_stopping: int | None = None,
    stop_on: FileIds | None = None,
    snapshot: int | str | None = None,
) -> Model:
    """Fit a ranker to the rows of `training`, and the built-in costs. Nothing is stored.

    Args:
        collection: The collection.
        out: The folder of the tables.
        files: The ids of the files to learn from, from whichever split has them. By default train.
        columns: The features to learn from. By default the built-in costs, and every column of
            `training` that is not constant.
        params: LightGBM's parameters, over our defaults.
        rounds: The maximum number of trees.
        early_stopping: Stop after this many rounds in which held-out files rank no better.
        stop_on: The ids of those files. By default about a fifth of the training programs.
        snapshot: A number or a tag.
    """
    config = TrainConfig.checked(params, rounds, early_stopping)
    opened = open_snapshot(out, snapshot)
    if stop_on is not None and early_stopping is None:
        raise TileAssetsError("stop_on is only for early stopping. Pass early_stopping too.")
    booster, lineage = fit(opened, collection, config, file_ids(files), file_ids(stop_on), columns)
    pinned = None if snapshot is None else opened.reference
    return Model(booster, collection, opened.root, pinned, lineage)


def predict(
    split: Splits = "valid",
    collection: str = "tile_xla",
    out: Location | None = None,
    *,
    files: FileIds | None = None,
    snapshot: int | str | None = None,
) -> pl.DataFrame:
    """Predict with the output's stored model. It is trained first if it is missing or stale."""
    return (
        StoredBaseline(open_snapshot(out, snapshot), collection).model().predict(split, files=files)
    )

"""A LightGBM ranker, trained on the train split of `training` and on nothing else."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._errors import import_extra
from tile_assets._kinds import kind_of
from tile_assets._machine import available_cores
from tile_assets._parquet import read_parquet
from tile_assets._query.frames import scan_table
from tile_assets._store.snapshot import Snapshot

VERSION = 1
"""Raise it when the same tables would give another ranker, or other predictions."""

_GRADES = 31
_ROUNDS = 200
_LARGEST_GROUP = 10_000  # LightGBM's limit.
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def matrix(rows: pl.DataFrame, features: Sequence[str]) -> NDArray[np.float32]:
    values = rows.select(pl.col(features).cast(pl.Float32)).to_numpy(order="c", writable=True)
    return values.clip(-_FLOAT32_MAX, _FLOAT32_MAX, out=values)


def train_stats(snapshot: Snapshot, collection: str) -> pl.DataFrame:
    return scan_table(snapshot, collection, "column_stats", "train").collect()


def fit(snapshot: Snapshot, collection: str) -> Any:
    lightgbm, kind = import_extra("lightgbm", "model"), kind_of(collection)
    seed = snapshot.table(collection, "training", "train").settings.get("seed", 0)
    relevance = (kind.merit * _GRADES).round().over("file_id")
    stats = train_stats(snapshot, collection).filter(pl.col("column") != "label")
    # If nothing varies, one constant column gives a model that ranks all configs alike.
    features = stats.filter(~pl.col("is_constant"))["column"].to_list() or [stats["column"][0]]
    matrices: list[NDArray[np.float32]] = []
    grades, groups = [], []
    for file in snapshot.files(collection, "training", "train").values():
        rows = read_parquet(file.verified(), ["file_id", "label", *features]).drop_nulls("label")
        if len(rows):
            # Shuffled within each graph, since LambdaRank breaks ties by position.
            order = np.random.default_rng([seed % 2**32, len(matrices)]).random(len(rows))
            rows = rows.sort("file_id", pl.Series(order))
            matrices.append(matrix(rows, features))
            grades.append(rows.select(relevance).to_numpy().ravel())
            for count in rows["file_id"].rle().struct.field("len"):
                groups += [
                    min(_LARGEST_GROUP, count - at) for at in range(0, count, _LARGEST_GROUP)
                ]
    parameters = {
        "objective": "lambdarank",
        "label_gain": list(range(_GRADES + 1)),
        "lambdarank_truncation_level": kind.ranker_truncation,
        "learning_rate": 0.1,
        "num_leaves": 31,
        "max_bin": 63,
        "feature_fraction": 0.9,
        "seed": seed % 2**31,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": available_cores(),
        "verbosity": -1,
        "feature_pre_filter": False,
    }
    data = lightgbm.Dataset(
        matrices, np.concatenate(grades), group=groups, feature_name=features, params=parameters
    )
    return lightgbm.train(parameters, data, _ROUNDS)

"""From a model's outputs on graph batches to a frame of predictions."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.evaluation.predictions import PREDICTIONS

_KEYS = ("collection", "file_id", "config_id")


def to_predictions(pairs: Iterable[tuple[Mapping[str, Any], Any]]) -> pl.DataFrame:
    """Return the frame that `score` and `write_submission` take, with the padding left out.

    Each pair is a batch of `GraphBatches`, and a model's output for it: one number for each of its
    `config_id`, where lower is faster. It may be of NumPy, PyTorch or JAX. A config that comes
    more than once, as in several passes with `shuffle_configs`, gets the mean of its outputs.
    """
    frames = [PREDICTIONS.to_frame()]
    for pair in pairs:
        try:
            batch, output = pair
            collections, file_ids, ids = (_array(batch[key]) for key in _KEYS)
            values = _array(output).astype(np.float64)
        except (TypeError, ValueError, KeyError, IndexError):
            raise TileAssetsError(
                "to_predictions takes pairs of a batch and the model's output, as in "
                "to_predictions((batch, model(batch)) for batch in batches)."
            ) from None
        if values.shape not in (ids.shape, (*ids.shape, 1)):
            raise TileAssetsError(
                f"The model's output has the shape {values.shape}, and the batch's config_id has "
                f"{ids.shape}. Give one number for each graph and config."
            )
        graphs, places = np.nonzero(ids >= 0)
        names = pl.DataFrame({"collection": collections.tolist(), "file_id": file_ids.tolist()})
        frames.append(
            names[graphs].with_columns(
                config_id=ids[graphs, places].astype(np.int32),
                prediction=values.reshape(ids.shape)[graphs, places],
            )
        )
    return pl.concat(frames).group_by(_KEYS, maintain_order=True).mean().rechunk()


def _array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):  # A tensor may be on a GPU, or of a type that NumPy lacks.
        values = values.detach().cpu().double()
        return np.asarray(values.numpy())
    return np.asarray(values)

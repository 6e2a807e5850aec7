"""A LightGBM ranker to compare with. It needs the `model` extra. Lower predictions are faster."""

from tile_assets._src.evaluation.baseline.functions import predict, train
from tile_assets._src.evaluation.baseline.model import Model, load

__all__ = ["Model", "load", "predict", "train"]

"""Write and read TFRecord shards, shapes intact. Only `dataset` needs TensorFlow."""

from tile_assets._src.tfrecord.api import dataset, describe, read, write
from tile_assets._src.tfrecord.description import Feature
from tile_assets._src.tfrecord.destination import Written

__all__ = ["Feature", "Written", "dataset", "describe", "read", "write"]

"""Transforms for `Batches`. Each maps an array whose first axis is the batch to a new one.

Floats keep their type. Integers keep theirs too, except that scaling and the log give float32.
"""

from tile_assets._src.loaders.batch_transforms import (
    BlockReduce,
    Invert,
    MinMax,
    SignedLog,
    Standardize,
    Threshold,
)

__all__ = ["BlockReduce", "Invert", "MinMax", "SignedLog", "Standardize", "Threshold"]

"""Measurement noise, estimated from the identical configs of one file."""

import numpy as np

from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.tables.checks import WarningCheck, each_file
from tile_assets._src.utils.numbers import Floats, Ints

_FEWEST_REPEATS = 5
"""With fewer, an estimate is too uncertain to warn about."""


def noise_and_spread(labels: Floats, pairs: Ints) -> tuple[float, float]:
    """Return two relative differences, which are about equal if the labels are all noise.

    Three quarters of the pairs of identical configs differ by at most the first. The second is
    between the lower and the upper quartile of all labels.
    """
    first, second = labels[pairs]
    differences = np.sort(np.maximum(first, second) / np.minimum(first, second))
    ordered = np.sort(labels)
    lower, upper = ordered[len(ordered) // 4], ordered[len(ordered) * 3 // 4]
    return float(differences[len(differences) * 3 // 4] - 1), float(upper / lower - 1)


def is_mostly_noise(file: FileMetadata) -> bool:
    if file.noise is None or file.spread is None:
        return False
    return file.configs - file.distinct_configs >= _FEWEST_REPEATS and file.noise > file.spread / 2


def _finding(file: FileMetadata) -> str | None:
    if not is_mostly_noise(file):
        return None
    return f"identical configs differ by {file.noise:.4%}, and the quartiles by {file.spread:.4%}"


SPREAD_EXCEEDS_NOISE = WarningCheck(
    "spread_exceeds_noise",
    "A file's labels differ at least twice as much as those of its identical configs do.",
    "whose runtimes differ mostly by noise",
    each_file(_finding),
)

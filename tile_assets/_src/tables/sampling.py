"""Choosing the configs of one file that go into `training`."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.utils.numbers import Ints


def fastest_of_each(groups: Ints, labels: NDArray[np.float64]) -> Ints:
    """Return the id of the lowest label in each group, in id order. The lowest id wins a tie."""
    order = np.lexsort((np.nan_to_num(labels), groups))
    return np.sort(order[np.diff(groups[order], prepend=-1) != 0])


def draw(candidates: Ints, limit: int, seed: int, file_id: str) -> Ints:
    """Draw at most `limit` candidates (0 for all), uniformly without replacement, in id order."""
    if not limit or len(candidates) <= limit:
        return candidates
    entropy = int.from_bytes(hashlib.sha256(f"{seed}/{file_id}".encode()).digest())
    # NumPy keeps a bit generator's raw stream the same across releases, but not `choice`.
    keys = np.random.PCG64(entropy).random_raw(len(candidates))
    return candidates[np.sort(np.argpartition(keys, limit)[:limit])]

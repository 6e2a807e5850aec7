"""Choosing the configs of one file that go into `training`."""

import hashlib

import numpy as np

from tile_assets._src.utils.numbers import Flags, Floats, Ints


def candidates_of(labels: Floats, groups: Ints | None, keep: Flags, always: Flags) -> Ints:
    """Return the ids that can be drawn, in order.

    With `groups` of identical configs, only the kept config with the lowest label stands for each
    group, and the lowest id wins a tie. A config that is in every draw stays too.
    """
    kept = np.flatnonzero(keep)
    if groups is None:
        return kept
    order = kept[np.lexsort((np.nan_to_num(labels[kept]), groups[kept]))]
    return np.union1d(order[np.diff(groups[order], prepend=-1) != 0], np.flatnonzero(always))


def draw(candidates: Ints, always: Flags, limit: int, seed: int, file_id: str) -> Ints:
    """Draw at most `limit` candidates (0 for all), uniformly without replacement, in id order.

    Those that are marked in `always` are all taken first, even beyond the limit.
    """
    if not limit or len(candidates) <= limit:
        return candidates
    entropy = int.from_bytes(hashlib.sha256(f"{seed}/{file_id}".encode()).digest())
    # NumPy keeps a bit generator's raw stream the same across releases, but not `choice`.
    keys = np.random.PCG64(entropy).random_raw(len(candidates))
    keys[always] = 0
    count = max(limit, int(always.sum()))
    return candidates[np.sort(np.argpartition(keys, count - 1)[:count])]

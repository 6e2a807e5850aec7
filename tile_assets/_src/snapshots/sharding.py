"""Which shard a file belongs to.

Small files are grouped by ranges of their ids. So a table is in id order however the ranges were
drawn, and Parquet's statistics lead any reader straight to one file's rows.
"""

import re
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from tile_assets._src.utils.hashing import digest

SHARD_FILES = 100
SHARD_BYTES = 6 * 10**6
_SLACK = 3


@dataclass(frozen=True)
class Sharding:
    bounds: tuple[str, ...] | None
    """The lowest id of each shard after the first, or None for one file a shard."""

    @cached_property
    def id(self) -> str:
        return digest(self.bounds)[:8]

    def shard_of(self, file_id: str) -> str:
        if self.bounds is None:
            return f"{re.sub('[^A-Za-z0-9]', '_', file_id)[:40]}_{digest(file_id)[:12]}"
        return f"{bisect_right(self.bounds, file_id):05}"


def redraw(previous: Sharding | None, sizes: Mapping[str, int]) -> Sharding:
    """Keep the previous shards unless they have grown too full or too sparse.

    `sizes` gives each file's bytes, in id order.
    """
    fresh = _cuts(sizes)
    if previous is None or previous.bounds is None:
        return Sharding(tuple(fresh))
    bounds = set(previous.bounds)
    for _, ids in groupby(sizes, previous.shard_of):
        cuts = _cuts({file_id: sizes[file_id] for file_id in ids})
        if len(cuts) >= _SLACK:
            bounds.update(cuts)
    too_sparse = len(bounds) + 1 >= _SLACK * (len(fresh) + 1)
    return Sharding(tuple(fresh if too_sparse else sorted(bounds)))


def _cuts(sizes: Mapping[str, int]) -> list[str]:
    cuts, files, total = [], 0, 0
    for file_id, size in sizes.items():
        if files and (files >= SHARD_FILES or total + size > SHARD_BYTES):
            cuts.append(file_id)
            files = total = 0
        files, total = files + 1, total + size
    return cuts

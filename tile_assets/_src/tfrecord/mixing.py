"""Which records one rank reads, and in what order: a value that both readers follow."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.tfrecord import union
from tile_assets._src.tfrecord.description import Feature
from tile_assets._src.tfrecord.folders import Folders, RecordSource, is_several, open_sources
from tile_assets._src.utils.arguments import check_int

Weights = Literal["size", "equal"] | Sequence[float] | Mapping[str, float]

_BLOCK = 1024
_KEYS = 1 << 16
_LONGEST_PASS = 5 * 10**10  # Keeps quota * block within int64.
STRIDE = 7919


@dataclass(frozen=True)
class Schedule:
    """The order in which collections are read. Each block has every one's share, shuffled.

    It takes only integer arithmetic and a sort, so TensorFlow can follow it within its graph.
    """

    quotas: NDArray[np.int64]
    blocks: int
    keys: NDArray[np.int64]
    """Block b is sorted by the keys from b * STRIDE on, wrapping around."""

    def __iter__(self) -> Iterator[int]:
        for block in range(self.blocks):
            before, after = (self.quotas * end // self.blocks for end in (block, block + 1))
            turns = np.repeat(np.arange(len(self.quotas)), after - before)
            keys = self.keys[(block * STRIDE + np.arange(len(turns))) % len(self.keys)]
            yield from turns[np.argsort(keys, kind="stable")].tolist()


@dataclass(frozen=True)
class Mix:
    sources: list[RecordSource]
    features: dict[str, Feature]
    shares: list[range]
    """This rank's records of each source."""
    schedule: Schedule | None = None
    """Set for a mix."""
    renames: list[dict[str, str]] | None = None
    """Set for a chain."""

    @property
    def records(self) -> int:
        """How many records a pass yields."""
        return len(self.shares[0]) if self.schedule is None else int(self.schedule.quotas.sum())


def open_mix(
    folders: Folders,
    collection: str | Sequence[str] | None,
    split: str | None,
    chain: bool | Sequence[str],
    weights: Weights | None = None,
    seed: int = 0,
) -> Callable[[int, int], Mix]:
    """Open the records. The result plans the pass of one rank, given the world size."""
    check_int("seed", seed, 0)
    sources = open_sources(folders, collection, split)
    return partial(_plan, sources, is_several(folders, collection), chain, weights, seed)


def _plan(
    sources: list[RecordSource],
    is_list: bool,
    chain: bool | Sequence[str],
    weights: Weights | None,
    seed: int,
    rank: int,
    world_size: int,
) -> Mix:
    sizes = [source.description.records for source in sources]
    shares = [_share(size, rank, world_size) for size in sizes]

    if not is_list:
        if chain or weights is not None:
            raise TileAssetsError("`weights` and `chain` need a list of collections or folders.")
        return Mix(sources, sources[0].description.features, shares)
    if chain:
        if weights is not None:
            raise TileAssetsError("A chained record holds every collection. Leave out `weights`.")
        keys = None if chain is True else [chain] if isinstance(chain, str) else list(chain)
        features, renames = union.chained_features(sources, keys)
        return Mix(sources, features, shares, renames=renames)

    quotas = []
    for index, total in enumerate(_quotas(sources, "size" if weights is None else weights)):
        share = shares[index]
        quota = max(len(_share(total, rank, world_size)), len(share)) if total else 0
        if quota and not share:  # Fewer records than ranks.
            shares[index] = range(share.start, share.start + 1)
        quotas.append(quota)
    order = np.random.PCG64([seed, rank]).random_raw(_KEYS) >> np.uint64(34)
    schedule = Schedule(np.array(quotas), -(-sum(quotas) // _BLOCK), order.astype(np.int64))
    return Mix(sources, union.mixed_features(sources), shares, schedule)


def _share(size: int, rank: int, world_size: int) -> range:
    return range(size * rank // world_size, size * (rank + 1) // world_size)


def _quotas(sources: Sequence[RecordSource], weights: Weights) -> list[int]:
    """Return each source's count in the shortest weighted pass that has every record."""
    sizes = [source.description.records for source in sources]
    if isinstance(weights, str) and weights == "size":
        return sizes
    values = _weights(sources, weights)
    for source, size, value in zip(sources, sizes, values, strict=True):
        if value and not size:
            raise TileAssetsError(f"{source.name} has no records to mix. Give it the weight 0.")
    scale = max(size / value for size, value in zip(sizes, values, strict=True) if value)
    quotas = [round(value * scale) for value in values]
    if sum(quotas) > _LONGEST_PASS:
        raise TileAssetsError(
            f"With the weights {weights!r}, a pass would have over {_LONGEST_PASS:,} records. "
            "Raise the smallest weight, or make it 0."
        )
    return quotas


def _weights(sources: Sequence[RecordSource], weights: Weights) -> list[Fraction]:
    names = [source.name for source in sources]
    values: list[float] = []
    if isinstance(weights, str):
        values = [1.0] * len(names) if weights == "equal" else []
    elif isinstance(weights, Mapping):
        values = [weights[name] for name in names] if set(weights) == set(names) else []
    elif np.iterable(weights):
        values = list(weights)
    usable = all(isinstance(value, Real) and 0 <= float(value) < math.inf for value in values)
    if len(values) != len(names) or not usable or not any(values):
        raise TileAssetsError(
            f"weights is {weights!r}. Use 'size', 'equal', or a number for each of "
            f"{', '.join(names)}: none negative, and not all 0."
        )
    return [Fraction(float(value)) for value in values]

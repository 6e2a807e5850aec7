"""`folds`: cross-validation that keeps programs, and identical graphs, on one side."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from networkx.utils import UnionFind

from tile_assets._arguments import several, whole
from tile_assets._errors import TileAssetsError, plural
from tile_assets._files import Location
from tile_assets._query.opening import open_snapshot
from tile_assets._query.selection import StoredShard, select
from tile_assets._schema.collections import Collection


class Fold(NamedTuple):
    """File ids, for the `files` of any reader."""

    train: list[str]
    valid: list[str]

    def __repr__(self) -> str:
        return f"<Fold of {len(self.train):,} files to train on, and {len(self.valid):,} to score>"


def folds(
    k: int = 5,
    collection: str | Sequence[str] = "tile_xla",
    out: Location | None = None,
    *,
    seed: int = 0,
    snapshot: int | str | None = None,
) -> list[Fold]:
    """`k` folds of the files in train and valid. Each file is in the `valid` of one.

    No program is on both sides of a fold, and neither are identical graphs. Within that, the
    folds have about as many files each.
    """
    k, seed, opened = whole("k", k, 2), whole("seed", seed, 0), open_snapshot(out, snapshot)
    shards = []
    for name in several(collection) or [collection]:
        built = opened.splits(Collection(name).name, "file")  # type: ignore[arg-type]
        splits = [split for split in built if split != "test"] or "train"
        shards += select(opened, [str(name)], splits, None)
    groups = related_files(shards)
    if len(groups) < k:
        raise TileAssetsError(
            f"{k} folds need as many programs that share no graph, and train and valid have "
            f"{plural(len(groups), 'such group')}. Use fewer folds, or more programs."
        )
    return dealt(groups, k, seed)


def related_files(shards: Sequence[StoredShard]) -> list[list[str]]:
    """Groups of files that a program or an identical graph ties together."""
    ties: UnionFind[tuple[str, str]] = UnionFind()
    for shard in shards:
        listed = shard.listed()
        for file_id, facts in shard.facts().items():
            program = listed[file_id]["program"] or file_id
            ties.union(("file", file_id), ("program", program), ("graph", facts.graph_hash))
    return sorted(sorted(name for what, name in tied if what == "file") for tied in ties.to_sets())


def dealt(groups: Sequence[Sequence[str]], k: int, seed: int) -> list[Fold]:
    """Each group joins the smallest fold, roughly the largest first, so small ones even it out."""
    # NumPy freezes RandomState's algorithms and not Generator's, and folds must last.
    random = np.random.RandomState(np.random.PCG64(seed))
    weights = np.array(list(map(len, groups))) * random.uniform(1, 2, len(groups))
    parts: list[list[str]] = [[] for _ in range(k)]
    for group in np.argsort(-weights, kind="stable"):
        min(parts, key=len).extend(groups[group])
    return [
        Fold(sorted(name for other in parts if other is not part for name in other), sorted(part))
        for part in parts
    ]

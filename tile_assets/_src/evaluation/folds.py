"""`folds`: cross-validation that keeps programs, and identical graphs, on one side."""

from __future__ import annotations  # So that `help` shows them as they are written.

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tile_assets._src.errors import TileAssetsError, plural
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.read.selection import FoldFiles, StoredShard, select
from tile_assets._src.schema.collections import Collection
from tile_assets._src.snapshots.lineage import require_one_version
from tile_assets._src.storage.uri import Location
from tile_assets._src.utils.arguments import as_tuple, check_int

Groups = Callable[[str], object] | Mapping[str, object]
_MOST_UNEVEN = 1.5
"""How much larger than it need be a fold may get, for the sake of keeping every file."""


class Fold(NamedTuple):
    """File ids, for the `files` of any reader. A loader of either side is scaled by `train`."""

    train: list[str]
    valid: list[str]

    def __repr__(self) -> str:
        return f"<Fold of {len(self.train):,} files to train on, and {len(self.valid):,} to score>"


def folds(
    k: int = 5,
    collection: str | Sequence[str] = "tile_xla",
    out: Location | None = None,
    *,
    groups: Groups | None = None,
    seed: int = 0,
    snapshot: int | str | None = None,
) -> list[Fold]:
    """Split the files of train and valid into `k` folds. Each file is in one fold's `valid`.

    No program is on both sides of a fold, and neither are identical graphs. Within that, the
    folds have about as many files each. Where shared graphs tie too many programs together for
    that, a fold's `train` leaves out the graphs that its `valid` has.

    `groups` is a function or a mapping from a file's id to its group, in place of its program.
    """
    k, seed, opened = check_int("k", k, 2), check_int("seed", seed, 0), open_snapshot(out, snapshot)
    shards = []
    for name in as_tuple(collection) or [collection]:
        built = opened.splits(Collection(name).name, "file")  # type: ignore[arg-type]
        splits = [split for split in built if split != "test"] or "train"
        shards += select(opened, [str(name)], splits, None)
    places = [shard.place for shard in shards if "training" in opened.manifest(*shard.place).tables]
    for name in {name for name, _ in places}:
        require_one_version(opened, [each for each in places if each[0] == name], ["training"])
    return group_k_fold(shards, k, seed, groups)


def programs_of(
    shards: Sequence[StoredShard], groups: Groups | None = None
) -> dict[str, list[tuple[str, str]]]:
    """Return each program's files, with the hashes of their graphs."""
    programs = defaultdict(list)
    for shard in shards:
        listed = shard.listed()
        for file_id, metadata in shard.metadata().items():
            program = listed[file_id]["program"] or file_id
            name = program if groups is None else _group_of(file_id, groups)
            programs[name].append((file_id, metadata.graph_hash))
    return dict(sorted(programs.items()))


def _group_of(file_id: str, groups: Groups) -> str:
    group = None
    if callable(groups):
        group = groups(file_id)
    elif isinstance(groups, Mapping):
        group = groups.get(file_id)
    if group is None:
        raise TileAssetsError(
            f"groups gives no group for {file_id}. Pass a function or a dict that has one for each "
            "file id of train and valid."
        )
    return str(group)


def group_k_fold(
    shards: Sequence[StoredShard], k: int, seed: int, groups: Groups | None = None
) -> list[Fold]:
    from networkx.utils import UnionFind  # Slow to import, and Dagster's definitions import this.

    programs, noun = programs_of(shards, groups), "program" if groups is None else "group"
    if len(programs) < k:
        raise TileAssetsError(
            f"{k} folds need as many {noun}s, and {shards[0].collection} has "
            f"{plural(len(programs), noun)} in train and valid. Use fewer folds, or "
            "another collection."
        )
    ids = {program: {name for name, _ in files} for program, files in programs.items()}
    ties: UnionFind[tuple[str, str]] = UnionFind()
    for program, files in programs.items():
        ties.union(("program", program), *(("graph", graph) for _, graph in files))
    tied = sorted(sorted(n for what, n in each if what == "program") for each in ties.to_sets())
    parts = _parts([set().union(*map(ids.__getitem__, each)) for each in tied], k, seed)
    loose = _parts(list(ids.values()), k, seed)
    if not all(parts) or max(map(len, parts)) > _MOST_UNEVEN * max(map(len, loose)):
        parts = loose
    files, found = [pair for own in programs.values() for pair in own], []
    for part in parts:
        graphs = {graph for name, graph in files if name in part}
        barred = {name for name, graph in files if graph in graphs}
        train, valid = (
            FoldFiles(sorted({name for name, _ in files} - barred)),
            FoldFiles(sorted(part)),
        )
        valid.train = train
        found.append(Fold(train, valid))
    if not all(fold.train for fold in found):
        raise TileAssetsError(
            "These programs have the same graphs, so a fold would leave nothing to train on. Add "
            "other programs."
        )
    if most := sum(map(len, parts)) - min(len(fold.train) + len(fold.valid) for fold in found):
        logging.getLogger("tile_assets").warning(
            "tile-assets: many programs share graphs, so each fold's train leaves out those that "
            f"its valid has: up to {plural(most, 'file')}."
        )
    return found


def _parts(groups: Sequence[set[str]], k: int, seed: int) -> list[set[str]]:
    """Assign each group to the smallest fold so far, taking roughly the largest groups first."""
    # NumPy freezes RandomState's algorithms and not Generator's, and folds must last.
    random = np.random.RandomState(np.random.PCG64(seed))
    weights = np.array(list(map(len, groups))) * random.uniform(1, 2, len(groups))
    parts: list[set[str]] = [set() for _ in range(k)]
    for group in np.argsort(-weights, kind="stable"):
        min(parts, key=len).update(groups[group])
    return parts

"""The graphs that are chosen, numbered through, with their sizes and where their arrays are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.kinds import kind_of
from tile_assets._src.read.feature_arrays import extra_columns, names_by_per
from tile_assets._src.read.output import stored_features
from tile_assets._src.read.selection import StoredShard
from tile_assets._src.read.shard_arrays import ShardArrays
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.schema.names import NODE_FEATURES
from tile_assets._src.snapshots.cache import Cache
from tile_assets._src.snapshots.lineage import require_one_version
from tile_assets._src.tables.table import Table, curation_among
from tile_assets._src.utils.hashing import digest
from tile_assets._src.utils.numbers import Ints


class GraphEntry(NamedTuple):
    arrays: ShardArrays
    file_id: str
    collection: str
    split: str
    metadata: FileMetadata


class GraphList:
    """Some graphs of one kind. Each list and array has a value for each graph."""

    def __init__(
        self, entries: Sequence[GraphEntry], features: Sequence[Table], segments: int | None = None
    ) -> None:
        """With `segments`, the sizes are the most that so many of a graph's segments can have."""
        self.shards = [entry.arrays for entry in entries]
        self.kind = kind = self.shards[0].kind
        self.columns = {"node_feat": [*NODE_FEATURES], kind.config_array: [*kind.config_names]}
        """The names along the last axis of each array of features."""
        self.columns |= extra_columns(features)
        names = [(entry.file_id, entry.collection, entry.split) for entry in entries]
        self.file_ids, self.collections, self.splits = np.array(names, object).T
        self.candidates, self.always = np.array([*map(_candidates, entries)], np.int64).T
        """The number of configs that can be drawn, and of those that are in every draw."""
        self.labelled = np.array([entry.metadata.labelled for entry in entries], np.int64)
        by_segment = [_segment_sizes(entry) for entry in entries]
        self.segment_nodes = [sizes[:, 0] for sizes in by_segment]
        """The number of nodes in each of a graph's segments."""
        largest = [np.sort(sizes, axis=0)[::-1][:segments].sum(axis=0) for sizes in by_segment]
        self.nodes, self.edges, self.config_nodes = np.array(largest, np.int64).T

    def __len__(self) -> int:
        return len(self.shards)


def _candidates(entry: GraphEntry) -> tuple[int, int]:
    if entry.arrays.curation:
        record = entry.arrays.candidates.read(entry.file_id)
        return len(record["config_id"]), len(record["always"])
    return entry.metadata.distinct_configs if entry.arrays.dedupe else entry.metadata.configs, 0


def _segment_sizes(entry: GraphEntry) -> Ints:
    if entry.arrays.kind.has_config_nodes or entry.arrays.segment_nodes:
        return entry.arrays.sizes.read(entry.file_id)["sizes"]
    return np.array([[entry.metadata.nodes, entry.metadata.edges, 0]])


class GraphCatalog(GraphList):
    """The graphs of some stored shards."""

    def __init__(
        self,
        shards: Sequence[StoredShard],
        hops: int | None,
        dedupe: bool = False,
        segment_nodes: int | None = None,
        segments: int | None = None,
    ) -> None:
        kind, features = kind_of(shards[0].collection), _features(shards)
        self.snapshot = shards[0].snapshot
        self.tables = ["node", "edge", *kind.config_tables, *(each.name for each in features)]
        self.places = list(dict.fromkeys(shard.place for shard in shards))
        require_one_version(self.snapshot, self.places, self.tables)
        caches = {place: Cache(self.snapshot.storage, *place) for place in self.places}
        by_per, curation = names_by_per(features), getattr(curation_among(features), "name", None)
        entries, contents = [], []
        for shard in shards:
            if not (metadata := shard.metadata()):
                continue
            files = {table: shard.file(table) for table in self.tables}
            caches[shard.place].require_intact(files.values())
            content_ids = dict.fromkeys(file.content_id for file in files.values())
            contents.append([*shard.place, list(metadata), list(content_ids)])
            arrays = ShardArrays(kind, files, hops, dedupe, by_per, segment_nodes, curation)
            entries += [
                GraphEntry(arrays, name, *shard.place, each) for name, each in metadata.items()
            ]
        if not entries:
            raise TileAssetsError(
                f"{shards[0].collection} {shards[0].split} has no good file. Choose another split."
            )
        super().__init__(entries, features, segments)
        self.stamp = self.digest = digest(contents)

    def check_unchanged(self) -> None:
        """Do nothing. A snapshot's files never change, and are verified when they are read."""


def _features(shards: Sequence[StoredShard]) -> list[Table]:
    snapshot, found = shards[0].snapshot, {}
    for collection, split in dict.fromkeys((shard.collection, shard.split) for shard in shards):
        found[collection] = features = stored_features(snapshot, collection)
        snapshot.require_joinable(collection, ["config", *(each.name for each in features)], split)
    if len({tuple((f.name, f.schema_id) for f in features) for features in found.values()}) > 1:
        raise TileAssetsError(
            f"{format_list(found)} have different features or curations, so their batches would "
            "differ. Build them all with one project."
        )
    return features

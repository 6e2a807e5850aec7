"""The graphs that are chosen, numbered through, with their sizes and where their arrays are."""

from collections.abc import Sequence

import numpy as np

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.kinds import kind_of
from tile_assets._src.read.output import stored_features
from tile_assets._src.read.selection import StoredShard
from tile_assets._src.read.shard_arrays import ShardArrays
from tile_assets._src.schema.names import NODE_FEATURES
from tile_assets._src.snapshots.cache import Cache
from tile_assets._src.snapshots.lineage import require_one_version
from tile_assets._src.tables.table import Table
from tile_assets._src.utils.hashing import digest

EXTRAS = {"graph": "graph_extra", "config": "config_extra"}
"""The array that has the features of users, for each thing that they can be per."""


class GraphCatalog:
    def __init__(self, shards: Sequence[StoredShard], hops: int | None, dedupe: bool) -> None:
        self.kind = kind = kind_of(shards[0].collection)
        self.columns = {"node_feat": [*NODE_FEATURES], kind.config_array: [*kind.config_names]}
        """The names along the last axis of each array of features."""
        tables, features = ["node", "edge", *kind.config_tables], dict[str, list[str]]()
        for each in _features(shards):
            tables.append(each.name)
            features.setdefault(each.per, []).append(each.name)
            self.columns.setdefault(EXTRAS[each.per], []).extend(c.name for c in each.values)
        self.snapshot, self.tables = shards[0].snapshot, tables
        self.places = list(dict.fromkeys(shard.place for shard in shards))
        require_one_version(self.snapshot, self.places, tables)
        self.shards: list[ShardArrays] = []
        """One for each graph, as are the arrays below."""
        names, counts, sizes, contents, caches = [], [], [], [], {}
        for shard in shards:
            if not (metadata := shard.metadata()):
                continue
            files = {table: shard.file(table) for table in tables}
            arrays = ShardArrays(kind, files, hops, dedupe, features)
            if (place := (shard.collection, shard.split)) not in caches:
                caches[place] = Cache(shard.snapshot.storage, *place)
            caches[place].require_intact(files.values())
            content_ids = dict.fromkeys(file.content_id for file in files.values())
            contents.append([*place, list(metadata), list(content_ids)])
            for file_id, its in metadata.items():
                self.shards.append(arrays)
                names.append((file_id, *place))
                counts.append((its.distinct_configs if dedupe else its.configs, its.labelled))
                sizes.append(
                    arrays.sizes.read(file_id)["sizes"]
                    if kind.has_config_nodes
                    else (its.nodes, its.edges, 0)
                )
        if not names:
            raise TileAssetsError(
                f"{shards[0].collection} {shards[0].split} has no good file. Choose another split."
            )
        self.file_ids, self.collections, self.splits = np.array(names, object).T
        self.candidates, self.labelled = np.array(counts, np.int64).T
        self.nodes, self.edges, self.config_nodes = np.array(sizes, np.int64).T
        self.stamp = self.digest = digest(contents)

    def __len__(self) -> int:
        return len(self.shards)

    def check_unchanged(self) -> None:
        """Do nothing. A snapshot's files never change, and are verified when they are read."""


def _features(shards: Sequence[StoredShard]) -> list[Table]:
    snapshot, found = shards[0].snapshot, {}
    for collection, split in dict.fromkeys((shard.collection, shard.split) for shard in shards):
        found[collection] = features = stored_features(snapshot, collection)
        snapshot.require_joinable(collection, ["config", *(each.name for each in features)], split)
    if len({tuple(each.schema_id for each in features) for features in found.values()}) > 1:
        raise TileAssetsError(
            f"{format_list(found)} have different features, so their batches would differ. "
            "Build them all with one project."
        )
    return features

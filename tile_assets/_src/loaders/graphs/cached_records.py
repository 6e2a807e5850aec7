"""The cached records of graphs. Those that are quicker to use from memory are held there.

They are small records of configs, where a read's fixed cost counts, and the nodes of layout graphs,
which the kernel copies more slowly than NumPy does.
"""

import os
from collections.abc import Sequence
from typing import Any

from tile_assets._src.loaders.graphs.graph_catalog import GraphList
from tile_assets._src.read.array_cache import CachedArrays, joined
from tile_assets._src.utils.numbers import Arrays, Ints

_LARGEST_CONFIGS_HELD = 1 << 20
_OVERHEAD = 1000
_SHARE = 0.4
"""The cache's share of free memory. The rest is for converting a shard, and allocators."""


class GraphRecords:
    def __init__(self, catalog: GraphList, room: int) -> None:
        self.catalog, self._room = catalog, int(room * _SHARE)
        self._held: dict[tuple[CachedArrays, int], Arrays] = {}
        # A worker may last for one epoch only, and each would hold a copy.
        self._holder = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}, "_room": 0}

    def graph(self, graph: int) -> Arrays:
        """Return one graph's nodes and edges, with their features."""
        shard, file_id = self.catalog.shards[graph], self.catalog.file_ids[graph]
        record: Arrays = {}
        for cache in filter(None, (shard.graphs, shard.graph_extras)):
            record |= self._hold(cache, graph, self._room) or cache.read(file_id)
        return record

    def joined_graphs(self, graphs: list[int]) -> Arrays:
        """Return what `graph` does for several, one graph after another."""
        shards = [self.catalog.shards[at] for at in graphs]
        arrays = self._joined([shard.graphs for shard in shards], graphs)
        extras = [shard.graph_extras for shard in shards if shard.graph_extras]
        return arrays | self._joined(extras, graphs) if extras else arrays

    def of_configs(self, cache: CachedArrays, graph: int, configs: Ints) -> Arrays:
        """Return a graph's record, with the rows of these configs alone."""
        whole = self._held.get((cache, graph)) or self._hold(cache, graph, _LARGEST_CONFIGS_HELD)
        if whole is None:
            return cache.read(self.catalog.file_ids[graph], configs)
        return whole | {name: whole[name].take(configs, 0) for name in cache.per_config}

    def _joined(self, caches: Sequence[CachedArrays], graphs: list[int]) -> Arrays:
        if self.catalog.kind.has_config_nodes:
            held = [self._hold(*each, self._room) for each in zip(caches, graphs, strict=True)]
            if all(held):
                return joined([each for each in held if each])
        return caches[0].concatenated(caches, self.catalog.file_ids[graphs])

    def _hold(self, cache: CachedArrays, graph: int, most: int) -> Arrays | None:
        """Return a whole record if it is held, or if there is room to hold it from now on."""
        if (cache, graph) not in self._held:
            file_id = self.catalog.file_ids[graph]
            size = cache.size(file_id) + _OVERHEAD
            if size > min(self._room, most) or os.getpid() != self._holder:
                return None
            self._held[cache, graph] = cache.read(file_id)
            self._room -= size
        return self._held[cache, graph]

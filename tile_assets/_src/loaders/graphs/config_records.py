"""The cached records of graphs. Those that are quicker to use from memory are held there.

They are small records of configs, where a read's fixed cost counts, and the nodes of layout graphs,
which the kernel copies more slowly than NumPy does.
"""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.loaders.graphs.graph_catalog import GraphCatalog
from tile_assets._src.read.array_cache import concatenated
from tile_assets._src.read.coded_configs import as_coded
from tile_assets._src.utils.numbers import Arrays, Ints

_LARGEST_HELD = 1 << 20
_OVERHEAD = 1000
_SHARE = 0.4
"""The cache's share of free memory. The rest is for converting a shard, and allocators."""


class ConfigRecords:
    def __init__(self, catalog: GraphCatalog, room: int) -> None:
        self.catalog, self._room = catalog, int(room * _SHARE)
        self._held: dict[int, Arrays] = {}
        self._held_graphs: dict[int, Arrays] = {}
        # A worker may last for one epoch only, and each would hold a copy.
        self._holder = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}, "_held_graphs": {}, "_room": 0}

    def joined_graphs(self, graphs: list[int]) -> Arrays:
        """Return the nodes and edges of these graphs, one graph after another."""
        catalog, held = self.catalog, self._held_graphs
        caches, file_ids = [catalog.shards[at].graphs for at in graphs], catalog.file_ids[graphs]
        if not catalog.kind.has_config_nodes or os.getpid() != self._holder:
            return concatenated(caches, file_ids)
        for graph, cache, file_id in zip(graphs, caches, file_ids, strict=True):
            if graph not in held and cache.size(file_id) <= self._room:
                held[graph] = cache.read(file_id)
                self._room -= cache.size(file_id)
        if not all(graph in held for graph in graphs):
            return concatenated(caches, file_ids)
        return {name: np.concatenate([held[at][name] for at in graphs]) for name in held[graphs[0]]}

    def read(self, graph: int, configs: Ints, measured: NDArray[Any]) -> Arrays:
        """Return the graph's record with these configs' `codes`, and fill `measured` for them."""
        if (whole := self._held.get(graph)) is None:
            cached, file_id = self.catalog.shards[graph].configs, self.catalog.file_ids[graph]
            size = cached.size(file_id) + _OVERHEAD
            if size > min(self._room, _LARGEST_HELD) or os.getpid() != self._holder:
                record = cached.read(file_id, configs)
                measured[: len(configs)] = record["measured"]
                return as_coded(record)
            whole = self._held[graph] = cached.read(file_id)
            self._room -= size
        measured[: len(configs)] = whole["measured"].take(configs, 0)
        return as_coded(whole | {"codes": whole["codes"].take(configs, 0)})

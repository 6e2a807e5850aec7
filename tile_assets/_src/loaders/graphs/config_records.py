"""The coded configs of graphs. Small records cost more to read than to use, so they are held."""

import os
from typing import Any

from numpy.typing import NDArray

from tile_assets._src.loaders.graphs.graph_catalog import GraphCatalog
from tile_assets._src.read.coded_configs import as_coded
from tile_assets._src.utils.numbers import Arrays, Ints

_LARGEST_HELD = 1 << 20
_OVERHEAD = 1000
_SHARE = 0.3
"""The cache's share of free memory. The rest is for converting a shard, and allocators."""


class ConfigRecords:
    def __init__(self, catalog: GraphCatalog, room: int) -> None:
        self.catalog, self._room = catalog, int(room * _SHARE)
        self._held: dict[int, Arrays] = {}
        # A worker may last for one epoch only, and each would hold a copy.
        self._holder = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}, "_room": 0}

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

"""Graphs as a source of batches: draws each graph's configs, and collates them."""

import reprlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.loaders.graphs.batch_axes import padded
from tile_assets._src.loaders.graphs.cached_records import GraphRecords
from tile_assets._src.loaders.graphs.graph_catalog import GraphCatalog
from tile_assets._src.loaders.graphs.graph_collate import collate
from tile_assets._src.loaders.graphs.graph_order import Entries
from tile_assets._src.loaders.graphs.graph_scaling import scalers
from tile_assets._src.loaders.graphs.samplers import (
    SAMPLERS,
    Keys,
    Sampler,
    keys_of,
    shuffled,
    uniform,
)
from tile_assets._src.loaders.order import Order
from tile_assets._src.loaders.source import Batch, BatchSource, SnapshotId
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.utils.numbers import Ints
from tile_assets._src.utils.sizes import format_size, format_sizes

_STEPS_PER_DRAW = 16
"""Configs are drawn for this many steps at once, which costs little more than for one."""
_COPIES = 3
"""Batches in memory at once: the caller's last one, the records being read, and the new one."""


@dataclass(frozen=True)
class GraphBatching:
    """The options that decide which graphs and configs go into which batch."""

    graphs: int | None
    configs: int
    max_nodes: int | None
    hops: int | None
    sampler: str | Sampler
    dedupe: bool
    every_config: bool
    shuffle_configs: bool
    segment_nodes: int | None
    segments: int | None
    shuffle: bool
    seed: int


class GraphSource(BatchSource):
    data: GraphCatalog

    def __init__(
        self,
        snapshot: Snapshot,
        catalog: GraphCatalog,
        batching: GraphBatching,
        *,
        pad: bool,
        drop_last: bool,
        memory: int,
    ) -> None:
        self.data, self._batching, self._pad, self._drop_last = catalog, batching, pad, drop_last
        self.snapshot = SnapshotId(snapshot.number, snapshot.id)
        self.is_remote = snapshot.root.is_remote
        self.shuffles_within_batches = batching.shuffle_configs
        self._require_labels()
        self._require_room_for_always()
        self._keys = keys_of(catalog.file_ids)
        chunk = batching.configs if batching.every_config else None
        self._entries = Entries(catalog, chunk, batching.graphs, batching.max_nodes)
        self._sizes = largest = self._entries.largest()
        if pad:
            self._sizes = largest._replace(graphs=largest.graphs + 1, nodes=largest.nodes + 1)
        self._records = GraphRecords(catalog, self._room_left(memory))

    def order(self, world_size: int, window_rows: int | None = None) -> Order:
        seed = self._batching.seed if self._batching.shuffle else None
        return self._entries.order(world_size, seed, self._drop_last)

    def settings(self, order: Order) -> dict[str, Any]:
        sampler = self._batching.sampler
        name = sampler if isinstance(sampler, str) else "a function"
        return vars(self._batching) | {"sampler": name, "world_size": order.world_size}

    def read(self, order: Order, epoch: int, rank: int, steps: range) -> Iterator[Batch]:
        batching, entries = self._batching, self._entries
        keys = self._keys ^ keys_of([f"{batching.seed}/{epoch}"])
        by_array = scalers(self.scaling, self.data) if self.scaling else {}
        remaining = entries.steps(order, epoch, rank, steps)
        # The other draws read each graph's labels, and so would delay the first batch.
        at_once = 1 if self._reads_candidates else _STEPS_PER_DRAW
        while drawn_steps := list(islice(remaining, at_once)):
            chosen = np.concatenate(drawn_steps)
            graphs = entries.graphs[chosen]
            ids = self._config_ids(graphs, entries.first_configs[chosen], keys[graphs])
            if not batching.every_config:
                self._add_always(graphs, ids, keys[graphs])
            for start, end in pairwise(accumulate(map(len, drawn_steps), initial=0)):
                own = graphs[start:end]
                segments = self._segments(own, keys[own])
                batch = collate(self._records, own, ids[start:end].copy(), by_array, segments)
                yield padded(batch, self._sizes) if self._pad else batch

    def _segments(self, graphs: Ints, keys: Keys) -> Ints | None:
        if not self._batching.segments:
            return None
        counts = np.array([len(self.data.segment_nodes[graph]) for graph in graphs])
        most = min(self._batching.segments, int(counts.max()))
        return uniform(keys ^ keys_of(["segments"]), counts, most)

    def _config_ids(self, graphs: Ints, firsts: Ints, keys: Keys) -> Ints:
        catalog, size = self.data, self._batching.configs
        counts = catalog.candidates[graphs]
        if callable(self._batching.sampler):
            return np.stack([*map(partial(self._sampled, self._batching.sampler), graphs, keys)])
        if self._batching.every_config:
            ids = firsts[:, None] + np.arange(size)
            ids = shuffled(keys, counts, ids) if self._batching.shuffle_configs else ids
        else:
            ids = SAMPLERS[self._batching.sampler](keys, counts, size)
        ids[ids >= counts[:, None]] = -1
        if self._reads_candidates:  # These are positions among candidates.
            name = "config_id" if self._batching.sampler == "uniform" else "by_label"
            for graph, row in zip(graphs, ids, strict=True):
                found = catalog.shards[graph].candidates.read(
                    catalog.file_ids[graph], row[row >= 0]
                )
                # So that position does not reveal rank.
                row[: len(found[name])] = np.sort(found[name])
        return ids

    @property
    def _reads_candidates(self) -> bool:
        is_curated = bool(self.data.shards[0].curation)
        return self._batching.dedupe or self._batching.sampler != "uniform" or is_curated

    def _add_always(self, graphs: Ints, ids: Ints, keys: Keys) -> None:
        """Put in the configs that a curation wants in every draw. Others make room at random."""
        for at in np.flatnonzero(self.data.always[graphs]):
            shard, file_id = self.data.shards[graphs[at]], self.data.file_ids[graphs[at]]
            always, row = shard.candidates.read(file_id, ids[at, :0])["always"], ids[at]
            others = row[(row >= 0) & ~np.isin(row, always)]
            others = np.random.default_rng([keys[at], 1]).permutation(others)
            chosen = np.sort(np.concatenate([always, others])[: len(row)])
            row[:] = -1
            row[: len(chosen)] = chosen

    def _require_room_for_always(self) -> None:
        catalog, fullest = self.data, self.data.always.argmax()
        if catalog.always[fullest] > self._batching.configs and not self._batching.every_config:
            raise TileAssetsError(
                f"The curation puts {catalog.always[fullest]:,} configs of "
                f"{catalog.file_ids[fullest]} into every sample, and configs is "
                f"{self._batching.configs:,}. Raise configs, or mark fewer as always."
            )

    def _sampled(self, sampler: Sampler, graph: int, key: np.uint64) -> Ints:
        file_id, row = self.data.file_ids[graph], np.full(self._batching.configs, -1)
        found = self.data.shards[graph].candidates.read(file_id)
        if not (count := len(found["label"])):
            return row
        returned = sampler(
            found["label"].copy(), self._batching.configs, np.random.default_rng(key)
        )
        chosen = np.asarray(returned)
        is_sound = (
            chosen.ndim == 1 and chosen.dtype.kind in "iu" and len(chosen) <= self._batching.configs
        )
        if chosen.size and not (is_sound and 0 <= chosen.min() <= chosen.max() < count):
            raise TileAssetsError(
                f"For {file_id}, the sampler returned {reprlib.repr(returned)}. Return at most "
                f"{self._batching.configs:,} whole positions, each below the {count:,} labels' "
                "count."
            )
        row[: chosen.size] = found["config_id"][chosen.ravel().astype(np.int64)]
        return row

    def _require_labels(self) -> None:
        catalog = self.data
        lacking = (catalog.labelled == 0) & (catalog.candidates > 0)
        if self._batching.sampler in ("thirds", "neighbours") and lacking.any():
            names = catalog.splits[lacking] + "/" + catalog.file_ids[lacking]
            raise TileAssetsError(
                f"The sampler {self._batching.sampler!r} needs runtimes, and there are no "
                "labels in "
                f'{format_list(names, 3)}. Use sampler="uniform", or every_config=True.'
            )

    def _room_left(self, budget: int) -> int:
        sizes, configs = self._sizes, self._batching.configs
        width = defaultdict(int, {name: 4 * len(each) for name, each in self.data.columns.items()})
        per_node = width["node_feat"] + width["node_extra"] + 32
        per_config = width["config_feat"] + width["config_extra"] + 60
        per_choice = width["node_config_feat"] + width["choice_extra"]
        size = sizes.nodes * per_node + sizes.edges * (width["edge_extra"] + 17)
        size += configs * (sizes.graphs * per_config + sizes.config_nodes * per_choice)
        if _COPIES * size > budget:
            needed, allowed = format_sizes(_COPIES * size, budget)
            raise TileAssetsError(
                f"The largest batch would take {format_size(size)}, so loading needs "
                f"{needed}, and memory is {allowed}. Raise "
                "memory, or make batches smaller with graphs, configs, max_nodes, hops or segments."
            )
        return budget - _COPIES * size

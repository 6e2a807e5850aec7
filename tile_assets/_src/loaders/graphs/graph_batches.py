"""`GraphBatches`: puts the order, the draw and the collating together."""

from __future__ import annotations  # So that `help` shows them as they are written.

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any, Literal

import numpy as np

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.kinds import kind_of
from tile_assets._src.loaders.graphs.config_records import ConfigRecords
from tile_assets._src.loaders.graphs.graph_catalog import GraphCatalog
from tile_assets._src.loaders.graphs.graph_collate import collate, padded
from tile_assets._src.loaders.graphs.graph_order import Entries
from tile_assets._src.loaders.graphs.graph_scaling import fit_scaling, scalers
from tile_assets._src.loaders.graphs.samplers import SAMPLERS, Keys, Sampler, keys_of
from tile_assets._src.loaders.loader import Loader
from tile_assets._src.loaders.order import Order
from tile_assets._src.loaders.rows.collate import Batch
from tile_assets._src.loaders.scaling import given_scaling
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.read.selection import FileIds, Splits, file_ids, select
from tile_assets._src.read.shard_arrays import checked_hops
from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.storage.files import Location
from tile_assets._src.utils.arguments import as_tuple, check_choice, check_int
from tile_assets._src.utils.numbers import Ints
from tile_assets._src.utils.sizes import format_size, format_sizes, parse_size

_USUAL_GRAPHS = 8
_STEPS_A_DRAW = 16
"""Configs are drawn for this many at once, which costs little more than for one."""
_COPIES = 3
"""Of a batch: the caller's last one, the records that are read, and the new one."""


class GraphBatches(Loader):
    """Dicts of NumPy arrays for a graph neural network: whole graphs, each with some configs.

    Args:
        split: One split, or several.
        collection: One collection, or several of one kind.
        out: The folder of the tables.
        graphs: The most graphs in a batch. By default 8, or with `max_nodes` all that fit.
        configs: How many configs each graph brings. They are drawn afresh in every epoch.
        files: The ids of the files to take, from whichever split has them.
        sampler: "uniform"; "thirds", for the fastest, the slowest and a draw of the rest;
            "neighbours" in runtime; or a function of a graph's labels, `configs` and a NumPy
            generator, which returns positions in the labels.
        dedupe: Of identical configs, keep only the fastest.
        every_config: Give every config once. A graph then comes once for each `configs` of them.
        hops: Keep only the configurable nodes, and those within this many edges of one.
        max_nodes: Pack graphs into batches of at most this many nodes. A larger one goes alone.
        pad: Give every batch the same shapes, with masks.
        scale: "standard" or "minmax", after a signed log. It is fitted on `files`, or else on
            train. Or another loader's `scaling`.
        drop_constant: Leave out the features that never vary there.
        shuffle: Whether to shuffle the graphs, by `seed` and the epoch.
        seed: Must be the same on every rank.
        rank: This process's number. By default PyTorch's, or the launcher's.
        world_size: How many processes share the data. The same default.
        memory: The budget, in bytes or as in "500MB".
        snapshot: A number or a tag. By default the batches open the latest, and stay on it.
    """

    _catalog: GraphCatalog

    def __init__(
        self,
        split: Splits = "train",
        collection: str | Sequence[str] = "tile_xla",
        out: Location | None = None,
        *,
        graphs: int | None = None,
        configs: int = 64,
        files: FileIds | None = None,
        sampler: Literal["uniform", "thirds", "neighbours"] | Sampler = "uniform",
        dedupe: bool = False,
        every_config: bool = False,
        hops: int | None = None,
        max_nodes: int | None = None,
        pad: bool = False,
        scale: Literal["standard", "minmax"] | Mapping[str, Any] | None = None,
        drop_constant: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        memory: int | str = "1GB",
        snapshot: int | str | None = None,
    ) -> None:
        files = file_ids(files)
        given = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__(rank, world_size)
        collections, budget = _of_one_kind(collection), parse_size(memory)
        self._size, self._seed = check_int("configs", configs, 1), check_int("seed", seed, 0)
        max_nodes = None if max_nodes is None else check_int("max_nodes", max_nodes, 1)
        if graphs is not None or not max_nodes:
            graphs = check_int("graphs", _USUAL_GRAPHS if graphs is None else graphs, 1)
        hops = checked_hops(hops, collections[0])
        self._sampler = sampler if callable(sampler) else check_choice("sampler", sampler, SAMPLERS)
        if every_config and sampler != "uniform":
            raise TileAssetsError("every_config leaves a sampler nothing to choose. Pass only one.")
        self._dedupe, self._every_config, self._shuffle = map(bool, (dedupe, every_config, shuffle))

        opened = open_snapshot(out, snapshot)
        self._catalog = catalog = GraphCatalog(
            select(opened, collections, split, files), hops, self._dedupe
        )
        self._require_labels()
        self._keys = keys_of(catalog.file_ids)
        self._entries = Entries(catalog, self._size if every_config else None, graphs, max_nodes)
        self._sizes = largest = self._entries.largest()
        if pad:
            self._sizes = largest._replace(graphs=largest.graphs + 1, nodes=largest.nodes + 1)
        self._pad = bool(pad)
        self._records = ConfigRecords(catalog, self._room_left(budget))
        self._plans[self.world_size] = self._make_plan(self.world_size)

        self._scaling = given_scaling(scale, catalog.columns)
        if not isinstance(scale, Mapping) and (scale or drop_constant):
            train = catalog
            if files is None and set(catalog.splits) != {"train"}:
                train = GraphCatalog(select(opened, collections, "train", None), hops, False)
            self._scaling = fit_scaling(train, scale, drop_constant)
        self._scalers = scalers(self._scaling, catalog) if self._scaling else {}

        self._options = {"graphs": graphs, "configs": self._size, "max_nodes": max_nodes}
        self._options["hops"] = hops
        self._snapshot, self._is_remote = opened.number, isinstance(opened.root, BucketPath)
        self._snapshot_id = opened.id
        if snapshot is None:
            given["out"] = opened.root
            self._reopen = partial(type(self), **given)

    @property
    def columns(self) -> dict[str, list[str]]:
        """The names along the last axis of each array of features."""
        kept = self._scaling["columns"] if self._scaling else self._catalog.columns
        return {array: list(names) for array, names in kept.items()}

    def __repr__(self) -> str:
        return (
            f"<GraphBatches of {len(self._catalog):,} graphs: {len(self):,} steps "
            f"on rank {self.rank} of {self.world_size}>"
        )

    def _make_plan(self, world_size: int) -> Order:
        return self._entries.order(world_size, self._seed if self._shuffle else None)

    def _settings(self) -> dict[str, Any]:
        return self._options | {
            "sampler": self._sampler if isinstance(self._sampler, str) else "a function",
            "dedupe": self._dedupe,
            "every_config": self._every_config,
            "world_size": self.world_size,
            "shuffle": self._shuffle,
            "seed": self._seed,
        }

    def _read(self, epoch: int, steps: range) -> Iterator[Batch]:
        keys = self._keys ^ keys_of([f"{self._seed}/{epoch}"])
        order = self._entries.steps(self._plan, epoch, self.rank, steps)
        # The other draws read each graph's labels, and so would delay the first batch.
        at_once = _STEPS_A_DRAW if self._sampler == "uniform" and not self._dedupe else 1
        while several_steps := list(islice(order, at_once)):
            entries = np.concatenate(several_steps)
            graphs = self._entries.graphs[entries]
            ids = self._config_ids(graphs, self._entries.first_configs[entries], keys[graphs])
            for start, end in pairwise(accumulate(map(len, several_steps), initial=0)):
                batch = collate(
                    self._records, graphs[start:end], ids[start:end].copy(), self._scalers
                )
                yield padded(batch, self._sizes) if self._pad else batch

    def _config_ids(self, graphs: Ints, firsts: Ints, keys: Keys) -> Ints:
        catalog, size = self._catalog, self._size
        counts = catalog.candidates[graphs]
        if callable(self._sampler):
            return np.stack([*map(partial(self._sampled, self._sampler), graphs, keys)])
        if self._every_config:
            ids = firsts[:, None] + np.arange(size)
        else:
            ids = SAMPLERS[self._sampler](keys, counts, size)
        ids[ids >= counts[:, None]] = -1
        if self._dedupe or self._sampler != "uniform":  # These are positions among candidates.
            name = "config_id" if self._sampler == "uniform" else "by_label"
            for graph, row in zip(graphs, ids, strict=True):
                found = catalog.shards[graph].candidates.read(
                    catalog.file_ids[graph], row[row >= 0]
                )
                row[: len(found[name])] = np.sort(found[name])  # So that no place tells a rank.
        return ids

    def _sampled(self, sampler: Sampler, graph: int, key: np.uint64) -> Ints:
        file_id, row = self._catalog.file_ids[graph], np.full(self._size, -1)
        found = self._catalog.shards[graph].candidates.read(file_id)
        if not (count := len(found["label"])):
            return row
        returned = sampler(found["label"].copy(), self._size, np.random.default_rng(key))
        chosen = np.asarray(returned)
        is_sound = chosen.ndim == 1 and chosen.dtype.kind in "iu" and len(chosen) <= self._size
        if chosen.size and not (is_sound and 0 <= chosen.min() <= chosen.max() < count):
            raise TileAssetsError(
                f"For {file_id}, the sampler returned {reprlib.repr(returned)}. Return at most "
                f"{self._size:,} whole positions, each below the {count:,} labels' count."
            )
        row[: chosen.size] = found["config_id"][chosen.ravel().astype(np.int64)]
        return row

    def _require_labels(self) -> None:
        catalog = self._catalog
        lacking = (catalog.labelled == 0) & (catalog.candidates > 0)
        if self._sampler in ("thirds", "neighbours") and lacking.any():
            names = catalog.splits[lacking] + "/" + catalog.file_ids[lacking]
            raise TileAssetsError(
                f"The sampler {self._sampler!r} goes by runtimes, and there are no labels in "
                f'{format_list(names, 3)}. Use sampler="uniform", or every_config=True.'
            )

    def _room_left(self, budget: int) -> int:
        sizes = self._sizes
        width = {array: 4 * len(names) for array, names in self._catalog.columns.items()}
        per_config = 48 + width.get("config_feat", 0) + width.get("config_extra", 0)
        size = sizes.nodes * (width["node_feat"] + 16) + sizes.edges * 17
        size += self._size * sizes.graphs * per_config
        size += self._size * sizes.config_nodes * width.get("node_config_feat", 0)
        if _COPIES * size > budget:
            needed, allowed = format_sizes(_COPIES * size, budget)
            raise TileAssetsError(
                f"The largest batch would take {format_size(size)}, so loading needs "
                f"{needed}, and memory is {allowed}. Raise "
                "memory, or make batches smaller with graphs, configs, max_nodes or hops."
            )
        return budget - _COPIES * size


def _of_one_kind(collection: object) -> list[str]:
    names = as_tuple(collection) or [collection]
    if len({kind_of(name).name for name in names}) > 1:  # type: ignore[arg-type]
        raise TileAssetsError(
            f"{format_list(names)} mixes tile and layout, whose batches differ. Make a "
            "GraphBatches for each kind."
        )
    return list(dict.fromkeys(map(str, names)))

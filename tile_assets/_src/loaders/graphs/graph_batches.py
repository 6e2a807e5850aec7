"""`GraphBatches`: the public loader of graphs."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, cast

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.kinds import kind_of
from tile_assets._src.loaders.agreement import Proposal
from tile_assets._src.loaders.cursor import Cursor
from tile_assets._src.loaders.graphs.graph_catalog import GraphCatalog
from tile_assets._src.loaders.graphs.graph_scaling import fit_scaling
from tile_assets._src.loaders.graphs.graph_source import GraphBatching, GraphSource
from tile_assets._src.loaders.graphs.samplers import SAMPLERS, Sampler
from tile_assets._src.loaders.loader import Loader, open_source
from tile_assets._src.loaders.ranks import Ranks
from tile_assets._src.loaders.scaling import given_scaling, lineage_of
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.read.selection import FileIds, Splits, file_ids, files_to_fit_on, select
from tile_assets._src.read.shard_arrays import checked_hops
from tile_assets._src.snapshots.lineage import require_one_version
from tile_assets._src.storage.uri import Location
from tile_assets._src.utils.arguments import as_tuple, check_choice, check_int, optional_count
from tile_assets._src.utils.sizes import parse_size

_USUAL_GRAPHS = 8


class GraphBatches(Loader):
    """Dicts of NumPy arrays for a graph neural network: whole graphs, each with some configs.

    Args:
        split: One split, or several.
        collection: One collection, or several of one kind.
        out: The folder of the tables.
        graphs: The most graphs in a batch. By default 8, or with `max_nodes` all that fit.
        configs: How many configs each graph brings. They are sampled again in every epoch.
        files: The ids of the files to take, from whichever split has them.
        sampler: "uniform"; "thirds", for the fastest, the slowest and a draw of the rest;
            "neighbours" in runtime; or a function of a graph's labels, `configs` and a NumPy
            generator, which returns positions in the labels.
        dedupe: Of identical configs, keep only the fastest.
        every_config: Give every config once. A graph then comes once for each `configs` of them.
        shuffle_configs: With `every_config`, shuffle a graph's configs by `seed` and the epoch
            before they are cut into chunks. Each pass is then a new epoch.
        hops: Keep only the configurable nodes, those within this many edges of one in either
            direction, and all edges between the nodes that are kept.
        segment_nodes: Divide each graph into segments, which are ranges of at most this many
            nodes, and add `segment_id`. It counts the nodes that `hops` keeps.
        segments: How many of its segments each graph brings. They are sampled again in every epoch.
        max_nodes: Pack graphs into batches of at most this many nodes, counted after `hops` and
            before padding. A larger graph goes alone.
        pad: Give every batch the same shapes, with masks.
        scale: "standard" or "minmax", after a signed log. Or another loader's `scaling`.
        drop_constant: Leave out the features that never vary.
        fit_on: The ids of the files that those two are fitted on. By default they are fitted on
            train, or on a fold's `train` if `files` is a side of a fold. Other `files` need it.
        drop_last: If the ranks cannot take equal steps otherwise, leave out a few graphs. With
            `shuffle`, they are different ones in each epoch.
        shuffle: Whether to shuffle the graphs, by `seed` and the epoch.
        seed: Must be the same on every rank.
        rank: This process's number. By default the process group's, or the launcher's.
        world_size: How many processes share the data. The same default.
        memory: The budget, in bytes or as in "500MB".
        snapshot: A number or a tag. By default the batches open the latest, and stay on it.
    """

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
        shuffle_configs: bool = False,
        hops: int | None = None,
        segment_nodes: int | None = None,
        segments: int | None = None,
        max_nodes: int | None = None,
        pad: bool = False,
        scale: Literal["standard", "minmax"] | Mapping[str, Any] | None = None,
        drop_constant: bool = False,
        fit_on: FileIds | None = None,
        drop_last: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        memory: int | str = "1GB",
        snapshot: int | str | None = None,
    ) -> None:
        fit_on, files = files_to_fit_on(files, fit_on, scale, drop_constant), file_ids(files)
        given = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        ranks, collections = Ranks(rank, world_size), _of_one_kind(collection)
        max_nodes = optional_count("max_nodes", max_nodes)
        if graphs is not None or not max_nodes:
            graphs = check_int("graphs", _USUAL_GRAPHS if graphs is None else graphs, 1)
        if every_config and sampler != "uniform":
            raise TileAssetsError("every_config cannot be used with a sampler. Pass only one.")
        if shuffle_configs and not every_config:
            raise TileAssetsError(
                "shuffle_configs is for every_config=True. Without that, configs are already drawn "
                "at random, so leave it out."
            )
        if segments is not None and segment_nodes is None:
            raise TileAssetsError(
                "segments needs a segment size. Pass segment_nodes too, such as 1000."
            )
        batching = GraphBatching(
            graphs=graphs,
            configs=check_int("configs", configs, 1),
            max_nodes=max_nodes,
            hops=checked_hops(hops, collections[0]),
            sampler=sampler if callable(sampler) else check_choice("sampler", sampler, SAMPLERS),
            dedupe=bool(dedupe),
            every_config=bool(every_config),
            shuffle_configs=bool(shuffle_configs),
            segment_nodes=optional_count("segment_nodes", segment_nodes),
            segments=optional_count("segments", segments),
            shuffle=bool(shuffle),
            seed=check_int("seed", seed, 0),
        )
        budget, opened = parse_size(memory), open_snapshot(out, snapshot)
        shards = select(opened, collections, split, files)
        catalog = GraphCatalog(
            shards, batching.hops, batching.dedupe, batching.segment_nodes, batching.segments
        )
        source = GraphSource(
            opened, catalog, batching, pad=bool(pad), drop_last=bool(drop_last), memory=budget
        )
        self._cursor = Cursor(source, ranks)

        # Last, since fitting may take long, and all that can be refused has been checked.
        scaling = given_scaling(scale, catalog.columns)
        if not scaling and (scale or drop_constant):
            fitted = select(opened, collections, "train", fit_on)
            train = catalog if fitted == shards else GraphCatalog(fitted, batching.hops)
            require_one_version(opened, [*train.places, *catalog.places], catalog.tables)
            scaling = fit_scaling(train, cast(str | None, scale), drop_constant)
        elif scaling and (lineage := lineage_of(scaling)):
            lineage.require_same_versions(opened, catalog.places, catalog.tables, "scaling")
        source.scaling = scaling
        if snapshot in (None, "latest"):
            given["out"] = opened.root
            reopen = partial(open_source, partial(type(self), **given))
            arguments = str(split), files, graphs, batching.configs
            propose = partial(Proposal.of, opened, collections, arguments)
            self._cursor.allow_other_snapshots(reopen, propose)

    @property
    def columns(self) -> dict[str, list[str]]:
        """The names along the last axis of each array of features."""
        source = cast(GraphSource, self._cursor.current_source)
        kept = source.scaling["columns"] if source.scaling else source.data.columns
        return {array: list(names) for array, names in kept.items()}

    def __repr__(self) -> str:
        graphs = len(cast(GraphSource, self._cursor.source).data)
        steps = f"{len(self):,} steps on rank {self.rank} of {self.world_size}"
        return f"<GraphBatches of {graphs:,} graphs: {steps}>"


def _of_one_kind(collection: object) -> list[str]:
    names = as_tuple(collection) or [collection]
    if len({kind_of(name).name for name in names}) > 1:  # type: ignore[arg-type]
        raise TileAssetsError(
            f"{format_list(names)} mixes tile and layout, whose batches differ. Make a "
            "GraphBatches for each kind."
        )
    return list(dict.fromkeys(map(str, names)))

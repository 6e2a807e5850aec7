"""`to_batch`: one batch of graphs from programs in memory."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tile_assets._src.build.given_features import GivenFeatures
from tile_assets._src.build.in_memory import GivenProgram, as_program
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import kind_of
from tile_assets._src.loaders.graphs.cached_records import GraphRecords
from tile_assets._src.loaders.graphs.graph_catalog import GraphEntry, GraphList
from tile_assets._src.loaders.graphs.graph_collate import collate
from tile_assets._src.loaders.graphs.graph_scaling import scalers
from tile_assets._src.loaders.scaling import given_scaling, lineage_of
from tile_assets._src.read.feature_arrays import names_by_per
from tile_assets._src.read.shard_arrays import ArraysInMemory, checked_hops
from tile_assets._src.tables.table import Table
from tile_assets._src.utils.arguments import optional_count

_COLLECTIONS = {"tile": "tile_xla", "layout": "layout_xla_default"}


def to_batch(
    modules: Iterable[Any],
    *,
    hops: int | None = None,
    segment_nodes: int | None = None,
    scale: Mapping[str, Any] | None = None,
    features: Sequence[Table] = (),
    collection: str | None = None,
) -> dict[str, Any]:
    """Return the batch that `GraphBatches` would give for these programs, without a build.

    Each graph brings all of its configs, in order. Its `file_id` is the one that `Module.save`
    would give it.

    Args:
        modules: Each is an `hlo.Module`, or a dict of the arrays of an npz file.
        hops: As for `GraphBatches`.
        segment_nodes: As for `GraphBatches`.
        scale: The `scaling` of a `GraphBatches`. It refuses another version of its features.
        features: Your features. The built-in ones that `scale` was fitted on need not be named.
        collection: The name in the batch's `collection`. By default the scaling's, or else
            tile_xla or layout_xla_default.
    """
    programs = _programs(modules)
    if not isinstance(scale, Mapping | None):
        raise TileAssetsError(
            f"scale is {scale!r}, but to_batch has no tables to fit one on. Pass the `scaling` of "
            "the GraphBatches that you trained with."
        )
    kind, lineage = programs[0].kind, lineage_of(scale) if scale else None
    collection = collection or (lineage.collection if lineage else _COLLECTIONS[kind.name])
    for program in programs:
        if program.kind != kind_of(collection):
            raise TileAssetsError(
                f"{program.name} has {program.kind.name} configs, and the batch is of "
                f"{collection}. Give modules, a scaling and a collection that are all for tile, "
                "or all for layout."
            )
    hops = checked_hops(hops, collection)
    segment_nodes = optional_count("segment_nodes", segment_nodes)
    given = GivenFeatures(features, lineage.versions if lineage else (), programs[0])
    if lineage:
        given.require_versions_of(lineage, "scaling")
    names = [each.name for each in given.tables]
    entries: list[GraphEntry] = []
    made: list[Table] = []
    for program in programs:
        shard = given.make_tables(program, names)
        made = _same_columns(made, [shard.tables[name] for name in names], program)
        # So that all programs have their columns in one order.
        shard.frames |= {each.name: shard.frames[each.name][each.schema.names()] for each in made}
        tables = {name: shard.frames[name].to_arrow() for name in shard.frames}
        arrays = ArraysInMemory(
            kind, {}, hops, features=names_by_per(made), segment_nodes=segment_nodes, tables=tables
        )
        entries.append(
            GraphEntry(arrays, program.file_id, collection, "", shard.files[program.file_id])
        )
    graphs = GraphList(entries, made)
    scaling = given_scaling(scale, graphs.columns)
    ids = np.arange(graphs.candidates.max())
    config_ids = np.where(ids < graphs.candidates[:, None], ids, -1)
    by_array = scalers(scaling, graphs) if scaling else {}
    return collate(GraphRecords(graphs, 0), np.arange(len(graphs)), config_ids, by_array)


def _programs(modules: Any) -> list[GivenProgram]:
    is_one = isinstance(modules, Mapping | str) or hasattr(modules, "arrays")
    listed = [modules] if is_one or not np.iterable(modules) else list(modules)
    if not listed:
        raise TileAssetsError("to_batch was given no module. Pass a list of at least one.")
    return [as_program(module, position) for position, module in enumerate(listed)]


def _same_columns(earlier: list[Table], made: list[Table], program: GivenProgram) -> list[Table]:
    for first, other in zip(earlier, made, strict=False):
        if set(first.schema) != set(other.schema):
            raise TileAssetsError(
                f"{first.title} returned other columns for {program.name} than for the module "
                "before it. Return the same ones for every file."
            )
    return earlier or made

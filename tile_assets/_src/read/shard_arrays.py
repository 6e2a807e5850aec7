"""A shard's tables as NumPy arrays, file by file. No Polars runs here, since this may be a fork."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import kind_of
from tile_assets._src.kinds.duplicates import digest_rows, group_duplicates
from tile_assets._src.kinds.kind import Kind, choices_of, ratios
from tile_assets._src.kinds.layout_rows import read_choices
from tile_assets._src.parquet.arrow_io import (
    factorize,
    file_rows,
    matrix_of,
    read_arrow,
    row_groups,
    vector,
)
from tile_assets._src.read.array_cache import CachedArrays, Records
from tile_assets._src.read.coded_configs import coded_layouts, coded_rows
from tile_assets._src.schema.choices import Choices
from tile_assets._src.schema.names import NODE_FEATURES, OPCODE_IDS
from tile_assets._src.snapshots.stored_file import StoredFile
from tile_assets._src.tables.sampling import fastest_of_each
from tile_assets._src.tables.table import KEYS
from tile_assets._src.utils.arguments import check_int
from tile_assets._src.utils.hashing import digest
from tile_assets._src.utils.numbers import Arrays

_VERSION = 3
"""Raise it when the same tables would give other records."""


@dataclass(frozen=True)
class ShardArrays:
    kind: Kind
    files: Mapping[str, StoredFile]
    """By table."""
    hops: int | None = None
    dedupe: bool = False
    features: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names of users' features, by what they are per."""

    def cached(
        self,
        make: Callable[..., Records],
        tables: Iterable[str],
        *depends_on: object,
        per_config: Sequence[str] = (),
    ) -> CachedArrays:
        hashes = [self.files[table].hash for table in tables]
        key = digest(_VERSION, make.__name__, hashes, depends_on)
        return CachedArrays(key, partial(make, self), per_config)

    @cached_property
    def graphs(self) -> CachedArrays:
        return self.cached(_graphs, ("node", "edge"), self.hops)

    @cached_property
    def sizes(self) -> CachedArrays:
        """The nodes, edges and configurable nodes of `graphs`, counted without making those."""
        return self.cached(_sizes, ("node", "edge"), self.hops)

    @cached_property
    def configs(self) -> CachedArrays:
        """`values`, `choices`, and each config's `codes` and `measured`: runtime, divisor, rank."""
        tables = ("node", *self.kind.config_tables)
        return self.cached(_configs, tables, per_config=("codes", "measured"))

    @cached_property
    def candidates(self) -> CachedArrays:
        """The configs that can be drawn, in id order, and their ids from fastest to slowest."""
        names = ("config_id", "label", "by_label")
        tables = ("node", *self.kind.config_tables)
        return self.cached(_candidates, tables, self.dedupe, per_config=names)

    @cached_property
    def extras(self) -> CachedArrays:
        """The columns of users' features, by what they are per."""
        tables = ["node", *(name for names in self.features.values() for name in names)]
        return self.cached(_extras, tables, per_config=["config"] * ("config" in self.features))

    def read(self, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        return read_arrow(self.files[table].verified(), columns)

    def file_ids(self) -> list[str]:
        return list(file_rows(self.read("node", ["file_id"])))


def checked_hops(hops: object, collection: str) -> int | None:
    if hops is not None and not kind_of(collection).has_config_nodes:
        raise TileAssetsError(
            f"hops counts from configurable nodes, and {collection} has none. "
            "Leave it out, or name a layout collection."
        )
    return None if hops is None else check_int("hops", hops, 0)


def graph_records(node: pa.Table, edge: pa.Table) -> Iterator[tuple[str, Arrays]]:
    """Yield whole graphs as records, from the rows of some files."""
    opcodes = node["node_opcode"].combine_chunks().dictionary_encode()
    ids = np.array([OPCODE_IDS[name] for name in opcodes.dictionary.to_pylist()], np.uint8)
    per_node = {
        "node_feat": matrix_of(node, NODE_FEATURES),
        "node_opcode": ids[vector(opcodes.indices, np.int32)],
        "computation_id": vector(node["computation_id"], np.int32),
        "is_output": vector(node["is_output"], bool),
    }
    for file_id, rows, structure in _structures(node, edge):
        yield file_id, {name: values[rows] for name, values in per_node.items()} | structure


def _structures(node: pa.Table, edge: pa.Table) -> Iterator[tuple[str, slice, Arrays]]:
    edges, node_ids = file_rows(edge), vector(node["node_id"], np.int32)
    per_edge = {
        "senders": vector(edge["to"], np.int32),
        "receivers": vector(edge["from"], np.int32),
        "is_call": vector(edge["is_call"], bool),
    }
    for file_id, rows in file_rows(node).items():
        own = edges.get(file_id, slice(0))
        structure = {"node_id": node_ids[rows], **{k: v[own] for k, v in per_edge.items()}}
        if "layout_index" in node.column_names:
            index = vector(node["layout_index"][rows], np.float64)  # Nulls sort last, as NaN.
            structure["node_config_ids"] = np.argsort(index)[: np.isfinite(index).sum()]
        yield file_id, rows, structure


def _pruned(graph: Arrays, hops: int | None) -> Arrays:
    """Keep the configurable nodes, those within `hops` edges of them, and the edges among these."""
    if hops is None:
        return graph
    senders, receivers = graph["senders"], graph["receivers"]
    kept = np.zeros(len(graph["node_id"]), bool)
    kept[graph["node_config_ids"]] = True
    for _ in range(hops):
        if not (crossing := kept[senders] != kept[receivers]).any():
            break
        kept[senders[crossing]] = kept[receivers[crossing]] = True
    inside, row = kept[senders] & kept[receivers], (np.cumsum(kept) - 1).astype(np.int32)
    own = {
        "senders": row[senders[inside]],
        "receivers": row[receivers[inside]],
        "is_call": graph["is_call"][inside],
        "node_config_ids": row[graph["node_config_ids"]],
    }
    return {name: own[name] if name in own else values[kept] for name, values in graph.items()}


def _graphs(shard: ShardArrays) -> Records:
    for file_id, graph in graph_records(shard.read("node"), shard.read("edge")):
        yield file_id, _pruned(graph, shard.hops)


def _sizes(shard: ShardArrays) -> Records:
    nodes = shard.read("node", ["file_id", "node_id", "layout_index"])
    for file_id, _, structure in _structures(nodes, shard.read("edge")):
        graph = _pruned(structure, shard.hops)
        counts = [len(graph[name]) for name in ("node_id", "senders", "node_config_ids")]
        yield file_id, {"sizes": np.array(counts)}


def _configs(shard: ShardArrays) -> Records:
    kind, path = shard.kind, shard.files["config"].verified()
    rows = read_arrow(path, ["file_id", *kind.measurements])
    measurements = {name: vector(rows[name], np.int64) for name in kind.measurements}
    measured = np.column_stack([measurements["config_runtime"], kind.divisors(measurements)])
    fits_32_bits = not measured.size or 0 <= measured.min() <= measured.max() < 2**32
    places, sizes = file_rows(rows), None
    if not kind.has_config_nodes:
        sizes = matrix_of(read_arrow(path, kind.config_names), kind.config_names)
    for file_id in shard.file_ids():
        place = places.get(file_id, slice(0, 0))
        ranks = np.unique(ratios(*measured[place].T), return_inverse=True)[1]
        ranked = np.column_stack([measured[place], ranks])
        coded = (
            _layouts(shard, len(ranks))
            if sizes is None
            else coded_rows(sizes[place], kind.choice_width)
        )
        yield file_id, coded | {"measured": ranked.astype(np.uint32) if fits_32_bits else ranked}


def _layouts(shard: ShardArrays, configs: int) -> dict[str, Any]:
    choices = read_choices(shard.files["choice"].verified())
    if not configs:  # Then `choice` has no rows to tell the number of nodes by.
        index = shard.read("node", ["layout_index"])["layout_index"]
        choices = Choices(choices.values, np.zeros(len(index) - index.null_count, np.int64))
    groups = row_groups(shard.files["config"].verified(), ["choices"])
    return coded_layouts(choices, (choices.codes_of(rows["choices"]) for rows in groups), configs)


def _candidates(shard: ShardArrays) -> Records:
    for file_id in shard.file_ids():
        measured, digests = [], []
        for record in shard.configs.read_in_parts(file_id):
            measured.append(record["measured"].copy())
            digests += [_config_digests(record)] if shard.dedupe else []
        labels = ratios(*np.concatenate(measured).T[:2])
        ids = np.arange(len(labels))
        if shard.dedupe and len(labels):
            ids = fastest_of_each(group_duplicates(np.concatenate(digests)), labels)
        ids = ids.astype(np.int32)
        order = np.argsort(labels[ids], kind="stable")
        yield file_id, {"config_id": ids, "label": labels[ids], "by_label": ids[order]}


def _config_digests(record: Mapping[str, NDArray[Any]]) -> NDArray[np.uint64]:
    codes = record["codes"]
    same, distinct = factorize(choices_of(record) + np.float32(0))  # Now -0.0 equals 0.0.
    return digest_rows(same[codes] if len(distinct) < len(same) else codes)


def _extras(shard: ShardArrays) -> Records:
    found, largest = {}, np.finfo(np.float32).max
    for per, names in shard.features.items():
        tables = [shard.read(name) for name in names]
        values = [matrix_of(rows, rows.column_names[len(KEYS[per]) :]) for rows in tables]
        found[per] = file_rows(tables[0]), np.hstack(values).clip(-largest, largest)
    for name in shard.file_ids():
        yield name, {per: rows[at.get(name, slice(0))] for per, (at, rows) in found.items()}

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
from tile_assets._src.kinds.layout_rows import choices_in
from tile_assets._src.parquet.arrow_io import (
    factorize,
    file_rows,
    matrix_of,
    read_arrow,
    row_groups,
    vector,
)
from tile_assets._src.read.array_cache import CachedArrays, ComputedArrays, Records, Streamed
from tile_assets._src.read.coded_configs import coded_layouts, coded_rows
from tile_assets._src.read.feature_arrays import FeatureMatrices, FeatureNames
from tile_assets._src.read.subgraphs import segment_sizes, within_hops
from tile_assets._src.schema.choices import Choices, Codes
from tile_assets._src.schema.names import LAYOUT_SLOTS, NODE_FEATURES, OPCODE_IDS
from tile_assets._src.snapshots.stored_file import StoredFile
from tile_assets._src.tables.sampling import candidates_of
from tile_assets._src.utils.arguments import as_tuple, check_int
from tile_assets._src.utils.hashing import digest
from tile_assets._src.utils.numbers import Arrays, Flags, Ints

_VERSION = 4
"""Raise it when the same tables would give other records."""
_OF_GRAPHS, _OF_CONFIGS = ("graph", "node", "edge"), ("config", "choice")


@dataclass(frozen=True)
class ShardArrays:
    kind: Kind
    files: Mapping[str, StoredFile]
    """By table."""
    hops: int | None = None
    dedupe: bool = False
    features: FeatureNames = field(default_factory=dict)
    segment_nodes: int | None = None
    curation: str | None = None
    """The name of its table."""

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
        """The `segment_sizes` of `graphs`, counted without making those."""
        return self.cached(_segment_sizes, ("node", "edge"), self.hops, self.segment_nodes)

    @cached_property
    def configs(self) -> CachedArrays:
        """`values`, `choices`, and each config's `codes` and `measured`: runtime, divisor, rank."""
        tables = ("node", *self.kind.config_tables)
        return self.cached(_configs, tables, per_config=("codes", "measured"))

    @cached_property
    def candidates(self) -> CachedArrays:
        """The configs that can be drawn, in id order, and their ids from fastest to slowest.

        `always` has the ids that are in every draw.
        """
        tables = ("node", *self.kind.config_tables, *as_tuple(self.curation))
        names = ("config_id", "label", "by_label")
        return self.cached(_candidates, tables, self.dedupe, per_config=names)

    @cached_property
    def curated(self) -> CachedArrays | None:
        """Each config's `keep`, `weight` and `always`, and its `measured` among the kept ones."""
        if not self.curation:
            return None
        tables, names = ("node", "config", self.curation), ("measured", "keep", "weight", "always")
        return self.cached(_curated, tables, per_config=names)

    @cached_property
    def graph_extras(self) -> CachedArrays | None:
        """The features of the graph, its nodes and its edges, in line with `graphs`."""
        names = [name for each in self.features_per(*_OF_GRAPHS).values() for name in each]
        return self.cached(_graph_extras, ("node", "edge", *names), self.hops) if names else None

    @cached_property
    def config_extras(self) -> CachedArrays | None:
        """The features of configs, and those of choices with the rows of the table `choice`."""
        names = [name for each in self.features_per(*_OF_CONFIGS).values() for name in each]
        per_config = ["config_extra"] if "config" in self.features else []
        tables = ("node", *names)
        return self.cached(_config_extras, tables, per_config=per_config) if names else None

    @cached_property
    def choice_ids(self) -> CachedArrays:
        """Each config's `choice_id` for each node, and the row of each node's first choice."""
        tables = ("node", *self.kind.config_tables)
        return self.cached(_choice_ids, tables, per_config=["choice_id"])

    def features_per(self, *wanted: str) -> FeatureNames:
        return {per: self.features[per] for per in wanted if per in self.features}

    def read(self, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        return read_arrow(self.files[table].verified(), columns)

    def read_in_batches(self, table: str, columns: Sequence[str]) -> Iterable[pa.Table]:
        return row_groups(self.files[table].verified(), columns)

    def file_ids(self) -> list[str]:
        return list(file_rows(self.read("node", ["file_id"])))


@dataclass(frozen=True)
class ArraysInMemory(ShardArrays):
    """The arrays of tables that are not stored. It uses no cache."""

    tables: Mapping[str, pa.Table] = field(default_factory=dict)

    def cached(
        self,
        make: Callable[..., Records],
        tables: Iterable[str],
        *depends_on: object,
        per_config: Sequence[str] = (),
    ) -> CachedArrays:
        return ComputedArrays(partial(make, self), per_config)

    def read(self, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        return self.tables[table] if columns is None else self.tables[table].select(columns)

    def read_in_batches(self, table: str, columns: Sequence[str]) -> Iterable[pa.Table]:
        return [self.read(table, columns)]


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
        "is_output": vector(node["is_output"], bool),
    }
    for file_id, rows, structure in _structures(node, edge):
        yield file_id, {name: values[rows] for name, values in per_node.items()} | structure


def _structures(node: pa.Table, edge: pa.Table) -> Iterator[tuple[str, slice, Arrays]]:
    edges = file_rows(edge)
    per_node = {name: vector(node[name], np.int32) for name in ("node_id", "computation_id")}
    per_edge = {
        "senders": vector(edge["to"], np.int32),
        "receivers": vector(edge["from"], np.int32),
        "is_call": vector(edge["is_call"], bool),
    }
    for file_id, rows in file_rows(node).items():
        own = edges.get(file_id, slice(0))
        structure = {name: values[rows] for name, values in per_node.items()}
        structure |= {name: values[own] for name, values in per_edge.items()}
        if "layout_index" in node.column_names:
            index = vector(node["layout_index"][rows], np.float64)  # Nulls sort last, as NaN.
            structure["node_config_ids"] = np.argsort(index)[: np.isfinite(index).sum()]
        yield file_id, rows, structure


def _graphs(shard: ShardArrays) -> Records:
    for file_id, graph in graph_records(shard.read("node"), shard.read("edge")):
        yield file_id, within_hops(graph, shard.hops)


def _stored_structures(shard: ShardArrays) -> Iterator[tuple[str, slice, Arrays]]:
    columns = ["file_id", "node_id", "computation_id"]
    columns += ["layout_index"] if shard.kind.has_config_nodes else []
    return _structures(shard.read("node", columns), shard.read("edge"))


def _segment_sizes(shard: ShardArrays) -> Records:
    for file_id, _, structure in _stored_structures(shard):
        graph = within_hops(structure, shard.hops)
        yield file_id, {"sizes": segment_sizes(graph, shard.segment_nodes)}


def _graph_extras(shard: ShardArrays) -> Records:
    matrices = FeatureMatrices(shard.features_per(*_OF_GRAPHS), shard.read)
    for file_id, _, structure in _stored_structures(shard):
        extras = matrices.of_file(file_id, structure)
        graph = within_hops(structure | extras, shard.hops)
        yield file_id, {name: graph[name] for name in extras}


def _config_extras(shard: ShardArrays) -> Records:
    matrices = FeatureMatrices(shard.features_per(*_OF_CONFIGS), shard.read)
    for file_id in shard.file_ids():
        yield file_id, matrices.of_file(file_id)


def _measured(shard: ShardArrays, keep: Flags | None = None) -> Iterator[tuple[str, slice, Ints]]:
    """Yield each file's rows of `config`, with their runtimes, divisors and ranks."""
    kind = shard.kind
    rows = shard.read("config", ["file_id", *kind.measurements])
    measurements = {name: vector(rows[name], np.int64) for name in kind.measurements}
    measured = np.column_stack([measurements["config_runtime"], kind.divisors(measurements, keep)])
    fits_32_bits = not measured.size or 0 <= measured.min() <= measured.max() < 2**32
    places = file_rows(rows)
    for file_id in shard.file_ids():
        place = places.get(file_id, slice(0, 0))
        labels = ratios(*measured[place].T)
        ranked = labels if keep is None else np.where(keep[place], labels, np.inf)
        values = np.column_stack([measured[place], np.unique(ranked, return_inverse=True)[1]])
        yield file_id, place, values.astype(np.uint32) if fits_32_bits else values


def _configs(shard: ShardArrays) -> Records:
    kind, sizes = shard.kind, None
    if not kind.has_config_nodes:
        sizes = matrix_of(shard.read("config", kind.config_names), kind.config_names)
    for file_id, place, measured in _measured(shard):
        coded = (
            coded_layouts(*_choices_and_codes(shard, len(measured)), len(measured))
            if sizes is None
            else coded_rows(sizes[place], kind.choice_width)
        )
        yield file_id, coded | {"measured": measured}


def _curated(shard: ShardArrays) -> Records:
    assert shard.curation
    rows = shard.read(shard.curation)
    columns = {name: vector(rows[name], bool) for name in ("keep", "always")}
    columns["weight"] = vector(rows["weight"], np.float32)
    for file_id, place, measured in _measured(shard, columns["keep"]):
        own = {name: values[place] for name, values in columns.items()}
        yield file_id, own | {"measured": measured}


def _choices_and_codes(shard: ShardArrays, configs: int) -> tuple[Choices, Iterator[Codes]]:
    choices = choices_in(shard.read_in_batches("choice", ["choice_id", *LAYOUT_SLOTS]))
    if not configs:  # Then `choice` is empty, so the configurable nodes are counted in `node`.
        index = shard.read("node", ["layout_index"])["layout_index"]
        choices = Choices(choices.values, np.zeros(len(index) - index.null_count, np.int64))
    batches = shard.read_in_batches("config", ["choices"])
    return choices, (choices.codes_of(rows["choices"]) for rows in batches)


def _choice_ids(shard: ShardArrays) -> Records:
    configs = len(shard.read("config", ["config_id"]))
    for file_id in shard.file_ids():
        choices, codes = _choices_and_codes(shard, configs)
        ids = Streamed(choices.code_type, (configs, len(choices.counts)), codes)
        yield file_id, {"first_choice": choices.starts, "choice_id": ids}


def _candidates(shard: ShardArrays) -> Records:
    for file_id, _, measured in _measured(shard):
        keep, always, groups = np.ones(len(measured), bool), np.zeros(len(measured), bool), None
        if shard.curated:
            curated = shard.curated.read(file_id)
            measured, keep, always = curated["measured"], curated["keep"], curated["always"]
        if shard.dedupe and len(measured):
            digests = map(_config_digests, shard.configs.read_in_parts(file_id))
            groups = group_duplicates(np.concatenate(list(digests)))
        labels = ratios(*measured.T[:2])
        ids = candidates_of(labels, groups, keep, always).astype(np.int32)
        by_label = ids[np.argsort(labels[ids], kind="stable")]
        drawn: Arrays = {"config_id": ids, "label": labels[ids], "by_label": by_label}
        yield file_id, drawn | {"always": np.flatnonzero(always)}


def _config_digests(record: Mapping[str, NDArray[Any]]) -> NDArray[np.uint64]:
    codes = record["codes"]
    same, distinct = factorize(choices_of(record) + np.float32(0))  # Now -0.0 equals 0.0.
    return digest_rows(same[codes] if len(distinct) < len(same) else codes)

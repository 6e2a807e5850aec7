"""Every table and column, declared once.

Parquet schemas, the UI's column metadata and the table reference all come from here.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import polars as pl

from tile_assets._errors import TileAssetsError, suggest
from tile_assets._schema.collections import Kind
from tile_assets._schema.names import CONFIG_FEATURES, NODE_FEATURES, OPCODE_COLUMNS, OPCODES

BASE = ("file", "node", "edge", "config", "computation")
AGGREGATES = ("opcode_counts", "node_sums", "graph_features")

_INT32, _INT64, _FLOAT32, _FLOAT64 = pl.Int32(), pl.Int64(), pl.Float32(), pl.Float64()
_STRING, _BOOLEAN = pl.String(), pl.Boolean()


@dataclass(frozen=True)
class Column:
    name: str
    dtype: pl.DataType
    description: str
    sources: tuple[str, ...] = ()
    """The `table.column` names that it is computed from."""
    family: str | None = None
    """What to call a long run of like columns, in a summary."""


@dataclass(frozen=True)
class Table:
    name: str
    description: str
    columns: tuple[Column, ...]
    key: tuple[str, ...] = ("file_id",)
    """The columns that identify a row, if any do."""

    @cached_property
    def schema(self) -> pl.Schema:
        return pl.Schema({column.name: column.dtype for column in self.columns})


def _from(*arrays: str) -> tuple[str, ...]:
    return tuple(f"converted_npz.{array}" for array in arrays)


_STRUCTURE = _from("node_feat", "node_opcode", "edge_index")
_FILE_ID = Column("file_id", _STRING, "The npz file's name without `.npz`.")
_CONFIG_ID = Column(
    "config_id",
    _INT32,
    "The config's position in its file. A key, never a feature.",
    _from("config_runtime"),
)
_RUNTIME = Column(
    "config_runtime",
    _INT64,
    "Nanoseconds. 0 where runtimes are placeholders.",
    _from("config_runtime"),
)


def _features(names: Iterable[str], array: str) -> list[Column]:
    return [
        Column(
            name,
            _FLOAT32,
            f"Column {index} of `{array}`.",
            _from(array),
            f"The columns of `{array}`",
        )
        for index, name in enumerate(names)
    ]


def _copied(table: str, columns: Iterable[Column]) -> list[Column]:
    return [replace(column, sources=(f"{table}.{column.name}",)) for column in columns]


def _file(kind: Kind) -> Table:
    columns = [
        _FILE_ID,
        Column("program", _STRING, "The model that the graph came from. Null for hashed names."),
        Column("content_hash", _STRING, "`<algorithm>:<hex>` of the file. Null if unreadable."),
        Column("bytes", _INT64, "The file's size."),
        Column("error", _STRING, "Why the file was skipped. Null when it is good."),
    ]
    if kind == "layout":
        columns.append(
            Column(
                "node_splits",
                pl.List(_INT32),
                "The boundaries of the major computations.",
                _from("node_splits"),
            )
        )
    return Table("file", "One row for each source file.", tuple(columns))


def _node(kind: Kind) -> Table:
    columns = [
        _FILE_ID,
        Column("node_id", _INT32, "The node's position in its file.", _from("node_feat")),
        Column("node_opcode", _STRING, "The name of the node's operation.", _from("node_opcode")),
        *_features(NODE_FEATURES, "node_feat"),
        Column("computation_id", _INT32, "The computation that holds the node.", _STRUCTURE),
        Column(
            "is_output", _BOOLEAN, "True for the one node that is the program's output.", _STRUCTURE
        ),
    ]
    if kind == "layout":
        columns += [
            Column(
                "is_configurable",
                _BOOLEAN,
                "True for the nodes in `node_config_ids`.",
                _from("node_config_ids"),
            ),
            Column(
                "layout_index",
                _INT32,
                "The node's row in a config's `layouts`, else null.",
                _from("node_config_ids"),
            ),
        ]
    return Table("node", "One row for each node.", tuple(columns), ("file_id", "node_id"))


_EDGE = Table(
    "edge",
    "One row for each row of `edge_index`, repeats included.",
    (
        _FILE_ID,
        Column("from", _INT32, "The consumer.", _from("edge_index")),
        Column(
            "to",
            _INT32,
            "The operand, or the root of the computation that is called.",
            _from("edge_index"),
        ),
        Column("is_call", _BOOLEAN, "True when the edge calls another computation.", _STRUCTURE),
    ),
    key=(),
)


def _config(kind: Kind) -> Table:
    if kind == "tile":
        columns = [
            *_features(CONFIG_FEATURES, "config_feat"),
            _RUNTIME,
            Column(
                "config_runtime_normalizers",
                _INT64,
                "The default config's runtime on the same machine.",
                _from("config_runtime_normalizers"),
            ),
        ]
    else:
        columns = [
            _RUNTIME,
            Column(
                "layouts",
                pl.Binary(),
                "The config's slice of `node_config_feat`: 18 int8 values for each configurable "
                "node, in `layout_index` order.",
                _from("node_config_feat"),
            ),
        ]
    return Table(
        "config",
        "One row for each compiler configuration.",
        (_FILE_ID, _CONFIG_ID, *columns),
        ("file_id", "config_id"),
    )


_COMPUTATION = Table(
    "computation",
    "One row for each computation: the entry, fusion bodies, reducers, loop bodies and so on.",
    (
        _FILE_ID,
        Column("computation_id", _INT32, "Counts from 0 in node order.", _STRUCTURE),
        Column("first_node", _INT32, "The first of its consecutive nodes.", _STRUCTURE),
        Column("node_count", _INT32, "How many nodes it has.", _STRUCTURE),
        Column("root_node", _INT32, "The node whose value it returns.", _STRUCTURE),
        Column(
            "is_entry", _BOOLEAN, "True for the computation that the program starts in.", _STRUCTURE
        ),
        Column(
            "call_depth",
            _INT32,
            "0 for the entry, else the longest chain of calls to it.",
            _STRUCTURE,
        ),
    ),
    ("file_id", "computation_id"),
)

_OPCODE_COUNTS = Table(
    "opcode_counts",
    "How many nodes of each opcode a graph has.",
    (
        *_copied("node", [_FILE_ID]),
        *(
            Column(
                column, _INT32, f"Nodes that are `{name}`.", ("node.node_opcode",), "Opcode counts"
            )
            for column, name in zip(OPCODE_COLUMNS, OPCODES, strict=True)
        ),
    ),
)

_NODE_SUMS = Table(
    "node_sums",
    "Each node feature, summed over a graph's nodes.",
    (
        *_copied("node", [_FILE_ID]),
        *(
            Column(name, _FLOAT64, "Summed over nodes.", (f"node.{name}",), "Node feature sums")
            for name in NODE_FEATURES
        ),
    ),
)

_ENDS = ("edge.from", "edge.to")
_GRAPH_FEATURES = Table(
    "graph_features",
    "The size and shape of each graph, taken as directed from operand to consumer.",
    (
        *_copied("node", [_FILE_ID]),
        Column("node_count", _INT32, "Nodes, isolated ones too.", ("node.node_id",)),
        Column("edge_count", _INT32, "Rows of `edge_index`, repeats included.", _ENDS),
        Column("config_count", _INT32, "Configs, before any sampling.", ("config.config_id",)),
        Column("average_degree", _FLOAT64, "Mean degree. A repeated edge counts once.", _ENDS),
        Column("average_clustering", _FLOAT64, "NetworkX's `average_clustering`.", _ENDS),
        Column("longest_path", _INT32, "NetworkX's `dag_longest_path_length`.", _ENDS),
        Column("root_count", _INT32, "Nodes with `is_root` set.", ("node.is_root",)),
        Column("computation_count", _INT32, "Computations.", ("computation.computation_id",)),
        Column("max_call_depth", _INT32, "The deepest call.", ("computation.call_depth",)),
        Column("output_opcode_id", _INT32, "The output's opcode number.", ("node.node_opcode",)),
        Column(
            "output_element_count",
            _INT64,
            "The output's `shape_dimensions_product`.",
            ("node.shape_dimensions_product",),
        ),
        Column("max_in_degree", _INT32, "The most distinct operands of one node.", _ENDS),
        Column("max_out_degree", _INT32, "The most distinct consumers of one node.", _ENDS),
        Column("source_count", _INT32, "Nodes with no operand.", _ENDS),
        Column("sink_count", _INT32, "Nodes with no consumer.", _ENDS),
        Column(
            "distinct_config_count",
            _INT32,
            "Configs, counting identical ones once.",
            ("config.config_id",),
        ),
    ),
)

_LAYOUT_SUMMARY = tuple(
    Column(name, dtype, description, ("config.layouts",))
    for name, dtype, description in (
        ("auto_share", _FLOAT64, "Share of configurable nodes left wholly to the compiler."),
        ("output_set_share", _FLOAT64, "Share of them whose output layout is set."),
        ("input_set_share", _FLOAT64, "Share of them whose input layout is set."),
        ("kernel_set_share", _FLOAT64, "Share of them whose kernel layout is set."),
        ("changed_share", _FLOAT64, "Share whose output layout is set and differs from their own."),
        ("changed_bytes", _INT64, "The size of those changed nodes' outputs."),
        ("changed_bytes_share", _FLOAT64, "That size, over all configurable nodes' outputs."),
    )
)


def config_features(kind: Kind) -> tuple[Column, ...]:
    """The columns of `training` that differ between the configs of one graph."""
    if kind == "layout":
        return _LAYOUT_SUMMARY
    return tuple(_copied("config", _features(CONFIG_FEATURES, "config_feat")))


def _training(kind: Kind) -> Table:
    divisor = "its normalizer" if kind == "tile" else "the file's smallest"
    label = Column(
        "label",
        _FLOAT64,
        f"The runtime divided by {divisor}. Null where runtimes are placeholders.",
        ("config.config_runtime",) + ("config.config_runtime_normalizers",) * (kind == "tile"),
    )
    joined = [
        column
        for table in (_OPCODE_COUNTS, _NODE_SUMS, _GRAPH_FEATURES)
        for column in _copied(table.name, table.columns[1:])
    ]
    return Table(
        "training",
        "One row for each sampled config, with its label and its graph's features.",
        (*_copied("config", [_FILE_ID, _CONFIG_ID]), label, *config_features(kind), *joined),
        ("file_id", "config_id"),
    )


def _column_stats(kind: Kind) -> Table:
    described = tuple(f"training.{column.name}" for column in _training(kind).columns[2:])
    return Table(
        "column_stats",
        "Statistics of each feature and of the label, over the rows of `training` in train alone.",
        (
            Column("column", _STRING, "A column of `training`."),
            Column("count", _INT64, "Values that are not null.", described),
            Column("min", _FLOAT64, "The smallest value.", described),
            Column("max", _FLOAT64, "The largest value.", described),
            Column("mean", _FLOAT64, "The mean.", described),
            Column("std", _FLOAT64, "The population standard deviation.", described),
            Column("is_constant", _BOOLEAN, "True when train holds at most one value.", described),
        ),
        ("column",),
    )


@cache
def tables_of(kind: Kind) -> dict[str, Table]:
    """A collection's stored tables, each after those it is made from."""
    tables = (
        *(_file(kind), _node(kind), _EDGE, _config(kind), _COMPUTATION),
        *(_OPCODE_COUNTS, _NODE_SUMS, _GRAPH_FEATURES, _training(kind), _column_stats(kind)),
    )
    return {table.name: table for table in tables}


def table_named(name: str, kind: Kind) -> Table:
    tables = tables_of(kind)
    if name not in tables:
        raise TileAssetsError(
            f"There is no table {name!r}.{suggest(name, tables)} "
            f"The tables are {', '.join(tables)}."
        )
    return tables[name]


def feature_names(kind: Kind) -> list[str]:
    """The columns of `training` that a model may learn from: no keys, label or runtimes."""
    training = tables_of(kind)["training"]
    return [name for name in training.schema if name not in (*training.key, "label")]

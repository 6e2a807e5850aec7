"""Layout collections: whole programs, whose configs choose layouts for some of their nodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.kinds.duplicates import digest_rows, group_duplicates
from tile_assets._src.kinds.kind import SHARED_ARRAYS, Kind, NpzArray, Scale, Sink, choices_of
from tile_assets._src.kinds.layout_rows import write_layouts
from tile_assets._src.kinds.layout_summary import SUMMARY, LayoutSummary
from tile_assets._src.kinds.shapes import TENSOR_COLUMNS, Tensors
from tile_assets._src.schema.choices import Choices
from tile_assets._src.schema.columns import BOOLEAN, INT32, RUNTIME, Column, from_npz
from tile_assets._src.schema.graph import Graph
from tile_assets._src.schema.names import LAYOUT_SLOTS
from tile_assets._src.sources.layout_stream import stream_layouts
from tile_assets._src.sources.npz import ARRAY_LIMIT, BadFileError, NpzFile
from tile_assets._src.sources.validation import (
    as_integers,
    read_runtimes,
    read_vector,
    require_nodes,
)
from tile_assets._src.utils.numbers import Arrays, Flags, Ints

if TYPE_CHECKING:
    import pyarrow as pa

_BOUNDARIES = "The boundaries of the major computations."
_IDS = from_npz("node_config_ids")


class Layout(Kind):
    name = "layout"
    arrays = SHARED_ARRAYS | {
        "node_config_feat": NpzArray(
            "float32", (None, None, len(LAYOUT_SLOTS)), "Each config's layouts.", LAYOUT_SLOTS
        ),
        "node_config_ids": NpzArray("int64", (None,), "The configurable nodes."),
        "node_splits": NpzArray("int64", (1, None), _BOUNDARIES),
    }
    config_array = "node_config_feat"
    config_names = LAYOUT_SLOTS
    config_tables = ("config", "choice")
    choice_width = len(LAYOUT_SLOTS)
    config_padding = -1
    has_config_nodes = True
    streams = True

    file_columns = (Column("node_splits", pl.List(INT32), _BOUNDARIES, from_npz("node_splits")),)
    node_columns = (
        Column("is_configurable", BOOLEAN, "True for the nodes in `node_config_ids`.", _IDS),
        Column("layout_index", INT32, "The node's place in a config's `choices`, else null.", _IDS),
    )
    config_columns = (
        RUNTIME,
        Column(
            "choices",
            pl.Binary(),
            "Each configurable node's `choice_id`, in `layout_index` order. An id takes one "
            "byte. If a node of the file has over 256 choices, all take two, or four, lowest "
            "byte first.",
            from_npz("node_config_feat"),
        ),
    )
    feature_columns = SUMMARY
    label_divisor = "the file's smallest"

    # Layout is scored on the whole order.
    scores = ("kendall_tau", "top_1_slowdown")
    configs_submitted = None
    # Small trees, since there are few graphs to learn from.
    ranker_parameters = MappingProxyType(
        {"objective": "l2", "num_leaves": 7, "learning_rate": 0.05, "feature_fraction": 0.5}
    )
    relevance = 1 - (pl.col("label").rank() - 1) / pl.len()

    def program_of(self, file_id: str) -> str:
        return file_id

    def read(self, archive: NpzFile, structure: Graph) -> Graph:
        nodes = len(structure.node_opcode)
        return replace(
            structure,
            config_runtime=_runtimes(archive),
            node_config_ids=_configurable_ids(archive, nodes),
            node_splits=_splits(archive, nodes),
        )

    def read_configs(self, file_id: str, archive: NpzFile, graph: Graph, sink: Sink) -> Ints:
        blocks = stream_layouts(archive, graph)
        return write_layouts(file_id, graph.config_runtime, graph.node_config_ids, blocks, sink)

    def file_values(self, graph: Graph) -> dict[str, Any]:
        return {"node_splits": graph.node_splits.tolist()}

    def node_values(self, graphs: Sequence[Graph]) -> dict[str, pl.Series]:
        indices = [np.full(len(graph.node_opcode), -1, np.int32) for graph in graphs]
        for graph, index in zip(graphs, indices, strict=True):
            index[graph.node_config_ids] = np.arange(len(graph.node_config_ids))
        column = pl.Series(np.concatenate(indices))
        return {"is_configurable": column >= 0, "layout_index": column.replace(-1, None)}

    def config_groups(self, batches: Iterable[pl.DataFrame]) -> Ints:
        return group_duplicates(digest_rows(each for rows in batches for each in rows["choices"]))

    def divisors(self, measurements: Mapping[str, Ints], keep: Flags | None = None) -> Ints:
        runtimes = measurements["config_runtime"]
        kept = runtimes[keep] if keep is not None and keep.any() else runtimes
        return np.full_like(runtimes, kept.min() if len(kept) else 0)

    def features(
        self, node: Callable[[Sequence[str]], pl.DataFrame], choices: Callable[[], Choices]
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        nodes = node((*TENSOR_COLUMNS, "is_configurable", "layout_index"))
        tensors = Tensors.of(nodes.filter("is_configurable").sort("layout_index"))
        summary_of = lru_cache(1)(partial(LayoutSummary, tensors))

        def summarize(config: pl.DataFrame) -> pl.DataFrame:
            used, codes = choices().used_by(choices().codes_of(config["choices"].to_arrow()))
            return summary_of(used).of_configs(codes)

        return summarize

    def config_matrix(self, config: "pa.Table", choices: Callable[[], Choices]) -> NDArray[Any]:
        return choices().layouts(choices().codes_of(config["choices"]))

    def arrays_of(
        self, file: Mapping[str, Any], graph: Arrays, values: NDArray[Any], divisors: Ints
    ) -> Arrays:
        ids = graph["node_config_ids"].astype(np.int64)
        shape = (len(values), len(ids), len(LAYOUT_SLOTS))
        return {
            "node_config_feat": values.reshape(shape).astype(np.float32, copy=False),
            "node_config_ids": ids,
            "node_splits": np.array([file["node_splits"]], np.int64),
        }

    def batch_configs(
        self,
        coded: Iterable[Arrays],
        config_nodes: Ints,
        mask: NDArray[np.bool_],
        scale: Scale | None,
    ) -> NDArray[np.float32]:
        no_choices = np.zeros((0, self.choice_width), np.float32)
        width = (scale(no_choices) if scale else no_choices).shape[1]
        batch = np.empty((config_nodes.sum(), mask.shape[1], width), np.float32)
        for rows, graph in zip(np.split(batch, np.cumsum(config_nodes)[:-1]), coded, strict=True):
            choices, count = choices_of(graph), len(graph["codes"])
            choices = scale(choices) if scale else choices
            choices.take(graph["codes"].T, 0, rows[:, :count], "clip")
            rows[:, count:] = self.config_padding
        return batch


def _runtimes(archive: NpzFile) -> Ints:
    if "config_runtime" in archive:
        return read_runtimes(archive, None)
    configs, *_ = *archive.open("node_config_feat").shape, 0
    if configs * np.int64().itemsize > ARRAY_LIMIT:
        raise BadFileError(f"node_config_feat declares {configs:,} configs, which is too many")
    return np.zeros(configs, np.int64)


def _configurable_ids(archive: NpzFile, nodes: int) -> Ints:
    ids = read_vector(archive, "node_config_ids", None)
    require_nodes("node_config_ids", ids, nodes)
    if len(ids) and (counts := np.bincount(ids)).max() > 1:
        raise BadFileError(f"node_config_ids lists node {counts.argmax()} more than once")
    return ids


def _splits(archive: NpzFile, nodes: int) -> Ints:
    member = archive.open("node_splits")
    if not member.shape or member.shape[:-1] not in ((), (1,)):
        raise BadFileError(f"node_splits has shape {member.shape}, but needs a single row")
    splits = as_integers("node_splits", member.read().reshape(-1))
    require_nodes("node_splits", splits, nodes, ends=True)
    return splits

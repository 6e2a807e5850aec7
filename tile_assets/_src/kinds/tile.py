"""Tile collections: small fused kernels, whose configs are tile sizes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.kinds.duplicates import duplicate_pairs, group_duplicates
from tile_assets._src.kinds.kind import SHARED_ARRAYS, Kind, NpzArray, Scale, Sink
from tile_assets._src.schema.choices import Choices
from tile_assets._src.schema.columns import (
    INT64,
    RUNTIME,
    Column,
    as_columns,
    copied,
    feature_matrix,
    from_npz,
    matrix_columns,
)
from tile_assets._src.schema.graph import Graph
from tile_assets._src.schema.names import CONFIG_FEATURES
from tile_assets._src.sources.npz import BadFileError, NpzFile
from tile_assets._src.sources.validation import (
    read_matrix,
    read_runtimes,
    read_vector,
    require_positive,
)
from tile_assets._src.utils.numbers import Arrays, Flags, Ints

if TYPE_CHECKING:
    import pyarrow as pa

_NORMALIZERS = "config_runtime_normalizers"
_SIZES = matrix_columns(CONFIG_FEATURES, "config_feat")
_MOST_CONFIGS = 250_000
"""A file's are held whole, and these fit the least budget. Real files have up to 20,000."""


class Tile(Kind):
    name = "tile"
    arrays = SHARED_ARRAYS | {
        "config_feat": NpzArray(
            "float32", (None, len(CONFIG_FEATURES)), "Each config's tile sizes.", CONFIG_FEATURES
        ),
        _NORMALIZERS: NpzArray("int64", (None,), "The default config's runtime."),
    }
    config_array = "config_feat"
    config_names = CONFIG_FEATURES
    choice_width = 8  # The bounds of the kernel, the output or the input.
    streams = False

    config_columns = (
        *_SIZES,
        RUNTIME,
        Column(
            _NORMALIZERS,
            INT64,
            "The default config's runtime on the same machine.",
            from_npz(_NORMALIZERS),
            measured=True,
        ),
    )
    feature_columns = tuple(copied("config", *_SIZES))
    label_divisor = "its normalizer"

    # Tile is scored on finding the few fastest configs.
    scores = ("top_1_slowdown", "top_5_slowdown", "top_10_slowdown", "kaggle_score")
    configs_submitted = 5
    ranker_parameters = MappingProxyType(
        {"objective": "lambdarank", "lambdarank_truncation_level": 30}
    )
    relevance = pl.col("label").min() / pl.col("label")

    def program_of(self, file_id: str) -> str:
        return file_id.rpartition("_")[0] or file_id

    def read(self, archive: NpzFile, structure: Graph) -> Graph:
        sizes = read_matrix(archive, "config_feat", len(CONFIG_FEATURES), _MOST_CONFIGS)
        configs = ("config_feat", len(sizes))
        runtime, normalizers = np.zeros(len(sizes), np.int64), np.ones(len(sizes), np.int64)
        if "config_runtime" in archive:
            runtime = read_runtimes(archive, configs)
        if _NORMALIZERS in archive:
            normalizers = read_vector(archive, _NORMALIZERS, configs)
        elif runtime.any():
            raise BadFileError(f"it has real runtimes, and no {_NORMALIZERS} to divide them by")
        if len(runtime):
            require_positive(_NORMALIZERS, normalizers, real=bool(runtime[0]))
        return replace(
            structure,
            config_feat=sizes,
            config_runtime=runtime,
            config_runtime_normalizers=normalizers,
        )

    def read_configs(self, file_id: str, archive: NpzFile, graph: Graph, sink: Sink) -> Ints:
        return duplicate_pairs(graph.config_feat)

    def config_values(self, graphs: Sequence[Graph]) -> list[pl.Series]:
        runtimes = np.concatenate([graph.config_runtime for graph in graphs])
        normalizers = np.concatenate([graph.config_runtime_normalizers for graph in graphs])
        sizes = as_columns(CONFIG_FEATURES, [graph.config_feat for graph in graphs])
        return [*sizes, pl.Series("config_runtime", runtimes), pl.Series(_NORMALIZERS, normalizers)]

    def config_groups(self, batches: Iterable[pl.DataFrame]) -> Ints:
        return group_duplicates(feature_matrix(pl.concat(batches), CONFIG_FEATURES))

    def divisors(self, measurements: Mapping[str, Ints], keep: Flags | None = None) -> Ints:
        return measurements[_NORMALIZERS]

    def features(
        self, node: Callable[[Sequence[str]], pl.DataFrame], choices: Callable[[], Choices]
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        return lambda config: config[list(CONFIG_FEATURES)]

    def config_matrix(self, config: "pa.Table", choices: Callable[[], Choices]) -> NDArray[Any]:
        from tile_assets._src.parquet.arrow_io import matrix_of  # A build never needs PyArrow.

        return matrix_of(config, CONFIG_FEATURES)

    def arrays_of(
        self, file: Mapping[str, Any], graph: Arrays, values: NDArray[Any], divisors: Ints
    ) -> Arrays:
        return {"config_feat": values.reshape(-1, len(CONFIG_FEATURES)), _NORMALIZERS: divisors}

    def batch_configs(
        self,
        coded: Iterable[Arrays],
        config_nodes: Ints,
        mask: NDArray[np.bool_],
        scale: Scale | None,
    ) -> NDArray[np.float32]:
        width = self.choice_width
        batch = np.empty((*mask.shape, len(CONFIG_FEATURES) // width, width), np.float32)
        for rows, graph in zip(batch, coded, strict=True):
            chosen = graph["choices"].take(graph["codes"], 0)
            graph["values"].take(chosen, None, rows[: len(chosen)], "clip")
        values = batch.reshape(*mask.shape, -1)
        values[~mask] = 0
        if scale:
            values = scale(values)
            values[~mask] = 0
        return values

"""The interface of a kind of collection."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.schema.choices import Choices
from tile_assets._src.schema.columns import Column
from tile_assets._src.schema.graph import Graph
from tile_assets._src.schema.names import NODE_FEATURES
from tile_assets._src.sources.npz import NpzFile
from tile_assets._src.utils.numbers import Arrays, Flags, Ints

if TYPE_CHECKING:
    import pyarrow as pa

Sink = Callable[[Mapping[str, Iterator["pa.Table"]], Choices], None]
"""Takes the batches of each table that a file streams, and the file's choices."""
Scale = Callable[[NDArray[np.float32]], NDArray[np.float32]]


class NpzArray(NamedTuple):
    dtype: Literal["float32", "int64"]
    shape: tuple[int | None, ...]
    """None for each dimension that varies."""
    description: str
    names: tuple[str, ...] | None = None
    """The name of each position along the last dimension."""


@dataclass(frozen=True)
class Kind(ABC):
    name: ClassVar[str]
    arrays: ClassVar[Mapping[str, NpzArray]]
    config_array: ClassVar[str]
    """The array that has the configs, by which a file of this kind is known."""
    config_names: ClassVar[Sequence[str]]
    """The names along that array's last axis."""
    config_tables: ClassVar[tuple[str, ...]] = ("config",)
    """The tables that the configs are stored in."""
    choice_width: ClassVar[int]
    """A config is a few choices of this many values each, out of few distinct ones."""
    config_padding: ClassVar[int | None] = None
    has_config_nodes: ClassVar[bool] = False
    streams: ClassVar[bool]
    """Whether one file's configs may not fit in memory. Such a file is a shard of its own."""

    file_columns: ClassVar[Sequence[Column]] = ()
    node_columns: ClassVar[Sequence[Column]] = ()
    config_columns: ClassVar[Sequence[Column]]
    feature_columns: ClassVar[Sequence[Column]]
    """The built-in columns of `training` that differ between the configs of one graph."""
    label_divisor: ClassVar[str]

    scores: ClassVar[Sequence[str]]
    """A graph is judged by the first."""
    configs_submitted: ClassVar[int | None]
    """How many of a graph's configs a ranking needs to name. None means all."""
    ranker_parameters: ClassVar[Mapping[str, Any]]
    relevance: ClassVar[pl.Expr]
    """What the baseline learns to rank by: from 0 to 1, over the labels of one graph."""

    @property
    def measurements(self) -> list[str]:
        """The columns of `config`, and the arrays, that labels are made from."""
        return [column.name for column in self.config_columns if column.measured]

    @abstractmethod
    def program_of(self, file_id: str) -> str:
        """Return the model that a file is from."""

    @abstractmethod
    def read(self, archive: NpzFile, structure: Graph) -> Graph:
        """Add this kind's arrays, validated. Absent runtimes become placeholders."""

    @abstractmethod
    def read_configs(self, file_id: str, archive: NpzFile, graph: Graph, sink: Sink) -> Ints:
        """Return the configs' `duplicate_pairs`. A kind that streams passes rows to `sink`."""

    def file_values(self, graph: Graph) -> dict[str, Any]:
        return {}

    def node_values(self, graphs: Sequence[Graph]) -> dict[str, pl.Series]:
        return {}

    def config_values(self, graphs: Sequence[Graph]) -> list[pl.Series]:
        """Return the `config_columns` of the graphs' configs, unless they were streamed."""
        return []

    @abstractmethod
    def config_groups(self, batches: Iterable[pl.DataFrame]) -> Ints:
        """Number one file's `config` rows from 0, so that only identical configs share a number."""

    @abstractmethod
    def divisors(self, measurements: Mapping[str, Ints], keep: Flags | None = None) -> Ints:
        """Return what the runtimes of a shard's `config` rows are divided by.

        `keep` marks the configs that a curation keeps.
        """

    def labels(self, config: pl.DataFrame, keep: Flags) -> pl.Series:
        measurements = {name: config[name].to_numpy() for name in self.measurements}
        labels = ratios(measurements["config_runtime"], self.divisors(measurements, keep))
        return pl.Series("label", labels, nan_to_null=True)

    @abstractmethod
    def features(
        self, node: Callable[[Sequence[str]], pl.DataFrame], choices: Callable[[], Choices]
    ) -> Callable[[pl.DataFrame], pl.DataFrame]:
        """Return a function from a shard's `config` rows to their `feature_columns`."""

    @abstractmethod
    def config_matrix(self, config: "pa.Table", choices: Callable[[], Choices]) -> NDArray[Any]:
        """Return the values of these `config` rows. Only a layout file has `choices`."""

    @abstractmethod
    def arrays_of(
        self, file: Mapping[str, Any], graph: Arrays, values: NDArray[Any], divisors: Ints
    ) -> Arrays:
        """Rebuild this kind's own npz arrays. `values` has each config's values, in any shape."""

    @abstractmethod
    def batch_configs(
        self,
        coded: Iterable[Arrays],
        config_nodes: Ints,
        mask: NDArray[np.bool_],
        scale: Scale | None,
    ) -> NDArray[np.float32]:
        """Make a batch's `config_array` from each graph's `choices` and `codes`."""


def choices_of(coded: Mapping[str, NDArray[Any]]) -> NDArray[np.float32]:
    return coded["values"].take(coded["choices"])


def ratios(runtimes: NDArray[Any], divisors: NDArray[Any]) -> NDArray[np.float64]:
    """Return labels, with NaN for placeholders.

    NumPy divides, since Polars may round differently.
    """
    labels = np.full(runtimes.shape, np.nan)
    np.divide(runtimes, divisors, out=labels, where=runtimes > 0)
    return labels


SHARED_ARRAYS = {
    "node_feat": NpzArray(
        "float32", (None, len(NODE_FEATURES)), "Each node's features.", NODE_FEATURES
    ),
    "node_opcode": NpzArray("int64", (None,), "Each node's operation."),
    "edge_index": NpzArray("int64", (None, 2), "Each row is a consumer and its operand."),
    "config_runtime": NpzArray("int64", (None,), "Each config's runtime in nanoseconds."),
}

"""One npz file: its arrays after validation, and the facts that are kept about it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.utils.numbers import Ints


def _none() -> Ints:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Graph:
    """Native byte order and C order. The other kind of collection's arrays are empty.

    `node_config_feat` is not here: it can be gigabytes, so it is only ever streamed.
    """

    node_feat: NDArray[np.float32]
    node_opcode: Ints
    edge_index: Ints
    config_runtime: Ints = field(default_factory=_none)
    config_feat: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    config_runtime_normalizers: Ints = field(default_factory=_none)
    node_config_ids: Ints = field(default_factory=_none)
    node_splits: Ints = field(default_factory=_none)
    program: str | None = None
    """The name that the file gives its program, if any."""


class FileMetadata(NamedTuple):
    """What reading a source file found. Snapshots store these in this order."""

    hash: str | None
    size: int
    error: str | None = None
    nodes: int = 0
    edges: int = 0
    configs: int = 0
    distinct_configs: int = 0
    labelled: bool = False
    graph_hash: str = ""
    opcodes: int = 0
    """Bit i is set when the graph has opcode i."""
    unconventional: bool = False
    implausible: bool = False
    noise: float | None = None
    """How far the labels of identical configs differ. None if it has no two, or no labels."""
    spread: float | None = None
    """How far all of its labels differ, if it has a `noise`."""
    uncalled: int | None = None
    """How many computations its entry never reaches."""

    @property
    def identity(self) -> tuple[str | None, str | None]:
        """All that the file's rows depend on."""
        return self.hash, self.error

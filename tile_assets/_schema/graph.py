"""One file's arrays, after validation."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tile_assets._schema.collections import Kind

Ints = NDArray[np.int64]

_SHARED = {
    "node_feat": ("float32 (n, 140)", "The features of each node."),
    "node_opcode": ("integer (n,)", "The operation of each node."),
    "edge_index": ("integer (m, 2)", "Each row is a consumer and its operand."),
    "config_runtime": ("integer (c,)", "Each config's runtime in nanoseconds."),
}
ARRAYS: dict[Kind, dict[str, tuple[str, str]]] = {
    "tile": {
        **_SHARED,
        "config_feat": ("float32 (c, 24)", "The tile sizes of each config."),
        "config_runtime_normalizers": ("integer (c,)", "The default config's runtime."),
    },
    "layout": {
        **_SHARED,
        "node_config_feat": ("float32 (c, nc, 18)", "Each config's layouts."),
        "node_config_ids": ("integer (nc,)", "The configurable nodes."),
        "node_splits": ("integer (1, k)", "The boundaries of the major computations."),
    },
}
"""The type, shape and meaning of the arrays in each kind of npz file."""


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
    config_runtime: Ints
    config_feat: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    config_runtime_normalizers: Ints = field(default_factory=_none)
    node_config_ids: Ints = field(default_factory=_none)
    node_splits: Ints = field(default_factory=_none)

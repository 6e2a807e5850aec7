"""Recognising identical configs, identical graphs, and the program that a file is from."""

import hashlib
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tile_assets._schema.graph import Graph, Ints
from tile_assets._schema.names import CONFIG_FEATURES

_HASHED_NAME = re.compile(r"[0-9a-fA-F]{32}")
_MULTIPLIERS = np.random.PCG64(0).random_raw(len(CONFIG_FEATURES)) | np.uint64(1)


def tile_config_groups(features: NDArray[np.float32]) -> Ints:
    """A number for each config, from 0 up, that only identical configs share."""
    bits = (features + np.float32(0)).view(np.uint32)  # Adding zero makes -0.0 equal to 0.0.
    hashes = np.einsum("ij,j->i", bits, _MULTIPLIERS)
    order = np.argsort(hashes)
    repeats = np.flatnonzero(np.diff(hashes[order]) == 0)
    if not np.array_equal(bits[order[repeats]], bits[order[repeats + 1]]):
        return np.unique(bits, axis=0, return_inverse=True)[1].reshape(-1)  # The hashes collided.
    is_new = np.ones(len(bits), np.int64)
    is_new[repeats + 1] = 0
    groups = np.empty_like(is_new)
    groups[order] = np.cumsum(is_new) - 1
    return groups


def layout_digests(layouts: Iterable[NDArray[np.int8]]) -> bytes:
    """Sixteen bytes for each config, so that identical ones are found without keeping any."""
    return b"".join(hashlib.sha256(config.tobytes()).digest()[:16] for config in layouts)


def layout_config_groups(digests: bytes) -> Ints:
    return np.unique(np.frombuffer(digests, "V16"), return_inverse=True)[1]


def program_of(file_id: str, kind: str) -> str | None:
    if _HASHED_NAME.fullmatch(file_id):
        return None
    return file_id if kind == "layout" else file_id.rpartition("_")[0] or file_id


def graph_hash(graph: Graph) -> str:
    """The same for two files that hold one graph, whatever their configs and storage."""
    hasher = hashlib.sha256(len(graph.node_opcode).to_bytes(8))
    for array in (graph.node_feat, graph.node_opcode, graph.edge_index):
        hasher.update(array.tobytes())
    return hasher.hexdigest()[:20]

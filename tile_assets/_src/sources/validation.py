"""Arrays out of an npz file, or the reason why they cannot be used."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.schema.graph import Graph
from tile_assets._src.schema.names import NODE_FEATURES, OPCODES, PROGRAM_ARRAY
from tile_assets._src.sources.dag import depths
from tile_assets._src.sources.npz import BadFileError, NpzFile
from tile_assets._src.utils.numbers import Ints


def read_structure(archive: NpzFile) -> Graph:
    """Read the nodes and edges, which both kinds of file have."""
    node_feat = read_matrix(archive, "node_feat", len(NODE_FEATURES))
    if not (nodes := len(node_feat)):
        raise BadFileError("the graph has no nodes")
    opcode = read_vector(archive, "node_opcode", ("node_feat", nodes))
    if (stray := _outside(opcode, len(OPCODES))) is not None:
        raise BadFileError(f"node_opcode holds {stray}, but opcodes run from 0 to 120")
    return Graph(node_feat, opcode, _edges(archive, nodes), program=_program(archive))


def _program(archive: NpzFile) -> str | None:
    if PROGRAM_ARRAY not in archive:
        return None
    member = archive.open(PROGRAM_ARRAY)
    if member.dtype == np.uint8 and len(member.shape) == 1 and 0 < member.shape[0] <= 800:
        with suppress(UnicodeDecodeError):
            return member.read().tobytes().decode()
    raise BadFileError(f"{PROGRAM_ARRAY} is not a short name, as uint8 bytes of UTF-8 text")


def read_matrix(
    archive: NpzFile, key: str, width: int, most_rows: float = math.inf
) -> NDArray[np.float32]:
    member = archive.open(key)
    if member.shape[1:] != (width,) and member.shape != (0,):
        raise BadFileError(f"{key} has shape {member.shape}, but needs {width} columns")
    if member.shape[0] > most_rows:
        raise BadFileError(
            f"{key} has {member.shape[0]:,} rows, over the limit of {most_rows:,} for one file"
        )
    stored = member.read().reshape(-1, width)
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.ascontiguousarray(stored, np.float32)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        value = stored[row, column]
        what = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}"
        raise BadFileError(
            f"{key} holds {what} at row {row}, column {column}, but needs finite float32 values"
        )
    return values


def as_integers(key: str, values: NDArray[Any]) -> Ints:
    if np.can_cast(values.dtype, np.int64):
        return np.ascontiguousarray(values, np.int64)
    with np.errstate(invalid="ignore"):
        whole = np.ascontiguousarray(values, np.int64)
        wrong = (whole != values) | ((whole < 0) != (values < 0))
    if wrong.any():
        value = str(values[wrong][0]).replace("nan", "NaN").replace("inf", "infinity")
        raise BadFileError(f"{key} holds {value}, but needs whole numbers that fit in int64")
    return whole


def read_vector(archive: NpzFile, key: str, matching: tuple[str, int] | None) -> Ints:
    member = archive.open(key)
    if len(member.shape) != 1:
        raise BadFileError(f"{key} has shape {member.shape}, but needs one dimension")
    if matching and member.shape[0] != matching[1]:
        raise BadFileError(
            f"the lengths disagree: {key} has {member.shape[0]} values, "
            f"but {matching[0]} has {matching[1]} rows"
        )
    return as_integers(key, member.read())


def _outside(values: Ints, count: int) -> int | None:
    """Return a value that is not in range(count), if there is one."""
    # As unsigned numbers the negative ones are huge, so one pass finds both kinds.
    if values.size and values.view(np.uint64).max() >= count:
        return int(values[(values < 0) | (values >= count)][0])
    return None


def require_nodes(key: str, values: Ints, nodes: int, *, ends: bool = False) -> None:
    if (stray := _outside(values, nodes + ends)) is not None:
        raise BadFileError(f"{key} refers to node {stray}, but the graph has {nodes} nodes")


def _edges(archive: NpzFile, nodes: int) -> Ints:
    member = archive.open("edge_index")
    if member.shape[1:] != (2,) and member.shape != (0,):
        raise BadFileError(f"edge_index has shape {member.shape}, but needs 2 columns")
    edges = as_integers("edge_index", member.read().reshape(-1, 2))
    require_nodes("edge_index", edges, nodes)
    consumers, operands = edges.T
    if not (consumers > operands).all():
        stuck = np.flatnonzero(depths(nodes, operands, consumers) < 0)
        if len(stuck):
            raise BadFileError(f"edge_index has a cycle, on which node {stuck[0]} depends")
    return edges


def read_runtimes(archive: NpzFile, matching: tuple[str, int] | None) -> Ints:
    runtime = read_vector(archive, "config_runtime", matching)
    if len(runtime):
        require_positive("config_runtime", runtime, real=bool(runtime.any()))
    return runtime


def require_positive(key: str, values: Ints, *, real: bool) -> None:
    config = values.argmin()
    if values[config] < 0:
        raise BadFileError(f"{key} is negative ({values[config]}) for config {config}")
    if real and values[config] == 0:
        raise BadFileError(f"{key} is zero for config {config}, beside real runtimes")

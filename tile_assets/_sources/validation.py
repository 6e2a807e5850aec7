"""From an archive to a `Graph`, or to the reason why it is not one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tile_assets._schema.collections import Kind
from tile_assets._schema.graph import ARRAYS, Graph, Ints
from tile_assets._schema.names import CONFIG_FEATURES, NODE_FEATURES, OPCODES
from tile_assets._sources.dag import depths
from tile_assets._sources.npz import Archive, BadFileError


def kind_of(archive: Archive) -> Kind | None:
    if "config_feat" in archive:
        return "tile"
    return "layout" if "node_config_feat" in archive else None


def read_graph(archive: Archive, kind: Kind) -> Graph:
    if missing := [key for key in ARRAYS[kind] if key not in archive]:
        if (actual := kind_of(archive)) not in (kind, None):
            raise BadFileError(f"it is a {actual} file in a {kind} folder")
        raise BadFileError(f"it has no {' and no '.join(missing)}")

    node_feat = _matrix(archive, "node_feat", len(NODE_FEATURES))
    nodes = len(node_feat)
    if not nodes:
        raise BadFileError("the graph has no nodes")
    opcode = _vector(archive, "node_opcode", ("node_feat", nodes))
    if (stray := _outside(opcode, len(OPCODES))) is not None:
        raise BadFileError(f"node_opcode holds {stray}, but opcodes run from 0 to 120")
    edges = _edges(archive, nodes)

    if kind == "layout":
        runtime = _runtimes(archive, None)
        ids, splits = _configurable(archive, nodes), _splits(archive, nodes)
        return Graph(node_feat, opcode, edges, runtime, node_config_ids=ids, node_splits=splits)

    config_feat = _matrix(archive, "config_feat", len(CONFIG_FEATURES))
    configs = ("config_feat", len(config_feat))
    runtime = _runtimes(archive, configs)
    normalizers = _vector(archive, "config_runtime_normalizers", configs)
    if len(runtime):
        _require_positive("config_runtime_normalizers", normalizers, real=bool(runtime[0]))
    return Graph(node_feat, opcode, edges, runtime, config_feat, normalizers)


def _matrix(archive: Archive, key: str, width: int) -> NDArray[np.float32]:
    member = archive.open(key)
    if member.shape[1:] != (width,) and member.shape != (0,):
        raise BadFileError(f"{key} has shape {member.shape}, but needs {width} columns")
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


def _integers(key: str, values: NDArray[Any]) -> Ints:
    if np.can_cast(values.dtype, np.int64):
        return np.ascontiguousarray(values, np.int64)
    with np.errstate(invalid="ignore"):
        whole = np.ascontiguousarray(values, np.int64)
        wrong = (whole != values) | ((whole < 0) != (values < 0))
    if wrong.any():
        value = str(values[wrong][0]).replace("nan", "NaN").replace("inf", "infinity")
        raise BadFileError(f"{key} holds {value}, but needs whole numbers that fit in int64")
    return whole


def _vector(archive: Archive, key: str, matching: tuple[str, int] | None) -> Ints:
    member = archive.open(key)
    if len(member.shape) != 1:
        raise BadFileError(f"{key} has shape {member.shape}, but needs one dimension")
    if matching and member.shape[0] != matching[1]:
        raise BadFileError(
            f"the lengths disagree: {key} has {member.shape[0]} values, "
            f"but {matching[0]} has {matching[1]} rows"
        )
    return _integers(key, member.read())


def _outside(values: Ints, count: int) -> int | None:
    """A value that is not in range(count), if there is one."""
    # As unsigned numbers the negative ones are huge, so one pass finds both kinds.
    if values.size and values.view(np.uint64).max() >= count:
        return int(values[(values < 0) | (values >= count)][0])
    return None


def _require_nodes(key: str, values: Ints, nodes: int, *, ends: bool = False) -> None:
    if (stray := _outside(values, nodes + ends)) is not None:
        raise BadFileError(f"{key} refers to node {stray}, but the graph has {nodes} nodes")


def _edges(archive: Archive, nodes: int) -> Ints:
    member = archive.open("edge_index")
    if member.shape[1:] != (2,) and member.shape != (0,):
        raise BadFileError(f"edge_index has shape {member.shape}, but needs 2 columns")
    edges = _integers("edge_index", member.read().reshape(-1, 2))
    _require_nodes("edge_index", edges, nodes)
    consumers, operands = edges.T
    if not (consumers > operands).all():
        stuck = np.flatnonzero(depths(nodes, operands, consumers) < 0)
        if len(stuck):
            raise BadFileError(f"edge_index has a cycle, on which node {stuck[0]} depends")
    return edges


def _runtimes(archive: Archive, matching: tuple[str, int] | None) -> Ints:
    runtime = _vector(archive, "config_runtime", matching)
    if len(runtime):
        _require_positive("config_runtime", runtime, real=bool(runtime.any()))
    return runtime


def _require_positive(key: str, values: Ints, *, real: bool) -> None:
    config = values.argmin()
    if values[config] < 0:
        raise BadFileError(f"{key} is negative ({values[config]}) for config {config}")
    if real and values[config] == 0:
        raise BadFileError(f"{key} is zero for config {config}, beside real runtimes")


def _configurable(archive: Archive, nodes: int) -> Ints:
    ids = _vector(archive, "node_config_ids", None)
    _require_nodes("node_config_ids", ids, nodes)
    if len(ids) and (counts := np.bincount(ids)).max() > 1:
        raise BadFileError(f"node_config_ids lists node {counts.argmax()} more than once")
    return ids


def _splits(archive: Archive, nodes: int) -> Ints:
    member = archive.open("node_splits")
    if not member.shape or member.shape[:-1] not in ((), (1,)):
        raise BadFileError(f"node_splits has shape {member.shape}, but needs a single row")
    splits = _integers("node_splits", member.read().reshape(-1))
    _require_nodes("node_splits", splits, nodes, ends=True)
    return splits

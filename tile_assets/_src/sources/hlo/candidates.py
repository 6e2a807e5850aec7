"""Tile sizes and layouts, with their runtimes, as an npz file's config arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.schema.names import CONFIG_FEATURES, LAYOUT_SLOTS, MAX_RANK
from tile_assets._src.sources.hlo.instructions import listed
from tile_assets._src.sources.hlo.protos import Program
from tile_assets._src.utils.numbers import Arrays, Ints

BOUNDS = ("kernel_bounds", "output_bounds", "input_bounds")
Tile = Mapping[str, Sequence[int]]
Tensors = Sequence[Sequence[int]]
"""A node's layouts of its output, input and kernel, each from minor to major."""


def tile_arrays(tiles: Sequence[Tile], runtimes: Ints, default: int = 0) -> Arrays:
    rows = [
        [
            n
            for name in BOUNDS
            for n in (listed(tile[name], MAX_RANK) if tile.get(name) else [0] * 8)
        ]
        for tile in tiles
    ]
    normalizer = runtimes[default] if runtimes.any() else 1
    return {
        "config_feat": np.array(rows, np.int64)
        .reshape(-1, len(CONFIG_FEATURES))
        .astype(np.float32),
        "config_runtime": runtimes,
        "config_runtime_normalizers": np.full(len(rows), normalizer, np.int64),
    }


def layout_arrays(
    nodes: Sequence[int], layouts: Sequence[Sequence[Tensors]], runtimes: Ints
) -> Arrays:
    shape = len(layouts), len(nodes), len(LAYOUT_SLOTS)
    values = np.full(shape, -1, np.float32)
    for config, rows in zip(layouts, values, strict=True):
        for tensors, row in zip(config, rows, strict=False):
            for dims, slots in zip(tensors, row.reshape(-1, MAX_RANK), strict=False):
                slots[: len(dims)] = dims[:MAX_RANK]
    return {
        "node_config_feat": values,
        "node_config_ids": np.array(nodes, np.int64),
        "config_runtime": runtimes,
    }


def measured_arrays(program: Program, nodes: int) -> Arrays:
    """Return the arrays for a tuner's runs. If no run was timed, all of them are candidates."""
    is_layout = any(run.HasField("module_config") for run in program.runs)
    runs = [
        run
        for run in program.runs
        if not run.error
        and (
            run.HasField("module_config")
            if is_layout
            else run.op_config.HasField("tile_size_config")
        )
    ]
    if any(run.HasField("profile") for run in runs):
        runs = [run for run in runs if run.profile.compute_time_ns > (0 if is_layout else 1)]
    if not runs:
        return {}
    runtimes = np.array([run.profile.compute_time_ns for run in runs], np.int64)
    if is_layout:
        configured = program.configured
        layouts = [_layouts(run.module_config.layout_config) for run in runs]
        if max(configured, default=0) >= nodes or max(map(len, layouts)) > len(configured):
            raise TileAssetsError("its config_index_to_node does not fit its layouts or its nodes")
        return layout_arrays(configured, layouts, runtimes)
    defaults = [at for at, run in enumerate(runs) if run.is_default]
    if runtimes.any() and not defaults:
        raise TileAssetsError(
            "none of its timed runs is the default, which the others are divided by"
        )
    tiles = [
        {name: getattr(run.op_config.tile_size_config, name) for name in BOUNDS} for run in runs
    ]
    return tile_arrays(tiles, runtimes, *defaults[:1])


def _layouts(config: Any) -> list[Tensors]:
    return [[tensor.dims for tensor in node.tensors] for node in config.nodes]

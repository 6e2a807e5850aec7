"""`load_arrays`: one file's npz arrays, from the tables."""

from __future__ import annotations  # So that `help` shows them as they are written.

import reprlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import kind_of
from tile_assets._src.kinds.kind import Kind, choices_of
from tile_assets._src.read.coded_configs import as_coded, is_plain
from tile_assets._src.read.lookup import find_file
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.storage.uri import Location
from tile_assets._src.utils.numbers import Arrays, Ints

_CONFIGS_AT_ONCE = 1024


def load_arrays(
    file_id: str,
    split: str | None = None,
    collection: str = "tile_xla",
    out: Location | None = None,
    *,
    configs: Iterable[int] | slice | None = None,
    snapshot: int | str | None = None,
) -> Arrays:
    """Return the arrays of a source file, with exactly its values.

    `split` is needed only if the id occurs in several. `configs` chooses configs by id, in the
    order given. The first call on a shard caches its arrays on this machine, for the later ones.
    """
    kind = kind_of(collection)
    file = find_file(open_snapshot(out, snapshot), [collection], split, file_id)
    arrays = file.arrays("node", "edge", *kind.config_tables)
    choose = None if configs is None else partial(_chosen, file.file_id, configs)
    coded = arrays.configs.read_or_compute(file.file_id, choose)
    graph, codes = arrays.graphs.read_or_compute(file.file_id), coded["codes"]
    width = codes.shape[1] // kind.choice_width if is_plain(coded) else codes.shape[1]
    values = np.empty((len(codes), width, kind.choice_width), np.float32)
    for start in range(0, len(codes), _CONFIGS_AT_ONCE):  # `take` widens the codes to int64.
        rows = slice(start, start + _CONFIGS_AT_ONCE)
        part = as_coded(coded | {"codes": codes[rows]})
        choices_of(part).take(part["codes"], 0, values[rows], "clip")
    runtimes, divisors, _ = coded["measured"].T.astype(np.int64, "C")
    return npz_arrays(kind, file.listed, graph, values, runtimes, divisors)


def npz_arrays(
    kind: Kind,
    file: Mapping[str, Any],
    graph: Arrays,
    values: NDArray[Any],
    runtimes: Ints,
    divisors: Ints,
) -> Arrays:
    """Return one file's arrays, with the types that the official files use."""
    return {
        "node_feat": graph["node_feat"].copy(),
        "node_opcode": graph["node_opcode"].copy(),
        "edge_index": np.stack([graph["receivers"], graph["senders"]], 1, dtype=np.int64),
        "config_runtime": runtimes,
        **kind.arrays_of(file, graph, values, divisors),
    }


def _chosen(file_id: str, configs: Iterable[int] | slice, count: int) -> Ints:
    try:
        ids = np.arange(count)[configs] if isinstance(configs, slice) else np.array(list(configs))
    except (TypeError, ValueError):
        ids = np.array([None])
    if not len(ids):
        return np.zeros(0, np.int64)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise TileAssetsError(
            f"configs is {reprlib.repr(configs)}. Give a list of whole config ids, or a slice, "
            "such as slice(64) for the first 64."
        )
    if len(stray := ids[(ids < 0) | (ids >= count)]):
        raise TileAssetsError(
            f"{file_id} has no config {stray[0]}. Its {count:,} configs count from 0."
        )
    return ids.astype(np.int64)

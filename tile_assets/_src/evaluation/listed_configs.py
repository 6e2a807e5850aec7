"""The paper's layout protocol: a list of configs for each graph, which alone are scored."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.evaluation.matching import Measured, proper_ids
from tile_assets._src.storage.uri import Location, resolve_uri
from tile_assets._src.utils.numbers import Ints

Listed = Location | Mapping[str, Iterable[int]]
_FORM = 'Give the config ids of each graph, as in {"resnet50.4x4.fp16": [17, 4, 250]}.'


def read_listed(configs: Listed) -> dict[str, Ints]:
    where, given = "configs", configs
    if not isinstance(configs, Mapping):
        where = str(path := resolve_uri(configs))
        try:
            given = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        except (OSError, ValueError) as error:
            raise TileAssetsError(f"{where} cannot be read as JSON: {error}. {_FORM}") from None
    if not isinstance(given, Mapping) or not given:
        raise TileAssetsError(f"{where} holds {reprlib.repr(given)}. {_FORM}")
    listed = {}
    for name, ids in given.items():
        try:
            values = np.array(list(ids))
        except (TypeError, ValueError):
            values = np.zeros(0)
        if not (values.size and values.ndim == 1 and _are_whole(values)):
            raise TileAssetsError(f"{where} has {reprlib.repr(ids)} for {name}. {_FORM}")
        listed[str(name)] = values.astype(np.int64)
    return listed


def _are_whole(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "iuf" and bool(
        ((abs(values) < 2**62) & (values == values.round())).all()
    )


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"{max(names, key=names.count)} is there twice")
    return dict(pairs)


def listed_among(listed: Mapping[str, Ints], files: Mapping[str, Measured]) -> dict[str, Ints]:
    """Return the config lists of these files.

    The official lists name graphs that a partial copy lacks.
    """
    proper = proper_ids(listed, files)
    found = {proper[name]: ids for name, ids in listed.items() if proper[name] in files}
    if not found:
        raise TileAssetsError(
            f"The configs are listed for {format_list(listed, 3)}, and the graphs to score are "
            f"{format_list(files, 3)}. Choose the collection and split that the list is for."
        )
    for name, ids in found.items():
        count = len(files[name].runtimes)
        if len(stray := ids[(ids < 0) | (ids >= count)]):
            raise TileAssetsError(
                f"The list for {name} has config {stray[0]}, and the graph's {count:,} configs "
                "count from 0. Use the list of this collection."
            )
    return {name: found[name] for name in files if name in found}

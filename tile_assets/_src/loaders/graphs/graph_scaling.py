"""The signed log and scaling of graph batches, fitted from moments that are cached by file."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from tile_assets._src.kinds.kind import Kind, choices_of
from tile_assets._src.loaders.graphs.graph_catalog import EXTRAS, GraphCatalog
from tile_assets._src.loaders.scaling import Moments, Scaling, fit_columns
from tile_assets._src.read.array_cache import Records
from tile_assets._src.read.shard_arrays import ShardArrays
from tile_assets._src.utils.numbers import Arrays
from tile_assets.transforms import SignedLog

_CODES_AT_ONCE = 1 << 20
_NEARLY = 1 - 2**-20


class Scaler:
    """What a scaling does to one array."""

    def __init__(
        self,
        names: Sequence[str],
        kept: Mapping[str, Sequence[float]],
        method: str | None,
        padding: float | None = None,
    ) -> None:
        self._kept = np.array([names.index(name) for name in kept], np.intp)
        self._origin, self._unit = np.array(list(kept.values()), np.float32).reshape(-1, 2).T
        self._method, self._padding = method, padding

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        values = values.take(self._kept, -1)
        if not self._method:
            return values
        scaled = SignedLog()(values)
        scaled -= self._origin
        scaled /= self._unit
        if self._padding is not None:
            scaled[scaled == self._padding] = self._padding * _NEARLY  # Only padding is that.
            scaled[values == self._padding] = self._padding
        return scaled


def scalers(scaling: Scaling, catalog: GraphCatalog) -> dict[str, Scaler]:
    paddings = {catalog.kind.config_array: catalog.kind.config_padding}
    return {
        array: Scaler(catalog.columns[array], kept, scaling["method"], paddings.get(array))
        for array, kept in scaling["columns"].items()
    }


def fit_scaling(catalog: GraphCatalog, method: str | None, drop_constant: bool) -> Scaling:
    """Over every node and every config of the catalog's graphs."""
    total = {name: Moments.of(np.zeros((0, len(row)))) for name, row in catalog.columns.items()}
    graphs = zip(catalog.shards, catalog.file_ids, strict=True)
    shown = tqdm(graphs, "Fitting the scaling", len(catalog), leave=False, delay=2, disable=None)
    for shard, files in groupby(shown, lambda graph: graph[0]):
        cached = shard.cached(_moments, shard.files, shard.hops)
        for _, file_id in files:
            for name, rows in cached.read(file_id).items():
                total[name] = total[name].merged(Moments(*rows))
    columns = {
        array: fit_columns(total[array].described(names), method, drop_constant)
        for array, names in catalog.columns.items()
    }
    return {"method": method, "columns": columns}


def _moments(shard: ShardArrays) -> Records:
    for file_id in shard.file_ids():
        plain = {"node_feat": shard.graphs.read(file_id)["node_feat"]}
        if shard.features:
            plain |= {EXTRAS[per]: rows for per, rows in shard.extras.read(file_id).items()}
        found = {name: np.array(Moments.of(SignedLog()(rows))) for name, rows in plain.items()}
        configs = np.hstack(list(_config_moments(shard.configs.read(file_id), shard.kind)))
        yield file_id, found | {shard.kind.config_array: configs}


def _config_moments(coded: Arrays, kind: Kind) -> Iterator[NDArray[np.float64]]:
    """Each choice counts as often as it is chosen, so no config is decoded."""
    choices = choices_of(coded)
    values = np.where(choices == kind.config_padding, np.nan, SignedLog()(choices))
    for codes in coded["codes"].reshape(-1, len(kind.config_names) // kind.choice_width).T:
        weights = np.zeros(len(choices))
        for start in range(0, len(codes), _CODES_AT_ONCE):
            weights += np.bincount(codes[start : start + _CODES_AT_ONCE], minlength=len(choices))
        yield np.array(Moments.of(values[weights > 0], weights[weights > 0]))

"""The signed log and scaling of graph batches, fitted from moments that are cached by file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from tile_assets._src.kinds.kind import Kind, choices_of
from tile_assets._src.loaders.batch_transforms import SignedLog, Standardize
from tile_assets._src.loaders.graphs.graph_catalog import GraphCatalog, GraphList
from tile_assets._src.loaders.scaling import Scaling, fit_columns, new_scaling
from tile_assets._src.read.array_cache import Records
from tile_assets._src.read.coded_configs import is_plain
from tile_assets._src.read.feature_arrays import EXTRAS
from tile_assets._src.read.shard_arrays import ShardArrays
from tile_assets._src.snapshots.lineage import Lineage
from tile_assets._src.tables.statistics import (
    ColumnStats,
    count_nulls,
    describe_column,
    matrix_moments,
)
from tile_assets._src.utils.numbers import Array, Arrays, Flags, Floats

_NEARLY = 1 - 2**-20
_CONFIGS_AT_ONCE = 1024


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
        self._standardize = Standardize(*np.array(list(kept.values())).reshape(-1, 2).T)
        self._method, self._padding = method, padding

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        values = values.take(self._kept, -1)
        if not (self._method and values.size):
            return values
        scaled = self._standardize(SignedLog()(values))
        if self._padding is not None:
            scaled[scaled == self._padding] = self._padding * _NEARLY  # Only padding may be -1.
            scaled[values == self._padding] = self._padding
        return scaled


def scalers(scaling: Scaling, catalog: GraphList) -> dict[str, Scaler]:
    paddings = {catalog.kind.config_array: catalog.kind.config_padding}
    return {
        array: Scaler(catalog.columns[array], kept, scaling["method"], paddings.get(array))
        for array, kept in scaling["columns"].items()
    }


def fit_scaling(catalog: GraphCatalog, method: str | None, drop_constant: bool) -> Scaling:
    """Fit a scaling on every node and every config of the catalog's graphs."""
    parts: dict[str, list[Floats]] = {array: [] for array in catalog.columns}
    graphs = zip(catalog.shards, catalog.file_ids, strict=True)
    shown = tqdm(graphs, "Fitting the scaling", len(catalog), leave=False, delay=2, disable=None)
    for shard, files in groupby(shown, lambda graph: graph[0]):
        cached = shard.cached(_file_moments, shard.files, shard.hops)
        for _, file_id in files:
            for array, moments in cached.read(file_id).items():
                parts[array].append(moments)
    columns = {
        array: fit_columns(_describe(names, parts[array]), method, drop_constant)
        for array, names in catalog.columns.items()
    }
    # All of the collections have the same versions, so the first stands for them.
    collection = catalog.places[0][0]
    read = {split: catalog.tables for name, split in catalog.places if name == collection}
    scaling = new_scaling(method, columns, Lineage.of(catalog.snapshot, collection, read))
    # Another loader may list its features in another order, and a saved dict may get sorted.
    order = [name for array in EXTRAS.values() for name in columns.get(array, ())]
    return scaling | {"order": order} if order else scaling


def _describe(names: Sequence[str], by_file: Sequence[Floats]) -> dict[str, ColumnStats]:
    stats = {}
    for name, column in zip(names, np.stack(by_file, 1), strict=True):
        stats[name] = count_nulls(describe_column(column[:, :-1]), column[:, -1].sum())
    return stats


def _with_row_count(rows: Array, weights: Floats | None = None) -> Floats:
    """Return `matrix_moments`, and after them the number of rows, which shows any nulls."""
    count = len(rows) if weights is None else weights.sum()
    return np.column_stack([matrix_moments(rows, weights), np.full(rows.shape[1], count)])


def _file_moments(shard: ShardArrays) -> Records:
    for file_id in shard.file_ids():
        keep = shard.curated.read(file_id)["keep"] if shard.curated else None
        plain = {"node_feat": shard.graphs.read(file_id)["node_feat"]}
        for extras in filter(None, (shard.graph_extras, shard.config_extras)):
            plain |= extras.read(file_id)
        if keep is not None and "config_extra" in plain:
            plain["config_extra"] = plain["config_extra"][keep]
        choices = plain.pop("choice_extra", None)
        found = {name: _with_row_count(SignedLog()(rows)) for name, rows in plain.items()}
        if choices is not None:
            parts = _kept(shard.choice_ids.read_in_parts(file_id), "choice_id", keep)
            uses = _choice_uses(parts, len(choices))
            found["choice_extra"] = _with_row_count(SignedLog()(choices[uses > 0]), uses[uses > 0])
        parts = _kept(shard.configs.read_in_parts(file_id), "codes", keep)
        configs = np.vstack(list(_config_moments(parts, shard.kind)))
        yield file_id, found | {shard.kind.config_array: configs}


def _kept(parts: Iterable[Arrays], name: str, keep: Flags | None) -> Iterator[Arrays]:
    """Leave the dropped configs out of one array, which comes in consecutive parts."""
    start = 0
    for record in parts:
        rows, start = slice(start, start + len(record[name])), start + len(record[name])
        yield record if keep is None else record | {name: record[name][keep[rows]]}


def _choice_uses(parts: Iterable[Arrays], choices: int) -> Floats:
    """Count the configs that use each choice."""
    uses = np.zeros(choices)
    for record in parts:
        for start in range(0, len(record["choice_id"]), _CONFIGS_AT_ONCE):
            rows = record["choice_id"][start : start + _CONFIGS_AT_ONCE] + record["first_choice"]
            uses += np.bincount(rows.ravel(), minlength=choices)
    return uses


def _config_moments(parts: Iterable[Arrays], kind: Kind) -> Iterator[NDArray[np.float64]]:
    """Return the configs' moments. Each choice is weighted by its use, so no config is decoded."""
    weights: Any = 0
    for record in parts:
        # In a plain record, each value is a choice for its own column.
        choices = record["values"][:, None] if is_plain(record) else choices_of(record)
        columns = record["codes"].reshape(-1, len(kind.config_names) // choices.shape[1]).T
        weights += np.array(
            [np.bincount(codes, minlength=len(choices)) for codes in columns], float
        )
    values = np.where(choices == kind.config_padding, np.nan, SignedLog()(choices))
    for own in weights:
        yield _with_row_count(values[own > 0], own[own > 0])

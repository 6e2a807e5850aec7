"""Turns the `columns`, `dtype` and `pad` arguments into a description of each array of a batch."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tile_assets._src.errors import TileAssetsError, format_list, suggest
from tile_assets._src.loaders.rows import lists
from tile_assets._src.loaders.rows.casting import dtype_of, parse_dtype, shared_dtype
from tile_assets._src.loaders.rows.catalog import Catalog
from tile_assets._src.utils.arguments import as_tuple
from tile_assets._src.utils.numbers import FLOAT32, DType

Columns = str | Sequence[str] | Mapping[str, str | Sequence[str]]

_PROBE_BYTES = 1_000_000


@dataclass(frozen=True)
class InputColumn:
    name: str
    shape: tuple[int, ...]
    stored_bytes: float
    """About what one row takes in Arrow."""
    may_round: bool = False
    """Whether its whole numbers go into a float type that nobody asked for."""

    @property
    def width(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class DenseOutput:
    """Numbers of one shape a row, from one column or from several side by side."""

    name: str
    sources: tuple[InputColumn, ...]
    shape: tuple[int, ...]
    dtype: DType
    places: tuple[int, ...] = ()
    """Each source's column, if they leave gaps."""

    @cached_property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> float:
        return self.width * self.dtype.itemsize


@dataclass(frozen=True)
class ArrowOutput:
    """Text, times or padded lists, which stay in Arrow until a batch is made."""

    name: str
    sources: tuple[InputColumn]
    type: pa.DataType
    dtype: DType | None
    """The type of a ragged list's numbers, and None for anything else."""

    @property
    def row_bytes(self) -> float:
        # Joining a window's chunks holds them twice for a moment.
        return 2 * self.sources[0].stored_bytes + 16


BatchOutput = DenseOutput | ArrowOutput


def name_outputs(columns: Columns) -> dict[str, str | list[str]]:
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        columns = [columns]
    pairs = columns.items() if isinstance(columns, Mapping) else ((name, name) for name in columns)
    named: dict[str, str | list[str]] = {}
    for output, names in pairs:
        listed = list(names) if isinstance(names, Iterable) else []
        if not isinstance(output, str) or not (listed or isinstance(names, str)):
            raise TileAssetsError(
                f"columns has {names!r} for the output {output!r}. Pass a list of column names, "
                'or a mapping such as {"x": ["a", "b"], "y": "label"}.'
            )
        if isinstance(names, set | frozenset):
            raise TileAssetsError(
                f"The columns of {output!r} are a set, whose order differs from run to run. "
                "Pass a list."
            )
        named[output] = names if isinstance(names, str) else listed
    if not named:
        raise TileAssetsError("columns is empty. Name a column, or pass None for all of them.")
    return named


def check_outputs(argument: str, given: Iterable[str], outputs: Collection[str]) -> None:
    for name in given:
        if name not in outputs:
            raise TileAssetsError(
                f"{argument} names {name!r}, which is not an output.{suggest(str(name), outputs)} "
                f"The outputs are {format_list(outputs)}."
            )


def describe_outputs(
    catalog: Catalog,
    columns: Mapping[str, str | list[str]],
    dtype: Any,
    pad: bool | Collection[str],
) -> list[BatchOutput]:
    if isinstance(dtype, Mapping):
        check_outputs("dtype", dtype, columns)
    padded = () if isinstance(pad, bool) else as_tuple(pad)
    check_outputs("pad", padded, columns)
    outputs: list[BatchOutput] = []
    for output, names in columns.items():
        chosen = chosen_dtype(dtype, output)
        if isinstance(names, str):
            *nesting, leaf = lists.levels(arrow_type := common_type(catalog, names))
            asked = isinstance(dtype, Mapping) and chosen is not None
            if nesting and (pad is True or output in padded):
                numbers = _dtype({names: leaf}, chosen) if asked or _is_number(leaf) else None
                if (
                    chosen is not None
                    and dtype_of(leaf) is not None
                    and len(catalog.types(names)) > 1
                ):
                    # The files' types are then promoted to one that keeps the requested precision.
                    meeting = pa.float64() if chosen.kind == "f" else pa.from_numpy_dtype(chosen)
                    arrow_type = lists.ragged_type(len(nesting), meeting)
                source = replace(
                    _loose(catalog, names), may_round=chosen is None and numbers is not None
                )
                outputs.append(ArrowOutput(output, (source,), arrow_type, numbers))
                continue
            if not (nesting or asked or _is_number(leaf)):
                outputs.append(ArrowOutput(output, (_loose(catalog, names),), arrow_type, None))
                continue
        outputs.append(_dense(catalog, output, names, chosen))
    return outputs


def chosen_dtype(dtype: Any, output: str) -> DType | None:
    chosen = dtype.get(output) if isinstance(dtype, Mapping) else dtype
    return None if chosen is None else parse_dtype(chosen)


def common_type(catalog: Catalog, name: str) -> pa.DataType:
    """Return the one type that can hold a column's values from every file."""
    types = catalog.types(name)
    known = [lists.levels(each) for each in types if not pa.types.is_null(each)] or [[pa.null()]]
    depths = {len(levels) - 1 for levels in known}
    leaves = {_large(levels[-1]) for levels in known} - {pa.null()} or {pa.float32()}
    dtypes = [dtype for leaf in leaves if (dtype := dtype_of(leaf)) is not None]
    if len(leaves) > 1 and len(dtypes) == len(leaves):
        shared = np.result_type(*dtypes) if np.float64 in dtypes else shared_dtype(dtypes)
        leaves = {pa.from_numpy_dtype(shared)}
    if len(depths) > 1 or len(leaves) > 1:
        found = format_list(f"{each} in {path}" for each, path in types.items())
        raise TileAssetsError(
            f"Column {name!r} has incompatible types: {found}. "
            "Write it with one type, or leave it out."
        )
    return lists.ragged_type(depths.pop(), leaves.pop())


def _large(leaf: pa.DataType) -> pa.DataType:
    if leaf in (pa.string(), pa.string_view()):
        return pa.large_string()
    return pa.large_binary() if leaf in (pa.binary(), pa.binary_view()) else leaf


def _is_number(leaf: pa.DataType) -> bool:
    return dtype_of(leaf) is not None or bool(pa.types.is_decimal(leaf))


def _dtype(leaves: Mapping[str, pa.DataType], chosen: DType | None) -> DType:
    for name, leaf in leaves.items():
        if not _is_number(leaf):
            raise TileAssetsError(
                f"Column {name!r} holds {str(leaf).removeprefix('large_')}, where numbers are "
                "needed. Leave it out, or make it an output of its own with no dtype, and with "
                "pad=True if it is a list."
            )
    if chosen is not None:
        return chosen
    dtypes = map(dtype_of, leaves.values())
    return shared_dtype(FLOAT32 if dtype is None else dtype for dtype in dtypes)


def _dense(
    catalog: Catalog, output: str, names: str | list[str], chosen: DType | None
) -> DenseOutput:
    listed = [names] if isinstance(names, str) else names
    types = {name: common_type(catalog, name) for name in listed}
    dtype = _dtype({name: lists.leaf_type(each) for name, each in types.items()}, chosen)
    sources = []
    for name in listed:
        shape = _probe_shape(catalog, name, types[name]) if lists.is_list(types[name]) else ()
        stored = map(lists.leaf_type, catalog.types(name))
        may_round = chosen is None and dtype.kind == "f" and name not in catalog.features
        may_round &= not all(map(pa.types.is_floating, stored))
        sources.append(InputColumn(name, shape, 8 * math.prod(shape), may_round))
    if not isinstance(names, str):
        return DenseOutput(
            output, tuple(sources), (sum(source.width for source in sources),), dtype
        )
    return DenseOutput(output, tuple(sources), sources[0].shape, dtype)


def _probe_rows(catalog: Catalog, name: str) -> int:
    return int(min(1024, _PROBE_BYTES / (catalog.stored_bytes(name) + 1) + 2))


def _loose(catalog: Catalog, name: str) -> InputColumn:
    size = catalog.stored_bytes(name)
    with closing(catalog.chunks(name, min(16, _probe_rows(catalog, name)))) as chunks:
        if (first := next(chunks, None)) is not None:
            size = max(size, lists.plain(first).nbytes / len(first))
    return InputColumn(name, (), size)


def _probe_shape(catalog: Catalog, name: str, arrow_type: pa.DataType) -> tuple[int, ...]:
    """Return the shape of the first rows. If they already differ, every rank fails at once."""
    with closing(catalog.chunks(name, _probe_rows(catalog, name))) as chunks:
        for chunk in chunks:
            if (shape := lists.first_shape(chunk)) is None:
                continue
            if dtype_of(lists.leaf_type(chunk.type)) is not None:
                lists.store_regular(chunk, shape, np.empty(len(chunk) * math.prod(shape)), name)
            return shape
    return (0,) * (len(lists.levels(arrow_type)) - 1)

"""One file's configs in the array cache.

A record has `codes`: for each config, the row in `choices` of each configurable node, or of each of
a tile's three lists of bounds. `choices` is in turn codes into the file's distinct `values`.

A layout file with very many distinct layouts has a plain record, without `choices`. Its `codes` are
then the layouts' own bytes.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.parquet.arrow_io import factorize
from tile_assets._src.read.array_cache import Streamed
from tile_assets._src.schema.choices import SLOTS, Choices, Codes
from tile_assets._src.utils.numbers import Arrays

_MOST_DISTINCT = 4096
"""Every batch scales all of a file's distinct layouts, so there must not be many more."""
BYTE_VALUES = np.arange(256).astype(np.int8).astype(np.float32)


def coded_rows(rows: NDArray[Any], width: int) -> Arrays:
    """Encode configs that fit in memory. Each is a row of choices that have `width` values."""
    numbers, choices = factorize(rows.reshape(-1, width))
    codes = _narrow(numbers, len(choices)).reshape(len(rows), rows.shape[1] // width)
    return _choices_record(choices) | {"codes": codes}


def coded_layouts(choices: Choices, batches: Iterable[Codes], configs: int) -> dict[str, Any]:
    """Encode a layout file batch by batch, so that its codes are never all in memory."""
    nodes = len(choices.counts)
    numbers, distinct = factorize(choices.values if choices.is_held else choices.values[:0])
    if not choices.is_held or len(distinct) > _MOST_DISTINCT:
        layouts = (choices.layouts(codes).view(np.uint8) for codes in batches)
        codes = Streamed(np.dtype(np.uint8), (configs, nodes * SLOTS), layouts)
        return {"values": BYTE_VALUES, "choices": np.zeros((0, 0), np.uint8), "codes": codes}
    numbers = _narrow(numbers, len(distinct))
    recoded = (numbers.take(codes + choices.starts) for codes in batches)
    return _choices_record(distinct) | {"codes": Streamed(numbers.dtype, (configs, nodes), recoded)}


def is_plain(record: Mapping[str, NDArray[Any]]) -> bool:
    return not record["choices"].shape[1]


def as_coded(record: Arrays) -> Arrays:
    """Return a record that has `choices`. For a plain one, each config and node has its own."""
    if not is_plain(record):
        return record
    configs, width = record["codes"].shape
    codes = np.arange(configs * width // SLOTS).reshape(configs, width // SLOTS)
    return record | {"choices": record["codes"].reshape(-1, SLOTS), "codes": codes}


def _choices_record(choices: NDArray[Any]) -> Arrays:
    numbers, values = factorize(choices.reshape(-1, 1))
    numbers = _narrow(numbers, len(values)).reshape(choices.shape)
    return {"values": values.ravel().astype(np.float32), "choices": numbers}


def _narrow(numbers: NDArray[Any], count: int) -> NDArray[Any]:
    return numbers.astype(np.min_scalar_type(max(count - 1, 0)))

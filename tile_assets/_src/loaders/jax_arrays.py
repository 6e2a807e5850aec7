"""A batch of graphs as the arrays that `jax.jit` takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tile_assets._src.errors import TileAssetsError, import_extra

_NEED_64_BITS = ("config_runtime", "label")


def to_jax(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a batch of `GraphBatches` to JAX arrays, without changing any value.

    `file_id` and `collection` are text, and are left out. So are `config_runtime` and `label`,
    unless `jax_enable_x64` is set, since 32 bits would wrap runtimes and tie labels. Train on
    `label_rank`.
    """
    jax = import_extra("jax", "jax")
    if not isinstance(batch, Mapping) or "n_node" not in batch:
        raise TileAssetsError("to_jax takes one batch of GraphBatches. Call it on each in turn.")
    arrays = {}
    for name, given in batch.items():
        values = np.asarray(given)
        if values.dtype.kind not in "biuf":
            continue
        converted = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
        is_narrowed = converted.dtype != values.dtype
        if is_narrowed and name in _NEED_64_BITS:
            continue
        if is_narrowed and not np.array_equal(converted, values, equal_nan=True):
            raise TileAssetsError(
                f"{name} has values that {converted.dtype} cannot hold. Cast it yourself, or set "
                "jax_enable_x64."
            )
        arrays[name] = jax.numpy.asarray(converted)
    return arrays

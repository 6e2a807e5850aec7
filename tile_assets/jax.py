"""Batches for JAX. It needs the `jax` extra."""

from tile_assets._src.loaders.jax_arrays import to_jax

__all__ = ["to_jax"]

"""TpuGraphs as Parquet tables: read them with `scan`, and train on them with `Batches`."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from tile_assets._errors import TileAssetsError
from tile_assets._version import __version__

if _TYPE_CHECKING:
    from tile_assets._loading.batches import Batches
    from tile_assets._reading.arrays import load_arrays
    from tile_assets._reading.frames import scan
    from tile_assets._reading.graphs import load_graph

__all__ = ["Batches", "TileAssetsError", "__version__", "load_arrays", "load_graph", "scan"]

# Loaded on first use, so that importing the package costs next to nothing.
_HOMES = {
    "Batches": "_loading.batches",
    "load_arrays": "_reading.arrays",
    "load_graph": "_reading.graphs",
    "scan": "_reading.frames",
}
_SUBMODULES = ("spark", "tfrecord", "torch", "transforms")


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__]

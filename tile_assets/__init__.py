"""TpuGraphs as Parquet tables, ready for training.

    Project       builds the tables from npz files, and has their status and snapshots
    feature       makes a function of yours a table, whose columns reach `training`
    scan          a table as a lazy Polars frame
    Batches       NumPy batches of a table, or of any Parquet data, in bounded memory
    load_arrays   one file's npz arrays
    load_graph    one file's NetworkX graph

Every mistake that you can fix raises `TileAssetsError`. The modules `definitions`, `spark`,
`tfrecord`, `torch` and `transforms` are public too. Names with a leading underscore are not.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from tile_assets._errors import TileAssetsError
from tile_assets._version import __version__

if _TYPE_CHECKING:
    from tile_assets._batches.batches import Batches
    from tile_assets._project import Project
    from tile_assets._query.arrays import load_arrays
    from tile_assets._query.frames import scan
    from tile_assets._query.graphs import load_graph
    from tile_assets._tables.user_features import feature

__all__ = [
    "Batches",
    "Project",
    "TileAssetsError",
    "__version__",
    "feature",
    "load_arrays",
    "load_graph",
    "scan",
]

# Loaded on first use, so that importing the package costs next to nothing.
_HOMES = {
    "Batches": "_batches.batches",
    "Project": "_project",
    "feature": "_tables.user_features",
    "load_arrays": "_query.arrays",
    "load_graph": "_query.graphs",
    "scan": "_query.frames",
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

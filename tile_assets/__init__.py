"""TpuGraphs as Parquet tables, ready for training.

    Project           builds the tables from npz files, and has their status and snapshots
    feature           makes a function of yours a table, whose columns reach batches
    curation          makes a function of yours decide which configs are learned from and scored
    model             makes a function of yours a model, with an asset and stored predictions
    scan              a table as a lazy Polars frame
    feature_names     the columns of a table that a model may take
    Batches           NumPy batches of a table, or of any Parquet data, in bounded memory
    GraphBatches      NumPy batches of whole graphs and their configs, for a graph neural network
    to_batch          the same arrays for programs in memory, without a build
    to_predictions    a model's outputs on those, as a frame of predictions
    load_arrays       one file's npz arrays
    load_graph        one file's NetworkX graph
    folds             cross-validation by program
    score             how well predictions rank
    compare           whether one model is really better than another
    ensemble          several models' predictions as one
    write_submission  predictions as a file for Kaggle

Every mistake that you can fix raises `TileAssetsError`. The modules `baseline`, `dagster`,
`definitions`, `features`, `hlo`, `jax`, `spark`, `tfrecord`, `torch` and `transforms` are public
too. Names with a leading underscore are not.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.version import __version__

if _TYPE_CHECKING:
    from tile_assets._src.evaluation.folds import folds
    from tile_assets._src.evaluation.scores import score
    from tile_assets._src.evaluation.submission import write_submission
    from tile_assets._src.loaders.graphs.graph_batches import GraphBatches
    from tile_assets._src.loaders.graphs.module_batch import to_batch
    from tile_assets._src.loaders.graphs.outputs_frame import to_predictions
    from tile_assets._src.loaders.rows.batches import Batches
    from tile_assets._src.project import Project
    from tile_assets._src.read.arrays import load_arrays
    from tile_assets._src.read.graphs import load_graph
    from tile_assets._src.read.scan import feature_names, scan
    from tile_assets._src.tables.curation import curation
    from tile_assets._src.tables.user_features import feature
    from tile_assets._src.tables.user_models import model

__all__ = [
    "Batches",
    "GraphBatches",
    "Project",
    "TileAssetsError",
    "__version__",
    "compare",
    "curation",
    "ensemble",
    "feature",
    "feature_names",
    "folds",
    "load_arrays",
    "load_graph",
    "model",
    "scan",
    "score",
    "to_batch",
    "to_predictions",
    "write_submission",
]

# Loaded on first use, so that importing the package costs next to nothing.
_HOMES = {
    "Batches": "loaders.rows.batches",
    "GraphBatches": "loaders.graphs.graph_batches",
    "Project": "project",
    "compare": "evaluation.comparison",
    "curation": "tables.curation",
    "ensemble": "evaluation.ensemble",
    "model": "tables.user_models",
    "feature": "tables.user_features",
    "feature_names": "read.scan",
    "folds": "evaluation.folds",
    "load_arrays": "read.arrays",
    "load_graph": "read.graphs",
    "scan": "read.scan",
    "score": "evaluation.scores",
    "to_batch": "loaders.graphs.module_batch",
    "to_predictions": "loaders.graphs.outputs_frame",
    "write_submission": "evaluation.submission",
}
_SUBMODULES = (
    "baseline",
    "dagster",
    "features",
    "hlo",
    "jax",
    "spark",
    "tfrecord",
    "torch",
    "transforms",
)


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(_import_module(f"{__name__}._src.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__]

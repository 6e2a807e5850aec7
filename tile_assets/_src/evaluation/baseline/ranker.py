"""Fitting a LightGBM ranker to the rows of `training` of some files, and to nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError, format_list, import_extra, suggest
from tile_assets._src.evaluation.baseline.feature_rows import (
    computed_versions,
    labelled_rows,
    matrix,
)
from tile_assets._src.evaluation.baseline.train_config import (
    MAX_RELEVANCE,
    TrainConfig,
    explain_lightgbm_errors,
)
from tile_assets._src.evaluation.folds import Fold, group_k_fold, programs_of
from tile_assets._src.evaluation.metrics import HIGHER_IS_BETTER, graph_scores
from tile_assets._src.kinds import kind_of
from tile_assets._src.read.selection import StoredShard, select
from tile_assets._src.read.training_stats import training_stats
from tile_assets._src.schema.runs import runs
from tile_assets._src.snapshots.lineage import Lineage, require_one_version
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.costs import COSTS
from tile_assets._src.utils.arguments import as_tuple
from tile_assets._src.utils.numbers import Floats

_LARGEST_GROUP = 10_000  # LightGBM's limit.
_HELD_OUT = 5
"""Early stopping takes one part in this many."""


@dataclass
class _LabelledRows:
    matrices: list[NDArray[np.float32]] = field(default_factory=list)
    relevance_labels: list[NDArray[Any]] = field(default_factory=list)
    weights: list[NDArray[Any]] = field(default_factory=list)
    """Empty without a curation."""
    labels: list[Floats] = field(default_factory=list)
    """One array for each graph."""

    def dataset(self, **options: Any) -> Any:
        counts = map(len, self.labels)
        groups = [min(_LARGEST_GROUP, n - at) for n in counts for at in range(0, n, _LARGEST_GROUP)]
        lightgbm = import_extra("lightgbm", "model")
        weights = np.concatenate(self.weights) if self.weights else None
        relevance = np.concatenate(self.relevance_labels)
        return lightgbm.Dataset(self.matrices, relevance, weight=weights, group=groups, **options)


def fit(
    snapshot: Snapshot,
    collection: str,
    config: TrainConfig,
    files: Sequence[str] | None = None,
    stop_on: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
) -> tuple[Any, Lineage]:
    """Train a booster whose lower predictions mean faster configs. Returns it with its lineage."""
    lightgbm, kind = import_extra("lightgbm", "model"), kind_of(collection)
    shards = select(snapshot, [collection], "train", files, "training")
    require_one_version(snapshot, (shard.place for shard in shards), ["training"])
    seed = snapshot.table(collection, "training", shards[0].split).settings.get("seed", 0)
    stats = training_stats(snapshot, collection, None if files is None else shards)
    costs = COSTS[kind.name].columns
    features = [
        *(n for n, row in stats.items() if not row.is_constant and n not in costs),
        *costs,
    ]
    if columns is not None:
        features = _checked_columns(columns, [*stats, *costs], collection)
    parameters = config.parameters(kind, seed, features)
    held: list[StoredShard] = []
    if config.early_stopping:
        kept, stop_on = (None, stop_on) if stop_on else _held_out(shards, seed)
        held = select(snapshot, [collection], "valid", stop_on, "training")
        require_one_version(snapshot, (shard.place for shard in (*shards, *held)), ["training"])
        shards = [replace(s, only=frozenset(kept or s.metadata()) - set(stop_on)) for s in shards]
    with explain_lightgbm_errors():
        data = _read(shards, features, seed).dataset(feature_name=features, params=parameters)
        options = (
            _stopping(_read(held, features, seed), data, kind.scores[0], config) if held else {}
        )
        booster = lightgbm.train(parameters, data, config.rounds, **options)
    read = {shard.split: ["training"] for shard in shards}
    lineage = Lineage.of(snapshot, collection, read, features)
    versions = computed_versions(collection) | lineage.versions
    return negate_leaves(booster), replace(lineage, versions=versions)


def _checked_columns(columns: object, known: Sequence[str], collection: str) -> list[str]:
    names = list(dict.fromkeys(as_tuple(columns)))
    if unknown := [str(name) for name in names if name not in known]:
        raise TileAssetsError(
            f"columns has {format_list(unknown)}, which is not a feature of {collection}."
            f"{suggest(unknown[0], known)} Choose from feature_names, and the built-in costs."
        )
    if not names:
        raise TileAssetsError("columns is empty. Name at least one, as feature_names lists them.")
    return names


def negate_leaves(booster: Any) -> Any:
    """Negate a booster's predictions. LightGBM ranks the highest first, and ours are costs."""
    for tree in booster.dump_model()["tree_info"]:
        for leaf in range(tree["num_leaves"]):
            place = tree["tree_index"], leaf
            booster.set_leaf_output(*place, -booster.get_leaf_output(*place))
    return booster


def _read(shards: Sequence[StoredShard], features: Sequence[str], seed: int) -> _LabelledRows:
    found = _LabelledRows()
    relevance_label = (
        (kind_of(shards[0].collection).relevance * MAX_RELEVANCE).round().over("file_id")
    )
    for shard in shards:
        if len(rows := labelled_rows(shard, features)):
            # Shuffled within each graph, since LambdaRank breaks ties by position.
            order = np.random.default_rng([seed % 2**32, len(found.matrices)]).random(len(rows))
            rows = rows.sort("file_id", pl.Series(order))
            found.matrices.append(matrix(rows, features))
            found.relevance_labels.append(rows.select(relevance_label).to_numpy().ravel())
            if "weight" in rows and "weight" not in features:  # It is a curation's.
                found.weights.append(rows["weight"].to_numpy())
            found.labels += np.split(rows["label"].to_numpy(), np.cumsum(runs(rows)[1])[:-1])
    if not found.matrices or (found.weights and not any(map(np.any, found.weights))):
        names = [f"{shard.split}/{name}" for shard in shards for name in shard.metadata()]
        raise TileAssetsError(
            f"{shards[0].collection} has no labels to learn from in "
            f"{format_list(names, 3) or 'the files that stop_on leaves'}. Choose files with real "
            "runtimes, which any curation keeps with a weight above 0."
        )
    return found


def _held_out(shards: Sequence[StoredShard], seed: int) -> Fold:
    if (programs := len(programs_of(shards))) < 2:
        raise TileAssetsError(
            "Early stopping holds some programs out, and there is only one to train on. Leave it "
            "out, or give baseline.train the files to stop on, as stop_on."
        )
    folds = group_k_fold(shards, min(_HELD_OUT, programs), seed % 2**32)
    return min(folds, key=lambda fold: len(fold.valid))


def _stopping(
    rows: _LabelledRows, trained_on: Any, name: str, config: TrainConfig
) -> dict[str, Any]:
    """Return the training options for early stopping, on the kind's main score."""
    ends = np.cumsum([len(labels) for labels in rows.labels])

    def eval_metric(relevance: Floats, _: object) -> tuple[str, float, bool]:
        graphs = zip(rows.labels, np.split(-relevance, ends[:-1]), strict=True)
        scores = [graph_scores([name], labels, labels, costs)[name] for labels, costs in graphs]  # type: ignore[arg-type]
        return name, float(np.mean([score or 0 for score in scores])), name in HIGHER_IS_BETTER

    stop = import_extra("lightgbm", "model").early_stopping(config.early_stopping, verbose=False)
    return {
        "valid_sets": [rows.dataset(reference=trained_on)],
        "feval": eval_metric,
        "callbacks": [stop],
    }

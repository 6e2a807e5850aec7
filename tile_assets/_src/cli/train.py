import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from tile_assets._src.cli import flags
from tile_assets._src.cli.terminal import echo, echo_note, quiet

if TYPE_CHECKING:
    from tile_assets._src.evaluation.baseline.train_config import TrainConfig
    from tile_assets._src.evaluation.stored_model import StoredModel
    from tile_assets._src.snapshots.snapshot import Snapshot


def _parameter(text: str) -> tuple[str, Any]:
    name, _, value = map(str.strip, text.partition("="))
    if not (name and value):
        raise click.BadParameter(f"{text!r} is not NAME=VALUE, such as num_leaves=63.")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


@click.command()
@flags.with_snapshot
@flags.collections
@click.option(
    "--model",
    "models",
    metavar="NAME",
    multiple=True,
    help="One of the project's models. May be repeated. [default: baseline]",
)
@click.option(
    "--param",
    "params",
    metavar="NAME=VALUE",
    type=_parameter,
    multiple=True,
    help="A LightGBM parameter. May be repeated.",
)
@click.option(
    "--rounds", type=click.IntRange(min=1), help="The maximum number of trees. [default: 200]"
)
@click.option(
    "--early-stopping",
    metavar="ROUNDS",
    type=click.IntRange(min=1),
    help="Hold out some programs, and stop after this many rounds without improvement.",
)
@click.option(
    "--folds",
    metavar="K",
    type=click.IntRange(min=2),
    help="Cross-validate by program over train and valid instead, and keep no model.",
)
@flags.verbose
def train(
    snapshot: "Snapshot",
    scope: flags.ProjectScope,
    collections: tuple[str, ...],
    models: tuple[str, ...],
    params: tuple[tuple[str, Any], ...],
    rounds: int | None,
    early_stopping: int | None,
    folds: int | None,
    verbose: bool,
) -> None:
    """Train the baseline or a model of yours, and score it on valid."""
    from tile_assets._src.errors import TileAssetsError
    from tile_assets._src.evaluation.baseline.train_config import TrainConfig
    from tile_assets._src.evaluation.project_models import (
        check_model_name,
        models_for,
        stored_model,
        trainable,
    )
    from tile_assets._src.schema.collections import TILE_XLA
    from tile_assets._src.snapshots.provenance import BASELINE

    quiet(verbose)
    models = tuple(check_model_name(scope.project, name) for name in models) or (BASELINE,)
    is_tuned = params or rounds or early_stopping
    if (is_tuned and BASELINE not in models) or (folds and models != (BASELINE,)):
        raise click.UsageError(
            "--param, --rounds, --early-stopping and --folds are for the baseline."
        )
    names = list(dict.fromkeys(collections)) or scope.collections(trainable(snapshot)) or [TILE_XLA]
    pairs = [(name, model) for name in names for model in models]
    pairs = [(n, model) for n, model in pairs if model in models_for(scope.project, n)] or pairs
    for name in dict(pairs):
        scope.require_current_tables(snapshot, name)
        snapshot.table(name, "training", "train")
        if name not in trainable(snapshot):
            raise TileAssetsError(
                f"{name} has no labels in train to learn from, or its build is unfinished. "
                "Run `tile-assets build` on files with real runtimes."
            )
    config = TrainConfig.checked(dict(params), rounds, early_stopping)
    for name, model in pairs:
        if folds:
            _cross_validate(snapshot, name, config, folds)
        else:
            _train_and_store(stored_model(scope.project, model, snapshot, name, echo_note, config))


def _cross_validate(snapshot: "Snapshot", collection: str, config: "TrainConfig", k: int) -> None:
    import polars as pl
    from tqdm import tqdm

    from tile_assets._src.evaluation.baseline import functions as baseline
    from tile_assets._src.evaluation.folds import folds
    from tile_assets._src.evaluation.scores import (
        WITHOUT_IMPLAUSIBLE,
        curated_note,
        implausible_note,
        mean_scores,
        score,
        score_table,
    )

    where: dict[str, Any] = {
        "collection": collection,
        "out": snapshot.root,
        "snapshot": snapshot.number,
    }
    scores: dict[str, pl.DataFrame] = {}
    implausible: list[str] = []
    dropped: list[int] = []
    for fold in tqdm(folds(k, **where), collection, leave=False, unit="fold", disable=None):
        model = baseline.train(files=fold.train, **vars(config), **where)
        found = score(model.predict(files=fold.valid), files=fold.valid, **where)
        scores[f"fold {len(scores) + 1}"] = found.by_graph
        implausible += found.implausible.get(collection, ())
        dropped += found.curated.values()
    scores["all"] = pl.concat(scores.values())
    if implausible:
        scores[WITHOUT_IMPLAUSIBLE] = scores["all"].remove(pl.col("file_id").is_in(implausible))
    title = f"{collection}{' (synthetic)' * snapshot.is_synthetic}"
    echo(score_table(title, {name: mean_scores(rows) for name, rows in scores.items()}) + "\n")
    if implausible:
        echo(implausible_note(implausible) + "\n")
    if dropped:
        echo(curated_note(collection, sum(dropped)) + "\n")


def _train_and_store(model: "StoredModel") -> None:
    from tile_assets._src.evaluation.baseline.stored_baseline import StoredBaseline
    from tile_assets._src.evaluation.scores import (
        WITHOUT_IMPLAUSIBLE,
        implausible_note,
        score_table,
    )

    snapshot, collection = model.snapshot, model.collection
    kept = []
    if isinstance(model, StoredBaseline):
        kept.append(f"The model of snapshot {snapshot.number} is {model.ranker()}")
    paths = {split: model.predictions(split) for split in model.splits}
    kept += [f"Its predictions for {split} are {path}" for split, path in paths.items()]
    if ours := model.scores():
        scores = {model.title: ours} | model.simple_scores()
        place = f"{collection} valid{' (synthetic)' * snapshot.is_synthetic}"
        echo(score_table(place, {name: each.overall for name, each in scores.items()}))
        if implausible := ours.implausible.get(collection):
            echo(f"\n{implausible_note(implausible)}\n")
            rows = {name: each.without_implausible for name, each in scores.items()}
            echo(score_table(WITHOUT_IMPLAUSIBLE, rows))
        for note in ours._notes:
            echo(f"\n{note}")
    else:
        echo(f"{collection} has no labels in valid to score against.")
    if not snapshot.storage.is_writable():
        kept = ["Models and predictions cannot be kept in a read-only output."]
    echo("\n".join(kept) + "\n")

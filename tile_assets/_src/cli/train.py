import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from tile_assets._src.cli import flags
from tile_assets._src.cli.terminal import echo, echo_note, quiet

if TYPE_CHECKING:
    from tile_assets._src.evaluation.baseline.train_config import TrainConfig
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
    "--param",
    "params",
    metavar="NAME=VALUE",
    type=_parameter,
    multiple=True,
    help="A LightGBM parameter. May be repeated.",
)
@click.option("--rounds", type=click.IntRange(min=1), help="The most trees. [default: 200]")
@click.option(
    "--early-stopping",
    metavar="ROUNDS",
    type=click.IntRange(min=1),
    help="Hold some programs out, and stop when they have ranked no better for this long.",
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
    collections: tuple[str, ...],
    params: tuple[tuple[str, Any], ...],
    rounds: int | None,
    early_stopping: int | None,
    folds: int | None,
    verbose: bool,
) -> None:
    """Train a baseline ranker, and score it on valid."""
    from tile_assets._src.errors import TileAssetsError
    from tile_assets._src.evaluation.baseline.model_store import trainable
    from tile_assets._src.evaluation.baseline.train_config import TrainConfig
    from tile_assets._src.schema.collections import TILE_XLA

    quiet(verbose)
    names = list(dict.fromkeys(collections)) or flags.in_project(trainable(snapshot)) or [TILE_XLA]
    for name in names:
        snapshot.table(name, "training", "train")
        if name not in trainable(snapshot):
            raise TileAssetsError(
                f"{name} has no labels in train to learn from, or its build is unfinished. "
                "Run `tile-assets build` on files with real runtimes."
            )
    config = TrainConfig.checked(dict(params), rounds, early_stopping)
    for name in names:
        if folds:
            _cross_validate(snapshot, name, config, folds)
        else:
            _train_and_store(snapshot, name, config)


def _cross_validate(snapshot: "Snapshot", collection: str, config: "TrainConfig", k: int) -> None:
    import polars as pl
    from tqdm import tqdm

    from tile_assets._src.evaluation.baseline import functions as baseline
    from tile_assets._src.evaluation.folds import folds
    from tile_assets._src.evaluation.scores import (
        WITHOUT_IMPLAUSIBLE,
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
    for fold in tqdm(folds(k, **where), collection, leave=False, unit="fold", disable=None):
        model = baseline.train(files=fold.train, **vars(config), **where)
        found = score(model.predict(files=fold.valid), files=fold.valid, **where)
        scores[f"fold {len(scores) + 1}"] = found.by_graph
        implausible += found.implausible.get(collection, ())
    scores["all"] = pl.concat(scores.values())
    if implausible:
        scores[WITHOUT_IMPLAUSIBLE] = scores["all"].remove(pl.col("file_id").is_in(implausible))
    title = f"{collection}{' (synthetic)' * snapshot.is_synthetic}"
    echo(score_table(title, {name: mean_scores(rows) for name, rows in scores.items()}) + "\n")
    if implausible:
        echo(implausible_note(implausible) + "\n")


def _train_and_store(snapshot: "Snapshot", collection: str, config: "TrainConfig") -> None:
    from tile_assets._src.evaluation.baseline.model_store import ModelStore
    from tile_assets._src.evaluation.scores import (
        WITHOUT_IMPLAUSIBLE,
        implausible_note,
        score_table,
    )

    models = ModelStore(snapshot, collection, echo_note, config)
    models.model()
    for split in models.splits:
        models.predictions(split)
    if scores := models.scores():
        title = f"{collection} valid{' (synthetic)' * snapshot.is_synthetic}"
        echo(score_table(title, {name: each.overall for name, each in scores.items()}))
        if implausible := scores["LightGBM"].implausible.get(collection):
            echo(f"\n{implausible_note(implausible)}\n")
            rows = {name: each.without_implausible for name, each in scores.items()}
            echo(score_table(WITHOUT_IMPLAUSIBLE, rows))
    else:
        echo(f"{collection} has no labels in valid to score against.")
    if snapshot.storage.is_writable():
        echo(f"The model of snapshot {snapshot.number} is {models.ranker()}\n")
    else:
        echo("Models and predictions cannot be kept in a read-only output.\n")

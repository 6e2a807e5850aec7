from pathlib import PurePath
from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags

if TYPE_CHECKING:
    from tile_assets._src.snapshots.snapshot import Snapshot
    from tile_assets._src.storage.uri import StoragePath


@click.command()
@click.argument("predictions", nargs=-1)
@click.option(
    "--model",
    "models",
    metavar="NAME",
    multiple=True,
    help="Also compare `baseline` or one of the project's models, on valid. Repeatable. "
    "If several collections have labels, it needs --collection.",
)
@flags.with_snapshot
@flags.scored_configs
@click.option(
    "--metric", metavar="NAME", help="The score. [default: top_1_slowdown or kendall_tau]"
)
@click.option("--to", metavar="FILE", help="Also write an HTML page, with plots.")
@flags.as_json
def compare(
    predictions: tuple[str, ...],
    models: tuple[str, ...],
    snapshot: "Snapshot",
    scope: flags.ProjectScope,
    splits: tuple[str, ...],
    collection: str | None,
    configs: str | None,
    metric: str | None,
    to: str | None,
    as_json: bool,
) -> None:
    """Compare models, with 95% intervals.

    Each of PREDICTIONS is a file that `score` takes, and is shown under its file name. The
    reference is the first --model, or else the first file.
    """
    from tile_assets._src.cli.terminal import echo, echo_json, echo_note
    from tile_assets._src.evaluation import comparison
    from tile_assets._src.storage.uri import resolve_uri

    if not (predictions or models):
        raise click.UsageError("Give files of predictions, or --model.")
    if models and set(splits) != {"valid"}:
        raise click.UsageError("--model is scored on valid alone. Leave out --split.")
    paths = [resolve_uri(each).resolve() for each in predictions]
    if len(set(paths)) < len(paths):
        raise click.UsageError("A file is named twice. Give each model's predictions once.")
    if to and resolve_uri(to).resolve() in paths:
        raise click.UsageError(f"{to} holds predictions. Give --to another file.")
    stems = [PurePath(each).stem for each in predictions]
    names = stems if len(set(stems) - set(models)) == len(stems) else predictions
    if shared := set(names) & set(models):
        raise click.UsageError(f"{min(shared)} names both a model and a file. Rename the file.")
    stored = {}
    if models:
        collection = collection or _only_collection(scope, snapshot)
        stored = {name: _valid_predictions(scope, name, snapshot, collection) for name in models}
    found = comparison.compare(
        {**stored, **dict(zip(names, predictions, strict=True))},
        splits,
        collection,
        snapshot.root,
        configs=configs,
        metric=metric,
        snapshot=snapshot.number or None,
    )
    if as_json:
        about = {name: getattr(found, name) for name in ("metric", "programs", "snapshot", "notes")}
        echo_json(about | {"models": found.table.to_dicts()})
    else:
        echo(found)
    if to:
        found.save(to)
        echo_note(f"Wrote {to}.")


def _only_collection(scope: flags.ProjectScope, snapshot: "Snapshot") -> str:
    from tile_assets._src.evaluation.project_models import trainable

    found = scope.collections(trainable(snapshot))
    if not found:
        raise click.UsageError(
            f"--model found no collection with labels in {snapshot.root}. Run `tile-assets build`, "
            "or choose other tables with --out or --collection."
        )
    if len(found) > 1:
        raise click.UsageError(f"--model needs one --collection. Choose from {', '.join(found)}.")
    return found[0]


def _valid_predictions(
    scope: flags.ProjectScope, name: str, snapshot: "Snapshot", collection: str
) -> "StoragePath":
    """Return a model's stored predictions, after training it if they are not up to date."""
    from tile_assets._src.cli.terminal import echo_note
    from tile_assets._src.evaluation.project_models import stored_model

    model = stored_model(scope.project, name, snapshot, collection, echo_note)
    if "valid" not in model.splits:
        raise snapshot.not_built(collection, "config", "valid")
    scope.require_current_tables(snapshot, collection)
    return model.predictions("valid")

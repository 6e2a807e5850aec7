from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags
from tile_assets._src.cli.terminal import echo_note

if TYPE_CHECKING:
    from tile_assets._src.snapshots.snapshot import Snapshot


@click.command()
@click.option("--to", metavar="FILE", required=True, help="The CSV file to write.")
@click.option(
    "--predictions",
    metavar="FILE...",
    multiple=True,
    help="Any model's predictions for test, as `score` takes them. [default: those of --model]",
)
@click.argument("more", metavar="", nargs=-1)  # Click has no option with any number of values.
@click.option(
    "--collection",
    type=flags.COLLECTION,
    help="The collection of --predictions. [default: detected]",
)
@click.option("--model", metavar="NAME", help="One of the project's models. [default: baseline]")
@flags.with_snapshot
@flags.verbose
def submit(
    to: str,
    predictions: tuple[str, ...],
    more: tuple[str, ...],
    collection: str | None,
    model: str | None,
    snapshot: "Snapshot",
    scope: flags.ProjectScope,
    verbose: bool,
) -> None:
    """Write a Kaggle submission, from your predictions or a model's."""
    from tile_assets._src.cli.terminal import echo, quiet
    from tile_assets._src.errors import TileAssetsError
    from tile_assets._src.evaluation.project_models import models_to_submit
    from tile_assets._src.evaluation.submission import write_submission
    from tile_assets._src.snapshots.provenance import BASELINE
    from tile_assets._src.storage.uri import resolve_uri

    quiet(verbose)
    if (more or collection) and not predictions:
        raise click.UsageError("Files and --collection go with --predictions. Add that.")
    if model and predictions:
        raise click.UsageError("Give either --model or --predictions.")
    if (path := resolve_uri(to)).is_dir():
        raise TileAssetsError(f"{path} is a folder. Give --to a file, such as submission.csv.")
    if predictions:
        files, number = [*predictions, *more], snapshot.number or None
        echo(write_submission(files, path, collection, snapshot.root, snapshot=number))
        return
    models = models_to_submit(scope.project, model or BASELINE, snapshot, echo_note)
    for each in models:
        scope.require_current_tables(snapshot, each.collection)
    tables = [{split: each.predictions(split) for split in each.splits}["test"] for each in models]
    echo(write_submission(tables, path, out=snapshot.root, snapshot=snapshot.number))

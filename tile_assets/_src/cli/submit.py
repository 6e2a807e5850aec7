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
    help="Any model's predictions for test, as `score` takes them. [default: the baseline's]",
)
@click.argument("more", metavar="", nargs=-1)  # Click has no option with any number of values.
@click.option(
    "--collection", type=flags.COLLECTION, help="That of --predictions. [default: what the ids say]"
)
@flags.with_snapshot
@flags.verbose
def submit(
    to: str,
    predictions: tuple[str, ...],
    more: tuple[str, ...],
    collection: str | None,
    snapshot: "Snapshot",
    verbose: bool,
) -> None:
    """Write a Kaggle submission, from your predictions or the baseline's."""
    from tile_assets._src.cli.terminal import echo, quiet
    from tile_assets._src.errors import TileAssetsError
    from tile_assets._src.evaluation.baseline.model_store import ModelStore, submittable
    from tile_assets._src.evaluation.submission import write_submission
    from tile_assets._src.storage.uri import resolve_uri

    quiet(verbose)
    if (more or collection) and not predictions:
        raise click.UsageError("Files and --collection go with --predictions. Add that.")
    if (path := resolve_uri(to)).is_dir():
        raise TileAssetsError(f"{path} is a folder. Give --to a file, such as submission.csv.")
    if predictions:
        files, number = [*predictions, *more], snapshot.number or None
        echo(write_submission(files, path, collection, snapshot.root, snapshot=number))
        return
    tables = []
    for name in submittable(snapshot, flags.in_project(snapshot.collections)):
        models = ModelStore(snapshot, name, echo_note)
        by_split = {split: models.predictions(split) for split in models.splits}
        tables.append(by_split["test"])
    echo(write_submission(tables, path, out=snapshot.root, snapshot=snapshot.number))

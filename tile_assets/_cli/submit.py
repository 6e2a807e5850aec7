from typing import TYPE_CHECKING

import click

from tile_assets._cli import flags

if TYPE_CHECKING:
    from tile_assets._store.snapshot import Snapshot


@click.command()
@click.option("--to", metavar="FILE", required=True, help="The CSV file to write.")
@flags.with_snapshot
@flags.verbose
def submit(to: str, snapshot: "Snapshot", verbose: bool) -> None:
    """Write a Kaggle submission, training first if need be."""
    from tile_assets._baseline.submission import submittable
    from tile_assets._cli.terminal import hush
    from tile_assets._errors import TileAssetsError, import_extra
    from tile_assets._files import absolute

    hush(verbose)
    path = absolute(to)
    if path.is_dir():
        raise TileAssetsError(f"{path} is a folder. Give --to a file, such as submission.csv.")
    names = submittable(snapshot)
    import_extra("lightgbm", "model")
    from tile_assets._dagster.launch import run_models

    run_models(snapshot, names, str(path), verbose)

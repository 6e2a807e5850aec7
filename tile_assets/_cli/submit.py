import click

from tile_assets._cli import options


@click.command()
@click.option("--to", metavar="FILE", required=True, help="The CSV file to write.")
@options.out
@options.verbose
def submit(to: str, out: str | None, verbose: bool) -> None:
    """Write a Kaggle submission, training first if need be."""
    from tile_assets._cli.terminal import hush
    from tile_assets._errors import TileAssetsError, import_extra
    from tile_assets._model.submission import submittable
    from tile_assets._sources.discovery import absolute
    from tile_assets._store.output import Output

    hush(verbose)
    output, path = Output.at(out), absolute(to)
    if path.is_dir():
        raise TileAssetsError(f"{path} is a folder. Give --to a file, such as submission.csv.")
    names = submittable(output)
    import_extra("lightgbm", "model")
    from tile_assets._cli.modelling import run_model_assets

    run_model_assets(output, names, str(path), verbose)

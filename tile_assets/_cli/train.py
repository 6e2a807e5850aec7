import click

from tile_assets._cli import options


@click.command()
@options.out
@options.collections
@options.verbose
def train(out: str | None, collections: tuple[str, ...], verbose: bool) -> None:
    """Train a baseline ranker, and score it on valid."""
    from tile_assets._cli.terminal import hush, say, say_scores
    from tile_assets._errors import TileAssetsError, import_extra
    from tile_assets._model.workbench import Workbench, trainable
    from tile_assets._schema.collections import COLLECTIONS, TILE
    from tile_assets._store.output import Output

    hush(verbose)
    output = Output.at(out)
    names = list(dict.fromkeys(collections)) or trainable(output) or [TILE.name]
    for name in names:
        output.table_files(name, "training", "train")
        if name not in trainable(output):
            raise TileAssetsError(
                f"{name} has no labels in train to learn from, or its build is unfinished. "
                "Run `tile-assets build` on files with real runtimes."
            )
    import_extra("lightgbm", "model")
    from tile_assets._cli.modelling import run_model_assets

    run_model_assets(output, names, None, verbose)
    for name in names:
        if scores := Workbench(output, COLLECTIONS[name]).scores():
            title = f"{name} valid{' (synthetic)' * output.is_synthetic}"
            say_scores(title, {ranking: found["overall"] for ranking, found in scores.items()})
        else:
            say(f"{name} has no labels in valid to score against.\n")
    say(f"Models and predictions are in {output.models}.")

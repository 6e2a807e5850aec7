import shlex

import click


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="The seed.")
def sample(folder: str, seed: int) -> None:
    """Write a small synthetic dataset."""
    from tile_assets._src.sources.synthetic import write_sample
    from tile_assets._src.storage.uri import resolve_local
    from tile_assets._src.utils.sizes import format_size

    paths = write_sample(resolve_local(folder), seed)
    size = format_size(sum(path.stat().st_size for path in paths))
    click.echo(f"Wrote {len(paths)} synthetic npz files ({size}) to {folder}.")
    click.echo(f"Next: tile-assets build --source {shlex.quote(folder)}")

"""`tile-assets download`."""

import shlex
from contextlib import closing
from pathlib import Path

import click

from tile_assets._src.cli import flags
from tile_assets._src.errors import plural
from tile_assets._src.schema.collections import OFFICIAL, SPLITS, TILE_XLA, Collection
from tile_assets._src.sources.download.archives import BASE_URL, CREDIT, Archive
from tile_assets._src.utils.sizes import format_size


@click.command()
@click.option(
    "--collection",
    "collections",
    type=click.Choice([*OFFICIAL, "all"]),
    multiple=True,
    default=[TILE_XLA],
    show_default=True,
    help="The collection. May be repeated. All together are about 6 GB.",
)
@flags.splits
@click.option(
    "--to",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    default="data/raw",
    show_default=True,
    help="Where the npz files go.",
)
@click.option(
    "--base-url",
    metavar="URL",
    default=BASE_URL,
    help="The folder that holds the archives. [default: the official one]",
)
@click.option(
    "--retries",
    type=click.IntRange(min=0),
    default=5,
    show_default=True,
    help="How often to retry when an attempt brings no new bytes.",
)
@click.option(
    "--accept-sha256",
    "accepted",
    metavar="HEX",
    multiple=True,
    help="Accept an official archive that has this checksum instead of the expected one.",
)
def download(
    collections: tuple[str, ...],
    splits: tuple[str, ...],
    to: Path,
    base_url: str,
    retries: int,
    accepted: tuple[str, ...],
) -> None:
    """Fetch the TpuGraphs dataset.

    An interrupted download resumes, and files that are already there are not fetched again.
    """
    from tile_assets._src.migrations.downloads import add_checksums
    from tile_assets._src.sources.download.fetch import fetch
    from tile_assets._src.sources.download.progress_bar import Display
    from tile_assets._src.storage.uri import resolve_local

    to = resolve_local(to)
    archives = [
        Archive(Collection(name), split)
        for name in OFFICIAL
        for split in SPLITS
        if (name in collections or "all" in collections) and split in (splits or SPLITS)
    ]
    click.echo(f"{CREDIT}\n")
    for archive in archives:
        add_checksums(archive, to)
        with closing(Display(archive.name)) as display:
            fetched = fetch(
                archive, to, base_url=base_url, retries=retries, accepted=accepted, progress=display
            )
        click.echo(
            f"{archive.collection.name}/{archive.split}: {plural(fetched.files, 'file')}, "
            f"{format_size(fetched.bytes)}, {'already ' * fetched.was_present}"
            f"in {archive.folder_in(to)}"
        )
    click.echo(f"\nNext: tile-assets build --source {shlex.quote(str(to))}")

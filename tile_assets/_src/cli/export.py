"""`tile-assets export`."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from tile_assets._src.cli import flags
from tile_assets._src.errors import TileAssetsError, plural
from tile_assets._src.options import Options
from tile_assets._src.schema.collections import TILE_XLA
from tile_assets._src.tfrecord.defaults import EXAMPLES_PER_FILE
from tile_assets._src.utils.sizes import format_size

if TYPE_CHECKING:
    from tile_assets._src.snapshots.snapshot import Snapshot
    from tile_assets._src.tfrecord.destination import Written


@click.command()
@click.option(
    "--to",
    type=click.Path(file_okay=False),
    metavar="DIR",
    required=True,
    help="Where the shards go, in a folder for each collection.",
)
@flags.with_snapshot
@flags.collections
@flags.splits
@click.option(
    "--records",
    type=click.Choice(["rows", "graphs"]),
    default="rows",
    show_default=True,
    help="A record for each training row, or for each graph.",
)
@click.option(
    "--examples-per-file",
    type=click.IntRange(min=1),
    default=EXAMPLES_PER_FILE,
    show_default=True,
    help="Records in a shard.",
)
@click.option(
    "--compression",
    type=click.Choice(["none", "gzip"]),
    default="none",
    show_default=True,
    help="How shards are compressed.",
)
@click.option(
    "--replace",
    is_flag=True,
    help="Also replace another output's export, other shards, and those that fail a checksum.",
)
@flags.option_flags("workers", "engine", "master", "spark_conf")
def export(
    to: str,
    snapshot: "Snapshot",
    scope: flags.ProjectScope,
    collections: tuple[str, ...],
    splits: tuple[str, ...],
    records: str,
    examples_per_file: int,
    compression: str,
    replace: bool,
    **engine_options: Any,
) -> None:
    """Write the tables as TFRecord shards.

    Exports all that is built, unless --collection or --split narrows it. Shards that are
    current are left alone. TensorFlow is not needed.
    """
    from tqdm import tqdm

    from tile_assets._src.engines.factory import open_engine
    from tile_assets._src.storage.uri import resolve_uri
    from tile_assets._src.tfrecord.exporter import export_split

    chosen = _chosen(snapshot, scope, collections, splits)
    with open_engine(Options(**engine_options)) as runner:
        for collection, split in chosen:
            name = f"{collection}/{split}"
            with tqdm(desc=name, unit=" records", leave=False, disable=None) as bar:
                written = export_split(
                    snapshot,
                    collection,
                    split,
                    resolve_uri(to),
                    records=records,
                    examples_per_file=examples_per_file,
                    compression=None if compression == "none" else compression,
                    replace=replace,
                    engine=runner,
                    progress=partial(_advance, bar),
                    note=tqdm.write,
                )
            click.echo(f"{name}: {_summary(written)}")
    click.echo()
    if snapshot.is_synthetic:
        click.echo("These records come from the synthetic sample, not from TpuGraphs.")
    if records == "rows":
        click.echo("`features` is rounded to float32.")
    click.echo("`label` is stored as float32 and also exactly. A null label is NaN.")
    click.echo(
        f"Read it with tile_assets.tfrecord.dataset({to!r}, "
        f"collection={chosen[0][0]!r}, split={chosen[0][1]!r})"
    )


def _chosen(
    snapshot: "Snapshot",
    scope: flags.ProjectScope,
    collections: tuple[str, ...],
    splits: tuple[str, ...],
) -> list[tuple[str, str]]:
    """Choose what to export.

    A named split must be built, and otherwise all built splits are taken.
    """
    chosen = []
    ready = [name for name in snapshot.collections if snapshot.splits(name, "training")]
    for collection in dict.fromkeys(collections or scope.collections(ready) or [TILE_XLA]):
        built = snapshot.splits(collection, "training")
        if not built:
            raise snapshot.not_built(collection, "training", None)
        if collections and (lacking := [split for split in splits if split not in built]):
            raise snapshot.not_built(collection, "training", lacking[0])
        chosen += [(collection, split) for split in built if split in (splits or built)]
    if lacking := sorted(set(splits) - {split for _, split in chosen}):
        raise TileAssetsError(
            f"No collection in {snapshot.root} has a {lacking[0]} split. Run `tile-assets build`."
        )
    return chosen


def _advance(bar: Any, done: int, total: int) -> None:
    bar.total = total
    bar.update(done - bar.n)


def _summary(written: "Written") -> str:
    if not written.changed:
        state = "already current"
    elif written.shards_written < written.shards:
        state = f"{written.shards_written:,} rewritten"
    else:
        state = "written"
    return (
        f"{plural(written.records, 'record')} in {plural(written.shards, 'shard')}, "
        f"{format_size(written.bytes)}, {state}"
    )

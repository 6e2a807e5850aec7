from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags
from tile_assets._src.schema.collections import SPLITS, TILE_XLA

if TYPE_CHECKING:
    from tile_assets._src.snapshots.snapshot import Snapshot


@click.command()
@click.argument("file")
@flags.with_snapshot
@click.option("--collection", type=flags.COLLECTION, help="Look for the id only here.")
@click.option("--split", type=click.Choice(SPLITS), help="Look for the id only here.")
@click.option("--to", metavar="FILE", help="Draw the graph into this .svg, .html or .dot file.")
@click.option("--computation", type=int, metavar="N", help="Show this computation's nodes.")
def show(
    file: str,
    snapshot: "Snapshot",
    collection: str | None,
    split: str | None,
    to: str | None,
    computation: int | None,
) -> None:
    """Explain a graph: its call tree, roots and output.

    FILE is a file id in the tables, or the path of an npz or HLO file.
    """
    import warnings
    import zipfile

    from tile_assets._src.cli.terminal import echo
    from tile_assets._src.errors import TileAssetsError
    from tile_assets._src.read.lookup import find_file
    from tile_assets._src.report.pictures import WHOLE_GRAPH_LIMIT, render
    from tile_assets._src.report.structure import Structure
    from tile_assets._src.sources.discovery import SourceFile
    from tile_assets._src.storage.uri import resolve_local

    path, synthetic = resolve_local(file), ""
    folder, slash, name = file.rpartition("/")
    if path.is_file() and path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path):
        from tile_assets.hlo import read

        with warnings.catch_warnings(action="ignore"):  # Unknown opcodes keep their own names.
            *others, structure = map(Structure.of_module, read(path))
        if others and (to or computation is not None):
            raise TileAssetsError(
                f"{path} has {len(others) + 1:,} modules. To draw or open one, write them as npz "
                "files with `tile-assets import`, and show that."
            )
        for each in others:
            echo(f"{each.name}: {each.summary()}\n{each.text()}\n")
    elif path.is_file():
        structure = Structure.of_file(SourceFile.at(path))
    elif slash and folder not in SPLITS:
        raise TileAssetsError(
            f"There is no file {path}. Give an npz or HLO file's path, or a file id."
        )
    else:
        places = [collection] if collection else snapshot.collections or [TILE_XLA]
        found = find_file(snapshot, places, split or folder or None, name)
        structure = Structure(found.file_id, *map(found.rows, ("node", "edge", "computation")))
        synthetic = " (synthetic)" * snapshot.is_synthetic
    text = structure.text() if computation is None else structure.listing(computation)
    picture = render(structure, computation, resolve_local(to)) if to else ""
    echo(f"{structure.name}{synthetic}: {structure.summary()}\n{text}")
    if to:
        resolve_local(to).parent.mkdir(parents=True, exist_ok=True)
        resolve_local(to).write_text(picture, "utf-8")
        folded = computation is None and len(structure.graph) > WHOLE_GRAPH_LIMIT
        echo(f"\nWrote {to}" + (" as a call tree. --computation N opens one." if folded else "."))

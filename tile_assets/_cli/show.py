import click

from tile_assets._cli import options
from tile_assets._schema.collections import COLLECTIONS, SPLITS


@click.command()
@click.argument("file")
@options.out
@click.option(
    "--collection", type=click.Choice(list(COLLECTIONS)), help="Look for the id only here."
)
@click.option("--split", type=click.Choice(SPLITS), help="Look for the id only here.")
@click.option("--to", metavar="FILE", help="Draw the graph into this .svg, .html or .dot file.")
@click.option("--computation", type=int, metavar="N", help="Show this computation's nodes.")
def show(
    file: str,
    out: str | None,
    collection: str | None,
    split: str | None,
    to: str | None,
    computation: int | None,
) -> None:
    """Explain a graph: its call tree, roots and output.

    FILE is a file id in the tables, or the path of an npz file.
    """
    from tile_assets._cli.terminal import say
    from tile_assets._drawing.pictures import WHOLE_GRAPH_LIMIT, render
    from tile_assets._drawing.structure import Structure
    from tile_assets._errors import TileAssetsError
    from tile_assets._reading.lookup import find_file
    from tile_assets._sources.discovery import absolute, describe_file
    from tile_assets._store.output import Output

    path, synthetic = absolute(file), ""
    folder, slash, name = file.rpartition("/")
    if path.is_file():
        structure = Structure.of_file(describe_file(str(path.parent), path))
    elif slash and folder not in SPLITS:
        raise TileAssetsError(f"There is no file {path}. Give an npz file's path, or a file id.")
    else:
        output = Output.at(out)
        places = [COLLECTIONS[collection]] if collection else list(COLLECTIONS.values())
        with find_file(output, places, split or folder or None, name) as found:
            structure = Structure(found.file_id, *map(found.rows, ("node", "edge", "computation")))
        synthetic = " (synthetic)" * output.is_synthetic
    text = structure.text() if computation is None else structure.listing(computation)
    picture = render(structure, computation, absolute(to)) if to else ""
    say(f"{structure.name}{synthetic}: {structure.summary()}\n{text}")
    if to:
        absolute(to).parent.mkdir(parents=True, exist_ok=True)
        absolute(to).write_text(picture, "utf-8")
        folded = computation is None and len(structure.graph) > WHOLE_GRAPH_LIMIT
        say(f"\nWrote {to}" + (" as a call tree. --computation N opens one." if folded else "."))

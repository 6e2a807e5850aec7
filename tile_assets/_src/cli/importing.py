import shlex
from collections.abc import Iterator
from pathlib import Path

import click

from tile_assets._src.cli import flags
from tile_assets._src.schema.collections import OFFICIAL, SPLITS


@click.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--to", metavar="SOURCE", required=True, help="The folder of npz files to add to.")
@click.option(
    "--collection", type=flags.COLLECTION, required=True, help="Such as tile_mine or layout_my_own."
)
@click.option("--split", type=click.Choice(SPLITS), required=True, help="The split.")
def import_(paths: tuple[str, ...], to: str, collection: str, split: str) -> None:
    """Turn XLA programs into npz files.

    PATH is HLO text, an HLO or tuning protobuf, or a folder of them, such as an XLA dump.
    """
    import sys
    import warnings

    from tqdm import tqdm

    from tile_assets._src.cli.terminal import echo
    from tile_assets._src.errors import TileAssetsError, format_list, plural, printable
    from tile_assets._src.sources.hlo.formats import NotHloError, OtherFormError, programs_of
    from tile_assets._src.sources.hlo.module import Module
    from tile_assets._src.sources.hlo.npz_writer import split_folder
    from tile_assets._src.storage.uri import resolve_local, resolve_uri

    def tell(message: object) -> None:
        tqdm.write(printable(str(message)), file=sys.stderr)

    folder = split_folder(resolve_uri(to), collection, split)
    files = {
        file: file == given for given in map(resolve_local, paths) for file in _files_in(given)
    }
    saved, warned, passed_over, failures = dict[object, bool](), set[str](), {}, 0
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_, **__: tell(f"Warning: {message}")
        for file, is_named in tqdm(files.items(), unit="file", leave=False, disable=None):
            try:
                programs = programs_of(file)
            except TileAssetsError as error:
                if isinstance(error, NotHloError) and not is_named:
                    passed_over[file] = error
                else:
                    tell(error)
                    failures += 1
                continue
            for program in programs:
                try:
                    module = Module._of(program, file, warned)
                    path, is_new = module._save(folder, collection)
                    saved.setdefault(path, is_new)
                    if is_new:
                        tell(f"{file.name} -> {path.name}")
                except TileAssetsError as error:
                    tell(error)
                    failures += 1
    new = sum(saved.values())
    if saved:
        echo(f"{folder}: {plural(new, 'new file')}, and {len(saved) - new:,} already there.")
    if passed_over:
        names = format_list((file.name for file in passed_over), 3)
        echo(f"Skipped {plural(len(passed_over), 'other file')}: {printable(names)}.")
    if failures:
        raise TileAssetsError(f"{plural(failures, 'input')} could not be imported. See above.")
    if not saved:
        closest = max(passed_over.values(), key=lambda e: isinstance(e, OtherFormError), default="")
        raise TileAssetsError(f"There is no XLA program in {', '.join(paths)}. {closest}")
    named = f" --collection {collection}" * (collection not in OFFICIAL)
    # An output has one source, so the usual one may be in use for the dataset.
    echo(f"Next: tile-assets build --source {shlex.quote(to)} --out {_output_for(to)}{named}")


def _output_for(source: str) -> str:
    """Suggest a folder beside the source, or inside it if it is ".", ".." or a whole bucket."""
    source = source.rstrip("/")
    parent, _, name = source.rpartition("/")
    is_bucket = parent.endswith(":/")
    goes_inside = is_bucket or name in ("", ".", "..")
    return shlex.quote(f"{source}/tables" if goes_inside else f"{source}_tables")


def _files_in(path: Path) -> Iterator[Path]:
    for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
        # A dump may have a module in both forms, with its nodes in two orders.
        if file == path or not (file.suffix == ".txt" and file.with_suffix(".hlo.pb").exists()):
            yield file

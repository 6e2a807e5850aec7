"""Telling this output's exports from those of another, so that one folder never mixes the two."""

from collections.abc import Iterator
from contextlib import suppress

from tile_assets._errors import TileAssetsError, name_some
from tile_assets._files import AnyPath
from tile_assets._store.provenance import Provenance, provenances
from tile_assets._store.snapshot import Snapshot
from tile_assets._store.store import Store
from tile_assets._tfrecord.description import SUFFIX, Description, load_description
from tile_assets._tfrecord.destination import Destination


def require_own_folder(snapshot: Snapshot, to: AnyPath, collection: str) -> None:
    """Refuse a folder that holds another output's export.

    Once a collection has been exported there on purpose, only its own splits count.
    """
    found = list(_exports(to / collection))
    if not found:
        found = [each for folder in to.glob("*") for each in _exports(folder)]
    foreign = [place for place, each in found if not is_ours(snapshot, place.split, each)]
    if foreign:
        names = name_some((f"{place.folder.name}/{place.split}" for place in foreign), 3)
        raise TileAssetsError(
            f"{to} holds an export of other tables than those of {snapshot.root}: {names}. So "
            "nothing was written. Choose another folder, or pass --replace to replace every split "
            "of the collections that you export."
        )


def remove_foreign_splits(snapshot: Snapshot, folder: AnyPath) -> list[str]:
    """Delete what another output has exported into a collection's folder. Returns the splits."""
    removed = []
    for place, description in list(_exports(folder)):
        if not is_ours(snapshot, place.split, description):
            with place.claimed(is_export=True, replace=True):
                place.remove()
            removed.append(place.split)
    return removed


def is_ours(snapshot: Snapshot, split: str, description: Description) -> bool:
    """Whether the output has had the exported tables, in a snapshot or by its note of an export."""
    source, store = description.source or {}, Store(snapshot.disk)
    tables = {f"{split}/{name}": content for name, content in source["tables"].items()}
    exported = Provenance("", source.get("snapshot", 0), source["collection"], tables)
    if not exported.behind(snapshot):
        return True
    if any(note.tables == tables for _, note in provenances(store.disk, "exports")):
        return True
    return any(
        not exported.behind(each.readable(exported.collection))
        for each in map(store.get, reversed(store.numbers()))
        if each
    )


def _exports(folder: AnyPath) -> Iterator[tuple[Destination, Description]]:
    paths: list[AnyPath] = list(folder.glob(f"*{SUFFIX}"))
    for path in sorted(paths, key=lambda path: path.name):
        # Writing a split refuses what else may be in its place.
        with suppress(TileAssetsError, FileNotFoundError):
            if (description := load_description(path)).source:
                yield Destination(folder, path.name.removesuffix(SUFFIX)), description

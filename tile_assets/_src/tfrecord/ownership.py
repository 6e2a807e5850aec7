"""Telling this output's exports from those of another, so that one folder never mixes the two."""

from collections.abc import Iterator
from contextlib import suppress

from tile_assets._src.errors import Option, TileAssetsError, format_list
from tile_assets._src.snapshots.lineage import Lineage
from tile_assets._src.snapshots.provenance import provenances
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.store import Store
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.tfrecord.description import SUFFIX, Description, load_description
from tile_assets._src.tfrecord.destination import Destination
from tile_assets._src.utils.hashing import digest


def require_own_folder(snapshot: Snapshot, to: StoragePath, collection: str) -> None:
    """Refuse a folder that holds another output's export.

    Once a collection has been exported there on purpose, only its own splits count.
    """
    found = list(_exports(to / collection))
    if not found:
        found = [each for folder in to.glob("*") for each in _exports(folder)]
    foreign = [place for place, each in found if not is_ours(snapshot, place, each)]
    if foreign:
        names = format_list((f"{place.folder.name}/{place.split}" for place in foreign), 3)
        raise TileAssetsError(
            f"{to} holds an export of other tables than those of {snapshot.root}: {names}. So "
            "nothing was written. Choose another folder, or use ",
            Option("replace", True),
            " to replace every split of the collections that you export.",
        )


def remove_foreign_splits(snapshot: Snapshot, folder: StoragePath) -> list[str]:
    """Delete what another output has exported into a collection's folder. Returns the splits."""
    removed = []
    for place, description in list(_exports(folder)):
        if not is_ours(snapshot, place, description):
            with place.claimed(is_export=True, replace=True) as claim:
                place.remove(claim)
            removed.append(place.split)
    return removed


def output_id(snapshot: Snapshot) -> str:
    """Return what an export records of its output. It reveals no path."""
    return digest(str(snapshot.root.resolve()))


def is_ours(snapshot: Snapshot, place: Destination, description: Description) -> bool:
    """Whether a split holds this snapshot's tables, or this output exported it earlier."""
    source, store = description.source or {}, Store(snapshot.storage)
    tables = {f"{place.split}/{name}": content for name, content in source["tables"].items()}
    exported = Lineage(
        snapshot=source.get("snapshot", 0), collection=source["collection"], tables=tables
    )
    if not exported.behind(snapshot):
        return True
    if source.get("output", output_id(snapshot)) != output_id(snapshot):
        return False
    notes = [note for _, note in provenances(store.storage, "exports") if note.tables == tables]
    if any("output" in source or note.path == str(place.description_path) for note in notes):
        return True
    # A read-only output has no notes.
    then = store.get(exported.snapshot)
    if "output" not in source and store.storage.is_writable():
        return False
    return then is not None and not exported.behind(then.readable(exported.collection))


def _exports(folder: StoragePath) -> Iterator[tuple[Destination, Description]]:
    paths: list[StoragePath] = list(folder.glob(f"*{SUFFIX}"))
    for path in sorted(paths, key=lambda path: path.name):
        # Any other file in a split's place is refused when that split is written.
        with suppress(TileAssetsError, FileNotFoundError):
            if (description := load_description(path)).source:
                yield Destination(folder, path.name.removesuffix(SUFFIX)), description

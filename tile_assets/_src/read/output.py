"""Opening an output, and seeing a snapshot's tables as they were declared."""

import os
from collections.abc import Container, Mapping

from tile_assets._src.errors import Option, TileAssetsError
from tile_assets._src.kinds import kind_of
from tile_assets._src.migrations.stores import open_any_format
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.store import STATE, Store
from tile_assets._src.storage.keyed import Storage
from tile_assets._src.storage.uri import Location, resolve_uri
from tile_assets._src.tables.checks import Findings, WarningCheck
from tile_assets._src.tables.file import LOST_SPLIT, NO_SKIPPED_FILES, SPLIT_IN_SOURCE
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.table import Table, curation_among
from tile_assets._src.tables.user_features import from_record


def open_store(out: Location | None) -> Store:
    """Open an output of any format, without writing to it."""
    root = resolve_uri(
        os.environ.get("TILE_ASSETS_OUT") or "data/tables" if out in (None, "") else out
    )
    if not root.is_remote and root.is_file():
        raise TileAssetsError(f"The output {root} is a file. Give ", Option("out"), " a folder.")
    return open_any_format(Store(Storage(root / STATE)))


def open_snapshot(out: Location | None, snapshot: int | str | None) -> Snapshot:
    return open_store(out).snapshot(snapshot)


def stored_features(snapshot: Snapshot, collection: str) -> list[Table]:
    return [from_record(record) for record in snapshot.features.get(collection, ())]


def stored_tables(snapshot: Snapshot, collection: str) -> dict[str, Table]:
    """Return a collection's tables with the features that the snapshot stores."""
    return tables_of(kind_of(collection), stored_features(snapshot, collection))


def file_metadata(snapshot: Snapshot, collection: str, split: str) -> dict[str, FileMetadata]:
    if "file" not in snapshot.manifest(collection, split).tables:
        return {}
    summaries = snapshot.summaries(collection, "file", split)
    return {
        name: FileMetadata(*metadata) for summary in summaries for name, metadata in summary.items()
    }


def warnings_of(
    snapshot: Snapshot,
    collection: str,
    bad: Mapping[str, FileMetadata] | None = None,
    lost: Container[str] = (),
) -> dict[WarningCheck, Findings]:
    """Return the warnings' findings.

    `bad` adds bad files that the snapshot does not know of, and `lost` names the splits that the
    source no longer has.
    """
    files = {
        (split, file_id): metadata
        for split in snapshot.splits(collection)
        for file_id, metadata in file_metadata(snapshot, collection, split).items()
    }
    tables = tables_of(kind_of(collection)).values()
    found = {check: check.find(files) for table in tables for check in table.warnings}
    found[NO_SKIPPED_FILES] |= {
        f"{split}/{file_id}": error
        for split in snapshot.splits(collection)
        for file_id, error in snapshot.manifest(collection, split).left_out.items()
    } | {key: str(file.error) for key, file in (bad or {}).items()}
    found[SPLIT_IN_SOURCE] = {
        f"{split}/{file_id}": f"{split} {LOST_SPLIT}" for split, file_id in files if split in lost
    }
    return found


def curation_of(snapshot: Snapshot, collection: str, split: str) -> str | None:
    """Return the name of the table that curates a split. Raises if it is behind its inputs."""
    curation = curation_among(stored_features(snapshot, collection))
    if not curation or split == "test":
        return None
    snapshot.require_joinable(collection, [curation.name], split)
    return curation.name


def dropped_configs(snapshot: Snapshot, collection: str) -> dict[str, dict[str, int]]:
    """Return each curated split's number of `configs`, and how many are `dropped`."""
    curation, found = curation_among(stored_features(snapshot, collection)), {}
    if not curation:
        return {}
    for split in snapshot.splits(collection, curation.name):
        summaries = snapshot.summaries(collection, curation.name, split)
        found[split] = {key: sum(each[key] for each in summaries) for key in ("configs", "dropped")}
    return found

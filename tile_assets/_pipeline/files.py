"""Single source files: their keys, their validation and their state."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tile_assets._errors import TileAssetsError, name_some
from tile_assets._pipeline.base_plan import BasePlan, Scope, plan_base
from tile_assets._pipeline.convert import LAYOUT_MEMORY, read_file
from tile_assets._pipeline.outcome import Outcome, bad_files, bad_files_error
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import SPLITS, Collection, Kind
from tile_assets._sources.discovery import SourceFile
from tile_assets._store.manifest import FileRecord
from tile_assets._store.sharding import SHARD_FILES


def source_files(warehouse: Warehouse, collection: Collection) -> dict[str, SourceFile]:
    """By `<split>/<file_id>`."""
    return {
        f"{split}/{file_id}": file
        for split in SPLITS
        for file_id, file in warehouse.source.files(collection.name, split).items()
    }


def files_named(
    warehouse: Warehouse, collection: Collection, keys: Iterable[str]
) -> dict[str, SourceFile]:
    warehouse.source.require_files()
    files = source_files(warehouse, collection)
    if missing := [key for key in keys if key not in files]:
        raise TileAssetsError(
            f"{warehouse.source.root} has no {collection.name} file for {name_some(missing)}. "
            "Restore it, or run `tile-assets sync` to bring the partitions in step."
        )
    return {key: files[key] for key in keys}


def converted_records(
    collection: Collection, outcomes: Mapping[str, Outcome], keys: Iterable[str]
) -> dict[str, FileRecord]:
    """What a refresh of these files found. Raises if others kept their rows from being written."""
    bad = bad_files(outcomes)
    if any(outcome.held for outcome in outcomes.values()):
        raise bad_files_error(collection.name, bad)
    rows = {
        f"{split}/{name}": file for split, o in outcomes.items() for name, file in o.files.items()
    }
    return {key: bad.get(key) or rows[key] for key in keys}


def validate(
    warehouse: Warehouse, kind: Kind, files: dict[str, SourceFile]
) -> dict[str, FileRecord]:
    """Read files as a build would, and write nothing."""
    entries, step = list(files.items()), SHARD_FILES if kind == "tile" else 1
    batches = [dict(entries[at : at + step]) for at in range(0, len(entries), step)]
    warehouse.engine.prepare(list(warehouse.source.folders.values()), [])
    memory = LAYOUT_MEMORY if kind == "layout" else 0
    results = warehouse.engine.map(partial(_validate, kind), batches, lambda _: memory)
    return {key: record for _, records in results for key, record in records.items()}


def _validate(kind: Kind, files: dict[str, SourceFile]) -> dict[str, FileRecord]:
    scratch = Path(tempfile.gettempdir())
    return {key: read_file(file, kind, scratch, {}, None) for key, file in files.items()}


@dataclass(frozen=True)
class FileStates:
    """By `<split>/<file_id>`. A source file that is in neither has yet to be converted."""

    current: dict[str, FileRecord]
    bad: dict[str, FileRecord]


def file_states(warehouse: Warehouse, collection: Collection, scope: Scope) -> FileStates:
    states = FileStates({}, {})
    if warehouse.replaces_everything:
        return states
    for split in warehouse.source.splits(collection.name):
        files = warehouse.source.files(collection.name, split)
        plan: BasePlan = plan_base(
            warehouse.output, collection, split, files, warehouse.settings, warehouse.engine, scope
        )
        states.bad.update({f"{split}/{name}": file for name, file in plan.rejected.items()})
        for record in filter(plan.ledger.is_live, plan.ledger.records.values()):
            for name, file in record.files.items():
                now = plan.current.get(name)
                if now and now.hash == file.hash and not now.error:
                    states.current[f"{split}/{name}"] = file
    return states

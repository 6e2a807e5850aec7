"""Publishing shards so that a crash at any moment leaves every table readable.

A shard is written under `_state`, renamed into its table's folder, and then recorded. A record
counts only while its files verify, so a crash between those steps costs that shard alone.

Files that could not stand beside the ones there now, because shards were redrawn or the schema
changed, gather in a staged folder instead, which is then exchanged for the live one.
"""

import os
import shutil
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tile_assets._schema.collections import SPLITS
from tile_assets._schema.tables import Table
from tile_assets._sources.fingerprint import digest, signature
from tile_assets._store import disk
from tile_assets._store.manifest import Part, ShardRecord, part_named, parts_in
from tile_assets._store.output import Output, stage_of


def schema_id(table: Table) -> str:
    return digest([(name, str(dtype)) for name, dtype in table.schema.items()])[:6]


def schema_changed(output: Output, collection: str, table: Table) -> bool:
    current = schema_id(table)
    folders = [output.folder(collection, table.name, split) for split in SPLITS]
    return any(part.schema != current for folder in folders for part in parts_in(folder))


class Ledger:
    """One stage's shards in one split. Making one only reads."""

    def __init__(
        self, output: Output, collection: str, split: str, tables: Sequence[Table], sharding: str
    ) -> None:
        self.output, self.collection, self.split = output, collection, split
        self.stage, self.sharding = stage_of(tables[0].name), sharding
        self.scratch = output.state / "scratch" / collection / split / self.stage
        self.live = {table.name: output.folder(collection, table.name, split) for table in tables}
        self.live_parts = {table: parts_in(folder) for table, folder in self.live.items()}
        self.reshaped = {
            table.name for table in tables if schema_changed(output, collection, table)
        }
        self.staged = self.reshaped | {
            table
            for table, parts in self.live_parts.items()
            if any(part.sharding != sharding for part in parts)
        }
        self.target = {
            table: self._staging(table) if table in self.staged else folder
            for table, folder in self.live.items()
        }
        self._schemas = {table.name: schema_id(table) for table in tables}
        self._folder = output.manifest(collection, split) / self.stage
        self._resigned: set[str] = set()
        self.records: dict[str, ShardRecord] = {}
        """By shard, for the sharding that is being written."""
        self.earlier: dict[tuple[str, str], ShardRecord] = {}
        """By sharding and shard, for the shardings before it."""
        for path in sorted(self._folder.glob("*.json")):
            made_with, _, shard = path.stem.partition("-")
            if record := ShardRecord.load(path):
                if made_with == sharding:
                    self.records[shard] = record
                else:
                    self.earlier[made_with, shard] = record

    def damaged(self, shard: str) -> list[str]:
        """The tables whose file for a recorded shard is missing or different."""
        record, tables = self.records[shard], []
        for table, folder in self.target.items():
            part = record.parts[table].verified(folder) if table in record.parts else None
            if part is None:
                tables.append(table)
            elif part != record.parts[table]:
                self.amend(shard, parts=self.records[shard].parts | {table: part})
        return tables

    def is_live(self, record: ShardRecord) -> bool:
        return record.parts.keys() == self.live.keys() and all(
            part.verified(self.live[table]) for table, part in record.parts.items()
        )

    def unrecorded(self) -> set[str]:
        """Shards with a live file that no record describes."""
        known = {(self.sharding, shard) for shard in self.records} | self.earlier.keys()
        parts = [part for parts in self.live_parts.values() for part in parts]
        return {part.shard for part in parts if (part.sharding, part.shard) not in known}

    def donor(self, key: str) -> ShardRecord | None:
        """A shard of an earlier sharding that already holds the wanted rows."""
        matches = (record for record in self.earlier.values() if record.key == key)
        return next(filter(self.is_live, matches), None)

    def amend(self, shard: str, **changes: object) -> None:
        """Note fresher signatures. They are saved with the commit, to spare later hashing."""
        self.records[shard] = replace(self.records[shard], **changes)  # type: ignore[arg-type]
        self._resigned.add(shard)

    def begin(self) -> None:
        self.clear_scratch()
        self.scratch.mkdir(parents=True, exist_ok=True)

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def publish(self, shard: str, record: ShardRecord) -> None:
        """Move in the parts that are still in scratch, which are those with no signature."""
        parts = dict(record.parts)
        for table, part in record.parts.items():
            if part.signature is None:
                name = str(Part(shard, self.sharding, self._schemas[table]))
                disk.move(self.scratch / part.name, path := self.target[table] / name)
                parts[table] = part._replace(name=name, signature=signature(path.stat()))
        self.records[shard] = replace(record, parts=parts)
        self._save(shard)

    def adopt(self, shard: str, donor: ShardRecord) -> None:
        parts = {}
        for table, part in donor.parts.items():
            parts[table] = part._replace(name=uuid.uuid4().hex, signature=None)
            disk.duplicate(self.live[table] / part.name, self.scratch / parts[table].name)
        self.publish(shard, replace(donor, parts=parts))

    def _save(self, shard: str) -> None:
        self.records[shard].save(self._record_path(shard))
        self._resigned.discard(shard)

    def _record_path(self, shard: str) -> Path:
        return self.output.record_path(
            self.collection, self.split, self.stage, self.sharding, shard
        )

    def _staging(self, table: str) -> Path:
        return self.output.state / "staged" / self.collection / table / f"split={self.split}"

    def _drop_others(self, shards: Collection[str]) -> None:
        for table, folder in self.target.items():
            for part in parts_in(folder):
                wanted = Part(part.shard, self.sharding, self._schemas[table])
                if part.shard not in shards or part != wanted:
                    disk.remove(folder / str(part))

    def _tidy(self, shards: Collection[str]) -> None:
        self.records = {
            shard: self.records[shard] for shard in sorted(shards) if shard in self.records
        }
        self.earlier = {}
        for shard in self._resigned & self.records.keys():
            self._save(shard)
        wanted = {self._record_path(shard).name for shard in self.records}
        for path in self._folder.glob("*"):
            if path.name not in wanted:
                disk.remove(path)
        for table, folder in self.live.items():
            shutil.rmtree(self._staging(table), ignore_errors=True)
            disk.remove_if_empty(folder)


def commit(ledgers: Mapping[Ledger, Collection[str]]) -> None:
    """Make each ledger's tables consist of exactly the given shards.

    The ledgers are of one stage. Where a schema changed, they cover all its built splits.
    """
    whole_tables: dict[Path, Path] = {}
    for ledger, shards in ledgers.items():
        ledger._drop_others(shards)
        for table in sorted(ledger.staged):
            staged, live = ledger.target[table], ledger.live[table]
            if table in ledger.reshaped:
                whole_tables[staged.parent] = live.parent
            else:
                _exchange(staged, live, [live])
    for staged, live in whole_tables.items():
        covered = {f"split={ledger.split}" for ledger in ledgers}
        for leftover in staged.glob("*"):
            if leftover.is_dir() and leftover.name not in covered:
                shutil.rmtree(leftover)
        _exchange(staged, live, [live / f"split={split}" for split in SPLITS])
        shutil.rmtree(staged, ignore_errors=True)
    for ledger, shards in ledgers.items():
        ledger._tidy(shards)


def _exchange(staged: Path, live: Path, ours: Collection[Path]) -> None:
    """Whatever users keep in the folder gets a second name in the new one first."""
    staged.mkdir(parents=True, exist_ok=True)
    for folder, subfolders, names in os.walk(live):
        links = [name for name in subfolders if os.path.islink(os.path.join(folder, name))]
        for name in names + links:
            if not (Path(folder) in ours and part_named(name)):
                target = staged / Path(folder).relative_to(live) / name
                target.parent.mkdir(parents=True, exist_ok=True)
                disk.remove(target)
                disk.duplicate(Path(folder, name), target)
    disk.exchange(staged, live)


def remove_split(output: Output, collection: str, split: str, tables: Sequence[str]) -> None:
    """Remove our files of a split, and leave any others."""
    shutil.rmtree(output.manifest(collection, split), ignore_errors=True)
    shutil.rmtree(output.state / "scratch" / collection / split, ignore_errors=True)
    for table in reversed(tables):
        folder = output.folder(collection, table, split)
        for part in parts_in(folder):
            disk.remove(folder / str(part))
        for emptied in (folder, *folder.parents[:2]):
            disk.remove_if_empty(emptied)
        shutil.rmtree(
            output.state / "staged" / collection / table / folder.name, ignore_errors=True
        )

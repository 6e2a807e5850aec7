"""Comparing a split's source files with the manifest."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tile_assets._engines.local import Engine
from tile_assets._pipeline.convert import ConvertTask, base_key, fingerprint_files
from tile_assets._pipeline.plan import FORCED, NOT_BUILT, Plan
from tile_assets._pipeline.stages import BASE_TABLES, code_version
from tile_assets._schema.collections import Collection
from tile_assets._schema.settings import Settings
from tile_assets._sources.discovery import SourceFile
from tile_assets._store.ledger import Ledger
from tile_assets._store.manifest import FileRecord, ShardRecord, SplitRecord
from tile_assets._store.output import Output
from tile_assets._store.sharding import SHARD_FILES, Sharding, redraw

ADDED, CHANGED, REMOVED, SKIPPED = (
    "files added",
    "files changed",
    "files removed",
    "bad files to skip",
)


@dataclass(frozen=True)
class Scope:
    """Which of a split's files a refresh is about. The others keep the rows they have."""

    only: frozenset[str] | None = None
    """Keys of the form `<split>/<file_id>`, or None for every file."""
    settled_by: float | None = None
    """Files that changed after this time may still be being copied."""
    force: bool = False
    hash_limit: float = math.inf
    """Past this many bytes to hash, a file that may have been only touched counts as changed."""

    def is_settled(self, file: SourceFile) -> bool:
        return self.settled_by is None or file.changed_at <= self.settled_by


@dataclass
class BasePlan(Plan[ConvertTask]):
    before: SplitRecord | None = None
    sharding: Sharding = field(default_factory=lambda: Sharding(None))
    rejected: dict[str, FileRecord] = field(default_factory=dict)
    """Files that are known to be bad, and have not changed since."""
    current: dict[str, FileRecord] = field(default_factory=dict)
    """What is known of each source file's present content."""


def plan_base(
    output: Output,
    collection: Collection,
    split: str,
    files: Mapping[str, SourceFile],
    settings: Settings,
    engine: Engine,
    scope: Scope,
) -> BasePlan:
    return _Planner(output, collection, split, files, settings, scope).plan(engine)


class _Planner:
    def __init__(
        self,
        output: Output,
        collection: Collection,
        split: str,
        files: Mapping[str, SourceFile],
        settings: Settings,
        scope: Scope,
    ) -> None:
        self.kind, self.split, self.files = collection.kind, split, files
        self.settings, self.scope = settings, scope
        self.code = code_version(BASE_TABLES, self.kind)
        before = output.split_record(collection.name, split)
        sizes = {file_id: file.size for file_id, file in files.items()}
        sharding = redraw(self.kind, before.sharding if before else None, sizes)
        self.ledger = Ledger(
            output, collection.name, split, BASE_TABLES.tables(self.kind), sharding.id
        )
        self.result = BasePlan(self.ledger, before=before, sharding=sharding)
        # The folders say which shards are live. After a crash, the split's record may lag them.
        live = {part.sharding for parts in self.ledger.live_parts.values() for part in parts}
        redrawn = bool(live - {sharding.id})
        self.unrecorded = self.ledger.unrecorded()

        # The records that hold each shard's rows now. After a redraw those are earlier shards,
        # unless an interrupted build has already staged the new one.
        self.holders: dict[str, list[ShardRecord]] = defaultdict(list)
        self.published: dict[str, dict[str, FileRecord]] = defaultdict(dict)
        for shard in list(self.ledger.records):
            if redrawn and self.ledger.damaged(shard):
                del self.ledger.records[shard]
            else:
                self.published[shard] = self.ledger.records[shard].files
        for (made_with, _), record in self.ledger.earlier.items():
            if made_with in live:
                for file_id, file in record.files.items():
                    if (shard := sharding.shard_of(file_id)) not in self.ledger.records:
                        self.published[shard][file_id] = file
                        if not self.holders[shard] or self.holders[shard][-1] is not record:
                            self.holders[shard].append(record)

    def plan(self, engine: Engine) -> BasePlan:
        self._recognise(engine)
        members: dict[str, list[str]] = defaultdict(list)
        for file_id in self.files:
            members[self.result.sharding.shard_of(file_id)].append(file_id)
        for shard in sorted(members.keys() | self.published.keys()):
            self._plan_shard(shard, members[shard])
        if not self.published or not any(self.published.values()):
            self.result.reasons.pop(ADDED, None)
            if self.result.tasks:
                self.result.because(NOT_BUILT)
        elif ADDED in self.result.reasons:
            self.result.reasons.pop(NOT_BUILT, None)
        self.result.note_leftovers()
        return self.result

    def _chosen(self, file_id: str) -> bool:
        return self.scope.only is None or f"{self.split}/{file_id}" in self.scope.only

    def _settled(self, file_id: str) -> bool:
        return self.scope.is_settled(self.files[file_id])

    def _recognise(self, engine: Engine) -> None:
        """Find the files whose content is one that the manifest knows."""
        before, current = self.result.before, self.result.current
        rejected = before.rejected if before and before.code == self.code else {}
        published = {
            name: file for files in self.published.values() for name, file in files.items()
        }
        suspects = []
        for file_id, file in self.files.items():
            for known in filter(None, (rejected.get(file_id), published.get(file_id))):
                if file.problem:
                    if known.error == file.problem:
                        current[file_id] = known
                elif known.signature == file.signature:
                    current[file_id] = known
            if file_id not in current and (file_id in rejected or file_id in published):
                suspects.append(file)
        suspects = [file for file in suspects if self._settled(file.file_id)]
        if not self.scope.force and sum(file.size for file in suspects) <= self.scope.hash_limit:
            step = SHARD_FILES if self.kind == "tile" else 1
            batches = [suspects[at : at + step] for at in range(0, len(suspects), step)]
            for _, hashed in engine.map(fingerprint_files, batches):
                for file_id, fresh in hashed.items():
                    for known in filter(None, (rejected.get(file_id), published.get(file_id))):
                        if known.hash == fresh.hash:
                            current[file_id] = known._replace(signature=fresh.signature)
        self.result.rejected = {name: file for name, file in current.items() if file.error}

    def _plan_shard(self, shard: str, members: list[str]) -> None:
        plan, published = self.result, self.published[shard]
        own = self.ledger.records.get(shard)
        if not self.ledger.staged and not any(map(self._chosen, (*members, *published))):
            if own or shard in self.unrecorded:
                plan.keys[shard] = own.key if own else None
            return

        changes = self._changes(members, published)
        for reason, file_id in changes:
            plan.because(reason, file_id)
        # A file's rows can stay only if they are there to stay. Otherwise it must be read again.
        retained = [name for name in published if name not in self.files and not self._chosen(name)]
        arriving = [name for reason, name in changes if reason != REMOVED]
        staying = [name for name in members if name in published]
        if not (arriving or staying or retained or (members and shard in self.unrecorded)):
            return

        resigned = {
            name: plan.current[name]
            if name in plan.current and plan.current[name].same_as(file)
            else file
            for name, file in published.items()
        }
        if own and resigned != published:
            self.ledger.amend(shard, files=resigned)
        plan.keys[shard] = None if changes else base_key(self.code, published)
        if self.scope.force:
            plan.because(FORCED)
        elif not plan.needs_writing(shard, self.code):
            if shard in plan.adopted:
                plan.adopted[shard] = replace(plan.adopted[shard], files=resigned)
            return
        plan.stale.add(shard)
        plan.tasks.append(self._task(shard, members, retained, resigned))

    def _changes(
        self, members: list[str], published: Mapping[str, FileRecord]
    ) -> list[tuple[str, str]]:
        skipping = self.settings.on_bad_file == "skip"
        changes = [
            (REMOVED, name) for name in published if name not in self.files and self._chosen(name)
        ]
        for name in members:
            if not (self._chosen(name) and self._settled(name)):
                continue
            now, then = self.result.current.get(name), published.get(name)
            if now is None or (self.scope.force and now.error):
                changes.append((CHANGED if then else ADDED, name))
            elif now.error and skipping and not (then and then.same_as(now)):
                changes.append((SKIPPED, name))
        return changes

    def _task(
        self, shard: str, members: list[str], retained: list[str], published: dict[str, FileRecord]
    ) -> ConvertTask:
        own = self.ledger.records.get(shard)
        damaged = self.ledger.damaged(shard) if own else []
        holders = [own] if own else self.holders[shard]
        folders = self.ledger.target if own else self.ledger.live
        usable = all(record.code == self.code for record in holders) and (
            not damaged if own else all(map(self.ledger.is_live, holders))
        )
        old_parts: dict[str, list[Path]] | None = None
        if usable:
            old_parts = {
                table: [folder / record.parts[table].name for record in holders]
                for table, folder in folders.items()
            }
        lost_track = not own and (
            shard in self.unrecorded or bool(self.ledger.staged and self.unrecorded)
        )

        def reads(name: str) -> bool:
            known = self.result.current.get(name)
            if known and name in published and known.same_as(published[name]):
                return True  # As good as carrying its rows over, and possible in more cases.
            needed = lost_track or (name in published and not usable)
            return self._settled(name) and (self._chosen(name) or needed)

        intact = None
        if own and not self.scope.force:
            parts = self.ledger.records[shard].parts
            intact = replace(own, files={}, parts={t: parts[t] for t in parts if t not in damaged})
        return ConvertTask(
            shard,
            self.kind,
            self.code,
            self.settings,
            self.ledger.scratch,
            read=[self.files[name] for name in members if reads(name)],
            unread=[name for name in members if not reads(name)] + retained * usable,
            published=None if lost_track else published,
            old_parts=old_parts,
            intact=intact,
        )

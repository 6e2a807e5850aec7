"""Comparing one split's source files and declared tables with a snapshot. Nothing here writes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from tile_assets._src.build.listing import Listing, Scope
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.task import ShardTask
from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.kinds import kind_of
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.cache import Cache
from tile_assets._src.snapshots.manifest import Blob, Manifest, Part, StoredTable
from tile_assets._src.snapshots.plain_folders import plain_files
from tile_assets._src.snapshots.sharding import Sharding, redraw
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.stored_file import fetch_all
from tile_assets._src.storage.files import StoragePath
from tile_assets._src.tables.table import Table, Tables, files_identity

NOT_BUILT = "not built yet"
_DAMAGED = "a table file is missing or altered"
_WHOLE = Sharding(())

Reasons = dict[str, list[str]]
"""Each reason for work, with the names of any files behind it."""


def describe(reasons: Reasons, limit: int = 5) -> str:
    return "; ".join(
        f"{reason} ({len(names):,}): {format_list(names, limit)}" if names else reason
        for reason, names in reasons.items()
    )


@dataclass
class SplitPlan:
    manifest: Manifest
    """The split as it will be, once there are no tasks left."""
    tasks: list[ShardTask] = field(default_factory=list)
    reasons: dict[str, Reasons] = field(default_factory=lambda: defaultdict(dict))
    """By table."""
    stale: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Each table's shards that are to be made."""
    shards: int = 0
    bad: dict[str, FileMetadata] = field(default_factory=dict)
    all_bad: bool = False
    held: list[str] = field(default_factory=list)
    """Files whose rows would be lost by rebuilding their shard, since they cannot be read now."""

    @property
    def is_stale(self) -> bool:
        return any(self.reasons.values())


@dataclass
class SplitState:
    """What a run knows of one split from one plan to the next."""

    pipeline: Pipeline
    collection: str
    split: str
    scope: Scope
    made: dict[str, Part] = field(default_factory=dict)
    """By key."""
    adopt: Callable[[str, Table, str], Part | None] = lambda shard, table, key: None
    """Takes a part with this key from another build."""
    has_notes: Callable[[str], bool] = lambda shard: False
    sound: set[Blob | tuple[str, Blob]] = field(default_factory=set)
    """The files found intact, so that each is looked at once. A plain copy comes with its name."""
    settled: dict[str, tuple[object, dict[str, Part | None]]] = field(default_factory=dict)
    """For each shard that needs no work, what was asked of it and its parts."""
    _facts: dict[Blob, dict[str, FileMetadata]] = field(default_factory=dict)

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.pipeline.store.disk, self.collection, self.split)

    @cached_property
    def listing(self) -> Listing:
        return Listing(self.pipeline, self.collection, self.split, self.scope, self.cache)

    def plan(self, snapshot: Snapshot, tables: Tables) -> SplitPlan:
        return _Planner(self, snapshot, tables).plan()

    def facts(self, snapshot: Snapshot, summary: Blob) -> dict[str, FileMetadata]:
        if summary not in self._facts:
            self._facts[summary] = {
                n: FileMetadata(*f) for n, f in snapshot.summary(summary).items()
            }
        return self._facts[summary]

    def look_again(self) -> None:
        self.listing.refresh()
        self.sound.clear()
        self.settled.clear()


class _Planner:
    def __init__(self, state: SplitState, snapshot: Snapshot, tables: Tables) -> None:
        self.state, self.snapshot, self.tables = state, snapshot, tables
        self.scope, self.settings = state.scope, state.pipeline.settings
        self.kind, self.listing = kind_of(state.collection), state.listing
        self.old = snapshot.manifest(state.collection, state.split)
        self.by_key = {p.key: p for t in self.old.tables.values() for p in t.parts.values()}
        self.base = [table for table in tables.values() if table.is_base]
        self.result = SplitPlan(self.old)
        self.parts: dict[str, dict[str, Part | None]] = {name: {} for name in tables}
        self.changes: Reasons = defaultdict(list)

        self.published: dict[str, FileMetadata] = {}
        self.holder: dict[str, str] = {}
        self.unlisted = set(self.old_shards)
        """Old shards of which it is not known what files they hold."""
        stored = self.old.tables.get("file")
        fetch_all(
            snapshot.file(p.summary, "")
            for p in (stored.parts.values() if stored else ())
            if p.summary
        )
        for shard, part in stored.parts.items() if stored else ():
            with suppress(TileAssetsError):
                if files := part.summary and state.facts(snapshot, part.summary):
                    self.unlisted.discard(shard)
                    self.published |= files
                    self.holder |= dict.fromkeys(files, shard)

    def plan(self) -> SplitPlan:
        chosen, sharding = self._chosen(), Sharding(self.old.bounds)
        if chosen != set():
            sizes = {name: file.size for name, file in self.listing.files.items()}
            previous = sharding if self.old.tables else None
            sharding = Sharding(None) if self.kind.streams else redraw(previous, sizes)
            noted = (name for name in sizes if self.state.has_notes(sharding.shard_of(name)))
            self.listing.recognise([*self.published, *noted], self.published)
            self.result.bad = self.listing.bad
            self.result.all_bad = len(self.result.bad) == len(sizes)
        if chosen is not None:
            self.result.held += [f"shard {shard}" for shard in sorted(self.unlisted)]
        shards: dict[str, dict[str, FileMetadata | None]] = defaultdict(dict)
        for name, facts in self._wanted(chosen).items():
            shards[sharding.shard_of(name)][name] = facts
        self.result.shards = len(shards)
        for shard in sorted(shards):
            self._plan_shard(shard, shards[shard])
        for table in self.tables.values():
            if shards and table.whole_split == self.state.split:
                self._plan_whole(table)
            if self.parts[table.name]:
                self._explain(table, _WHOLE if table.whole_split else sharding)
        if shards and not self.result.tasks and not self.result.held:
            self.result.manifest = self._manifest(sharding, chosen)
        return self.result

    def _chosen(self) -> set[str] | None:
        """The files that are taken as the source has them now. None means all."""
        if not self.listing.files:
            return set()
        if self.old.tables and not all(map(self._can_carry, self.old_shards)):
            return None
        if self.scope.only is not None:
            prefix = f"{self.state.split}/"
            return {key.removeprefix(prefix) for key in self.scope.only if key.startswith(prefix)}
        is_asked = any(self.scope.selects(table.name) for table in self.base)
        return (
            None
            if is_asked or self.state.pipeline.is_new_source or not self.old.complete
            else set()
        )

    @cached_property
    def old_shards(self) -> set[str]:
        return {
            s for t in self.base if t.name in self.old.tables for s in self.old.tables[t.name].parts
        }

    def _can_carry(self, shard: str) -> bool:
        """Whether an old shard's base tables are sound."""
        return all(
            (stored := self.old.tables.get(table.name))
            and (stored.version, stored.schema) == (table.version, table.schema_id)
            and (part := stored.parts.get(shard))
            and part.key
            and self._is_intact(part)
            for table in self.base
        )

    def _is_intact(self, part: Part) -> bool:
        for blob in part.blobs:
            if blob not in self.state.sound:
                path = self.snapshot.file(blob, "").located()
                if not (self.state.cache.is_intact(path, blob.hash) or self._is_document(blob)):
                    return False
                self.state.sound.add(blob)
        return True

    def _is_plain_intact(self, folder: StoragePath, name: str, blob: Blob) -> bool:
        if (name, blob) in self.state.sound or self.state.cache.is_intact(folder / name, blob.hash):
            self.state.sound.add((name, blob))
        return (name, blob) in self.state.sound

    def _is_document(self, blob: Blob) -> bool:
        """Format 1 has its summaries in memory only."""
        return not self.snapshot.disk.path(blob.name).exists() and bool(
            self.snapshot.disk.get(blob.name)
        )

    def _wanted(self, chosen: set[str] | None) -> dict[str, FileMetadata | None]:
        """The files that the tables are to have. None stands for one that has yet to be read."""
        files, wanted = self.listing.files, dict[str, FileMetadata | None]()
        for name in sorted(files.keys() | self.published.keys()):
            then, now = self.published.get(name), self.listing.known.get(name)
            is_taken = chosen is None or name in chosen
            if is_taken and name not in files:
                self.changes["files removed"].append(name)
            elif (
                not is_taken
                or not self.scope.is_settled(files[name])
                or (now and now.error and self.settings.on_bad_file == "fail")
            ):
                if then:
                    wanted[name] = then
            else:
                wanted[name] = now
                if now and now.error and not (then and then.identity == now.identity):
                    self.changes["bad files to skip"].append(name)
                elif not then or (now.identity != then.identity if now else not self.scope.force):
                    self.changes["files changed" if then else "files added"].append(name)
        if chosen is None and not self.changes:
            for name in sorted(self.old.left_out.keys() - self.result.bad.keys()):
                self.changes["bad files replaced or removed"].append(name)
        return wanted

    def _plan_shard(self, shard: str, wanted: dict[str, FileMetadata | None]) -> None:
        asked = wanted, [(each.name, each.version, each.schema_id) for each in self.tables.values()]
        if (settled := self.state.settled.get(shard)) and settled[0] == asked:
            for name, part in settled[1].items():
                self.parts[name][shard] = part
            return
        known = {name: facts for name, facts in wanted.items() if facts}
        unread = {
            name: facts
            for name, facts in known.items()
            if facts.error
            or not (now := self.listing.known.get(name))
            or now.identity != facts.identity
        }
        identity = files_identity(known) if len(known) == len(wanted) else None
        make = []
        for table in self.tables.values():
            if not table.whole_split:
                parts = [self.parts[name][shard] for name in table.inputs]
                inputs = [part.identity for part in parts if part] if all(parts) else None
                # With nothing to read, there is nothing to force.
                is_forced = not table.is_base or len(unread) < len(wanted)
                if self._needs_making(
                    table, shard, identity if table.is_base else inputs, is_forced
                ):
                    make.append(table.name)
        if not make:
            found = {name: each[shard] for name, each in self.parts.items() if shard in each}
            self.state.settled[shard] = asked, found
            return
        size = sum(
            facts.size if facts else self.listing.files[n].size for n, facts in wanted.items()
        )
        task = self._task(
            shard, make, size, {name: [self.parts[name].get(shard)] for name in self.tables}
        )
        if self.tables[make[0]].is_base:
            carried = [name for name, facts in unread.items() if not facts.error]
            holders = sorted({self.holder[name] for name in carried})
            if not all(map(self._can_carry, holders)):
                self.result.held += carried
                return
            place = self.state.collection, self.state.split
            old = {
                table.name: [
                    self.snapshot.files(place[0], table.name, place[1])[at] for at in holders
                ]
                for table in self.base
            }
            read = [self.listing.files[name] for name in wanted if name not in unread]
            task = replace(task, read=read, files=unread, carried=old)
        self.result.tasks.append(task)

    def _plan_whole(self, table: Table) -> None:
        (name,) = table.inputs
        parts, shard = list(self.parts[name].values()), _WHOLE.shard_of("")
        inputs = [part.identity for part in parts if part] if all(parts) else None
        if self._needs_making(table, shard, inputs) and not (self.result.tasks or self.result.held):
            self.result.tasks.append(self._task(shard, [table.name], 0, {name: parts}))

    def _needs_making(
        self, table: Table, shard: str, inputs: Sequence[object] | None, can_force: bool = True
    ) -> bool:
        """A part that is to be made again stands in for itself, in the keys of later tables."""
        key = "?" if inputs is None else table.key_for(self.settings, inputs)
        old, part = self.by_key.get(key), self.state.made.get(key)
        if not (can_force and self.scope.force and self.scope.selects(table.name)):
            is_current = old and self._is_intact(old)
            part = old if is_current else part or self.state.adopt(shard, table, key)
        self.parts[table.name][shard] = part or old
        if not part:
            self.result.stale[table.name].add(shard)
        return not part

    def _task(
        self, shard: str, make: list[str], size: int, parts: dict[str, list[Part | None]]
    ) -> ShardTask:
        there = {
            n: [p for p in each if p] for n, each in parts.items() if all(each) and n not in make
        }
        features = [table for table in self.tables.values() if table.is_feature]
        return ShardTask(
            self.kind, features, self.settings, self.state.split, shard, make, size, there
        )

    def _explain(self, table: Table, sharding: Sharding) -> None:
        reasons, stored = self.result.reasons[table.name], self.old.tables.get(table.name)
        if not stored:
            reasons[NOT_BUILT] = []
            return
        if table.is_base:
            reasons |= self.changes
        if self.scope.force and self.scope.selects(table.name):
            reasons["a rebuild was forced"] = []
        if stored.version != table.version:
            reasons["its code changed"] = []
        for name, value in table.chosen(self.settings).items():
            if stored.settings.get(name) != value:
                reasons[f"{name} changed from {stored.settings.get(name)} to {value}"] = []
        if stored.sharding != sharding.id:
            reasons["shards were redrawn"] = []
        if damaged := self._damaged(table.name, stored):
            reasons[_DAMAGED] = damaged
        if not reasons and self.parts[table.name] != stored.parts:
            reasons[
                "its records are lost" if table.is_base else "the tables it is made from changed"
            ] = []

    def _damaged(self, table: str, stored: StoredTable) -> list[str]:
        folder = self.snapshot.plain_folder(self.state.collection, table, self.state.split)
        parts = {stored.plain_name(shard): part for shard, part in stored.parts.items()}
        is_plain = self.state.pipeline.plain_folders
        there = set(plain_files(self.snapshot.disk.listed(folder))) if is_plain else ()
        return [
            f"{table}/{name}"
            for name in sorted({*parts, *there})
            if not (
                (part := parts.get(name))
                and self._is_intact(part)
                and (
                    not is_plain
                    or (name in there and self._is_plain_intact(folder, name, part.data))
                )
            )
        ]

    def _manifest(self, sharding: Sharding, chosen: set[str] | None) -> Manifest:
        tables = dict(self.old.tables)
        for name, table in self.tables.items():
            if parts := {shard: part for shard, part in self.parts[name].items() if part}:
                tables[name] = StoredTable(
                    parts,
                    (_WHOLE if table.whole_split else sharding).id,
                    table.schema_id,
                    table.version,
                    table.chosen(self.settings),
                    {each: tables[each].content for each in table.inputs},
                )
        left_out = self.old.left_out
        if chosen != set():
            fails = self.settings.on_bad_file == "fail"
            left_out = {name: str(file.error) for name, file in self.result.bad.items() if fails}
        new = Manifest(tables, sharding.bounds, self.old.complete or chosen is None, left_out)
        # A build that a bad file stops, and that changes no table, makes no snapshot.
        is_same = replace(new, left_out=self.old.left_out) == self.old
        return self.old if is_same and left_out.keys() >= self.old.left_out.keys() else new

"""Planning one split: a pure function of the source listing, the stored split and the tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tile_assets._src.build.listing import Listing
from tile_assets._src.build.scope import Scope
from tile_assets._src.build.stored_split import StoredSplit
from tile_assets._src.build.task import ShardTask
from tile_assets._src.errors import format_list
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.migrations.call_trees import may_lack_its_call_tree
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.schema.settings import Settings
from tile_assets._src.snapshots.manifest import Manifest, Part, StoredTable, identities
from tile_assets._src.snapshots.sharding import Sharding, redraw
from tile_assets._src.tables.table import Table, Tables, files_identity, with_inputs

NOT_BUILT = "not built yet"
_WHOLE_SPLIT = Sharding(())

Reasons = dict[str, list[str]]
"""Each reason for work, with the names of any files behind it."""
WantedFiles = dict[str, FileMetadata | None]
"""The files that the tables are to have. None stands for one that has yet to be read."""


def describe(reasons: Reasons, limit: int = 5) -> str:
    return "; ".join(
        f"{reason} ({len(names):,}): {format_list(names, limit)}" if names else reason
        for reason, names in reasons.items()
    )


@dataclass(frozen=True)
class Target:
    """The state that a split should reach."""

    kind: Kind
    split: str
    tables: Tables
    settings: Settings
    scope: Scope
    is_new_source: bool

    @cached_property
    def base_tables(self) -> list[Table]:
        return [table for table in self.tables.values() if table.is_base]


class MissingPart(NamedTuple):
    key: str
    shard: str
    table: Table


@dataclass
class SplitPlan:
    manifest: Manifest
    """The split as it will be, once there are no tasks left."""
    tasks: list[ShardTask] = field(default_factory=list)
    reasons: dict[str, Reasons] = field(default_factory=lambda: defaultdict(dict))
    """By table."""
    stale: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Each table's shards that are to be made."""
    missing: list[MissingPart] = field(default_factory=list)
    """The parts among those that another build may already have made."""
    shards: int = 0
    bad: dict[str, FileMetadata] = field(default_factory=dict)
    all_bad: bool = False
    held: list[str] = field(default_factory=list)
    """Files that cannot be read now, and whose rows would be lost if their shard were rebuilt."""

    @property
    def is_stale(self) -> bool:
        return any(self.reasons.values())


def plan_split(
    listing: Listing, stored: StoredSplit, target: Target, made: Mapping[str, Part]
) -> SplitPlan:
    """Return the work that is left. `made` has the parts that this build has finished, by key."""
    return _Planner(listing, stored, target, made).plan()


def selected_files(listing: Listing, stored: StoredSplit, target: Target) -> set[str] | None:
    """Return the files that are taken as the source has them now. None means all of them."""
    if not listing.files:
        return set()
    if not all(_is_reusable(stored, target, shard) for shard in _base_shards(stored, target)):
        return None
    if target.scope.only is not None:
        prefix = f"{target.split}/"
        return {key.removeprefix(prefix) for key in target.scope.only if key.startswith(prefix)}
    selects_base = any(target.scope.selects(table.name) for table in target.base_tables)
    if selects_base or target.is_new_source or not stored.manifest.complete:
        return None
    return set()


def choose_sharding(listing: Listing, stored: StoredSplit, kind: Kind) -> Sharding:
    if kind.streams:
        return Sharding(None)
    previous = Sharding(stored.manifest.bounds) if stored.manifest.tables else None
    return redraw(previous, {name: file.size for name, file in listing.files.items()})


def _base_shards(stored: StoredSplit, target: Target) -> set[str]:
    tables = (stored.manifest.tables.get(table.name) for table in target.base_tables)
    return {shard for table in tables if table for shard in table.parts}


def _is_reusable(stored: StoredSplit, target: Target, shard: str) -> bool:
    """Whether rows can be carried over from a stored shard's base tables."""
    for table in target.base_tables:
        old = stored.manifest.tables.get(table.name)
        if not old or (old.version, old.schema) != (table.version, table.schema_id):
            return False
        part = old.parts.get(shard)
        if not (part and part.key and stored.is_intact(part)):
            return False
    return True


def _identities(parts: Sequence[Part | None]) -> Sequence[object] | None:
    """Return what a key takes from these inputs, or None while one of them is yet to be made."""
    return identities(filter(None, parts)) if all(parts) else None


class _Planner:
    """The working state of one call of `plan_split`."""

    def __init__(
        self, listing: Listing, stored: StoredSplit, target: Target, made: Mapping[str, Part]
    ) -> None:
        self.listing, self.stored, self.target, self.made = listing, stored, target, made
        self.old, self.tables, self.scope = stored.manifest, target.tables, target.scope
        self.old_parts = {
            p.key: p for each in self.old.tables.values() for p in each.parts.values()
        }
        self.parts: dict[str, dict[str, Part | None]] = {name: {} for name in target.tables}
        """By table and shard, the part that is current or that stands in until it is remade."""
        self.file_changes: Reasons = defaultdict(list)
        self.result = SplitPlan(self.old)

    def plan(self) -> SplitPlan:
        result, selected = self.result, selected_files(self.listing, self.stored, self.target)
        sharding = Sharding(self.old.bounds)
        if selected != set():
            sharding = choose_sharding(self.listing, self.stored, self.target.kind)
            result.bad = self.listing.bad
            result.all_bad = len(result.bad) == len(self.listing.files)
        if selected is not None:
            unrecorded = _base_shards(self.stored, self.target) - self.stored.files_by_shard.keys()
            result.held += [f"shard {shard}" for shard in sorted(unrecorded)]

        shards: dict[str, WantedFiles] = defaultdict(dict)
        for name, metadata in self._wanted_files(selected).items():
            shards[sharding.shard_of(name)][name] = metadata
        result.shards = len(shards)
        for shard in sorted(shards):
            self._plan_shard(shard, shards[shard])
        for table in self.tables.values():
            if shards and table.whole_split == self.target.split:
                self._plan_whole_split(table)
            if self.parts[table.name]:
                self._explain(table, _WHOLE_SPLIT if table.whole_split else sharding)
        if shards and not result.tasks and not result.held:
            result.manifest = self._new_manifest(sharding, selected)
        return result

    def _wanted_files(self, selected: set[str] | None) -> WantedFiles:
        files, changes = self.listing.files, self.file_changes
        wanted: WantedFiles = {}
        for name in sorted(files.keys() | self.stored.files.keys()):
            old, new = self.stored.files.get(name), self.listing.known.get(name)
            is_selected = selected is None or name in selected
            if is_selected and name not in files:
                changes["files removed"].append(name)
                continue
            fails = new and new.error and self.target.settings.on_bad_file == "fail"
            if not is_selected or fails or not self.scope.is_settled(files[name]):
                if old:
                    wanted[name] = old
                continue
            wanted[name] = new
            is_same = bool(old and new and old.identity == new.identity)
            if new and new.error and not is_same:
                changes["bad files to skip"].append(name)
            elif not old:
                changes["files added"].append(name)
            elif not is_same and (new or not self.scope.force):  # A forced build hashes nothing.
                changes["files changed"].append(name)
        if selected is None and not changes:
            for name in sorted(self.old.left_out.keys() - self.result.bad.keys()):
                changes["bad files replaced or removed"].append(name)
        return wanted

    def _plan_shard(self, shard: str, wanted: WantedFiles) -> None:
        known = {name: metadata for name, metadata in wanted.items() if metadata}
        not_read = {
            name: each for name, each in known.items() if not self._is_in_source(name, each)
        }
        sources = files_identity(known) if len(known) == len(wanted) else None
        stored = ((name, self.stored.files.get(name)) for name in wanted if name not in not_read)
        outdated = [name for name, each in stored if each and may_lack_its_call_tree(each)]
        if outdated:
            self.file_changes["call trees to find again"] += outdated
        stale = []
        for table in self.tables.values():
            if table.whole_split:
                continue
            if table.is_base:
                has_files_to_read = len(not_read) < len(wanted)
                is_forced = (self.scope.forces(table.name) and has_files_to_read) or bool(outdated)
                inputs = sources
            else:
                is_forced = self.scope.forces(table.name)
                inputs = _identities([self.parts[name][shard] for name in table.inputs])
            if not self._find_part(table, shard, inputs, is_forced):
                stale.append(table.name)
        if not stale:
            return

        size = sum(each.size if each else self.listing.files[n].size for n, each in wanted.items())
        parts = {name: [self.parts[name].get(shard)] for name in self.tables}
        task = self._task(shard, stale, size, parts)
        if self.tables[stale[0]].is_base:
            self._add_base_task(task, wanted, not_read)
        else:
            self.result.tasks.append(task)

    def _is_in_source(self, name: str, wanted: FileMetadata) -> bool:
        """Whether the source has a good file with the wanted content."""
        found = self.listing.known.get(name)
        return not wanted.error and found is not None and found.identity == wanted.identity

    def _add_base_task(
        self, task: ShardTask, wanted: WantedFiles, not_read: dict[str, FileMetadata]
    ) -> None:
        """Plan the base tables of a shard. Good files that are not read keep their stored rows."""
        carried = [name for name, each in not_read.items() if not each.error]
        holders = sorted({self.stored.shard_of[name] for name in carried})
        if not all(_is_reusable(self.stored, self.target, shard) for shard in holders):
            self.result.held += carried
            return
        old_files = {
            table.name: [self.old.tables[table.name].parts[shard].data for shard in holders]
            for table in self.target.base_tables
        }
        read = [self.listing.files[name] for name in wanted if name not in not_read]
        self.result.tasks.append(replace(task, read=read, files=not_read, carried=old_files))

    def _plan_whole_split(self, table: Table) -> None:
        (name,) = table.inputs
        parts, shard = list(self.parts[name].values()), _WHOLE_SPLIT.shard_of("")
        part = self._find_part(table, shard, _identities(parts), self.scope.forces(table.name))
        if not (part or self.result.tasks or self.result.held):
            self.result.tasks.append(self._task(shard, [table.name], 0, {name: parts}))

    def _find_part(
        self, table: Table, shard: str, inputs: Sequence[object] | None, is_forced: bool
    ) -> Part | None:
        """Return the part with these inputs, or record that it must be made."""
        key = None if inputs is None else table.key_for(self.target.settings, inputs)
        old, part = (self.old_parts.get(key), self.made.get(key)) if key else (None, None)
        if old and not is_forced and self.stored.is_intact(old):
            part = old
        # A part that is remade will have the same key, so later tables can be planned from it.
        self.parts[table.name][shard] = part or old
        if not part:
            self.result.stale[table.name].add(shard)
            if key and not is_forced:
                self.result.missing.append(MissingPart(key, shard, table))
        return part

    def _task(
        self, shard: str, make: list[str], size: int, parts: dict[str, list[Part | None]]
    ) -> ShardTask:
        available = {
            name: [part for part in each if part]
            for name, each in parts.items()
            if all(each) and name not in make
        }
        features = [table for table in self.tables.values() if table.is_feature]
        kind, settings, split = self.target.kind, self.target.settings, self.target.split
        return ShardTask(kind, features, settings, split, shard, make, size, available)

    def _explain(self, table: Table, sharding: Sharding) -> None:
        reasons, old = self.result.reasons[table.name], self.old.tables.get(table.name)
        if not old:
            reasons[NOT_BUILT] = []
            return
        if table.is_base:
            reasons |= self.file_changes
        if self.scope.forces(table.name):
            reasons["a rebuild was forced"] = []
        if old.version != table.version:
            reasons[table.changes.get(old.version) or "its code changed"] = []
        for name, value in table.chosen(self.target.settings).items():
            if old.settings.get(name) != value:
                reasons[f"{name} changed from {old.settings.get(name)} to {value}"] = []
        if old.sharding != sharding.id:
            reasons["shards were redrawn"] = []
        damaged = {
            old.plain_name(s) for s, part in old.parts.items() if not self.stored.is_intact(part)
        }
        damaged.update(self.stored.damaged_plain.get(table.name, ()))
        if damaged:
            names = [f"{table.name}/{name}" for name in sorted(damaged)]
            reasons["a table file is missing or altered"] = names
        if not reasons and self.parts[table.name] != old.parts:
            cause = (
                "its records are lost" if table.is_base else "the tables it is made from changed"
            )
            reasons[cause] = []

    def _new_manifest(self, sharding: Sharding, selected: set[str] | None) -> Manifest:
        tables, feature_versions = dict(self.old.tables), dict(self.old.feature_versions)
        for name, table in self.tables.items():
            if parts := {shard: part for shard, part in self.parts[name].items() if part}:
                tables[name] = StoredTable(
                    parts,
                    (_WHOLE_SPLIT if table.whole_split else sharding).id,
                    table.schema_id,
                    table.version,
                    table.chosen(self.target.settings),
                    {each: tables[each].content for each in table.inputs},
                )
                behind = with_inputs(self.tables, [name]).values()
                feature_versions[name] = {f.name: f.version for f in behind if f.is_feature}
        feature_versions = {name: each for name, each in feature_versions.items() if each}
        left_out = self.old.left_out
        if selected != set():
            fails = self.target.settings.on_bad_file == "fail"
            left_out = {name: str(file.error) for name, file in self.result.bad.items() if fails}
        is_complete = self.old.complete or selected is None
        new = Manifest(tables, sharding.bounds, is_complete, left_out, feature_versions)
        # A build that a bad file stops, and that changes no table, makes no snapshot.
        is_same = replace(new, left_out=self.old.left_out) == self.old
        return self.old if is_same and left_out.keys() >= self.old.left_out.keys() else new

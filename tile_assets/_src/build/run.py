"""Building one collection: plan and work until nothing is stale, and then commit once."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tile_assets._src.build.commit import commit_collection
from tile_assets._src.build.listing import Scope
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.planner import Reasons, SplitPlan, SplitState
from tile_assets._src.build.task import ShardResult, ShardTask, make_shard
from tile_assets._src.errors import Option, TileAssetsError, format_list, plural
from tile_assets._src.migrations.format_1 import migrate
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.garbage import collect_if_due
from tile_assets._src.snapshots.lease import Lease, leased
from tile_assets._src.snapshots.manifest import Blob, Part
from tile_assets._src.snapshots.plain_folders import separate_plain_files, update_plain_folders
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.stored_file import fresh_hash
from tile_assets._src.storage.files import StoragePath, signature
from tile_assets._src.tables.table import Table, Tables, with_inputs


@dataclass
class Outcome:
    """What a run did. Files are named `<split>/<file_id>`."""

    snapshot: Snapshot
    tables: Tables = field(default_factory=dict)
    """Those that it was about."""
    committed: bool = False
    changed: set[tuple[str, str]] = field(default_factory=set)
    """The splits and tables that it made anew, or whose rows it changed."""
    reasons: dict[str, dict[str, Reasons]] = field(default_factory=dict)
    """By split and table."""
    rebuilt: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """How many shards were made, by split and table."""
    bad: dict[str, FileMetadata] = field(default_factory=dict)
    """The bad files that were not skipped."""
    stopped: bool = False
    """Whether they kept the later tables from being built."""
    failures: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The offending files for each `table/check` that failed."""

    def require_checks(self, collection: str) -> None:
        if self.failures:
            raise TileAssetsError(
                "".join(
                    f"The check {collection}/{check} failed for {format_list(files)}. "
                    for check, files in self.failures.items()
                )
                + "No table was changed. This is a fault in tile-assets, not in the files. Try ",
                Option("force", True),
                ", and report it if it persists.",
            )

    def require_success(self, collection: str) -> None:
        self.require_checks(collection)
        if self.stopped:
            raise bad_files_error(collection, self.bad)


def bad_files_error(collection: str, bad: Mapping[str, FileMetadata]) -> TileAssetsError:
    them = "it" if len(bad) == 1 else "them"
    return TileAssetsError(
        f"{collection} has {plural(len(bad), 'bad file')}:\n"
        + "".join(f"  {key}.npz: {file.error}.\n" for key, file in bad.items())
        + f"Replace or remove {them}, or use ",
        Option("on_bad_file", "skip"),
        f" to build without {them}.",
    )


def build_collection(
    pipeline: Pipeline, collection: str, splits: Sequence[str], scope: Scope
) -> Outcome:
    """Bad files and failed checks are reported in the outcome."""
    tables = pipeline.tables(pipeline.store.latest(), collection)
    reads_source = any(scope.selects(name) for name, table in tables.items() if table.is_base)
    if reads_source or pipeline.is_new_source:
        pipeline.require_fit([collection], splits)
    pipeline = replace(pipeline, store=migrate(pipeline.store))
    if pipeline.plain_folders and isinstance(pipeline.store.root, Path):
        separate_plain_files(pipeline.store)
    with leased(pipeline.store, collection) as lease:
        outcome = _Run(pipeline, collection, splits, scope, lease).execute()
    try:
        collect_if_due(pipeline.store)
    except (TileAssetsError, OSError) as error:
        pipeline.reporter.note(f"Old snapshots were not collected. {error}")
    return outcome


class _Run:
    def __init__(
        self, pipeline: Pipeline, collection: str, splits: Sequence[str], scope: Scope, lease: Lease
    ) -> None:
        self.pipeline, self.collection, self.scope, self.lease = pipeline, collection, scope, lease
        self.outcome = Outcome(pipeline.store.latest())
        self.start = self.outcome.snapshot
        self.states = {split: self._state(split, scope) for split in splits}
        self.columns: dict[str, dict[str, str]] = {}
        """Of the features that have been run for the first time."""
        self.remembered = False
        self.finished: dict[str, dict[str, tuple[Part, bool]]] = {}
        self.written: dict[str, str | None] = {}
        """The signature of each file that a task has just hashed."""

    def _state(self, split: str, scope: Scope) -> SplitState:
        return SplitState(
            self.pipeline,
            self.collection,
            split,
            scope,
            adopt=partial(self._adopt, split),
            has_notes=lambda shard: f"{self.collection}.{split}.{shard}" in self.lease.notes,
        )

    def execute(self) -> Outcome:
        outcome = self.outcome
        while True:
            parent = outcome.snapshot = self.pipeline.store.latest()
            self._start_from(parent)
            plans = self._work()
            if outcome.failures or self._commit(parent, plans):
                break
            self.pipeline.refresh()  # Another build committed first.
            for state in self.states.values():
                state.look_again()
        self._finish()
        if held := [f"{split}/{name}" for split, plan in plans.items() for name in plan.held]:
            raise TileAssetsError(
                f"The base tables of {self.collection} need rebuilding, but that would lose the "
                f"rows of {format_list(held)}, which the source has lost, or is still copying, or "
                "has only as a bad file. Restore or remove them, or use ",
                Option("on_bad_file", "skip"),
                ".",
            )
        return outcome

    def _start_from(self, parent: Snapshot) -> None:
        pipeline, name, now = self.pipeline, self.collection, Pipeline.open(self.pipeline.options)
        if (now.source.root, now.settings) != (pipeline.source.root, pipeline.settings):
            # Another build has been given what this one takes from the output's memory.
            pipeline = self.pipeline = replace(pipeline, source=now.source, settings=now.settings)
            self.states = {split: self._state(split, s.scope) for split, s in self.states.items()}
        pipeline.require_compatible(parent, [name])
        kept = pipeline.starting_point(parent)
        self.start = kept.readable(name)
        for split in set(kept.splits(name)) - {*self.states}.intersection(
            pipeline.source.splits(name)
        ):
            kept.manifest(name, split)  # A damaged one that this run cannot make anew stops it.
        code = [feature.function for feature in pipeline.features]
        pipeline.engine.prepare(list(pipeline.source.folders.values()), [parent.disk.root], code)

    def _work(self) -> dict[str, SplitPlan]:
        """Each round learns what the next must know: bad files, features' columns, summaries."""
        while not self.outcome.failures:
            plans = self._plan()
            tasks = [task for plan in plans.values() if not plan.held for task in plan.tasks]
            unknown = {n for n, t in self.outcome.tables.items() if t.is_feature and not t.values}
            if trials := [task for task in tasks if unknown.intersection(task.make)]:
                tasks = [min(trials, key=lambda task: task.size)]
            elif self._widen():
                continue
            if not tasks:
                return plans
            self.pipeline.reporter.progress(self.collection, 0, len(tasks))
            work = partial(make_shard, self.lease.writer)
            results = self.pipeline.engine.map(work, tasks, lambda task: task.memory)
            for done, (task, result) in enumerate(results, 1):
                self._take(task, result)
                self.pipeline.reporter.progress(self.collection, done, len(tasks))
        return {}

    def _plan(self) -> dict[str, SplitPlan]:
        outcome, scope = self.outcome, self.scope
        forced = [f.name for f in self.pipeline.features if scope.force and scope.selects(f.name)]
        tables = self.pipeline.tables(
            self.start, self.collection, {name: {} for name in forced} | self.columns
        )
        outcome.tables = with_inputs(
            tables, () if outcome.stopped else filter(scope.selects, tables)
        )
        plans = {
            split: state.plan(self.start, outcome.tables) for split, state in self.states.items()
        }
        skips = self.pipeline.settings.on_bad_file == "skip"
        if skips and any(plan.all_bad for plan in plans.values()):
            skips = self.pipeline.has_good_file()
        outcome.bad, is_news = {}, False
        for split, plan in plans.items():
            outcome.reasons.setdefault(split, plan.reasons)
            if not skips:
                outcome.bad |= {f"{split}/{name}": file for name, file in plan.bad.items()}
                is_news |= bool(plan.bad.keys() - self.states[split].listing.known_bad)
                if plan.all_bad:  # Most likely the wrong folder, so the split stays as it is.
                    plans[split] = SplitPlan(
                        self.start.manifest(self.collection, split), all_bad=True
                    )
        # Automation stops at a bad file once. After that it only warns, so other files flow on.
        if outcome.bad and (is_news or scope.settled_by is None) and not outcome.stopped:
            outcome.stopped = True
            return self._plan()
        return plans

    def _widen(self) -> bool:
        """Readers open a table across its splits, so a schema changes in all of them at once."""
        before = len(self.states)
        for split in set(self.start.splits(self.collection)) - self.states.keys():
            stored = self.start.manifest(self.collection, split).tables
            tables = self.outcome.tables
            if changed := {
                n for n in stored if n in tables and stored[n].schema != tables[n].schema_id
            }:
                self.states[split] = self._state(
                    split, Scope(frozenset(changed), settled_by=self.scope.settled_by)
                )
        return len(self.states) > before

    def _take(self, task: ShardTask, result: ShardResult) -> None:
        state = self.states[task.split]
        state.listing.known |= result.read
        self.columns |= result.learned
        for check, names in result.failures.items():
            self.outcome.failures[check] += [f"{task.split}/{name}" for name in names]
        parts = {name: self._kept(state, part) for name, part in result.parts.items()}
        state.made |= {part.key: part for part in parts.values()}
        for part in result.parts.values():
            self.written |= {blob.name: self._signature(blob) for blob in part.blobs}
        self.outcome.rebuilt[task.split].update(list(parts))
        if any(not facts.error for facts in result.read.values()):
            self._remember()
        if parts:
            self.lease.note_finished(f"{self.collection}.{task.split}.{task.shard}", parts)

    def _remember(self) -> None:
        """Only once a file has proved good, so that a wrong source is never remembered."""
        if not self.remembered:
            self.pipeline.save_settings()
            self.remembered = True

    def _kept(self, state: SplitState, part: Part) -> Part:
        """The snapshot's own files where it has the same bytes. Damaged ones are mended."""
        old = {blob.hash: blob for blob in self.start.manifest(self.collection, state.split).blobs}

        def kept(blob: Blob) -> Blob:
            disk, twin = self.pipeline.store.disk, old.get(blob.hash, blob)
            if twin != blob and fresh_hash(disk.path(twin.name)) != twin.hash:
                disk.copy(disk.path(blob.name), twin.name)
                state.cache.distrust()
            return twin

        return part._replace(data=kept(part.data), summary=part.summary and kept(part.summary))

    def _adopt(self, split: str, shard: str, table: Table, key: str) -> Part | None:
        place, state = f"{self.collection}.{split}.{shard}", self.states[split]
        if place not in self.finished:
            self.finished[place] = {
                part.key: (part, ended) for part, ended in self.lease.finished(place)
            }
        part, ended = self.finished[place].get(key, (None, False))
        # What a feature calls may have been edited since, above all if it made that build fail.
        if not part or (table.is_feature and ended):
            return None
        data, summary = self.lease.adopt(part.data), part.summary and self.lease.adopt(part.summary)
        if not data or bool(summary) != bool(part.summary):
            del self.finished[place][key]
            return None
        state.made[key] = self._kept(state, part._replace(data=data, summary=summary))
        return state.made[key]

    def _commit(self, parent: Snapshot, plans: dict[str, SplitPlan]) -> bool:
        sound = {s: p for s, p in plans.items() if p.shards and not p.all_bad and not p.held}
        if not sound:
            return True
        self._remember()
        snapshot = commit_collection(
            self.pipeline,
            self.lease,
            parent,
            self.collection,
            self.outcome.tables,
            {split: plan.manifest for split, plan in sound.items()},
            self.outcome.reasons,
        )
        if snapshot:
            self.outcome.snapshot, self.outcome.committed = snapshot, snapshot is not parent
            self.outcome.changed = {
                (split, name)
                for split, plan in sound.items()
                for name, table in plan.manifest.tables.items()
                if self.outcome.rebuilt[split][name]
                or table != self.start.manifest(self.collection, split).tables.get(name)
            }
        return bool(snapshot)

    def _signature(self, blob: Blob) -> str | None:
        """None for an object in a bucket, where it would take a request."""
        with suppress(FileNotFoundError):
            if isinstance(path := self.pipeline.store.disk.path(blob.name), Path):
                return signature(path.stat())
        return None

    def _finish(self) -> None:
        snapshot, store = self.outcome.snapshot, self.pipeline.store
        is_whole = not (self.outcome.stopped or self.outcome.failures)
        start = self.pipeline.starting_point(snapshot)
        snapshot = start.readable(self.collection)
        if is_whole and snapshot == start:  # A damaged manifest may name any of our files.
            blobs = snapshot.manifests.get(self.collection, {})
            manifests = [snapshot.manifest(self.collection, split) for split in blobs]
            kept = [*blobs.values(), *(blob for each in manifests for blob in each.blobs)]
            self.lease.discard_all_but({blob.name for blob in kept})
        if self.outcome.committed:
            store.disk.forget()
        # Our own files need no second hashing, unless something has touched them since the first.
        untouched = {
            blob
            for split in self.states
            for blob in snapshot.manifest(self.collection, split).blobs
            if self.written.get(blob.name, "") == self._signature(blob)
        }
        copied: dict[StoragePath, str] = {}
        checks = {split: state.cache.is_intact for split, state in self.states.items()}
        if snapshot.splits(self.collection) == self.outcome.snapshot.splits(self.collection):
            copied = update_plain_folders(store, self.collection, checks)
        for split, state in self.states.items():
            for path, found in copied.items():
                if path.parent.name == f"split={split}":
                    state.cache.mark_verified(path, found)
            for blob in snapshot.manifest(self.collection, split).blobs:
                learn = state.cache.mark_verified if blob in untouched else state.cache.is_intact
                learn(store.disk.path(blob.name), blob.hash)
            state.cache.failures = {
                check: ours
                for check, names in self.outcome.failures.items()
                if (ours := [name for name in names if name.startswith(f"{split}/")])
            }
            if state.listing.files:
                state.listing.save()
                state.cache.save()

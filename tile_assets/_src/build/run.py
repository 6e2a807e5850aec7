"""Building one collection: plan and run tasks until nothing is stale, and then commit once."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tile_assets._src.build.commit import commit_collection
from tile_assets._src.build.feature_sample import differing_columns
from tile_assets._src.build.finished_parts import FinishedParts
from tile_assets._src.build.outcome import Outcome
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.planner import SplitPlan
from tile_assets._src.build.scope import Scope
from tile_assets._src.build.source_reader import STREAMING_MEMORY
from tile_assets._src.build.split_state import SplitState
from tile_assets._src.build.task import ShardResult, ShardTask, finished_shard, make_shard
from tile_assets._src.errors import DamagedError, Option, TileAssetsError, format_list
from tile_assets._src.migrations.layout_conversion import (
    convert_layouts,
    needs_conversion,
    splits_to_convert,
)
from tile_assets._src.migrations.stores import migrate, separate_plain_files
from tile_assets._src.parquet.polars_io import read_parquet
from tile_assets._src.snapshots.garbage import collect_if_due
from tile_assets._src.snapshots.lease import Lease, leased
from tile_assets._src.snapshots.manifest import Part
from tile_assets._src.snapshots.plain_folders import update_plain_folders
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.costs import BY_NAME
from tile_assets._src.tables.table import Table, with_inputs
from tile_assets._src.utils.machine import this_process

_MUCH_TO_STREAM = 20 * 10**6
"""Layout files of this size together inflate to several gigabytes."""


def build_collection(
    pipeline: Pipeline, collection: str, splits: Sequence[str], scope: Scope
) -> Outcome:
    """Build one collection.

    Bad files and failed checks are in the outcome, and other errors raise.
    """
    tables = pipeline.tables(pipeline.store.latest(), collection)
    reads_source = any(scope.selects(name) for name, table in tables.items() if table.is_base)
    if reads_source or pipeline.is_new_source:
        pipeline.require_safe_build([collection], splits)
    pipeline = replace(pipeline, store=migrate(pipeline.store))
    if pipeline.plain_folders:
        separate_plain_files(pipeline.store, collection)
    convert_old_layouts(pipeline, [collection])
    with leased(pipeline.store, collection) as lease:
        outcome = _CollectionBuild(pipeline, collection, splits, scope, lease).run()
    try:
        collect_if_due(pipeline.store)
    except (TileAssetsError, OSError) as error:
        pipeline.reporter.note(f"Old snapshots were not collected. {error}")
    return outcome


def convert_old_layouts(pipeline: Pipeline, collections: Sequence[str]) -> None:
    """Convert the collections whose latest tables have an older format."""
    latest = pipeline.store.latest()
    for collection in (name for name in collections if needs_conversion(latest, name)):
        store = migrate(pipeline.store)
        if splits_to_convert(latest, collection):
            pipeline.reporter.note(f"Converting the layouts of {collection} to format 3.")
        pipeline.engine.prepare([], [store.storage.root])
        convert_layouts(
            store, collection, partial(pipeline.engine.map, memory=lambda _: STREAMING_MEMORY)
        )


class _CollectionBuild:
    def __init__(
        self, pipeline: Pipeline, collection: str, splits: Sequence[str], scope: Scope, lease: Lease
    ) -> None:
        self.pipeline, self.collection, self.scope, self.lease = pipeline, collection, scope, lease
        self.finished = FinishedParts(lease, collection)
        self.outcome = Outcome(pipeline.store.latest())
        self.start = self.outcome.snapshot
        """What this build keeps of the snapshot that it builds on."""
        self.states = {split: self._new_state(split, scope) for split in splits}
        self.feature_columns: dict[str, dict[str, str]] = {}
        """The columns of the features that have just run for the first time."""
        self.has_saved_settings = False

    def run(self) -> Outcome:
        while True:
            parent = self.outcome.snapshot = self.pipeline.store.latest()
            self._start_from(parent)
            plans = self._make_stale_parts()
            if self.outcome.failures or self._commit(parent, plans):
                break
            self.pipeline.refresh()  # Another build committed first.
            for state in self.states.values():
                state.refresh()
        self._clean_up()
        held = [f"{split}/{name}" for split, plan in plans.items() for name in plan.held]
        if held:
            raise TileAssetsError(
                f"The base tables of {self.collection} need rebuilding, but that would lose the "
                f"rows of {format_list(held)}, which the source has lost, or is still copying, or "
                "has only as a bad file. Restore or remove them, or use ",
                Option("on_bad_file", "skip"),
                ".",
            )
        return self.outcome

    def _new_state(self, split: str, scope: Scope) -> SplitState:
        noted = self.finished.noted_shards(split)
        return SplitState(self.pipeline, self.collection, split, scope, noted)

    def _start_from(self, parent: Snapshot) -> None:
        pipeline, current = self.pipeline, Pipeline.open(self.pipeline.options)
        if (current.source.root, current.settings) != (pipeline.source.root, pipeline.settings):
            # Another build has changed the saved source or settings, which this one follows.
            pipeline = replace(pipeline, source=current.source, settings=current.settings)
            self.pipeline = pipeline
            self.states = {
                split: self._new_state(split, s.scope) for split, s in self.states.items()
            }
        pipeline.require_compatible(parent, [self.collection])
        kept = pipeline.starting_point(parent)
        self.start = kept.readable(self.collection)
        rebuildable = self.states.keys() & pipeline.source.splits(self.collection)
        for split in set(kept.splits(self.collection)) - rebuildable:
            kept.manifest(self.collection, split)  # Raises if it is damaged.
        code = [feature.function for feature in pipeline.features]
        pipeline.engine.prepare(list(pipeline.source.folders.values()), [parent.storage.root], code)

    def _make_stale_parts(self) -> dict[str, SplitPlan]:
        """Return the plans that have no work left.

        A round of tasks can find a bad file or a new feature's columns, which changes the plan.
        """
        while not self.outcome.failures:
            plans = self._plan()
            if self._adopt_finished_parts(plans):
                continue
            tasks = [task for plan in plans.values() if not plan.held for task in plan.tasks]
            if trial := self._trial_of_new_features(tasks):
                tasks = [trial]
            elif self._add_splits_with_outdated_schemas():
                continue
            if not tasks:
                return plans
            self._run_tasks(tasks)
        return {}

    def _plan(self) -> dict[str, SplitPlan]:
        outcome, scope = self.outcome, self.scope
        # A forced feature may come out with other columns.
        forced: dict[str, dict[str, str]] = {
            each.name: {} for each in self.pipeline.features if scope.forces(each.name)
        }
        tables = self.pipeline.tables(self.start, self.collection, forced | self.feature_columns)
        selected = [] if outcome.stopped else [name for name in tables if scope.selects(name)]
        outcome.tables = with_inputs(tables, selected)
        plans = {
            split: each.plan(self.start, outcome.tables) for split, each in self.states.items()
        }
        for split, plan in plans.items():
            outcome.reasons.setdefault(split, plan.reasons)

        outcome.bad, has_new_bad_file = {}, False
        for split, plan in () if self._skips_bad_files(plans) else plans.items():
            outcome.bad |= {f"{split}/{name}": file for name, file in plan.bad.items()}
            has_new_bad_file |= bool(plan.bad.keys() - self.states[split].source.known_bad)
            if plan.all_bad:  # It is most likely the wrong folder, so the split stays as it is.
                plans[split] = SplitPlan(self.start.manifest(self.collection, split), all_bad=True)
        # Automation stops at a bad file only once, so that other files keep arriving.
        is_automated = scope.settled_by is not None
        if outcome.bad and (has_new_bad_file or not is_automated) and not outcome.stopped:
            outcome.stopped = True
            return self._plan()
        return plans

    def _skips_bad_files(self, plans: Mapping[str, SplitPlan]) -> bool:
        """Whether bad files are skipped. They never are in a source that has no good file."""
        if self.pipeline.settings.on_bad_file != "skip":
            return False
        return not any(plan.all_bad for plan in plans.values()) or self.pipeline.has_good_file()

    def _adopt_finished_parts(self, plans: Mapping[str, SplitPlan]) -> bool:
        adopted = [
            self.finished.adopt(self.states[split], self.start, missing)
            for split, plan in plans.items()
            for missing in plan.missing
        ]
        return any(adopted)

    def _trial_of_new_features(self, tasks: Sequence[ShardTask]) -> ShardTask | None:
        """Return the smallest task that will show the columns of a feature that has never run."""
        tables = self.outcome.tables
        unknown = {name for name, each in tables.items() if each.is_feature and not each.values}
        trials = [task for task in tasks if unknown.intersection(task.make)]
        return min(trials, key=lambda task: task.size, default=None)

    def _add_splits_with_outdated_schemas(self) -> bool:
        """Add the other splits whose schema must change too.

        Readers open a table across its splits.
        """
        tables, is_added = self.outcome.tables, False
        for split in set(self.start.splits(self.collection)) - self.states.keys():
            stored = self.start.manifest(self.collection, split).tables
            shared = stored.keys() & tables.keys()
            outdated = {name for name in shared if stored[name].schema != tables[name].schema_id}
            if outdated:
                scope = Scope(frozenset(outdated), settled_by=self.scope.settled_by)
                self.states[split], is_added = self._new_state(split, scope), True
        return is_added

    def _run_tasks(self, tasks: Sequence[ShardTask]) -> None:
        engine, reporter = self.pipeline.engine, self.pipeline.reporter
        reporter.progress(self.collection, 0, len(tasks))
        if (
            len(tasks) > 1
            and tasks[0].kind.streams
            and sum(t.size for t in tasks) > _MUCH_TO_STREAM
        ):
            engine.start_processes()
        work = partial(make_shard, self.lease.writer, this_process())
        results, finished = engine.map(work, tasks, lambda task: task.memory), []
        for done, (task, result) in enumerate(results, 1):
            state = self.states[task.split]
            state.source.known |= result.read
            self.feature_columns |= result.learned
            for check, names in result.failures.items():
                self.outcome.failures[check] += [f"{task.split}/{name}" for name in names]
            self.outcome.rebuilt[task.split].update(list(result.parts))
            if any(not file.error for file in result.read.values()):
                self._save_settings()
            self.finished.add(state, self.start, task.shard, result.parts)
            finished.append((task, result))
            reporter.progress(self.collection, done, len(tasks))
        self._record_samples(finished)
        self._retire_changed_features(finished)

    def _record_samples(self, finished: Sequence[tuple[ShardTask, ShardResult]]) -> None:
        """Check each user's feature that has just run, on its shard with the most files."""

        def preference(name: str, done: tuple[ShardTask, ShardResult]) -> tuple[bool, int, int]:
            task, result = done
            files = result.parts.get("file") or task.parts["file"][0]
            is_unfit = task.split == "test" or not result.parts[name].rows  # A curation skips test.
            return is_unfit, -files.rows, task.size

        for name in (each.name for each in self.pipeline.features if each.name not in BY_NAME):
            if made := [(task, result) for task, result in finished if name in result.parts]:
                chosen = min(made, key=partial(preference, name))
                shard = finished_shard(self.lease.writer, *chosen)
                self.pipeline.versions.record_sample(shard, name)

    def _retire_changed_features(self, finished: Sequence[tuple[ShardTask, ShardResult]]) -> None:
        """Give a new version to each forced feature that has given other values for a shard."""
        for feature in self.pipeline.features:
            if feature.name not in BY_NAME and self.scope.forces(feature.name):
                made = [(task, done.parts.get(feature.name)) for task, done in finished]
                if any(part and self._has_other_values(feature, task, part) for task, part in made):
                    versions = self.pipeline.versions.retire(feature)
                    self.pipeline = replace(self.pipeline, versions=versions)

    def _has_other_values(self, feature: Table, task: ShardTask, new: Part) -> bool:
        stored = self.start.manifest(self.collection, task.split).tables.get(feature.name)
        old = stored.parts.get(task.shard) if stored else None
        if not old or old.key != new.key or old.data.hash == new.data.hash:
            return False
        with suppress(DamagedError):
            files = (self.start.file(part.data, feature.name).verified() for part in (old, new))
            before, after = map(read_parquet, files)
            return bool(differing_columns(feature, before, after))
        return False

    def _save_settings(self) -> None:
        """Save the source and settings.

        Called after the first valid file, so a wrong source is never saved.
        """
        if not self.has_saved_settings:
            self.pipeline.save_settings()
            self.has_saved_settings = True

    def _commit(self, parent: Snapshot, plans: Mapping[str, SplitPlan]) -> bool:
        """Commit the plans. Returns False if another build has committed since `parent`."""
        manifests = {
            split: plan.manifest
            for split, plan in plans.items()
            if plan.shards and not plan.all_bad and not plan.held
        }
        if not manifests:
            return True
        self._save_settings()
        outcome = self.outcome
        snapshot = commit_collection(
            self.pipeline,
            self.lease,
            parent,
            self.collection,
            outcome.tables,
            manifests,
            outcome.reasons,
        )
        if not snapshot:
            return False
        outcome.snapshot, outcome.committed = snapshot, snapshot is not parent
        for split, manifest in manifests.items():
            old = self.start.manifest(self.collection, split).tables
            for name, table in manifest.tables.items():
                if outcome.rebuilt[split][name] or table != old.get(name):
                    outcome.changed.add((split, name))
        return True

    def _clean_up(self) -> None:
        """Discard unused files, update the plain folders, and save the caches."""
        outcome, store, collection = self.outcome, self.pipeline.store, self.collection
        kept = self.pipeline.starting_point(outcome.snapshot)
        snapshot = kept.readable(collection)
        # A damaged manifest may name any of our files, and a stopped build's files are reused.
        if snapshot == kept and not (outcome.stopped or outcome.failures):
            self.lease.discard_all_but(snapshot.file_names(collection))
        if outcome.committed:
            store.storage.forget()

        for split, state in self.states.items():
            for blob in snapshot.manifest(collection, split).blobs:
                if self.finished.is_untouched(blob):
                    state.cache.mark_verified(store.storage.path(blob.name), blob.hash)
                else:
                    state.cache.is_intact(store.storage.path(blob.name), blob.hash)
        if snapshot.splits(collection) == outcome.snapshot.splits(collection):
            checks = {split: state.cache.is_intact for split, state in self.states.items()}
            for path, found in update_plain_folders(store, collection, checks).items():
                split = path.parent.name.removeprefix("split=")
                self.states[split].cache.mark_verified(path, found)
        for state in self.states.values():
            self._save_cache(state)

    def _save_cache(self, state: SplitState) -> None:
        state.cache.failures = {}
        for check, names in self.outcome.failures.items():
            if own := [name for name in names if name.startswith(f"{state.split}/")]:
                state.cache.failures[check] = own
        if state.source.files:
            state.source.save()
            state.cache.save()

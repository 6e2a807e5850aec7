"""Gathers what the planner needs for one split. All the reading that a plan takes is here."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property

from tile_assets._src.build.listing import SourceTracker
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.planner import (
    SplitPlan,
    Target,
    choose_sharding,
    plan_split,
    selected_files,
)
from tile_assets._src.build.scope import Scope
from tile_assets._src.build.stored_split import StoredSplit, inspect_split
from tile_assets._src.kinds import kind_of
from tile_assets._src.snapshots.cache import Cache
from tile_assets._src.snapshots.manifest import Part
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.table import Tables


@dataclass
class SplitState:
    """What a build has learned about one split. It lasts from one plan to the next."""

    pipeline: Pipeline
    collection: str
    split: str
    scope: Scope
    noted_shards: Container[str] = ()
    """The shards of which other builds have left finished parts."""
    made: dict[str, Part] = field(default_factory=dict)
    """The parts that this build has finished or adopted, by key."""
    _stored: dict[object, StoredSplit] = field(default_factory=dict)

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.pipeline.store.storage, self.collection, self.split)

    @cached_property
    def source(self) -> SourceTracker:
        return SourceTracker(self.pipeline, self.collection, self.split, self.scope, self.cache)

    def plan(self, snapshot: Snapshot, tables: Tables) -> SplitPlan:
        pipeline, kind = self.pipeline, kind_of(self.collection)
        target = Target(
            kind, self.split, tables, pipeline.settings, self.scope, pipeline.is_new_source
        )
        listing, stored = self.source.listing, self._inspect(snapshot, tables)
        has_unknown_files = len(listing.known) < len(listing.files)
        if has_unknown_files and selected_files(listing, stored, target) != set():
            # A hash shows whether the stored rows, or another build's, are still right.
            sharding = choose_sharding(listing, stored, kind)
            noted = [name for name in listing.files if sharding.shard_of(name) in self.noted_shards]
            self.source.hash_unknown([*stored.files, *noted], stored.files)
        return plan_split(self.source.listing, stored, target, self.made)

    def refresh(self) -> None:
        self.source.refresh()
        self._stored.clear()

    def _inspect(self, snapshot: Snapshot, tables: Tables) -> StoredSplit:
        key = snapshot.manifests.get(self.collection, {}).get(self.split), tuple(tables)
        if key not in self._stored:
            self._stored[key] = inspect_split(
                snapshot,
                self.collection,
                self.split,
                tables,
                self.cache,
                plain_folders=self.pipeline.plain_folders,
            )
        return self._stored[key]

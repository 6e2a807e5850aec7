"""A source, an output and the settings in force, with the rules for putting them together."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tile_assets._src.build.feature_versions import FeatureVersions
from tile_assets._src.build.progress import Reporter, SilentReporter
from tile_assets._src.build.source_reader import read_file
from tile_assets._src.engines.local_engine import Engine, LocalEngine
from tile_assets._src.errors import Option, TileAssetsError, format_list
from tile_assets._src.kinds import kind_of
from tile_assets._src.options import Options, chosen_settings
from tile_assets._src.read.output import open_store, stored_features
from tile_assets._src.schema.collections import SPLITS, TILE_XLA, in_order
from tile_assets._src.schema.settings import Settings
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.store import Store
from tile_assets._src.sources.discovery import Source
from tile_assets._src.storage.uri import resolve_uri
from tile_assets._src.tables.costs import ALL_COSTS, with_built_in
from tile_assets._src.tables.file import PRUNING_NOTE
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.table import Table
from tile_assets._src.tables.user_features import with_columns


@dataclass(frozen=True)
class Pipeline:
    options: Options
    versions: FeatureVersions
    store: Store
    source: Source
    settings: Settings
    is_new_source: bool
    plain_folders: bool
    prunes: bool = False
    """Whether it may remove what the source or the project no longer has."""
    is_automated: bool = False
    """Then the source is the one that was remembered when the run was asked for."""
    engine: Engine = field(default_factory=LocalEngine)
    reporter: Reporter = field(default_factory=SilentReporter)

    @classmethod
    def open(cls, options: Options, *, prunes: bool = False, runs_samples: bool = True) -> Self:
        """Open the output, and fill in what the options leave to it."""
        store = open_store(options.out)
        defaults, latest = store.defaults(), store.latest()
        built = latest.collections
        # A built-in feature that the output has is kept up to date, since its code is always here.
        stored = [] if prunes else [f["name"] for each in latest.features.values() for f in each]
        versions = FeatureVersions(with_built_in(options.own_tables, stored), latest, runs_samples)
        root = resolve_uri(
            options.source
            or os.environ.get("TILE_ASSETS_SOURCE")
            or defaults.source
            or "data/sample"
        )
        is_new, unnamed = str(root) != defaults.source, defaults.source_collection
        if len(options.collections) == 1 and (is_new or unnamed not in built):
            unnamed = options.collections[0]
        elif is_new and unnamed not in built:
            unnamed = TILE_XLA
        source = Source(root, unnamed, (*options.collections, *built))
        settings = replace(defaults.settings, **chosen_settings(options))
        plain = defaults.plain_folders if options.plain_folders is None else options.plain_folders
        return cls(options, versions, store, source, settings, is_new, plain, prunes)

    @property
    def features(self) -> tuple[Table, ...]:
        """The project's features and curation, with their current versions."""
        return self.versions.current

    def save_settings(self) -> None:
        """Save the options that were given.

        The others stay, since a later build may have changed them.
        """
        where = {"source": str(self.source.root), "source_collection": self.source.unnamed}
        is_said = os.environ.get("TILE_ASSETS_SOURCE") or (
            self.options.source and not self.is_automated
        )
        is_ours = is_said or self.store.defaults().source in (None, where["source"])
        changes: dict[str, Any] = dict(where) if is_ours else {}
        if self.options.plain_folders is not None:
            changes["plain_folders"] = self.plain_folders
        self.store.save_settings(chosen_settings(self.options), **changes)

    def refresh(self) -> None:
        """Forget the listings of the source and the output, which a bucket would otherwise keep."""
        self.source.list_again()
        self.store.storage.forget()

    def collections(self, snapshot: Snapshot) -> list[str]:
        """Return those that the project names, or else all that the source or the output has."""
        return in_order(*self.options.collections or (*self.source.folders, *snapshot.collections))

    @property
    def splits(self) -> Sequence[str]:
        """The splits that the project names, or else all."""
        return [split for split in SPLITS if split in (self.options.splits or SPLITS)]

    def tables(
        self, snapshot: Snapshot, collection: str, columns: Mapping[str, Any] | None = None
    ) -> dict[str, Table]:
        """Return a collection's tables. A feature gets the given columns, or those it last had."""
        known = {
            (f["name"], f["version"]): f["columns"] for f in snapshot.features.get(collection, ())
        }
        for feature, names in ALL_COSTS:  # Their columns are known without running them.
            known[feature.name, feature.version] = dict.fromkeys(names, "Float64")
        features = [
            with_columns(f, (columns or {}).get(f.name, known.get((f.name, f.version), {})))
            for f in self.features
        ]
        return tables_of(kind_of(collection), features)

    def starting_point(self, latest: Snapshot) -> Snapshot:
        """Return what a build keeps of the latest snapshot.

        Synthetic rows never mix with others.
        """
        if latest.synthetic_id != self.source.synthetic_id and self.source.folders:
            return replace(latest, manifests={}, features={}, synthetic_id=self.source.synthetic_id)
        return latest

    def gone(
        self, snapshot: Snapshot, collections: Sequence[str], splits: Sequence[str]
    ) -> list[tuple[str, str]]:
        """Return the built splits that the source no longer has."""
        return [
            (collection, split)
            for collection in collections
            for split in snapshot.splits(collection)
            if split in splits and split not in self.source.splits(collection)
        ]

    def lost_splits(self, snapshot: Snapshot, collection: str) -> list[str]:
        """Return those of a collection's built splits that the source no longer has."""
        return [
            split for _, split in self.gone(self.starting_point(snapshot), [collection], SPLITS)
        ]

    def lacking_features(self, snapshot: Snapshot, collection: str) -> list[str]:
        kind = kind_of(collection).name
        ours = {feature.name for feature in self.features if kind in feature.kinds}
        return [
            each.name for each in stored_features(snapshot, collection) if each.name not in ours
        ]

    def require_safe_build(
        self, collections: Sequence[str] = (), splits: Sequence[str] = ()
    ) -> None:
        """Refuse to build where that would lose tables."""
        self.source.require_files()
        self.require_compatible(latest := self.store.latest(), collections)
        gone = self.gone(self.starting_point(latest), collections, splits)
        if gone and not self.prunes:
            raise TileAssetsError(
                f"{', '.join(map(' '.join, gone))} was built, but {self.source.root} now has no "
                "files for it, so nothing was changed. Restore the folder, choose the rest with ",
                Option("collections"),
                " and ",
                Option("splits"),
                ", or use ",
                Option("prune", True),
                f" to remove those tables. {PRUNING_NOTE}",
            )

    def require_compatible(self, snapshot: Snapshot, collections: Sequence[str]) -> None:
        if self.prunes:
            return
        if self.source.synthetic_id and snapshot.manifests and not snapshot.is_synthetic:
            raise TileAssetsError(
                f"{self.source.root} is a synthetic sample, but {self.store.root} holds tables "
                "of other data, and the two never mix. Give that data as ",
                Option("source"),
                ", give another ",
                Option("out"),
                ", or use ",
                Option("prune", True),
                " to remove those tables.",
            )
        lacking = {name: None for c in collections for name in self.lacking_features(snapshot, c)}
        if lacking:
            raise TileAssetsError(
                f"{self.store.root} has features or a curation that this build lacks: "
                f"{format_list(lacking)}. So nothing was changed. Build with the project that has "
                "them, through `--project module:name`, TILE_ASSETS_PROJECT or "
                "Project(features=..., curation=...). To drop them, use ",
                Option("prune", True),
                f" once. {PRUNING_NOTE}",
            )

    def require_built_with_this_code(self, snapshot: Snapshot, collection: str) -> None:
        """Refuse to train on tables that are behind the project's features or curation."""
        kind, behind = kind_of(collection).name, set(self.lacking_features(snapshot, collection))
        for split in snapshot.splits(collection):
            manifest = snapshot.manifest(collection, split)
            versions = manifest.versions(["training"])
            joined = manifest.with_inputs(["training"])
            for each in (each for each in self.features if kind in each.kinds):
                is_unused = (each.joined or each.is_curation) and each.name not in joined
                if versions.get(each.name) != each.version or is_unused:
                    behind.add(each.name)
        if behind:
            raise TileAssetsError(
                f"The tables of {collection} are older than the project's code: "
                f"{format_list(sorted(behind))} is new, changed or removed. Nothing was trained. "
                "Build the tables first, or train on them as they are with ",
                Option("snapshot", snapshot.number),
                ".",
            )

    def has_good_file(self) -> bool:
        """Whether any source file is valid. It stops at the first valid one."""
        return any(
            not read_file(file, kind_of(collection), split)[0].error
            for collection in self.source.folders
            for split in SPLITS
            for file in self.source.files(collection, split).values()
        )

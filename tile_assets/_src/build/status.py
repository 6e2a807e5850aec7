"""Report what is built, and what a build would do. Only `damaged_files` ever writes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from tile_assets._src.build.feature_versions import fingerprint_before_runs
from tile_assets._src.build.fingerprint import OWN_CODE, Fingerprint, changed_names
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.planner import SplitPlan
from tile_assets._src.build.scope import Scope
from tile_assets._src.build.split_state import SplitState
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.migrations.stores import needs_migration
from tile_assets._src.read.output import (
    dropped_configs,
    stored_features,
    stored_tables,
    warnings_of,
)
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.cache import Cache
from tile_assets._src.snapshots.provenance import Provenance, model_series, provenances
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.store import Store
from tile_assets._src.snapshots.stored_file import fresh_hash
from tile_assets._src.storage.uri import StoragePath, resolve_uri
from tile_assets._src.tables.table import Tables, curation_among
from tile_assets._src.utils.prefetch import prefetch


@dataclass(frozen=True)
class SplitStatus:
    state: SplitState
    tables: Tables
    plan: SplitPlan

    @property
    def in_source(self) -> bool:
        return bool(self.state.source.files)


def split_statuses(
    pipeline: Pipeline,
    latest: Snapshot,
    collections: Sequence[str] | None = None,
    splits: Sequence[str] | None = None,
    scope: Scope | None = None,
) -> Iterator[SplitStatus]:
    """Yield the status of each split that is in the source or in the output."""
    latest = latest.readable(*latest.collections)
    start = pipeline.starting_point(latest)
    for name in pipeline.collections(latest) if collections is None else collections:
        is_without_project = not (pipeline.features or pipeline.prunes)
        tables = stored_tables(start, name) if is_without_project else pipeline.tables(start, name)
        for split in pipeline.splits if splits is None else splits:
            state = SplitState(pipeline, name, split, scope or Scope())
            if state.source.files:
                yield SplitStatus(state, tables, state.plan(start, tables))
            elif split in latest.splits(name):
                yield SplitStatus(state, tables, state.plan(latest, tables))


def bad_files(found: Iterable[SplitStatus]) -> dict[str, FileMetadata]:
    """Return the bad files that builds of one collection have found, by `<split>/<file_id>`."""
    return {f"{each.state.split}/{n}": file for each in found for n, file in each.plan.bad.items()}


def status_of(pipeline: Pipeline, latest: Snapshot, found: Sequence[SplitStatus]) -> dict[str, Any]:
    """Return what `status --json` prints."""

    def is_current(each: SplitStatus) -> bool:
        failing = each.plan.bad and pipeline.settings.on_bad_file == "fail"
        return each.in_source and not each.plan.is_stale and not failing

    latest, names = (
        latest.readable(*latest.collections),
        dict.fromkeys(each.state.collection for each in found),
    )
    return {
        "format_version": pipeline.store.defaults().format_version,
        "snapshot": latest.number or None,
        "source": str(pipeline.source.root),
        "out": str(pipeline.store.root),
        "synthetic": latest.is_synthetic,
        "settings": asdict(pipeline.settings),
        "current": bool(found)
        and set(pipeline.options.collections) <= set(names)
        and all(map(is_current, found)),
        "collections": {
            name: _collection(latest, name, [f for f in found if f.state.collection == name])
            for name in names
        },
        **_models(pipeline, latest),
        "exports": list(_exports(pipeline.store, latest)),
    }


def _collection(snapshot: Snapshot, name: str, found: Sequence[SplitStatus]) -> dict[str, Any]:
    tables: dict[str, dict[str, Any]] = {}
    failed: dict[str, list[str]] = {}
    for each in found:
        manifest = snapshot.manifest(name, each.state.split)
        for table in {**each.tables, **manifest.tables}:
            stored = manifest.tables.get(table)
            tables.setdefault(table, {})[each.state.split] = {
                "rows": stored.rows if stored else 0,
                "bytes": stored.size if stored else 0,
                "shards": len(stored.parts) if stored else 0,
                "stale": dict(each.plan.reasons.get(table, {})),
                "behind": bool(stored and manifest.is_behind(table)),
            }
        for check, names in each.state.cache.failures.items():
            failed.setdefault(check, []).extend(names)
    warnings, dropped, bad = {}, {}, bad_files(found)
    curation = curation_among(features := stored_features(snapshot, name))
    with suppress(TileAssetsError):  # Damage is among the reasons above.
        warnings = {check.name: f for check, f in warnings_of(snapshot, name, bad).items() if f}
        dropped = dropped_configs(snapshot, name)
    return {
        "tables": tables,
        "features": [each.name for each in features if not each.is_curation],
        "curation": curation and {"name": curation.name, "splits": dropped},
        "bad_files": {key: file.error for key, file in bad.items()},
        "missing_from_source": [each.state.split for each in found if not each.in_source],
        "failed_checks": failed,
        "warnings": warnings,
    }


def _models(pipeline: Pipeline, latest: Snapshot) -> dict[str, list[dict[str, Any]]]:
    """Describe the stored models and predictions.

    The newest current version of each comes first.
    """
    shown, others, store = [], [], pipeline.store
    code = {each.name: fingerprint_before_runs(each) for each in pipeline.options.models}

    def entry_of(path: StoragePath, made: Provenance) -> dict[str, Any]:
        entry = _product(store, latest, path, made)
        entry["model"] = made.model
        if made.model in code and is_of_other_code(made, code[made.model]):
            entry["behind"].append(OWN_CODE)
        return entry

    for _, series in sorted(model_series(store.storage).items()):
        entries = [
            entry_of(path, made)
            for _, made in series
            if (path := store.storage.path(made.path)).exists()
        ]
        entries.sort(key=lambda entry: not entry["behind"])
        shown += entries[-1:]
        others += entries[:-1]
    return {"models": shown, "other_models": others}


def is_of_other_code(made: Provenance, fingerprint: Fingerprint) -> bool:
    """Whether a file of a user's model was made before its code changed."""
    return bool(changed_names(json.loads(made.recipe), fingerprint))


def _exports(store: Store, latest: Snapshot) -> Iterator[dict[str, Any]]:
    for _, made in provenances(store.storage, "exports"):
        try:
            description = (path := resolve_uri(made.path)).read_bytes()
        except (OSError, TileAssetsError):  # It is gone, or in a bucket that is not ours.
            continue
        tables = {name.partition("/")[2]: content for name, content in made.tables.items()}
        is_replaced = True
        with suppress(ValueError, KeyError, TypeError):
            is_replaced = json.loads(description)["source"]["tables"] != tables
        entry = _product(store, latest, path, made) | {"replaced": is_replaced}
        yield entry | {"behind": list(made.tables)} if is_replaced else entry


def _product(store: Store, latest: Snapshot, path: StoragePath, made: Provenance) -> dict[str, Any]:
    number = made.snapshot
    with suppress(TileAssetsError):
        if (namesake := store.get(number)) and made.behind(namesake):
            number = 0  # The numbers have started again since.
    return {"path": str(path), "snapshot": number, "behind": made.behind(latest)}


def damaged_files(store: Store) -> list[str]:
    """Return the damaged files of all snapshots and plain folders.

    The next build repairs what it can.
    """
    expected: dict[StoragePath, tuple[str, str]] = {}
    damaged, has_plain = [], store.defaults().plain_folders
    for number in reversed(store.numbers()):
        snapshot, is_latest = store.snapshot(number), not expected
        for collection in snapshot.collections:
            for split in snapshot.splits(collection):
                try:
                    for table, stored in snapshot.manifest(collection, split).tables.items():
                        snapshot.summaries(collection, table, split)
                        for shard, file in snapshot.files(collection, table, split).items():
                            label = file.label + f" of snapshot {number}" * (not is_latest)
                            expected.setdefault(file.path, (file.hash, label))
                            plain = snapshot.plain_folder(
                                collection, table, split
                            ) / stored.plain_name(shard)
                            if (
                                is_latest
                                and has_plain
                                and f"{collection}/{table}" in snapshot.folders
                            ):
                                expected[plain] = file.hash, label
                except TileAssetsError:
                    damaged.append(f"the records of {collection} {split} in snapshot {number}")
    hashes = zip(prefetch(fresh_hash, expected, 4), expected.values(), strict=True)
    damaged += [label for found, (wanted, label) in hashes if found != wanted]
    if damaged and not needs_migration(store):
        # Corruption leaves a file's signature unchanged, so a build would otherwise trust it.
        with suppress(OSError):
            for collection, splits in store.latest().manifests.items():
                for split in splits:
                    Cache(store.storage, collection, split).save()
    return list(dict.fromkeys(damaged))

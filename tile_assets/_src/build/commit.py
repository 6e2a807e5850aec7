"""Commit a build's manifests as the next snapshot."""

from collections.abc import Mapping, Sequence

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.planner import NOT_BUILT, Reasons, describe
from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.migrations.stores import migrate
from tile_assets._src.snapshots.lease import Lease, leased
from tile_assets._src.snapshots.manifest import Manifest
from tile_assets._src.snapshots.plain_folders import update_plain_folders
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.table import Tables
from tile_assets._src.tables.user_features import to_record


def commit_collection(
    pipeline: Pipeline,
    lease: Lease,
    parent: Snapshot,
    collection: str,
    tables: Tables,
    built: Mapping[str, Manifest],
    reasons: Mapping[str, Mapping[str, Reasons]],
) -> Snapshot | None:
    """Commit a collection. Returns `parent` if nothing changed, and None if another build won."""
    start = pipeline.starting_point(parent).readable(collection)
    old = {split: start.manifest(collection, split) for split in start.splits(collection)}
    is_whole = any(table.joins for table in tables.values())
    dropped = pipeline.lacking_features(start, collection) if is_whole else []
    new = {split: each.without(dropped) for split, each in {**old, **built}.items()}
    changed = {split: each for split, each in new.items() if each != old.get(split)}
    old_records = start.features.get(collection, [])
    features = {each["name"]: each for each in old_records}
    features |= {name: to_record(table) for name, table in tables.items() if table.is_feature}
    if not changed and list(features.values()) == old_records:
        return parent
    _require_one_schema(collection, new)

    # In the project's order, which is that of their columns.
    names = dict.fromkeys([*(each.name for each in pipeline.features), *features])
    records = [features[name] for name in names if name in features and name not in dropped]
    nouns = {name: "curation" if "curation" in features[name] else "feature" for name in dropped}
    changes = [f"Dropped the {noun} {name} of {collection}." for name, noun in nouns.items()]
    if not changed:
        changes.append(f"Updated the record of the features of {collection}.")
    if parent.manifests and parent.synthetic_id != start.synthetic_id:
        data = "a synthetic sample" if parent.is_synthetic else "other data"
        changes.insert(0, f"Replaced the tables that were built from {data}.")
    what = {s: _what_changed(old.get(s), each, reasons.get(s, {})) for s, each in changed.items()}
    blobs = {split: lease.put(each.to_json()) for split, each in changed.items()}
    folders = {f"{collection}/{name}" for each in changed.values() for name in each.tables}
    lease.renew(force=True)
    snapshot = pipeline.store.commit(
        start,
        source=str(pipeline.source.root),
        settings=pipeline.settings if is_whole or not start.manifests else start.settings,
        manifests=start.manifests | {collection: start.manifests.get(collection, {}) | blobs},
        features={n: each for n, each in (start.features | {collection: records}).items() if each},
        folders=sorted({*start.folders, *folders}),
        changes=changes + [f"{collection} {split}: {words}" for split, words in what.items()],
    )
    if snapshot:
        for change in changes:
            pipeline.reporter.note(change)
    return snapshot


def _require_one_schema(collection: str, manifests: Mapping[str, Manifest]) -> None:
    schemas: dict[str, str] = {}
    for manifest in manifests.values():
        for name, table in manifest.tables.items():
            if schemas.setdefault(name, table.schema) != table.schema:
                raise TileAssetsError(
                    f"The columns of {collection}/{name} change, but not all of its splits can be "
                    "rebuilt, so nothing was changed. `tile-assets status` names their bad files."
                )


def _what_changed(old: Manifest | None, new: Manifest, reasons: Mapping[str, Reasons]) -> str:
    if not old:
        return "built"
    tables = [name for name, table in new.tables.items() if table != old.tables.get(name)]
    why = next((reasons[name] for name in tables if reasons.get(name)), {})
    because = "" if NOT_BUILT in why or not why else f", as {describe(why)}"
    return (f"made {format_list(tables, 4)}" if tables else "changed") + because


def prune(pipeline: Pipeline, collections: Sequence[str], splits: Sequence[str]) -> None:
    """Remove the built splits that the source no longer has."""
    store = migrate(pipeline.store)
    with leased(store):
        while gone := pipeline.gone(
            start := pipeline.starting_point(store.latest()), collections, splits
        ):
            if not pipeline.has_good_file():
                return
            for place in gone:
                pipeline.source.require_readable(*place)
            kept = {
                name: left
                for name, blobs in start.manifests.items()
                if (left := {split: b for split, b in blobs.items() if (name, split) not in gone})
            }
            changes = [
                f"Removed {' '.join(each)}, which the source no longer has." for each in gone
            ]
            features = {name: each for name, each in start.features.items() if name in kept}
            if store.commit(start, manifests=kept, features=features, changes=changes):
                for (collection, _), change in zip(gone, changes, strict=True):
                    update_plain_folders(store, collection, {})
                    pipeline.reporter.note(change)

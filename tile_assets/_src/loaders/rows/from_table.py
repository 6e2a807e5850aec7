"""What `Batches.from_table` fills in: a table's files, its features, and their scaling."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.batch_transforms import Standardize
from tile_assets._src.loaders.rows.collate import as_list
from tile_assets._src.loaders.rows.outputs import name_outputs
from tile_assets._src.loaders.rows.subset import PartOfFile, TableFiles
from tile_assets._src.loaders.scaling import (
    METHODS,
    Scaling,
    fit_columns,
    given_scaling,
    lineage_of,
    new_scaling,
)
from tile_assets._src.loaders.source import SnapshotId
from tile_assets._src.parquet.arrow_io import file_rows, read_arrow
from tile_assets._src.read.output import stored_tables
from tile_assets._src.read.selection import Splits, StoredShard, named_splits, require_ids, select
from tile_assets._src.read.training_stats import training_stats
from tile_assets._src.snapshots.lineage import Lineage, Place, require_one_version
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.stored_file import StoredFile
from tile_assets._src.tables.training import not_features, per_graph_columns
from tile_assets._src.utils.arguments import as_tuple, check_choice
from tile_assets._src.utils.numbers import Array


def table_arguments(
    snapshot: Snapshot,
    table: str,
    split: Splits,
    collection: str,
    ids: Sequence[str] | None,
    scale: Any,
    drop_constant: bool,
    fit_on: Sequence[str] | None,
    options: Mapping[str, Any],
) -> tuple[TableFiles, dict[str, Any]]:
    """Return the files and the options for `Batches`."""
    declared = stored_tables(snapshot, collection)
    check_choice("table", table, declared)
    if scale is not None and not isinstance(scale, Mapping):
        check_choice("scale", scale, METHODS)
    if (scale is not None or drop_constant) and table != "training":
        raise TileAssetsError(
            f"scale and drop_constant use column_stats, which describes training and not "
            f"{table}. Leave them out, or pass transforms with statistics of your own."
        )
    if ids is None:
        splits = named_splits(split)
        files = [f for s in splits for f in snapshot.files(collection, table, s).values()]
    else:
        require_ids(declared[table])
        shards = select(snapshot, [collection], split, ids, table)
        splits = list(dict.fromkeys(shard.split for shard in shards))
        files = [_part(shard, table) for shard in shards]
    if options.get("columns") is not None:
        # A converted file has other row groups, so a state from before would not resume on it.
        named = [n for each in name_outputs(options["columns"]).values() for n in as_tuple(each)]
        files = [file.for_columns(named) for file in files]
    places = [(collection, name) for name in splits]
    require_one_version(snapshot, places, [table])
    filled, names = dict(options), column_names(files[0])
    others = not_features(names)
    features = [name for name in names if name not in others]
    if filled.get("columns") is None:
        if table == "training":
            filled["columns"] = {"x": features, "y": "label"}
            filled["columns"] |= {"weight": "weight"} if "weight" in others else {}
        elif "layout_index" in names:  # It is null for most nodes.
            filled.setdefault("dtype", {"layout_index": "float32"})
        elif declared[table].is_feature and not declared[table].is_curation:
            # Any column of a feature may have nulls.
            filled.setdefault("dtype", dict.fromkeys(features, "float64"))
    scaling = given_scaling(scale, {"training": features})
    if not scaling and (scale or drop_constant):
        scaling = _fit(snapshot, places, fit_on, scale, drop_constant)
    if scaling:
        if lineage := lineage_of(scaling):
            used = [
                name
                for names in name_outputs(filled["columns"]).values()
                for name in as_tuple(names)
            ]
            lineage.of_columns(used).require_same_versions(snapshot, places, [table], "scaling")
        kept = scaling["columns"]["training"]
        filled["columns"] = _without(name_outputs(filled["columns"]), set(features) - set(kept))
        if scaling["method"]:
            filled["transforms"] = _with_scaling(filled, kept)
    stored = TableFiles(files)
    stored.snapshot, stored.scaling = SnapshotId(snapshot.number, snapshot.id), scaling
    if table == "training":
        stored.features = frozenset(features)
        # Until `training` has caught up, a feature's name may stand for other rows in it.
        manifests = [snapshot.manifest(collection, s) for s in snapshot.splits(collection, table)]
        is_behind = any(each.is_behind(table) for each in manifests)
        tables = [each for each in declared.values() if not (is_behind and each.is_feature)]
        stored.per_graph = frozenset({"file_id", *per_graph_columns(tables)})
    return stored, filled


def _fit(
    snapshot: Snapshot,
    places: Sequence[Place],
    fit_on: Sequence[str] | None,
    method: str | None,
    drop_constant: bool,
) -> Scaling:
    """Fit a scaling on these files, or else on train, for use on the splits in `places`."""
    collection = places[0][0]
    shards = select(snapshot, [collection], "train", fit_on, "training") if fit_on else None
    stats = training_stats(snapshot, collection, shards)
    splits = dict.fromkeys(
        [shard.split for shard in shards] if shards else ["train"], ("training",)
    )
    require_one_version(snapshot, [*places, *((collection, name) for name in splits)], ["training"])
    columns = {"training": fit_columns(stats, method, drop_constant)}
    return new_scaling(method, columns, Lineage.of(snapshot, collection, splits))


def column_names(file: StoredFile) -> list[str]:
    return list(pq.read_schema(file.verified()).names)


def _part(shard: StoredShard, table: str) -> PartOfFile:
    file = shard.file(table)
    places = file_rows(read_arrow(file.verified(), ["file_id"]))
    rows = tuple((at.start, at.stop) for name, at in places.items() if shard.has(name))
    return PartOfFile(**vars(file), rows=rows)


def _without(
    columns: Mapping[str, str | list[str]], constant: set[str]
) -> dict[str, str | list[str]]:
    kept: dict[str, str | list[str]] = {}
    for output, names in columns.items():
        if isinstance(names, str):
            if names not in constant:
                kept[output] = names
        elif varying := [name for name in names if name not in constant]:
            kept[output] = varying
        else:
            raise TileAssetsError(
                f"Every column of {output!r} is constant in train, so drop_constant leaves none. "
                "Choose other columns, or turn it off."
            )
    return kept


def _arranged(row: Array, output: str, options: Mapping[str, Any]) -> Array:
    """Reshape statistics like the output's rows. `Batches` reports a wrong `shape` or `axes`."""
    with suppress(AttributeError, TypeError, ValueError):
        row = row.reshape((options.get("shape") or {}).get(output, row.shape))
        row = row.transpose((options.get("axes") or {}).get(output, range(row.ndim)))
    return row


def _with_scaling(options: Mapping[str, Any], pairs: Mapping[str, Sequence[float]]) -> Any:
    """Put scaling before the user's transforms, since the statistics are of the stored values."""
    transforms = options.get("transforms") or {}
    if not isinstance(transforms, Mapping):
        return transforms
    scaled = dict(transforms)
    for output, names in name_outputs(options["columns"]).items():
        listed = [names] if isinstance(names, str) else names
        if any(name in pairs for name in listed):
            # With 0 and 1, a key or the label stays as it is.
            stats = np.array([pairs.get(name, (0, 1)) for name in listed]).T
            scaling = Standardize(*(_arranged(each, output, options) for each in stats))
            scaled[output] = [scaling, *as_list(transforms.get(output, []))]
    return scaled

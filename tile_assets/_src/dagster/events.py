"""Events that are built by hand, one for each partition.

A step's result would give all the partitions of a range one data version, and a check one result.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args, get_type_hints

import dagster as dg

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.dagster.liveness import OUT_TAG
from tile_assets._src.dagster.metadata import LISTED
from tile_assets._src.dagster.naming import Names
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.utils.hashing import digest

DATA_VERSION_TAG = "dagster/data_version"
NO_DATA = "empty"
"""The data version of a partition that the output has nothing for."""

# The UI counts a check result only if it points at a materialization. Dagster exports the
# evaluation, but not the type of that argument.
_Target = get_args(get_type_hints(dg.AssetCheckEvaluation.__new__)["target_materialization_data"])[
    0
]


@dataclass
class History:
    """The latest materializations in an instance."""

    instance: dg.DagsterInstance
    _found: dict[tuple[dg.AssetKey, str | None], dg.EventLogRecord | None] = field(
        default_factory=dict
    )

    def latest(self, key: dg.AssetKey, partition: str | None = None) -> dg.EventLogRecord | None:
        """Return an asset's latest materialization.

        It is cached, so report events before asking.
        """
        if (key, partition) not in self._found:
            wanted = dg.AssetRecordsFilter(key, [partition] if partition else None)
            records = self.instance.fetch_materializations(wanted, limit=1).records
            self._found[key, partition] = records[0] if records else None
        return self._found[key, partition]

    def tags(self, key: dg.AssetKey, partition: str | None = None) -> Mapping[str, str]:
        record = self.latest(key, partition)
        return (record and record.asset_materialization and record.asset_materialization.tags) or {}


def version_tags(
    snapshot: Snapshot,
    data_version: str,
    code_version: str | None = None,
    inputs: Iterable[tuple[dg.AssetKey, dg.EventLogRecord | None]] = (),
) -> dict[str, str]:
    """Return the tags by which Dagster decides whether an asset is unsynced.

    An input counts as changed once its data version is not what it was at the given event.
    """
    tags = {
        DATA_VERSION_TAG: data_version,
        "dagster/data_version_is_user_provided": "true",
        OUT_TAG: out_id(snapshot),
    }
    if code_version:
        tags["dagster/code_version"] = code_version
    return tags | _input_tags(inputs)


def _input_tags(inputs: Iterable[tuple[dg.AssetKey, dg.EventLogRecord | None]]) -> dict[str, str]:
    tags = {}
    for key, record in inputs:
        name, event = key.to_user_string(), record and record.asset_materialization
        # Dagster compares an unpartitioned input by this version, and others by the event alone.
        known = event.tags if event and event.tags and not event.partition else {}
        tags[f"dagster/input_data_version/{name}"] = known.get(DATA_VERSION_TAG, "INITIAL")
        tags[f"dagster/input_event_pointer/{name}"] = str(record.storage_id) if record else "NULL"
    return tags


def current_input_tags(instance: dg.DagsterInstance, keys: Iterable[dg.AssetKey]) -> dict[str, str]:
    """Return tags for the result of a step that may itself have made these inputs again.

    Dagster would record the versions that they had before the step.
    """
    return _input_tags((key, History(instance).latest(key)) for key in keys)


def out_id(snapshot: Snapshot) -> str:
    """Return a digest that tells this output's events from another's. A tag cannot hold a path."""
    return digest(str(snapshot.root))


def _awaited_outputs(context: dg.AssetExecutionContext) -> set[str]:
    """Return the outputs that later steps of this run need.

    Without them, those steps are skipped.
    """
    return {
        output.output
        for inputs in context.job_def.dependencies.values()
        for dependency in inputs.values()
        for output in dependency.get_node_dependencies()
        if output.node == context.op_def.name
    }


def materialized(
    context: dg.AssetExecutionContext, events: Sequence[dg.AssetMaterialization]
) -> Iterator[dg.AssetMaterialization | dg.MaterializeResult[None]]:
    """Yield one asset's events, after the result that a later step may be waiting for."""
    key = events[0].asset_key
    if key in context.selected_asset_keys and context.output_for_asset_key(key) in _awaited_outputs(
        context
    ):
        is_alone = len(events) == 1
        tags = events[0].tags or {}
        yield dg.MaterializeResult(
            asset_key=key,
            metadata=events[0].metadata
            if is_alone
            else {"note": "The next event has the metadata."},
            data_version=dg.DataVersion(tags[DATA_VERSION_TAG] if is_alone else "pending"),
            tags={name: value for name, value in tags.items() if name.startswith("tile_assets/")},
        )
        if is_alone:
            return
    yield from events


def evaluation(
    key: dg.AssetCheckKey,
    split: str | None,
    findings: Mapping[str, str],
    checked: Mapping[str, int | str],
    target: dg.EventLogRecord | None,
    *,
    is_error: bool,
) -> dg.AssetCheckEvaluation:
    """Make a check's result. `findings` has each offending `<split>/<file_id>`, with any detail.

    A result without a split never stops a run, since it may be about a split that the run lacks.
    """
    listed = list(findings)[:LISTED]
    metadata: dict[str, Any] = {
        "offending_files": len(findings),
        **checked,
        "file_ids": dg.MetadataValue.json(listed),
    }
    if details := {name: findings[name] for name in listed if findings[name]}:
        metadata["details"] = dg.MetadataValue.json(details)
    return dg.AssetCheckEvaluation(
        key.asset_key,
        key.name,
        passed=not findings,
        metadata=metadata,
        target_materialization_data=target
        and _Target(storage_id=target.storage_id, run_id=target.run_id, timestamp=target.timestamp),
        severity=dg.AssetCheckSeverity.ERROR if is_error else dg.AssetCheckSeverity.WARN,
        blocking=is_error and split is not None,
        partition=split,
    )


def idle_upstreams(
    instance: dg.DagsterInstance,
    names: Names,
    pipeline: Pipeline,
    latest: Snapshot,
    collections: Iterable[str],
) -> Iterator[dg.AssetMaterialization]:
    """Yield an event without a partition for each upstream asset that never needs to run.

    Otherwise Dagster warns that a run may fail, because an upstream asset has no event at all.
    """
    present, notes = pipeline.collections(latest), {}
    for name in collections:
        notes[names.key(name, "converted_npz")] = "No file yet. A split converts its own files."
        for table in () if name in present else pipeline.tables(latest, name).values():
            is_input = table.joined or table.has_labels or table.name in ("config", "choice")
            if is_input or pipeline.options.models:
                notes[names.key(name, table.name)] = f"The source has no files for {name}."
    for record in instance.get_asset_records(list(notes)):
        if record.asset_entry.last_materialization:
            del notes[record.asset_entry.asset_key]
    for key, note in notes.items():
        metadata: dict[str, Any] = {"note": note, "dagster/row_count": 0}
        yield dg.AssetMaterialization(key, note, metadata, tags=version_tags(latest, NO_DATA))

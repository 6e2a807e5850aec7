"""A collection's tables in one snapshot, as materializations and check results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import dagster as dg

from tile_assets._src.build.outcome import Outcome
from tile_assets._src.dagster.events import NO_DATA, History, evaluation, version_tags
from tile_assets._src.dagster.metadata import column_metadata, partition_metadata
from tile_assets._src.dagster.naming import Names
from tile_assets._src.read.output import stored_tables, warnings_of
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.manifest import StoredTable
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.checks import Findings, checks_of
from tile_assets._src.tables.table import Table
from tile_assets._src.utils.hashing import digest

CHECK_RESULTS_TAG = "tile_assets/check_results"
"""A digest of the check results that were reported together with a materialization."""


@dataclass
class TableEvents:
    names: Names
    history: History
    snapshot: Snapshot
    collection: str
    lost: Sequence[str]
    """The built splits that the source no longer has."""
    bad: Mapping[str, FileMetadata] = field(default_factory=dict)
    failures: Mapping[str, Findings] = field(default_factory=dict)
    """By `table/check`. A shard is checked as it is written, so most runs have none."""

    def key(self, table: str) -> dg.AssetKey:
        return self.names.key(self.collection, table)

    def stored(self, table: str, split: str) -> StoredTable | None:
        return self.snapshot.manifest(self.collection, split).tables.get(table)

    def data_version(self, table: str, split: str) -> str:
        return stored.content if (stored := self.stored(table, split)) else NO_DATA

    def materialization(
        self, table: Table, split: str, outcome: Outcome | None = None, *, checked: bool = False
    ) -> dg.AssetMaterialization:
        """Make a partition's event.

        A sensor gives no outcome, and may not have stored the inputs' events.
        """
        # A split reads the source directly, so later file events must not make it unsynced.
        inputs = [
            (key, self.history.latest(key) if outcome else None)
            for key in map(self.key, table.inputs)
        ] or [(self.key("converted_npz"), None)]
        stored = self.stored(table.name, split)
        code_version = stored.version if stored else table.version
        tags = version_tags(
            self.snapshot, self.data_version(table.name, split), code_version, inputs
        )
        if checked:
            tags[CHECK_RESULTS_TAG] = self.check_results_id(table, split)
        metadata = partition_metadata(self.snapshot, self.collection, table.name, split, outcome)
        # The definitions were loaded before a new feature's columns were known.
        if table.is_feature or (table.joins and self.snapshot.features.get(self.collection)):
            built = stored_tables(self.snapshot, self.collection).get(table.name, table)
            metadata |= column_metadata(self.names, self.collection, built)
        return dg.AssetMaterialization(
            self.key(table.name), partition=split, metadata=metadata, tags=tags
        )

    def check_results_id(self, table: Table, split: str) -> str:
        return digest(self._findings(table, split))

    def check_results(self, table: Table, split: str) -> Iterator[dg.AssetCheckEvaluation]:
        key, stored = self.key(table.name), self.stored(table.name, split)
        files = self.stored("file", split)
        checked = {"files": files.rows if files else 0, "rows": stored.rows if stored else 0}
        splits = self.snapshot.splits(self.collection)
        warnings = {check.name: check.remark(splits) for check in table.warnings}
        for name, findings in self._findings(table, split).items():
            note = warnings.get(name)
            if findings or self.collection in self.snapshot.collections:
                yield evaluation(
                    dg.AssetCheckKey(key, name),
                    split,
                    findings,
                    checked | {"snapshot": self.snapshot.number} | ({"note": note} if note else {}),
                    self.history.latest(key, split),
                    is_error=name not in warnings,
                )

    def failures_in_any_split(
        self, table: Table, checked: Sequence[str]
    ) -> Iterator[dg.AssetCheckEvaluation]:
        """Yield a result without a partition for each check that some split fails.

        An asset's overview shows only the result that was stored last, so these must follow the
        results of the `checked` splits.
        """
        key, by_split = self.key(table.name), [self._findings(table, split) for split in SPLITS]
        # A blocking check of another split did not run now, so its last result stands.
        for check, split in self.failed_blocking_checks(table):
            if split not in checked:
                why = "It failed in an earlier run. Materialize that split to repair it."
                by_split.append({check: {f"{split}/": why}})
        for name in by_split[0]:
            if findings := {
                file: why for each in by_split for file, why in each.get(name, {}).items()
            }:
                yield evaluation(
                    dg.AssetCheckKey(key, name),
                    None,
                    findings,
                    {"snapshot": self.snapshot.number},
                    self.history.latest(key),
                    is_error=all(check.name != name for check in table.warnings),
                )

    def failed_blocking_checks(self, table: Table) -> list[tuple[str, str]]:
        """Return each blocking check and split whose last result in the instance is a failure."""
        keys = [dg.AssetCheckKey(self.key(table.name), each.__name__) for each in checks_of(table)]
        return [
            (last.check_key.name, last.partition_key)
            for last in self.history.instance.event_log_storage.get_asset_check_partition_info(keys)
            if last.partition_key
            and last.is_current
            and last.latest_execution_status.name == "FAILED"
        ]

    def _findings(self, table: Table, split: str) -> dict[str, Findings]:
        found = {
            check.__name__: self.failures.get(f"{table.name}/{check.__name__}", {})
            for check in checks_of(table)
        } | {check.name: self._warnings[check.name] for check in table.warnings}
        return {
            name: {key: detail for key, detail in each.items() if key.startswith(f"{split}/")}
            for name, each in found.items()
        }

    @cached_property
    def _warnings(self) -> dict[str, Findings]:
        found = warnings_of(self.snapshot, self.collection, self.bad, self.lost)
        return {check.name: findings for check, findings in found.items()}

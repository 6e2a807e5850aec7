"""The features given with a program in memory, checked against a model's or scaling's lineage."""

from collections.abc import Callable, Iterable

from tile_assets._src.build.feature_sample import Sample
from tile_assets._src.build.feature_versions import (
    fingerprint_before_runs,
    first_version,
    note_side_effects,
)
from tile_assets._src.build.fingerprint import Fingerprint, changed_names, with_unused_columns
from tile_assets._src.build.in_memory import GivenProgram, checked_features, make_tables
from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.snapshots.lineage import Lineage
from tile_assets._src.tables.costs import BY_NAME
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.table import Table
from tile_assets._src.utils.arguments import as_tuple


class GivenFeatures:
    def __init__(self, given: object, built_in: Iterable[str], program: GivenProgram) -> None:
        """`built_in` names the built-in features to add. Any other name in it is ignored."""
        listed = checked_features(as_tuple(given), program, built_in)
        self._kind = program.kind
        self._fingerprints = {
            each.name: fingerprint_before_runs(each) for each in listed if each.name not in BY_NAME
        }
        self.tables = [
            each
            if each.name in BY_NAME
            else with_unused_columns(each, self._fingerprints[each.name])
            for each in listed
        ]

    def make_tables(self, program: GivenProgram, wanted: Iterable[str]) -> Shard:
        try:
            return make_tables(program, self.tables, wanted)
        finally:
            for each in self.tables:
                if each.name in self._fingerprints:
                    note_side_effects(each, self._fingerprints[each.name])

    def require_versions_of(
        self,
        lineage: Lineage,
        subject: str,
        sample_of: Callable[[Table, str], Sample | None] = lambda *_: None,
    ) -> None:
        """Refuse features that are not those that something was fitted on.

        `sample_of` gives the stored sample of a feature's version, if the output is at hand.
        """
        versions = {name: table.version for name, table in tables_of(self._kind).items()}
        for each in self.tables:
            versions[each.name] = each.version
            fitted = lineage.versions.get(each.name)
            if fitted and each.name in self._fingerprints:
                is_same = self._is_version(each, fitted, sample_of(each, fitted))
                versions[each.name] = fitted if is_same else "another"
        changed = lineage.redefined(versions)
        if missing := [name for name in changed if name not in versions]:
            raise TileAssetsError(
                f"The {subject} was fitted on features that were not given: "
                f"{format_list(missing)}. Pass them as features=[{', '.join(missing)}]."
            )
        if changed:
            raise TileAssetsError(
                f"The {subject} was fitted on snapshot {lineage.snapshot} of {lineage.collection}. "
                f"Since then {format_list(changed)} has "
                f"changed.{lineage.affected_columns(changed)} Build and fit the {subject} again, "
                "or pass the earlier features."
            )

    def _is_version(self, feature: Table, version: str, sample: Sample | None) -> bool:
        fingerprint: Fingerprint = self._fingerprints[feature.name]
        if sample:
            is_same_code = not changed_names(sample.fingerprint, fingerprint)
            return is_same_code and sample.is_reproduced_by(feature)
        return version.startswith(first_version(feature, fingerprint))

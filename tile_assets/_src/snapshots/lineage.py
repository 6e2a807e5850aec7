"""What something was derived from, and how a snapshot differs from that.

A model, a scaling, stored predictions and an export each carry a `Lineage`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

from tile_assets._src.errors import Option, TileAssetsError, format_list
from tile_assets._src.snapshots.snapshot import Snapshot

Place = tuple[str, str]
"""A collection and a split."""


class Differences(NamedTuple):
    rows: list[str]
    """Each `<split>/<table>` that has other rows, as it does after a new file or a new seed."""
    versions: list[str]
    """The tables that compute their columns in another way, and the features that are gone."""


@dataclass(frozen=True, kw_only=True)
class Lineage:
    snapshot: int
    collection: str
    tables: dict[str, str]
    """The content hash of each `<split>/<table>` that was read."""
    versions: dict[str, str] = field(default_factory=dict)
    """The version of every table behind the columns that were read."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    """For each feature among those tables, the columns that depend on it."""

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        collection: str,
        read: Mapping[str, Sequence[str]],
        columns: Iterable[str] | None = None,
    ) -> Self:
        """Describe these tables of each split. With `columns`, other features are left out."""
        manifests = {split: snapshot.manifest(collection, split) for split in read}
        contents = {
            f"{split}/{table}": snapshot.table(collection, table, split).content
            for split, tables in read.items()
            for table in tables
        }
        versions: dict[str, str] = {}
        for split, tables in read.items():
            found = manifests[split].versions(tables)
            versions |= {name: found[name] for name in manifests[split].with_inputs(tables)}
        by_feature = _dependent_columns(snapshot.features.get(collection, ()))
        whole = cls(
            snapshot=snapshot.number,
            collection=collection,
            tables=contents,
            versions=versions,
            columns={name: each for name, each in by_feature.items() if name in versions},
        )
        return whole if columns is None else whole.of_columns(columns)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Raises TypeError or ValueError if it is not a record."""
        mappings = {name: dict(record.get(name, {})) for name in ("tables", "versions", "columns")}
        values: dict[str, Any] = {**record, **mappings}
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def of_columns(self, columns: Iterable[str]) -> Self:
        """Leave out the features that none of these columns depends on."""
        wanted = set(columns)
        kept = {name: [c for c in each if c in wanted] for name, each in self.columns.items()}
        versions = {name: each for name, each in self.versions.items() if kept.get(name, True)}
        return replace(self, versions=versions, columns={n: c for n, c in kept.items() if c})

    def compare(
        self,
        snapshot: Snapshot,
        place: Place,
        tables: Sequence[str],
        computed: Mapping[str, str] = {},
    ) -> Differences:
        """Compare with these tables of one split, which may be of another collection or output.

        `computed` has the versions of features that are computed where they are not stored.
        """
        manifest = snapshot.manifest(*place)
        redefined = self.redefined({**computed, **manifest.versions(tables)})
        keys = {f"{place[1]}/{table}": manifest.tables.get(table) for table in tables}
        rows = [key for key, now in keys.items() if self.tables.get(key) != (now and now.content)]
        return Differences(rows, redefined)

    def redefined(self, versions: Mapping[str, str]) -> list[str]:
        """Return the tables that have another version among these, and the features they lack."""
        return [
            name
            for name, version in self.versions.items()
            if versions.get(name) != version and (name in versions or name in self.columns)
        ]

    def behind(self, snapshot: Snapshot) -> list[str]:
        """Return each `<split>/<table>` that was read, and that differs in a later snapshot."""
        behind = []
        for split, tables in self._read().items():
            found = self.compare(snapshot, (self.collection, split), tables)
            behind += found.rows or [f"{split}/{table}" for table in found.versions]
        return behind

    def require_same_versions(
        self,
        snapshot: Snapshot,
        places: Iterable[Place],
        tables: Sequence[str],
        subject: str,
        computed: Mapping[str, str] = {},
    ) -> None:
        """Refuse to apply what was fitted on one version of a column to another version."""
        for place in places:
            if changed := self.compare(snapshot, place, tables, computed).versions:
                raise TileAssetsError(
                    f"The {subject} was fitted on snapshot {self.snapshot} of {self.collection}. "
                    f"Since then {format_list(changed)} has changed or is gone, in "
                    f"{' '.join(place)} of snapshot {snapshot.number} in {snapshot.root}."
                    f"{self.affected_columns(changed)} Fit the {subject} again, build with the "
                    "earlier features, or open the tables that it was fitted on with ",
                    Option("snapshot", self.snapshot),
                    ".",
                )

    def _read(self) -> dict[str, list[str]]:
        read: dict[str, list[str]] = {}
        for split, _, table in (key.partition("/") for key in self.tables):
            read.setdefault(split, []).append(table)
        return read

    def affected_columns(self, tables: Sequence[str]) -> str:
        columns = dict.fromkeys(column for name in tables for column in self.columns.get(name, ()))
        noun = "column" if len(columns) == 1 else "columns"
        return f" That affects the {noun} {format_list(columns, 5)}." if columns else ""


def require_one_version(snapshot: Snapshot, places: Iterable[Place], tables: Sequence[str]) -> None:
    """Refuse splits whose tables have different versions.

    A split that an edit has left behind is refused even alone, since it is then read for use with
    the others.
    """
    places = list(dict.fromkeys(places))
    for collection, split in places:
        own = Lineage.of(snapshot, collection, {split: tables})
        newest = {each["name"]: each["version"] for each in snapshot.features.get(collection, ())}
        others = list(places)
        if any(own.versions[name] != newest[name] for name in own.columns):
            built = snapshot.readable(collection)
            others += [(collection, each) for each in built.splits(collection, tables[0])]
        for other in others:
            if changed := own.compare(snapshot, other, tables).versions:
                names = dict.fromkeys((collection, other[0]))
                raise TileAssetsError(
                    f"In snapshot {snapshot.number} of {snapshot.root}, {collection} {split} and "
                    f"{' '.join(other)} have different versions of {format_list(changed)}, so "
                    "their values cannot be used together. Build all of their splits with your "
                    f"project: `tile-assets build --collection {' --collection '.join(names)}`."
                )


def _dependent_columns(features: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return each feature's columns, and those of the features that are made from it."""
    records = {each["name"]: each for each in features}

    def columns_of(name: str) -> list[str]:
        users = [other for other, each in records.items() if name in each["inputs"]]
        # No model or scaling takes a curation's columns, even if a feature has one of their names.
        own = [f"{name}.keep"] if "curation" in records[name] else records[name]["columns"]
        return [*own, *(c for user in users for c in columns_of(user))]

    return {name: list(dict.fromkeys(columns_of(name))) for name in records}

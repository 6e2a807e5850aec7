"""What a snapshot holds for one split of one collection."""

import json
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from tile_assets._src.utils.hashing import digest


class Blob(NamedTuple):
    """A file of the store. Its bytes never change."""

    name: str
    hash: str
    size: int


class Part(NamedTuple):
    """One shard of one table."""

    key: str
    """A digest of everything that its rows depend on."""
    rows: int
    data: Blob
    summary: Blob | None = None
    origin: tuple[str, str] | None = None
    """If it was converted from an older format, the identity that its rows had there."""

    @classmethod
    def of(cls, key: str, rows: int, data: Any, summary: Any, origin: Any = None) -> Self:
        return cls(key, rows, Blob(*data), summary and Blob(*summary), origin and tuple(origin))

    @property
    def blobs(self) -> list[Blob]:
        return [self.data, self.summary] if self.summary else [self.data]

    @property
    def identity(self) -> tuple[str, str]:
        """What goes into the key of a part that is made from this one."""
        return self.origin or (self.key, self.data.hash)


def identities(parts: Iterable[Part]) -> list[tuple[str, str]]:
    """Return what a key takes from its inputs. Two parts with one origin count once."""
    return list(dict.fromkeys(part.identity for part in parts))


@dataclass(frozen=True)
class StoredTable:
    parts: dict[str, Part]
    """By shard, in the order of the table's rows."""
    sharding: str
    schema: str
    version: str
    settings: dict[str, Any]
    made_from: dict[str, str]
    """The `content` that each of its inputs had."""

    @cached_property
    def content(self) -> str:
        return digest([part.identity[1] for part in self.parts.values()])

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts.values())

    @property
    def size(self) -> int:
        return sum(part.data.size for part in self.parts.values())

    def plain_name(self, shard: str) -> str:
        """Return a plain file's name.

        It states the sharding and schema, which a folder must not mix.
        """
        return f"shard-{shard}-{self.sharding}-{self.schema}.parquet"


@dataclass(frozen=True)
class Manifest:
    tables: dict[str, StoredTable] = field(default_factory=dict)
    bounds: tuple[str, ...] | None = None
    complete: bool = False
    """Whether the whole split was ever converted, rather than single files."""
    left_out: dict[str, str] = field(default_factory=dict)
    """What was wrong with each bad file that was not skipped. It keeps any rows it had."""
    feature_versions: dict[str, dict[str, str]] = field(default_factory=dict)
    """By table, the versions of the features behind its rows, as they were when it was made."""

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        fields = json.loads(content)
        tables = {
            name: StoredTable(**t | {"parts": {s: Part.of(*p) for s, p in t["parts"].items()}})
            for name, t in fields["tables"].items()
        }
        bounds = fields["bounds"]
        bounds = None if bounds is None else tuple(bounds)
        optional = {name: fields.get(name, {}) for name in ("left_out", "feature_versions")}
        return cls(tables, bounds, fields["complete"], **optional)

    def to_json(self) -> bytes:
        tables = {
            name: {key: getattr(table, key) for key in table.__dataclass_fields__}
            for name, table in self.tables.items()
        }
        own = {key: getattr(self, key) for key in self.__dataclass_fields__}
        return to_json_bytes(own | {"tables": tables})

    def without(self, names: Container[str]) -> Self:
        """Return the manifest without these tables."""
        tables = {name: each for name, each in self.tables.items() if name not in names}
        versions = {name: each for name, each in self.feature_versions.items() if name in tables}
        return replace(self, tables=tables, feature_versions=versions)

    @property
    def blobs(self) -> list[Blob]:
        return [b for t in self.tables.values() for part in t.parts.values() for b in part.blobs]

    @cached_property
    def blobs_by_hash(self) -> dict[str, Blob]:
        return {blob.hash: blob for blob in self.blobs}

    def with_inputs(self, tables: Iterable[str]) -> list[str]:
        """Return those of these tables that are stored, and all that they were made from."""
        found = dict.fromkeys(name for name in tables if name in self.tables)
        for name in list(found):
            found |= dict.fromkeys(self.with_inputs(self.tables[name].made_from))
        return list(found)

    def versions(self, read: Iterable[str]) -> dict[str, str]:
        """Return every table's version. A feature has the one that `read` was made from."""
        versions = {name: table.version for name, table in self.tables.items()}
        for name in read:
            versions |= self.feature_versions.get(name, {})
        return versions

    def is_behind(self, table: str, *, directly: bool = False) -> bool:
        """Whether a table is absent, or was made from other rows than its inputs have now.

        Unless only `directly` counts, it is also behind when one of its inputs is.
        """
        return table not in self.tables or any(
            name not in self.tables
            or self.tables[name].content != content
            or (not directly and self.is_behind(name))
            for name, content in self.tables[table].made_from.items()
        )


def to_json_bytes(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()

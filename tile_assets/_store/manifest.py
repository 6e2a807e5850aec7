"""What the output records about its shards: which inputs, settings and code made each."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from tile_assets._sources.fingerprint import content_hash, signature
from tile_assets._store import disk
from tile_assets._store.sharding import Sharding

_PART = re.compile(r"shard-(\w+)-([0-9a-f]{8})-([0-9a-f]{6})\.parquet", re.ASCII)


class Part(NamedTuple):
    """A table file's name. It tells how the file was made, so a folder speaks for itself."""

    shard: str
    sharding: str
    schema: str

    def __str__(self) -> str:
        return f"shard-{self.shard}-{self.sharding}-{self.schema}.parquet"


def part_named(name: str) -> Part | None:
    match = _PART.fullmatch(name)
    return Part(*match.groups()) if match else None


def parts_in(folder: Path) -> list[Part]:
    """The files that we wrote. Anything else in the folder is not ours to touch."""
    try:
        return sorted(filter(None, map(part_named, os.listdir(folder))))
    except (FileNotFoundError, NotADirectoryError):
        return []


class FileRecord(NamedTuple):
    """What reading a source file found."""

    hash: str | None
    signature: str | None
    size: int
    error: str | None = None
    nodes: int = 0
    edges: int = 0
    configs: int = 0
    distinct_configs: int = 0
    labelled: bool = False
    graph_hash: str = ""
    opcodes: int = 0
    """Bit i is set when the graph has opcode i."""
    unconventional: bool = False
    implausible: bool = False

    def same_as(self, other: "FileRecord") -> bool:
        return (self.hash, self.error) == (other.hash, other.error)


class PartRecord(NamedTuple):
    name: str
    hash: str
    size: int
    rows: int
    signature: str | None = None

    def verified(self, folder: Path) -> Self | None:
        """This record with a fresh signature, or None if the file is gone or different."""
        try:
            status = os.stat(folder / self.name)
            if signature(status) == self.signature:
                return self
            with open(folder / self.name, "rb") as file:
                same = status.st_size == self.size and content_hash(file) == self.hash
        except (FileNotFoundError, NotADirectoryError):
            return None
        return self._replace(signature=signature(status)) if same else None


@dataclass(frozen=True)
class ShardRecord:
    """One shard of one stage."""

    key: str
    """A digest of everything that its rows depend on."""
    code: str
    settings: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, PartRecord] = field(default_factory=dict)
    files: dict[str, FileRecord] = field(default_factory=dict)
    """The source files, in the base stage alone."""
    failures: dict[str, list[str]] = field(default_factory=dict)
    """The offending file ids for each `table/check` that failed."""
    tally: dict[str, int] = field(default_factory=dict)
    """Counts for the stage's plot."""
    moments: str = "{}"
    """JSON, which stays unparsed until `column_stats` needs it."""
    made_from: str | None = None
    """The key of the base shard behind a derived one."""

    @classmethod
    def load(cls, path: Path) -> Self | None:
        fields = disk.read_json(path)
        try:
            parts = {table: PartRecord(*part) for table, part in fields["parts"].items()}
            files = {file_id: FileRecord(*file) for file_id, file in fields["files"].items()}
            return cls(**fields | {"parts": parts, "files": files})
        except (TypeError, KeyError):
            return None

    def save(self, path: Path) -> None:
        disk.write_json(path, vars(self))


@dataclass(frozen=True)
class SplitRecord:
    sharding: Sharding
    complete: bool = False
    """Whether the whole split was ever converted, rather than single files."""
    rejected: dict[str, FileRecord] = field(default_factory=dict)
    """Bad files that the tables say nothing about, kept so that each is read only once."""
    code: str = ""
    """The version of the code that rejected them."""

    @classmethod
    def load(cls, path: Path) -> Self | None:
        fields = disk.read_json(path)
        try:
            bounds = fields["bounds"]
            rejected = {file_id: FileRecord(*file) for file_id, file in fields["rejected"].items()}
            sharding = Sharding(None if bounds is None else tuple(bounds))
            return cls(sharding, fields["complete"], rejected, fields["code"])
        except (TypeError, KeyError):
            return None

    def save(self, path: Path) -> None:
        fields = {"complete": self.complete, "rejected": self.rejected, "code": self.code}
        disk.write_json(path, {"bounds": self.sharding.bounds, **fields})

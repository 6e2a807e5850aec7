"""What a refresh did, and whom it tells as it goes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tile_assets._errors import TileAssetsError, name_some, plural
from tile_assets._pipeline.plan import Reasons
from tile_assets._store.manifest import FileRecord, ShardRecord


class Observer(Protocol):
    def note(self, message: str) -> None: ...

    def progress(self, label: str, done: int, total: int) -> None: ...


class Silent:
    def note(self, message: str) -> None:
        """Nobody is listening."""

    def progress(self, label: str, done: int, total: int) -> None:
        """Nobody is watching."""


@dataclass(frozen=True)
class Outcome:
    """One stage of one split, after a refresh. A split that does not exist has no records."""

    records: dict[str, ShardRecord] = field(default_factory=dict)
    source_files: int = 0
    rebuilt: int = 0
    reasons: Reasons = field(default_factory=dict)
    bad: dict[str, FileRecord] = field(default_factory=dict)
    """The bad files that were not skipped."""
    known_bad: frozenset[str] = frozenset()
    """Those of them that an earlier run had already found."""
    held: bool = False
    """Whether bad or unsettled files kept a shard from being rebuilt."""

    @property
    def files(self) -> dict[str, FileRecord]:
        return {
            name: file for record in self.records.values() for name, file in record.files.items()
        }

    def rows(self, table: str) -> int:
        return sum(record.parts[table].rows for record in self.records.values())

    def size(self, table: str) -> int:
        return sum(record.parts[table].size for record in self.records.values())

    def offenders(self, table: str, check: str) -> list[str]:
        name = f"{table}/{check}"
        return [
            found for record in self.records.values() for found in record.failures.get(name, ())
        ]

    def tally(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for record in self.records.values():
            total.update(record.tally)
        return total


def describe(reasons: Reasons, limit: int = 5) -> str:
    return "; ".join(
        f"{reason} ({len(names):,}): {name_some(names, limit)}" if names else reason
        for reason, names in reasons.items()
    )


def bad_files(outcomes: Mapping[str, Outcome]) -> dict[str, FileRecord]:
    """By `<split>/<file_id>`."""
    return {
        f"{split}/{name}": file for split, o in outcomes.items() for name, file in o.bad.items()
    }


def bad_files_error(collection: str, bad: Mapping[str, FileRecord]) -> TileAssetsError:
    lines = [f"  {key}.npz: {file.error}." for key, file in bad.items()]
    them = "it" if len(bad) == 1 else "them"
    return TileAssetsError(
        "\n".join(
            [
                f"{collection} has {plural(len(bad), 'bad file')}:",
                *lines,
                f"Replace or remove {them}, or pass --on-bad-file skip to build without {them}.",
            ]
        )
    )

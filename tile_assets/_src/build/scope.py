"""The tables and files that a build selects."""

import math
from dataclasses import dataclass

from tile_assets._src.sources.discovery import SourceFile


@dataclass(frozen=True)
class Scope:
    """Files outside the scope keep their rows, and tables outside it stay as they are."""

    tables: frozenset[str] | None = None
    """None selects every table. The inputs of a selected table are brought up to date too."""
    only: frozenset[str] | None = None
    """Files, as `<split>/<file_id>`. None selects every file."""
    settled_by: float | None = None
    """Set by automation. A file that changed after this time may still be being copied."""
    force: bool = False
    hash_limit: float = math.inf
    """If more bytes than this would need hashing, a touched file counts as changed."""

    def is_settled(self, file: SourceFile) -> bool:
        return self.settled_by is None or file.status.changed <= self.settled_by

    def selects(self, table: str) -> bool:
        return self.tables is None or table in self.tables

    def forces(self, table: str) -> bool:
        return self.force and self.selects(table)

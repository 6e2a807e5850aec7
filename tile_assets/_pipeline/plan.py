"""What a stage has to do in one split, and why."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tile_assets._store.ledger import Ledger
from tile_assets._store.manifest import ShardRecord

Task = TypeVar("Task")

FORCED = "--force was given"
NOT_BUILT = "not built yet"
NEW_CODE = "its code changed"
REDRAWN = "shards were redrawn"
DAMAGED = "a table file is missing or altered"

Reasons = dict[str, list[str]]
"""Each reason for work, with the names of any files behind it."""


@dataclass
class Plan(Generic[Task]):
    ledger: Ledger
    keys: dict[str, str | None] = field(default_factory=dict)
    """Every shard that the stage will have. A key is None until its files have been read."""
    tasks: list[Task] = field(default_factory=list)
    stale: set[str] = field(default_factory=set)
    adopted: dict[str, ShardRecord] = field(default_factory=dict)
    reasons: Reasons = field(default_factory=lambda: defaultdict(list))

    def because(self, reason: str, *names: str) -> None:
        self.reasons[reason].extend(names)

    def needs_writing(self, shard: str, code: str) -> bool:
        """For a shard whose inputs are as recorded, or whose key is known: is there work?"""
        key, record = self.keys[shard], self.ledger.records.get(shard)
        if record and record.key == key:
            damaged = self.ledger.damaged(shard)
            if damaged:
                self.because(DAMAGED, *(f"{table}/{record.parts[table].name}" for table in damaged))
            return bool(damaged)
        if key and (donor := self.ledger.donor(key)):
            self.adopted[shard] = donor
            self.because(REDRAWN)
            return False
        if record and record.code != code:
            self.because(NEW_CODE)
        elif not record:
            self.because(REDRAWN if self.ledger.staged else NOT_BUILT)
        return True

    def note_leftovers(self) -> None:
        """Give a reason for a commit that has work to do even though no shard is stale."""
        parts = [part for parts in self.ledger.live_parts.values() for part in parts]
        if not self.reasons and (
            self.ledger.staged or {part.shard for part in parts} - self.keys.keys()
        ):
            self.because("old shards are waiting to be removed")

"""Making the ranks of a process group read one snapshot, without any rank waiting for another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tile_assets._src.loaders.process_groups import process_group
from tile_assets._src.utils.hashing import digest

if TYPE_CHECKING:
    from tile_assets._src.snapshots.snapshot import Snapshot

_LOADERS_MADE: Counter[str] = Counter()


@dataclass(frozen=True)
class Proposal:
    """The snapshot that this rank has opened. The first rank's proposal is taken by all."""

    key: str
    """The same for the loaders that belong together: the nth with these arguments on each rank."""
    reference: str
    content: str
    """A digest of the tables, which is the same in another machine's own build of them."""

    @classmethod
    def of(cls, snapshot: "Snapshot", collections: Sequence[str], arguments: object) -> Self:
        name = digest(str(snapshot.root), collections, arguments)
        _LOADERS_MADE[name] += 1
        readable = snapshot.readable(*collections)
        manifests = [
            readable.manifest(c, split) for c in collections for split in readable.splits(c)
        ]
        content = digest([table.content for each in manifests for table in each.tables.values()])
        return cls(f"tile_assets/{name}/{_LOADERS_MADE[name]}", snapshot.reference, content)

    def agree(self) -> str | None:
        """Return the snapshot that this rank is to read. None until there is a process group."""
        group = process_group()
        if not (group and group.put_if_absent):
            return None
        reference, content = group.put_if_absent(
            self.key, f"{self.reference} {self.content}"
        ).split()
        return self.reference if content == self.content else reference

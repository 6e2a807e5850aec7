"""The records of stored models and exports, by which `status` can tell when it is behind."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Self

from tile_assets._src.snapshots.lineage import Lineage
from tile_assets._src.storage.keyed import Storage

BASELINE = "baseline"


@dataclass(frozen=True, kw_only=True)
class Provenance(Lineage):
    """The lineage of a file, with its place."""

    path: str
    """Absolute, or relative to the output's `_state`."""
    recipe: str = ""
    """Everything else that it depends on, as text or as a digest."""
    size: int = 0
    sequence: int = 0
    """Orders the versions of one model file, whatever the clocks of their writers said."""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def model(self) -> str:
        """The model that it belongs to. A user's file is named `<what>.<model>.<suffix>`."""
        _, *middle, _ = self.name.split(".")
        return middle[0] if middle else BASELINE

    @classmethod
    def from_json(cls, content: bytes | None) -> Self | None:
        try:
            return cls.from_dict(json.loads(content or ""))
        except (ValueError, TypeError, AttributeError):
            return None

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()


def provenances(storage: Storage, folder: str) -> Iterator[tuple[str, Provenance]]:
    """Yield each record in a folder of the store, with its name."""
    for name in sorted(storage.list(folder)):
        if name.endswith(".json") and (found := Provenance.from_json(storage.get(name))):
            yield name, found


def model_series(
    storage: Storage, folder: str = "models"
) -> dict[tuple[str, str], list[tuple[str, Provenance]]]:
    """Return the records of each ranker and each predictions file, oldest first."""
    series: dict[tuple[str, str], list[tuple[str, Provenance]]] = {}
    for name, made in sorted(provenances(storage, folder), key=lambda each: each[1].sequence):
        series.setdefault((made.collection, made.name), []).append((name, made))
    return series

"""A model's files in an output, each made again only when its code or its tables change."""

import atexit
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tile_assets._src.evaluation.matching import Measured, measured_files
from tile_assets._src.evaluation.scores import Ranking, Scores, score, scores_of
from tile_assets._src.read.selection import shards_of
from tile_assets._src.snapshots.lineage import Lineage
from tile_assets._src.snapshots.provenance import Provenance, model_series
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.storage.keyed import Storage
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.utils.hashing import digest
from tile_assets._src.utils.numbers import Floats

_WITHOUT_A_MODEL: dict[str, Callable[[int], Floats]] = {
    # Ties are scored by their exact average, so this is the mean of all random rankings.
    "random": np.zeros,
    "compiler's default": lambda count: np.where(np.arange(count), np.nan, 0),
}


@dataclass(frozen=True)
class StoredModel(ABC):
    snapshot: Snapshot
    collection: str
    note: Callable[[str], None] | None = None
    written: list[str] = field(default_factory=list, kw_only=True)
    """The names of the files that it had to make."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def title(self) -> str:
        """What a table of scores calls it."""
        return self.name

    @property
    def code_version(self) -> str:
        return "1"

    @property
    @abstractmethod
    def parameters(self) -> str:
        """What it is trained with, in words."""

    @abstractmethod
    def _wanted_predictions(self, split: str) -> Provenance:
        """Describe the current predictions of a split."""

    @abstractmethod
    def _write(self, split: str, path: Path) -> None:
        """Write a split's predictions, after training if that is needed."""

    def _has_recipe(self, record: Provenance, wanted: Provenance) -> bool:
        return record.recipe == wanted.recipe

    @property
    def _is_requested(self) -> bool:
        """Whether a file that is found should count as the newest from now on."""
        return False

    @property
    def splits(self) -> list[str]:
        """The splits to predict."""
        built = self.snapshot.splits(self.collection, "config")
        return [split for split in built if split != "train"]

    def predictions(self, split: str) -> StoragePath:
        """Return a Parquet file with a row for every config, where lower is faster."""
        return self._find_or_make(self._wanted_predictions(split), partial(self._write, split))

    def stored_version(self) -> str | None:
        """Return a digest of the current predictions, if all of them are stored."""
        return self._version_of([*map(self._wanted_predictions, self.splits)])

    def scores(self) -> Scores | None:
        """Score it on valid. Returns None if valid has no labels."""
        snapshot, name = self.snapshot, self.collection
        if not self._scored_files():
            return None
        path = self.predictions("valid")
        return score(path, "valid", name, snapshot.root, snapshot=snapshot.number)

    def simple_scores(self) -> dict[str, Scores]:
        """Score two rankings that need no model, unless a curation drops all that one ranks."""
        found, files = {}, self._scored_files().items()
        for title, rank in _WITHOUT_A_MODEL.items():
            graphs = [Ranking(name, each, rank(len(each.labels))) for name, each in files]
            if not any(np.isnan(each.predictions[each.measured.keep]).all() for each in graphs):
                found[title] = scores_of(self.snapshot, "valid", {self.collection: graphs})
        return found

    def _scored_files(self) -> dict[str, Measured]:
        if "valid" not in self.splits:
            return {}
        files = measured_files(shards_of(self.snapshot, self.collection, "valid"))
        return {file_id: each for file_id, each in files.items() if each.is_scored}

    def _version_of(self, wanted: Sequence[Provenance]) -> str | None:
        found = [self._find(self.snapshot.storage, each) for each in wanted]
        paths = [record.path for record in found if record]
        return digest(paths) if len(paths) == len(found) else None

    def _provenance(self, name: str, read: Mapping[str, Sequence[str]], recipe: str) -> Provenance:
        lineage = Lineage.of(self.snapshot, self.collection, read)
        path = f"models/{self.collection}/{digest(lineage.tables, lineage.versions, recipe)}/{name}"
        return Provenance(path=path, recipe=recipe, **lineage.to_dict())

    def _writable_storage(self) -> Storage:
        storage = self.snapshot.storage
        return (
            storage
            if storage.is_writable()
            else Storage(LocalPath(_spare_folder(storage.root).name, "_state"))
        )

    def _versions(self, storage: Storage, name: str) -> list[tuple[str, Provenance]]:
        return model_series(storage, f"models/{self.collection}").get((self.collection, name), [])

    def _find(self, storage: Storage, wanted: Provenance) -> Provenance | None:
        for _, record in self._versions(storage, wanted.name):
            if self._has_recipe(record, wanted) and not record.behind(self.snapshot):
                path = storage.path(record.path)
                if path.exists() and path.status().size == record.size:
                    return record
        return None

    def _find_or_make(self, wanted: Provenance, write: Callable[[Path], object]) -> StoragePath:
        """Return the wanted version of a file. Its other versions stay."""
        output, storage, name = self.snapshot.storage, self._writable_storage(), wanted.name
        if storage is not output and (record := self._find(output, wanted)):
            return output.path(record.path)
        with storage.path(f"locks/{self.collection}.{name}").lock():
            record = self._find(storage, wanted)
            if not record:
                if self.note:
                    self.note(f"Making {self.collection}/{name}…")
                with storage.path(wanted.path).atomic_write() as temp:
                    write(temp)
                    record = replace(wanted, size=temp.stat().st_size)
                self.written.append(name)
                self._record_as_newest(storage, record)
            elif self._is_requested:
                self._record_as_newest(storage, record)
        return storage.path(record.path)

    def _record_as_newest(self, storage: Storage, made: Provenance) -> None:
        """Mark a file as the newest.

        Later commands use the newest ranker's config, and gc keeps it.
        """
        newest = [each for _, each in self._versions(storage, made.name)[-1:]]
        if newest != [made]:
            sequence = 1 + max((each.sequence for each in newest), default=0)
            record = str(Path(made.path).with_suffix(".json"))
            storage.put(record, replace(made, sequence=sequence).to_json())


@cache
def _spare_folder(_: StoragePath) -> TemporaryDirectory[str]:
    """Return a folder for the models of a read-only output. It is removed when the process ends."""
    folder = TemporaryDirectory(prefix="tile-assets-")
    atexit.register(folder.cleanup)
    return folder

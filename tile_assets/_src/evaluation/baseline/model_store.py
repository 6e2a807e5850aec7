"""The ranker and predictions that an output keeps, each made again only when its inputs change."""

import atexit
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.evaluation.baseline.model import Model, load
from tile_assets._src.evaluation.baseline.ranker import fit
from tile_assets._src.evaluation.baseline.train_config import TrainConfig
from tile_assets._src.evaluation.matching import measured_files
from tile_assets._src.evaluation.predictions import PREDICTIONS
from tile_assets._src.evaluation.scores import Scores, score, scores_of
from tile_assets._src.kinds import kind_of
from tile_assets._src.parquet.polars_io import stream_parquet
from tile_assets._src.read.examples import example_inputs
from tile_assets._src.read.scan import scan_table
from tile_assets._src.read.selection import shards_of
from tile_assets._src.schema.collections import OFFICIAL
from tile_assets._src.snapshots.lineage import Lineage, require_one_version
from tile_assets._src.snapshots.provenance import Provenance, model_series
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.storage.keyed import Storage
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.utils.hashing import digest
from tile_assets._src.utils.numbers import Floats

_VERSION = 2
"""Raise it when the same tables would give another ranker, or other predictions."""
_RANKER = "ranker.txt"
_TRAINED_ON = ("training", "column_stats", "node", "edge")
_WITHOUT_A_MODEL: dict[str, Callable[[int], Floats]] = {
    # Ties are scored by their exact average, so this is the mean of all random rankings.
    "random": np.zeros,
    "compiler's default": lambda count: np.where(np.arange(count), np.nan, 0),
}


def trainable(snapshot: Snapshot) -> list[str]:
    """Return the collections whose train split is built and has labels."""
    built = [name for name in snapshot.collections if snapshot.splits(name, "column_stats")]
    stats = {name: scan_table(snapshot, name, "column_stats", "train") for name in built}
    return [name for name in built if stats[name].filter(column="label").collect()["count"][0]]


def submittable(snapshot: Snapshot, among: Sequence[str] | None = None) -> list[str]:
    names = [name for name in trainable(snapshot) if "test" in snapshot.splits(name, "config")]
    names = [name for name in names if among is None or name in among]
    if not names:
        raise TileAssetsError(
            f"No collection in {snapshot.root} has both train and test built, so there is nothing "
            "to submit. Run `tile-assets build` on a source that has them."
        )
    return [name for name in names if name in OFFICIAL] or names  # Kaggle accepts no others.


@dataclass(frozen=True)
class ModelStore:
    snapshot: Snapshot
    collection: str
    note: Callable[[str], None] | None = None
    requested: TrainConfig | None = None
    """None means the config that the ranker was last trained with."""
    written: list[str] = field(default_factory=list)
    """The names of the files that it had to make."""

    @property
    def splits(self) -> list[str]:
        """The splits to predict."""
        built = self.snapshot.splits(self.collection, "config")
        return [split for split in built if split != "train"]

    @cached_property
    def config(self) -> TrainConfig:
        if self.requested:
            return self.requested
        for storage in (self._writable_storage(), self.snapshot.storage):
            for _, newest in self._versions(storage, _RANKER)[-1:]:
                with suppress(ValueError, TypeError, KeyError):
                    return TrainConfig(**json.loads(newest.recipe)["recipe"])
        return TrainConfig()

    def ranker(self) -> StoragePath:
        def write(path: Path) -> None:
            built = self.snapshot.splits(self.collection, "training")
            require_one_version(self.snapshot, [(self.collection, s) for s in built], ["training"])
            booster, lineage = fit(self.snapshot, self.collection, self.config)
            if self.note and not booster.feature_importance("gain").any():
                self.note(
                    f"The {self.collection} ranker found nothing in train to rank configs by."
                )
            path.write_text(Model(booster, self.collection, None, None, lineage)._text())

        return self._find_or_make(self._wanted(None), write)

    def model(self) -> Model:
        return load(self.ranker(), self.snapshot.root, snapshot=self.snapshot.reference)

    def predictions(self, split: str) -> StoragePath:
        """Return a Parquet file with a row for every config, where lower is faster."""
        inputs = example_inputs(self.snapshot, self.collection, split)
        require_one_version(self.snapshot, [(self.collection, s) for s in ("train", split)], inputs)
        batches = self.model()._predicted(shards_of(self.snapshot, self.collection, split))
        write = partial(
            stream_parquet, schema=PREDICTIONS, batches=(rows.to_arrow() for rows in batches)
        )
        return self._find_or_make(self._wanted(split), write)

    def stored_version(self, splits: Sequence[str] = ()) -> str | None:
        """Return a digest of the ranker and these splits' predictions, if all are stored."""
        found = [self._find(self.snapshot.storage, self._wanted(each)) for each in (None, *splits)]
        paths = [record.path for record in found if record]
        return digest(paths) if len(paths) == len(found) else None

    def scores(self) -> dict[str, Scores] | None:
        """Score the model and two simple rankings on valid. Returns None if valid has no labels."""
        snapshot, name = self.snapshot, self.collection
        files = measured_files(shards_of(snapshot, name, "valid")) if "valid" in self.splits else {}
        if not (
            labelled := [(file_id, each) for file_id, each in files.items() if each.is_labelled]
        ):
            return None
        ours = score(
            self.predictions("valid"), "valid", name, snapshot.root, snapshot=snapshot.number
        )
        return {"LightGBM": ours} | {
            title: scores_of(
                snapshot, "valid", {name: [(n, m, rank(len(m.labels))) for n, m in labelled]}
            )
            for title, rank in _WITHOUT_A_MODEL.items()
        }

    def _writable_storage(self) -> Storage:
        storage = self.snapshot.storage
        return (
            storage
            if storage.is_writable()
            else Storage(LocalPath(_spare_folder(storage.root).name, "_state"))
        )

    def _versions(self, storage: Storage, name: str) -> list[tuple[str, Provenance]]:
        return model_series(storage, f"models/{self.collection}").get((self.collection, name), [])

    def _wanted(self, split: str | None) -> Provenance:
        """Describe the current predictions of a split, or for None the current ranker."""
        snapshot, name, tables = self.snapshot, _RANKER, dict[str, Sequence[str]]()
        tables["train"] = (*_TRAINED_ON, *kind_of(self.collection).config_tables)
        if split:
            name = f"predictions_{split}.parquet"
            tables[split] = (*example_inputs(snapshot, self.collection, split), "edge")
        seed = snapshot.table(self.collection, "training", "train").settings.get("seed")
        lineage = Lineage.of(snapshot, self.collection, tables)
        recipe = json.dumps(
            {"version": _VERSION, "seed": seed, "recipe": asdict(self.config)}, sort_keys=True
        )
        path = f"models/{self.collection}/{digest(lineage.tables, lineage.versions, recipe)}/{name}"
        return Provenance(path=path, recipe=recipe, **lineage.to_dict())

    def _find(self, storage: Storage, wanted: Provenance) -> Provenance | None:
        for _, record in self._versions(storage, wanted.name):
            if record.recipe == wanted.recipe and not record.behind(self.snapshot):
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
            elif self.requested:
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

"""The ranker and predictions that an output keeps, each made again only when its inputs change."""

import atexit
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from tile_assets._src.parquet.polars_io import stream_parquet
from tile_assets._src.read.examples import example_tables
from tile_assets._src.read.scan import scan_table
from tile_assets._src.read.selection import shards_of
from tile_assets._src.schema.collections import OFFICIAL
from tile_assets._src.snapshots.disk import Disk
from tile_assets._src.snapshots.provenance import Provenance, model_series
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.storage.files import StoragePath, atomic_write, digest, locked
from tile_assets._src.utils.numbers import Floats

_VERSION = 2
"""Raise it when the same tables would give another ranker, or other predictions."""
_RANKER = "ranker.txt"
_TRAINED_ON = {"train": ("training", "column_stats", "node", "edge", "config")}
_WITHOUT_A_MODEL: dict[str, Callable[[int], Floats]] = {
    # Ties are scored by their exact average, so this is the mean of all random rankings.
    "random": np.zeros,
    "compiler's default": lambda count: np.where(np.arange(count), np.nan, 0),
}


def trainable(snapshot: Snapshot) -> list[str]:
    """The collections whose train split is built and has labels."""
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
    return [name for name in names if name in OFFICIAL] or names  # Kaggle knows no others.


@dataclass(frozen=True)
class ModelStore:
    snapshot: Snapshot
    collection: str
    note: Callable[[str], None] | None = None
    asked: TrainConfig | None = None
    """None stands for the recipe that the ranker was last trained by."""
    made: list[str] = field(default_factory=list)
    """The files that it has had to write."""

    @property
    def splits(self) -> list[str]:
        """Those that there are to predict."""
        return [
            split for split in self.snapshot.splits(self.collection, "config") if split != "train"
        ]

    @cached_property
    def recipe(self) -> TrainConfig:
        for disk in () if self.asked else (self._writable_disk(), self.snapshot.disk):
            for _, made in self._versions(disk, _RANKER)[-1:]:
                with suppress(ValueError, TypeError, KeyError):
                    return TrainConfig(**json.loads(made.recipe)["recipe"])
        return self.asked or TrainConfig()

    def ranker(self) -> StoragePath:
        def write(path: Path) -> None:
            booster = fit(self.snapshot, self.collection, self.recipe)
            if self.note and not booster.feature_importance("gain").any():
                self.note(
                    f"The {self.collection} ranker found nothing in train to rank configs by."
                )
            path.write_text(Model(booster, self.collection, None, None)._text())

        return self._kept(_RANKER, _TRAINED_ON, write)

    def model(self) -> Model:
        return load(self.ranker(), self.snapshot.root, snapshot=self.snapshot.reference)

    def predictions(self, split: str) -> StoragePath:
        """A Parquet file with a row for every config, where lower is faster."""
        inputs = example_tables(self.snapshot, self.collection, split)["training"].inputs
        batches = self.model()._predicted(shards_of(self.snapshot, self.collection, split))
        write = partial(
            stream_parquet, schema=PREDICTIONS, batches=(rows.to_arrow() for rows in batches)
        )
        tables = _TRAINED_ON | {split: (*inputs, "edge")}
        return self._kept(f"predictions_{split}.parquet", tables, write)

    def scores(self) -> dict[str, Scores] | None:
        """On valid, beside two rankings that need no model. None if valid has no labels."""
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

    def _writable_disk(self) -> Disk:
        disk = self.snapshot.disk
        return disk if disk.is_writable() else Disk(Path(_spare_folder(disk.root).name, "_state"))

    def _versions(self, disk: Disk, name: str) -> list[tuple[str, Provenance]]:
        return model_series(disk, f"models/{self.collection}").get((self.collection, name), [])

    def _kept(
        self, name: str, tables: Mapping[str, Iterable[str]], write: Callable[[Path], object]
    ) -> StoragePath:
        """The version of this file that was made from these tables' rows. Others are kept too."""
        snapshot, disk = self.snapshot, self._writable_disk()
        seed = snapshot.table(self.collection, "training", "train").settings.get("seed")
        contents = snapshot.contents(self.collection, tables)
        recipe = json.dumps(
            {"version": _VERSION, "seed": seed, "recipe": asdict(self.recipe)}, sort_keys=True
        )

        def find(disk: Disk) -> Provenance | None:
            for _, made in self._versions(disk, name):
                if (made.tables, made.recipe) == (contents, recipe):
                    path = disk.path(made.path)
                    if path.exists() and path.stat().st_size == made.size:
                        return made
            return None

        if disk is not snapshot.disk and (made := find(snapshot.disk)):
            return snapshot.disk.path(made.path)
        with locked(disk.path(f"locks/{self.collection}.{name}")):
            if not (made := find(disk)):
                if self.note:
                    self.note(f"Making {self.collection}/{name}…")
                place = f"models/{self.collection}/{digest(contents, recipe)}/{name}"
                with atomic_write(disk.path(place)) as draft:
                    write(draft)
                    size = draft.stat().st_size
                made = Provenance(place, snapshot.number, self.collection, contents, recipe, size)
                self.made.append(name)
                self._record_as_newest(disk, name, made)
            elif self.asked:
                self._record_as_newest(disk, name, made)
        return disk.path(made.path)

    def _record_as_newest(self, disk: Disk, name: str, made: Provenance) -> None:
        """Later commands go on with the newest ranker's recipe, and gc keeps the newest files."""
        newest = [each for _, each in self._versions(disk, name)[-1:]]
        if newest != [made]:
            sequence = 1 + max((each.sequence for each in newest), default=0)
            record = str(Path(made.path).with_suffix(".json"))
            disk.put(record, replace(made, sequence=sequence).to_json())


@cache
def _spare_folder(_: StoragePath) -> TemporaryDirectory[str]:
    """For an output that cannot be written to. It goes when the process ends."""
    folder = TemporaryDirectory(prefix="tile-assets-")
    atexit.register(folder.cleanup)
    return folder

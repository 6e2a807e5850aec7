"""One collection's ranker, predictions and scores, each made again only when its inputs change."""

import atexit
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from tile_assets._baseline.ranker import VERSION, fit, matrix, train_stats
from tile_assets._errors import TileAssetsError, import_extra, name_some
from tile_assets._files import digest, locked, replacing
from tile_assets._parquet import read_rows, stream_parquet
from tile_assets._query.examples import example_batches, example_tables
from tile_assets._scoring.scores import Ranking, is_labelled, score_ranking
from tile_assets._store.disk import Disk
from tile_assets._store.provenance import Provenance
from tile_assets._store.snapshot import Snapshot
from tile_assets._store.store import Store

_TRAINED_ON = {"train": ("training", "column_stats")}
_PREDICTIONS = pl.Schema(
    {"collection": pl.String, "file_id": pl.String, "config_id": pl.Int32, "prediction": pl.Float64}
)


def trainable(snapshot: Snapshot) -> list[str]:
    """The collections whose train split is built and has labels."""
    built = [name for name in snapshot.collections if snapshot.splits(name, "column_stats")]
    return [
        name for name in built if train_stats(snapshot, name).filter(column="label")["count"][0]
    ]


@dataclass(frozen=True)
class Baseline:
    snapshot: Snapshot
    collection: str
    note: Callable[[str], None] | None = None

    @property
    def splits(self) -> list[str]:
        """Those that there are to predict."""
        return [
            split for split in self.snapshot.splits(self.collection, "config") if split != "train"
        ]

    def ranker(self) -> Path:
        def write(path: Path) -> None:
            self.snapshot.require_joinable(
                self.collection, ["column_stats"], "train", directly=True
            )
            path.write_text(fit(self.snapshot, self.collection).model_to_string())

        return self._kept("ranker.txt", _TRAINED_ON, write)

    def importances(self) -> dict[str, float]:
        """Each feature's share of the total gain, largest first."""
        model = _load(self.ranker().read_text())
        gains = model.feature_importance("gain")
        shares = zip(model.feature_name(), (gains / (gains.sum() or 1)).tolist(), strict=True)
        return dict(sorted(shares, key=lambda item: -item[1]))

    def predictions(self, split: str) -> Path:
        """A Parquet file with a row for every config, where lower is faster."""
        model = _load(self.ranker().read_text())
        training = example_tables(self.snapshot, self.collection, split)["training"]
        write = partial(stream_parquet, schema=_PREDICTIONS, batches=self._predict(model, split))
        return self._kept(
            f"predictions_{split}.parquet", _TRAINED_ON | {split: training.inputs}, write
        )

    def predicted(self, split: str) -> Iterator[tuple[str, pl.Series]]:
        """Each file's predictions in config order, holding one file's at a time."""
        pending: list[pl.DataFrame] = []
        for batch in read_rows(self.predictions(split)):
            for rows in batch.partition_by("file_id"):
                if pending and pending[0]["file_id"][0] != rows["file_id"][0]:
                    yield pending[0]["file_id"][0], pl.concat(pending)["prediction"]
                    pending = []
                pending.append(rows)
        if pending:
            yield pending[0]["file_id"][0], pl.concat(pending)["prediction"]

    def scores(self) -> dict[str, Any] | None:
        """On valid, beside two rankings that need no model. None if valid has no labels."""
        if not is_labelled(self.snapshot, self.collection, "valid"):
            return None
        predicted = dict(self.predicted("valid"))
        rankings: dict[str, Ranking] = {
            "LightGBM": lambda file_id, _: predicted[file_id].to_numpy(),
            # Ties are scored by their exact average, so this is the mean of all random rankings.
            "random": lambda _, count: np.zeros(count),
            "compiler's default": lambda _, count: np.where(np.arange(count), np.nan, 0),
        }
        return {
            name: score_ranking(self.snapshot, self.collection, "valid", ranking)
            for name, ranking in rankings.items()
        }

    def _predict(self, model: Any, split: str) -> Iterator[pl.DataFrame]:
        features = model.feature_name()
        columns = ["file_id", "config_id", *features]
        schema = example_tables(self.snapshot, self.collection, split)["training"].schema
        if lacking := [name for name in features if name not in schema]:
            raise TileAssetsError(
                f"The ranker takes {name_some(lacking)}, which {self.collection} {split} lacks. "
                "Run `tile-assets build`."
            )
        for rows in example_batches(self.snapshot, self.collection, split)(columns):
            prediction = pl.Series(-model.predict(matrix(rows, features)))
            yield rows.select(
                pl.lit(self.collection).alias("collection"),
                "file_id",
                "config_id",
                prediction=prediction,
            )

    def _kept(
        self, name: str, tables: Mapping[str, Iterable[str]], write: Callable[[Path], object]
    ) -> Path:
        """The file of this name, written first unless it was made from these tables' rows."""
        snapshot, place = self.snapshot, f"models/{self.collection}/{name}"
        seed = snapshot.table(self.collection, "training", "train").settings.get("seed")
        contents, recipe = snapshot.contents(self.collection, tables), digest(VERSION, seed)
        stamp = str(Path(place).with_suffix(".json"))

        def is_current(disk: Disk) -> bool:
            made, path = Provenance.from_json(disk.get(stamp)), disk.path(place)
            size = path.exists() and path.stat().st_size
            return bool(made and (made.tables, made.recipe, made.size) == (contents, recipe, size))

        disk = snapshot.disk
        if not (is_current(disk) or Store(disk).is_writable):
            disk = Disk(Path(_spare_folder().name, "_state"))
        if is_current(disk):
            return disk.path(place)
        with locked(disk.path(f"locks/{self.collection}.{name}")):
            if not is_current(disk):  # Unless the holder that we waited for has made it.
                if self.note:
                    self.note(f"Making {self.collection}/{name}…")
                with replacing(disk.path(place)) as draft:
                    write(draft)
                    size = draft.stat().st_size
                    disk.path(stamp).unlink(missing_ok=True)
                made = Provenance(place, snapshot.number, self.collection, contents, recipe, size)
                disk.put(stamp, made.to_json())
        return disk.path(place)


@cache
def _spare_folder() -> TemporaryDirectory[str]:
    """For an output that cannot be written to. It goes when the process ends."""
    folder = TemporaryDirectory(prefix="tile-assets-")
    atexit.register(folder.cleanup)
    return folder


def _load(text: str) -> Any:
    return import_extra("lightgbm", "model").Booster(model_str=text)

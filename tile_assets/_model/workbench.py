"""One collection's ranker, predictions and scores, each made again only when its inputs change."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from tile_assets._errors import import_extra
from tile_assets._features.examples import join_graphs
from tile_assets._model.ranker import fit, matrix, train_stats
from tile_assets._reading.examples import EVERY_CONFIG, config_columns, graph_columns
from tile_assets._reading.frames import example_shards
from tile_assets._schema.collections import COLLECTIONS, Collection
from tile_assets._schema.tables import AGGREGATES
from tile_assets._scoring.scores import Ranking, is_labelled, score_ranking
from tile_assets._sources.fingerprint import digest
from tile_assets._store import disk
from tile_assets._store.locks import locked
from tile_assets._store.output import Output

_BATCH_ROWS = 32_768
_PREDICTIONS = pl.Schema(
    {"collection": pl.String, "file_id": pl.String, "config_id": pl.Int32, "prediction": pl.Float64}
)


def trainable(output: Output) -> list[str]:
    """The collections whose train split is built and has labels."""
    built = [name for name in COLLECTIONS if output.built_splits(name, "column_stats")]
    return [name for name in built if train_stats(output, name).filter(column="label")["count"][0]]


@dataclass(frozen=True)
class Workbench:
    output: Output
    collection: Collection
    note: Callable[[str], None] | None = None

    @property
    def splits(self) -> list[str]:
        """Those that there are to predict."""
        return [
            split
            for split in self.output.built_splits(self.collection.name, "config")
            if split != "train"
        ]

    def ranker(self) -> Path:
        name, seed = self.collection.name, self.output.recall().settings.seed
        with self.output.reading(name, ["training", "column_stats"], ["train"]):
            inputs = [
                self.output.table_version(name, table, "train")
                for table in ("training", "column_stats")
            ]
            return self._kept(
                "ranker.txt",
                [seed, inputs],
                lambda path: path.write_text(
                    fit(self.output, self.collection, seed).model_to_string()
                ),
            )

    def importances(self) -> dict[str, float]:
        """Each feature's share of the total gain, largest first."""
        model = _load(self.ranker().read_text())
        gains = model.feature_importance("gain")
        shares = zip(model.feature_name(), (gains / (gains.sum() or 1)).tolist(), strict=True)
        return dict(sorted(shares, key=lambda item: -item[1]))

    def predictions(self, split: str) -> Path:
        """A Parquet file with a row for every config, where lower is faster."""
        text, name, tables = (
            self.ranker().read_text(),
            self.collection.name,
            ("config", *AGGREGATES),
        )

        def write(path: Path) -> None:
            schema = _PREDICTIONS.to_frame().to_arrow().schema
            with (
                path.open("wb") as file,
                pq.ParquetWriter(file, schema, compression="zstd") as writer,
            ):
                for rows in self._predict(_load(text), split):
                    writer.write_table(rows.to_arrow())

        with self.output.reading(name, tables, [split]):
            inputs = [self.output.table_version(name, table, split) for table in tables]
            return self._kept(f"predictions_{split}.parquet", [text, inputs], write)

    def predicted(self, split: str) -> Iterator[tuple[str, pl.Series]]:
        """Each file's predictions in config order, holding one file's at a time."""
        pending: list[pl.DataFrame] = []
        with pq.ParquetFile(self.predictions(split), pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                for rows in pl.DataFrame(file.read_row_group(group)).partition_by("file_id"):
                    if pending and pending[0]["file_id"][0] != rows["file_id"][0]:
                        yield pending[0]["file_id"][0], pl.concat(pending)["prediction"]
                        pending = []
                    pending.append(rows)
        if pending:
            yield pending[0]["file_id"][0], pl.concat(pending)["prediction"]

    def scores(self) -> dict[str, Any] | None:
        """On valid, beside two rankings that need no model. None if valid has no labels."""
        if not is_labelled(self.output, self.collection, "valid"):
            return None
        predicted = dict(self.predicted("valid"))
        rankings: dict[str, Ranking] = {
            "LightGBM": lambda file_id, _: predicted[file_id].to_numpy(),
            # Ties are scored by their exact average, so this is the mean of all random rankings.
            "random": lambda _, count: np.zeros(count),
            "compiler's default": lambda _, count: np.where(np.arange(count), np.nan, 0),
        }
        return {
            name: score_ranking(self.output, self.collection, "valid", ranking)
            for name, ranking in rankings.items()
        }

    def _predict(self, model: Any, split: str) -> Iterator[pl.DataFrame]:
        features = model.feature_name()
        for parts in example_shards(self.output, self.collection.name, split):
            graphs = graph_columns(parts)
            graphs = graphs[["file_id", *(name for name in graphs.columns if name in features)]]
            for configs in config_columns(self.collection.kind, parts, EVERY_CONFIG):
                for batch in configs.iter_slices(_BATCH_ROWS):
                    merit = model.predict(matrix(join_graphs(batch, graphs), features))
                    yield batch.select(
                        pl.lit(self.collection.name).alias("collection"),
                        "file_id",
                        "config_id",
                        prediction=pl.Series(-merit),
                    )

    def _kept(self, name: str, inputs: list[object], write: Callable[[Path], object]) -> Path:
        """The file of this name, written first unless these inputs and this code made it."""
        path = self.output.models / self.collection.name / name
        code = [
            (resources.files(__package__) / module).read_text()
            for module in ("ranker.py", "workbench.py")
        ]
        key, stamp = digest(code, inputs), path.with_suffix(".json")
        with locked(self.output.state / "locks" / f"{self.collection.name}.{name}"):
            if not path.exists() or disk.read_json(stamp) != [key, path.stat().st_size]:
                if self.note:
                    self.note(f"Making {self.collection.name}/{name}…")
                path.parent.mkdir(parents=True, exist_ok=True)
                disk.remove(stamp)
                write(draft := path.with_suffix(".unfinished"))
                disk.move(draft, path)
                disk.write_json(stamp, [key, path.stat().st_size])
        return path


def _load(text: str) -> Any:
    return import_extra("lightgbm", "model").Booster(model_str=text)

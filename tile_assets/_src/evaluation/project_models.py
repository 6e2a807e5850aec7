"""A project's models: the baseline, and the user's own."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import polars as pl

from tile_assets._src.build.feature_versions import fingerprint_before_runs, note_side_effects
from tile_assets._src.build.status import is_of_other_code
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.evaluation.baseline.stored_baseline import StoredBaseline
from tile_assets._src.evaluation.baseline.train_config import TrainConfig
from tile_assets._src.evaluation.matching import matched, measured_files, proper_ids
from tile_assets._src.evaluation.predictions import PREDICTIONS, read_predictions
from tile_assets._src.evaluation.stored_model import StoredModel
from tile_assets._src.kinds import kind_of
from tile_assets._src.options import Options
from tile_assets._src.parquet.polars_io import write_parquet
from tile_assets._src.read.scan import scan_table
from tile_assets._src.read.selection import shards_of
from tile_assets._src.schema.collections import OFFICIAL
from tile_assets._src.snapshots.provenance import BASELINE, Provenance
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.tables.user_models import UserModel
from tile_assets._src.utils.arguments import check_choice
from tile_assets._src.utils.hashing import digest
from tile_assets._src.utils.user_code import describe_error


def trainable(snapshot: Snapshot) -> list[str]:
    """Return the collections whose train split is built and has labels."""
    built = [name for name in snapshot.collections if snapshot.splits(name, "column_stats")]
    stats = {name: scan_table(snapshot, name, "column_stats", "train") for name in built}
    return [name for name in built if stats[name].filter(column="label").collect()["count"][0]]


def models_to_submit(
    project: Options, name: str, snapshot: Snapshot, note: Callable[[str], None] | None = None
) -> list[StoredModel]:
    """Return a model for each of the project's collections that has it, with train and test."""
    check_model_name(project, name)
    built = [each for each in trainable(snapshot) if "test" in snapshot.splits(each, "config")]
    chosen = [each for each in built if each in (project.collections or built)]
    chosen = [each for each in chosen if name in models_for(project, each)]
    if not chosen:
        raise TileAssetsError(
            f"No collection of the model {name} in {snapshot.root} has both train and test built, "
            "so there is nothing to submit. Run `tile-assets build` on a source that has them."
        )
    chosen = [each for each in chosen if each in OFFICIAL] or chosen  # Kaggle accepts no others.
    return [stored_model(project, name, snapshot, each, note) for each in chosen]


def check_model_name(project: Options, name: str) -> str:
    return check_choice("model", name, [BASELINE, *(each.name for each in project.models)])


def models_for(project: Options, collection: str) -> list[str]:
    """Return the names of a collection's models."""
    kind = kind_of(collection).name
    return [BASELINE, *(each.name for each in project.models if kind in each.kinds)]


def stored_model(
    project: Options,
    name: str,
    snapshot: Snapshot,
    collection: str,
    note: Callable[[str], None] | None = None,
    requested: TrainConfig | None = None,
) -> StoredModel:
    """Open a model by name. `requested` is for the baseline."""
    if check_choice(f"{collection} model", name, models_for(project, collection)) == BASELINE:
        return StoredBaseline(snapshot, collection, note, requested)
    kind = kind_of(collection).name
    declared = next(each for each in project.models if each.name == name and kind in each.kinds)
    return _StoredUserModel(snapshot, collection, note, declared=declared)


@dataclass(frozen=True)
class _StoredUserModel(StoredModel):
    declared: UserModel = field(kw_only=True)
    _returned: dict[str, pl.DataFrame] = field(default_factory=dict, init=False)
    """Its predictions by split, once it has run."""

    @property
    def name(self) -> str:
        return self.declared.name

    @property
    def parameters(self) -> str:
        return f"Those in its code and files, of version {self.code_version}"

    @property
    def code_version(self) -> str:
        """A digest of its fingerprint, without the files that it has been seen to write."""
        name = self._file_name(self.splits[0]) if self.splits else ""
        recipes = [
            json.loads(each.recipe) for _, each in self._versions(self.snapshot.storage, name)
        ]
        written = {n for each in (*recipes, self._fingerprint) for n in each if each[n] is None}
        return digest({n: each for n, each in self._fingerprint.items() if n not in written})[:12]

    def _file_name(self, split: str) -> str:
        return f"predictions_{split}.{self.name}.parquet"

    @cached_property
    def _fingerprint(self) -> dict[str, str | None]:
        return dict(fingerprint_before_runs(self.declared))

    def predictions(self, split: str) -> StoragePath:
        """The function predicts all splits at once, so all are stored at once."""
        storages = self.snapshot.storage, self._writable_storage()
        wanted = [*map(self._wanted_predictions, self.splits)]
        if not all(any(self._find(storage, each) for storage in storages) for each in wanted):
            self._run()  # Before the files are named, since it may change the fingerprint.
        paths = {each: StoredModel.predictions(self, each) for each in self.splits}
        return paths[split]

    def _wanted_predictions(self, split: str) -> Provenance:
        splits = self.snapshot.splits(self.collection)
        read = {s: list(self.snapshot.manifest(self.collection, s).tables) for s in splits}
        return self._provenance(self._file_name(split), read, json.dumps(self._fingerprint))

    def _has_recipe(self, record: Provenance, wanted: Provenance) -> bool:
        is_same_code = not is_of_other_code(record, self._fingerprint)
        return is_same_code and record.tables.keys() == wanted.tables.keys()

    def _write(self, split: str, path: Path) -> None:
        write_parquet(path, (self._returned or self._run())[split])

    def _run(self) -> dict[str, pl.DataFrame]:
        snapshot, model = self.snapshot, self.declared
        if self.note:
            self.note(f"Training {self.collection}/{self.name}…")
        kept = "Its earlier predictions were kept."
        try:
            returned = model.run(self.collection, str(snapshot.root), snapshot.number)
        except (Exception, SystemExit) as error:
            cause = describe_error(error)
            raise TileAssetsError(f"{model.title} raised {cause}. Fix it. {kept}") from error
        finally:
            # A file that it writes, such as a checkpoint, is no reason to train it again.
            self._fingerprint.update(dict.fromkeys(note_side_effects(model, self._fingerprint)))
        try:
            self._returned.update(self._by_split(returned))
        except TileAssetsError as error:
            start = f"{model.title} returned no usable predictions for {self.collection}. "
            raise TileAssetsError(start, *error.args, f" {kept}") from None
        return self._returned

    def _by_split(self, returned: object) -> dict[str, pl.DataFrame]:
        parts = returned if isinstance(returned, list | tuple) and returned else [returned]
        rows = pl.concat(read_predictions(each, self.snapshot.collections) for each in parts)
        rows = rows.with_columns(pl.col("collection").fill_null(self.collection))
        rows, by_split = rows.filter(collection=self.collection), {}
        for split in self.splits:
            files = measured_files(shards_of(self.snapshot, self.collection, split))
            needed = {
                name: each.keep.nonzero()[0] for name, each in files.items() if each.keep.any()
            }
            matched(rows, self.collection, split, files, needed, others_allowed=True)
            ids = pl.col("file_id").replace(proper_ids(rows["file_id"].unique(), files))
            own = rows.with_columns(ids).filter(pl.col("file_id").is_in(list(files)))
            by_split[split] = own.select(PREDICTIONS.names()).cast(PREDICTIONS)
        return by_split

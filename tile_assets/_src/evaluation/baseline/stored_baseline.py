"""The baseline as a stored model. It keeps its ranker beside its predictions."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from tile_assets._src.evaluation.baseline.feature_rows import computed_versions
from tile_assets._src.evaluation.baseline.model import Model, load
from tile_assets._src.evaluation.baseline.ranker import fit
from tile_assets._src.evaluation.baseline.train_config import TrainConfig
from tile_assets._src.evaluation.predictions import PREDICTIONS
from tile_assets._src.evaluation.stored_model import StoredModel
from tile_assets._src.kinds import kind_of
from tile_assets._src.parquet.polars_io import stream_parquet
from tile_assets._src.read.examples import example_inputs
from tile_assets._src.read.selection import shards_of
from tile_assets._src.snapshots.lineage import require_one_version
from tile_assets._src.snapshots.provenance import BASELINE, Provenance
from tile_assets._src.storage.uri import StoragePath

_VERSION = 2
"""Raise it when the same tables would give another ranker, or other predictions."""
_RANKER = "ranker.txt"
_TRAINED_ON = ("training", "column_stats", "node", "edge")


@dataclass(frozen=True)
class StoredBaseline(StoredModel):
    requested: TrainConfig | None = None
    """None means the config that the ranker was last trained with."""

    @property
    def name(self) -> str:
        return BASELINE

    @property
    def title(self) -> str:
        return "LightGBM"

    @property
    def parameters(self) -> str:
        return json.dumps(asdict(self.config))

    @property
    def _is_requested(self) -> bool:
        return bool(self.requested)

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

    def ranker_version(self) -> str | None:
        """Return a digest of the current ranker, if it is stored."""
        return self._version_of([self._wanted(None)])

    def _write(self, split: str, path: Path) -> None:
        batches = self.model()._predicted(shards_of(self.snapshot, self.collection, split))
        stream_parquet(path, PREDICTIONS, (rows.to_arrow() for rows in batches))

    def _wanted_predictions(self, split: str) -> Provenance:
        inputs = example_inputs(self.snapshot, self.collection, split)
        require_one_version(self.snapshot, [(self.collection, s) for s in ("train", split)], inputs)
        return self._wanted(split)

    def _wanted(self, split: str | None) -> Provenance:
        """Describe the current predictions of a split, or for None the current ranker."""
        snapshot, name, tables = self.snapshot, _RANKER, dict[str, Sequence[str]]()
        tables["train"] = (*_TRAINED_ON, *kind_of(self.collection).config_tables)
        if split:
            name = f"predictions_{split}.parquet"
            tables[split] = (*example_inputs(snapshot, self.collection, split), "edge")
        seed = snapshot.table(self.collection, "training", "train").settings.get("seed")
        recipe = {"version": _VERSION, "seed": seed, "recipe": asdict(self.config)}
        # Recipes did not name the costs while those had their first version.
        recipe |= {n: v for n, v in computed_versions(self.collection).items() if v != "1"}
        return self._provenance(name, tables, json.dumps(recipe, sort_keys=True))

"""A trained ranker, and its file."""

from __future__ import annotations  # So that `help` shows them as they are written.

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from tile_assets._src.build.feature_sample import Sample
from tile_assets._src.build.given_features import GivenFeatures
from tile_assets._src.build.in_memory import as_program
from tile_assets._src.errors import TileAssetsError, import_extra, plural
from tile_assets._src.evaluation.baseline.feature_rows import (
    computed_versions,
    every_row,
    matrix,
    program_matrix,
    require_columns,
)
from tile_assets._src.evaluation.baseline.ranker import negate_leaves
from tile_assets._src.evaluation.predictions import PREDICTIONS
from tile_assets._src.kinds import kind_of
from tile_assets._src.migrations.models import collection_of_unnamed, is_format_1_ranker
from tile_assets._src.read.examples import example_inputs, example_tables
from tile_assets._src.read.output import open_snapshot, open_store
from tile_assets._src.read.selection import FileIds, Splits, StoredShard, file_ids, select
from tile_assets._src.snapshots.lineage import Lineage, require_one_version
from tile_assets._src.storage.uri import Location, resolve_uri, writing_result
from tile_assets._src.tables.table import Table
from tile_assets._src.utils.display import TextTable, as_html
from tile_assets._src.utils.hashing import bytes_hash
from tile_assets._src.utils.numbers import Floats

# LightGBM ignores header lines that it does not know.
_HEADER = re.compile(r"tree\ncollection=(\w+)\nchecksum=(\S+)\n")
_LINEAGE = re.compile(r"lineage=(.*)\n")


class Model:
    """A LightGBM ranker, from `train` or `load`. For it and its `booster`, lower is faster."""

    def __init__(
        self,
        booster: Any,
        collection: str,
        out: Location | None,
        snapshot: int | str | None,
        lineage: Lineage | None = None,
    ) -> None:
        self.booster, self.collection = booster, collection
        self._lineage, self._out, self._snapshot = lineage, out, snapshot
        self._samples: dict[str, Sample | None] = {}

    @property
    def snapshot(self) -> int | None:
        """The number of the snapshot that it was trained on, if its file records that."""
        return self._lineage.snapshot if self._lineage else None

    def __repr__(self) -> str:
        trees, features = self.booster.num_trees(), self.booster.num_feature()
        origin = self.collection + (f", snapshot {self.snapshot}" if self.snapshot else "")
        return f"<Model of {origin}: {plural(trees, 'tree')} over {features:,} features>"

    def _repr_html_(self) -> str:
        rows = [(name, f"{share:.1%}") for name, share in self.importances().head(10).rows()]
        return as_html([repr(self)[1:-1], TextTable.of(("Feature", "Share of gain"), rows, "lr")])

    def predict(
        self,
        split: Splits = "valid",
        collection: str | None = None,
        out: Location | None = None,
        *,
        files: FileIds | None = None,
        snapshot: int | str | None = None,
    ) -> pl.DataFrame:
        """Return `collection`, `file_id`, `config_id` and `prediction` for every config.

        `files` takes those ids, from whichever split has them. The collection, the output and the
        snapshot are by default those that `train` or `load` was given. It refuses tables in which
        one of its features has another version than it was trained on.
        """
        if out is None:
            out, snapshot = self._out, self._snapshot if snapshot is None else snapshot
        opened, name = open_snapshot(out, snapshot), collection or self.collection
        shards = select(opened, [name], split, file_ids(files), "config")
        return pl.concat([PREDICTIONS.to_frame(), *self._predicted(shards)], rechunk=True)

    def _predicted(self, shards: Sequence[StoredShard]) -> Iterator[pl.DataFrame]:
        features, snapshot = self.booster.feature_name(), shards[0].snapshot
        places = list(dict.fromkeys(shard.place for shard in shards))
        require_columns(
            shards[0], features, example_tables(snapshot, *places[0])["training"].schema
        )
        tables = example_inputs(snapshot, *places[0])
        require_one_version(snapshot, places, tables)
        if self._lineage:
            computed = computed_versions(shards[0].collection)
            self._lineage.require_same_versions(snapshot, places, tables, "model", computed)
        for shard in shards:
            for rows in every_row(shard, features):
                yield rows.select(
                    pl.lit(shard.collection).alias("collection"),
                    "file_id",
                    "config_id",
                    prediction=pl.Series(self.booster.predict(matrix(rows, features))),
                )

    def predict_module(self, module: Any, *, features: Sequence[Table] = ()) -> Floats:
        """Return what `predict` would give for each config of a program, without a build.

        Args:
            module: An `hlo.Module`, or a dict of the arrays of an npz file.
            features: Those of your own features that it was trained on, in the same versions.
        """
        program, kind = as_program(module), kind_of(self.collection)
        if program.kind != kind:
            raise TileAssetsError(
                f"{program.name} has {program.kind.name} configs, and the model is of "
                f"{self.collection}. Use a model of a {program.kind.name} collection."
            )
        fitted = self._lineage.versions if self._lineage else {}
        given = GivenFeatures(features, [*fitted, *computed_versions(self.collection)], program)
        if self._lineage:
            given.require_versions_of(self._lineage, "model", self._sample_of)
        values = program_matrix(given, program, self.booster.feature_name())
        return np.asarray(self.booster.predict(values))

    def _sample_of(self, feature: Table, version: str) -> Sample | None:
        """Return a feature's stored sample, without its rows once the feature has reproduced it."""
        if feature.name not in self._samples:
            storage, kind = open_store(self._out).storage, kind_of(self.collection).name
            sample = Sample.load(storage, feature.name, version, kind)
            if sample and not sample.is_reproduced_by(feature):
                return sample
            self._samples[feature.name] = sample and Sample(sample.fingerprint)
        return self._samples[feature.name]

    def importances(self) -> pl.DataFrame:
        """Return each `feature` and its `share_of_gain`, largest first."""
        gains = self.booster.feature_importance("gain")
        shares = {
            "feature": self.booster.feature_name(),
            "share_of_gain": gains / (gains.sum() or 1),
        }
        return pl.DataFrame(shares).sort("share_of_gain", descending=True, maintain_order=True)

    def save(self, path: Location) -> None:
        """Save it in LightGBM's text format, which `load` and `lightgbm.Booster` read."""
        with writing_result(path) as draft:
            draft.write_text(self._text())

    def _text(self) -> str:
        body = self.booster.model_to_string().removeprefix("tree\n")
        if self._lineage:
            # LightGBM refuses a line with a second equals sign.
            record = json.dumps(self._lineage.to_dict()).replace("=", r"\u003d")
            body = f"lineage={record}\n{body}"
        return f"tree\ncollection={self.collection}\nchecksum={bytes_hash(body.encode())}\n{body}"


def load(
    path: Location, out: Location | None = None, *, snapshot: int | str | None = None
) -> Model:
    """Load a model that `save` or `tile-assets train` wrote. It will predict from `out`."""
    lightgbm, way_out = import_extra("lightgbm", "model"), "Give a file that `save` wrote."
    try:
        text = resolve_uri(path).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise TileAssetsError(f"{path} cannot be read as a model: {error}. {way_out}") from None
    # Some damaged files make LightGBM abort the process, so the file is checked first.
    header = _HEADER.match(text)
    is_whole = text.startswith("tree\n") and "\nend of parameters\n" in text
    if not is_whole or (header and bytes_hash(text[header.end() :].encode()) != header[2]):
        raise TileAssetsError(f"{path} is not a model, or is damaged. {way_out}")
    booster = lightgbm.Booster(model_str=text)
    if not header and is_format_1_ranker(booster):
        booster = negate_leaves(booster)
    elif not (header or any(name.startswith("cost_") for name in booster.feature_name())):
        raise TileAssetsError(f"{path} is a LightGBM model that is not the baseline. {way_out}")
    collection = header[1] if header else collection_of_unnamed(resolve_uri(path))
    if snapshot is not None:
        snapshot = open_snapshot(out, snapshot).reference
    record = header and _LINEAGE.match(text, header.end())
    lineage = Lineage.from_dict(json.loads(record[1])) if record else None
    return Model(booster, collection, out and resolve_uri(out), snapshot, lineage)

"""The metadata and events of one collection's models, and of their comparison."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dagster as dg
import polars as pl

from tile_assets._src.dagster.events import (
    DATA_VERSION_TAG,
    NO_DATA,
    History,
    current_input_tags,
    version_tags,
)
from tile_assets._src.dagster.metadata import table_value
from tile_assets._src.dagster.naming import Names
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.evaluation.baseline.stored_baseline import StoredBaseline
from tile_assets._src.evaluation.comparison import comparison_of
from tile_assets._src.evaluation.metrics import HIGHER_IS_BETTER, direction
from tile_assets._src.evaluation.project_models import models_for, stored_model
from tile_assets._src.evaluation.scores import WITHOUT_IMPLAUSIBLE, implausible_note
from tile_assets._src.evaluation.stored_model import StoredModel
from tile_assets._src.kinds import kind_of
from tile_assets._src.options import Options
from tile_assets._src.parquet.polars_io import scan_parquet
from tile_assets._src.report.charts import Chart, markdown_image
from tile_assets._src.snapshots.provenance import BASELINE
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.table import Tables
from tile_assets._src.utils.hashing import digest

Metadata = dict[str, Any]
BASELINE_ASSETS = ("ranker", "predictions", "scores")
_NO_LABELS = {"note": "There are no labels in valid to score against."}


def inputs_of(asset: str, tables: Tables, models: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the assets that one of the `model` group is made from, with the splits it reads."""
    joined = [name for name, table in tables.items() if table.joined or table.is_curation]
    configs = [name for name in ("config", "choice") if name in tables]
    inputs: dict[str, dict[str, tuple[str, ...]]] = {
        "ranker": dict.fromkeys(("training", "column_stats"), ("train",)),
        "predictions": {"ranker": (), **dict.fromkeys((*configs, *joined), ("valid", "test"))},
        # The UI shows only direct inputs as changed, so `scores` names the ranker too.
        "scores": {"predictions": (), "ranker": ()},
        "comparison": {"scores" if name == BASELINE else name: () for name in models},
    }
    return inputs.get(asset) or {
        name: (table.whole_split,) if table.whole_split else () for name, table in tables.items()
    }


@dataclass(frozen=True)
class ModelEvents:
    names: Names
    instance: dg.DagsterInstance
    project: Options
    snapshot: Snapshot
    collection: str
    tables: Tables

    def made_current(
        self, asset: str, model: StoredModel | None, selected: Sequence[str]
    ) -> Iterator[dg.AssetMaterialization | dg.MaterializeResult[None]]:
        """Make one of a step's `selected` assets current. The comparison has no `model`."""
        metadata, version = self._metadata(asset, model), self._version(asset, model)
        if model:
            yield from self.also_made(model, selected)
        remade = [self._key(name) for name in self._inputs(asset) if name in BASELINE_ASSETS]
        yield dg.MaterializeResult(
            asset_key=self._key(asset),
            metadata=metadata,
            data_version=dg.DataVersion(version) if version else None,
            tags=current_input_tags(self.instance, remade),
        )

    def also_made(
        self, model: StoredModel, selected: Sequence[str] = ()
    ) -> Iterator[dg.AssetMaterialization]:
        """Yield events for a model's stale assets that a selected asset had to make."""
        for asset in _assets_of(model):
            start = asset if asset in BASELINE_ASSETS else "predictions"
            if asset not in selected and any(name.startswith(start) for name in model.written):
                yield self._event(asset, model)
        model.written.clear()

    def unreported(self) -> Iterator[dg.AssetMaterialization]:
        """Yield the next event that the instance lacks of each current model. Nothing is trained.

        An event points at those of its inputs, so it follows them one tick later.
        """
        events = [event for model in self._models() for event in self._next_event(model)]
        yield from events or self._next_event(None)

    def _next_event(self, model: StoredModel | None) -> list[dg.AssetMaterialization]:
        with suppress(TileAssetsError):  # Its tables are not built, or LightGBM is not installed.
            for asset in _assets_of(model) if model else ["comparison"]:
                shown = History(self.instance).tags(self._key(asset)).get(DATA_VERSION_TAG)
                if self._version(asset, model) not in (None, shown):
                    return [self._event(asset, model)]
        return []

    def _key(self, asset: str) -> dg.AssetKey:
        return self.names.key(self.collection, asset)

    def _inputs(self, asset: str) -> list[str]:
        return list(inputs_of(asset, self.tables, models_for(self.project, self.collection)))

    def _latest(self, assets: Sequence[str]) -> list[tuple[dg.AssetKey, dg.EventLogRecord | None]]:
        return [(key, History(self.instance).latest(key)) for key in map(self._key, assets)]

    def _models(self) -> list[StoredModel]:
        names = models_for(self.project, self.collection)
        return [stored_model(self.project, n, self.snapshot, self.collection) for n in names]

    def _current_models(self) -> list[tuple[StoredModel, str]]:
        found = []
        for model in self._models():
            with suppress(TileAssetsError):  # Its tables are not built.
                if model.splits and (version := model.stored_version()):
                    found.append((model, version))
        return found

    def _version(self, asset: str, model: StoredModel | None) -> str | None:
        if model is None:
            versions = [(each.name, version) for each, version in self._current_models()]
            return digest(versions) if versions else None
        if asset == "ranker" and isinstance(model, StoredBaseline):
            return model.ranker_version()
        return model.stored_version()

    def _event(self, asset: str, model: StoredModel | None) -> dg.AssetMaterialization:
        metadata, version = self._metadata(asset, model), self._version(asset, model) or NO_DATA
        code = model.code_version if model else "1"
        tags = version_tags(self.snapshot, version, code, self._latest(self._inputs(asset)))
        return dg.AssetMaterialization(self._key(asset), None, metadata, tags=tags)

    def _metadata(self, asset: str, model: StoredModel | None) -> Metadata:
        shared: Metadata = {"snapshot": self.snapshot.number}
        shared |= {"data": "synthetic"} if self.snapshot.is_synthetic else {}
        if model is None:
            return self._comparison() | shared
        describe = _BASELINE_METADATA.get(asset)
        own = describe(model) if describe else _predictions(model) | _scores(model)
        return {"model": model.name, "parameters": model.parameters} | own | shared

    def _comparison(self) -> Metadata:
        current = {model.name: model for model, _ in self._current_models()}
        absent = [name for name in models_for(self.project, self.collection) if name not in current]
        notes = [f"Left out, as untrained or stale: {', '.join(absent)}."] if absent else []
        scores = {name: found for name, model in current.items() if (found := model.scores())}
        if not scores:
            return _NO_LABELS if current else {"note": notes[0]}
        metric = kind_of(self.collection).scores[0]
        means = {name: each.overall[metric] for name, each in scores.items()}
        if None in means.values():
            return {"note": f"No graph of valid has a {metric}."}
        ranked = sorted(means, key=means.__getitem__, reverse=metric in HIGHER_IS_BETTER)
        comparison = comparison_of({name: scores[name] for name in ranked})
        return {
            "best_model": ranked[0],
            "metric": f"{metric}, where {direction(metric)}",
            "ranking": _rounded(comparison.table),
            "note": " ".join(["Differences are from the best model.", *notes, *comparison.notes]),
            **{f"{name} {metric}": means[name] for name in ranked},
        }


def _assets_of(model: StoredModel) -> Sequence[str]:
    return BASELINE_ASSETS if model.name == BASELINE else (model.name,)


def _rounded(rows: pl.DataFrame) -> dg.TableMetadataValue:
    return table_value(rows.with_columns(pl.col(pl.Float64).round(4)))


def _ranker(baseline: StoredBaseline) -> Metadata:
    rows = baseline.model().importances()
    bars = {name: round(1000 * share) for name, share in rows.head(12).rows() if share}
    chart = Chart("Feature importance, in thousandths of the gain", bars)
    return {
        "path": dg.MetadataValue.path(str(baseline.ranker())),
        "features": len(rows),
        "recipe": vars(baseline.config),
        "feature_importances": _rounded(rows.head(30)),
        "plot": dg.MetadataValue.md(markdown_image(chart.svg())),
    }


def _predictions(model: StoredModel) -> Metadata:
    metadata: Metadata = {}
    for split in model.splits:
        rows = scan_parquet(path := model.predictions(split))
        metadata[f"{split}_path"] = dg.MetadataValue.path(str(path))
        metadata[f"{split}_rows"] = rows.select(pl.len()).collect().item()
        metadata["preview"] = table_value(rows.head(5).collect())
    metadata["dagster/row_count"] = sum(metadata[f"{split}_rows"] for split in model.splits)
    return metadata


def _scores(model: StoredModel) -> Metadata:
    if not (scores := model.scores()):
        return _NO_LABELS
    rankings = {model.title: scores} | model.simple_scores()
    rows = pl.DataFrame([{"ranking": name, **found.overall} for name, found in rankings.items()])
    (summary,) = scores._summaries().values()
    ours = {name: value for name, value in summary["overall"].items() if value is not None}
    notes, names = list(scores._notes), kind_of(model.collection).scores
    if implausible := summary["implausible_graphs"]:
        notes.insert(0, implausible_note(implausible))
        ours[WITHOUT_IMPLAUSIBLE] = table_value(pl.DataFrame([summary["without_implausible"]]))
    return {
        **ours,
        "direction": "; ".join(f"{name}: {direction(name)}" for name in names),
        **({"note": " ".join(notes)} if notes else {}),
        "comparison": _rounded(rows),
        "worst_graphs": table_value(pl.DataFrame(summary["worst_graphs"])),
    }


_BASELINE_METADATA: dict[str, Callable[[Any], Metadata]] = {
    "ranker": _ranker,
    "predictions": _predictions,
    "scores": _scores,
}

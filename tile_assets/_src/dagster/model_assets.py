"""The `model` group. Its code is imported only when a step runs, since LightGBM is optional."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import dagster as dg
import polars as pl

from tile_assets._src.dagster.events import DATA_VERSION_TAG, NO_DATA, History, version_tags
from tile_assets._src.dagster.metadata import table_value
from tile_assets._src.dagster.naming import Names
from tile_assets._src.dagster.steps import RETRIES, open_step
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.evaluation.scores import WITHOUT_IMPLAUSIBLE, implausible_note
from tile_assets._src.parquet.polars_io import scan_parquet
from tile_assets._src.report.charts import Chart, markdown_image
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.storage.uri import resolve_uri
from tile_assets._src.tables.table import Tables

if TYPE_CHECKING:
    from tile_assets._src.evaluation.baseline.model_store import ModelStore

Metadata = dict[str, Any]


def _ranker(baseline: "ModelStore") -> Metadata:
    rows = baseline.model().importances()
    bars = {name: round(1000 * share) for name, share in rows.head(12).rows() if share}
    return {
        "path": dg.MetadataValue.path(str(baseline.ranker())),
        "features": len(rows),
        "recipe": vars(baseline.config),
        "feature_importances": table_value(
            rows.head(30).with_columns(pl.col("share_of_gain").round(4))
        ),
        "plot": dg.MetadataValue.md(
            markdown_image(Chart("Feature importance, in thousandths of the gain", bars).svg())
        ),
    }


def _predictions(baseline: "ModelStore") -> Metadata:
    metadata: Metadata = {}
    for split in baseline.splits:
        rows = scan_parquet(path := baseline.predictions(split))
        metadata[f"{split}_path"] = dg.MetadataValue.path(str(path))
        metadata[f"{split}_rows"] = rows.select(pl.len()).collect().item()
        metadata["preview"] = table_value(rows.head(5).collect())
    metadata["dagster/row_count"] = sum(metadata[f"{split}_rows"] for split in baseline.splits)
    return metadata


def _scores(baseline: "ModelStore") -> Metadata:
    if not (scores := baseline.scores()):
        return {"note": "There are no labels in valid to score against."}
    rows = pl.DataFrame([{"ranking": name, **found.overall} for name, found in scores.items()])
    (summary,) = scores["LightGBM"]._summaries().values()
    ours = {name: value for name, value in summary["overall"].items() if value is not None}
    if implausible := summary["implausible_graphs"]:
        ours["note"] = implausible_note(implausible)
        ours[WITHOUT_IMPLAUSIBLE] = table_value(pl.DataFrame([summary["without_implausible"]]))
    return {
        **ours,
        "comparison": table_value(rows.with_columns(pl.col(pl.Float64).round(4))),
        "worst_graphs": table_value(pl.DataFrame(summary["worst_graphs"])),
    }


_METADATA = {"ranker": _ranker, "predictions": _predictions, "scores": _scores}


def _metadata(baseline: "ModelStore", asset: str) -> Metadata:
    synthetic = {"data": "synthetic"} if baseline.snapshot.is_synthetic else {}
    return _METADATA[asset](baseline) | synthetic | {"snapshot": baseline.snapshot.number}


def _data_version(baseline: "ModelStore", asset: str) -> str | None:
    return baseline.stored_version(() if asset == "ranker" else baseline.splits)


def _event(names: Names, baseline: "ModelStore", asset: str) -> dg.AssetMaterialization:
    metadata = _metadata(baseline, asset)
    tags = version_tags(baseline.snapshot, _data_version(baseline, asset) or NO_DATA)
    return dg.AssetMaterialization(names.key(baseline.collection, asset), None, metadata, tags=tags)


def _also_made(
    names: Names, baseline: "ModelStore", selected: Sequence[str] = ()
) -> Iterator[dg.AssetMaterialization]:
    """Yield events for the stale upstream assets that a selected asset had to make."""
    for asset in ("ranker", "predictions"):
        if asset not in selected and any(name.startswith(asset) for name in baseline.written):
            yield _event(names, baseline, asset)


def unreported_models(
    names: Names, history: History, snapshot: Snapshot, collection: str
) -> Iterator[dg.AssetMaterialization]:
    """Yield events for a current model that the instance does not show. Nothing is trained."""
    from tile_assets._src.evaluation.baseline.model_store import ModelStore

    baseline = ModelStore(snapshot, collection)
    with suppress(TileAssetsError):  # Its tables are not built, or LightGBM is not installed.
        for asset in _METADATA:
            shown = history.tags(names.key(collection, asset)).get(DATA_VERSION_TAG)
            if _data_version(baseline, asset) not in (None, shown):
                yield _event(names, baseline, asset)


class RankerConfig(dg.Config):
    """With all three null, the ranker is trained as it was last time."""

    params: dict[str, Any] | None = None
    """LightGBM's parameters."""
    rounds: int | None = None
    """The most trees."""
    early_stopping: int | None = None
    """Hold some programs out, and stop when they have ranked no better for this many rounds."""


def model_assets(names: Names, collection: str, tables: Tables) -> dg.AssetsDefinition:
    def only(table: str, *splits: str) -> dg.AssetDep:
        mapping = dg.SpecificPartitionsPartitionMapping(splits)
        return dg.AssetDep(names.key(collection, table), partition_mapping=mapping)

    def spec(name: str, description: str, *deps: dg.AssetDep | dg.AssetKey) -> dg.AssetSpec:
        return dg.AssetSpec(
            names.key(collection, name),
            description=description,
            deps=deps,
            group_name=names.of("model"),
            kinds={"lightgbm"},
        )

    joined = [name for name, table in tables.items() if table.joined]
    specs = [
        spec(
            "ranker",
            "A seeded LightGBM ranker, trained on train alone. It needs the `model` extra.",
            *(only(table, "train") for table in ("training", "column_stats")),
        ),
        spec(
            "predictions",
            "A prediction for every config of valid and test, where lower is faster.",
            names.key(collection, "ranker"),
            *(only(table, "valid", "test") for table in ("config", *joined)),
        ),
        spec(
            "scores",
            "The ranker's scores on valid, beside a random ranking and the compiler's default.",
            names.key(collection, "predictions"),
        ),
    ]

    @dg.multi_asset(
        name=names.of(f"{collection}__ranker"),
        specs=specs,
        can_subset=True,
        retry_policy=RETRIES,
        required_resource_keys={names.warehouse},
    )
    def step(context: dg.AssetExecutionContext, config: RankerConfig) -> Iterator[Any]:
        from tile_assets._src.evaluation.baseline.model_store import ModelStore, trainable
        from tile_assets._src.evaluation.baseline.train_config import TrainConfig

        selected = [each.key.path[-1] for each in specs if each.key in context.selected_asset_keys]
        with open_step(context, names) as pipeline:
            snapshot, given = pipeline.store.latest(), list(config.model_dump().values())
            requested = TrainConfig.checked(*given) if given != [None] * len(given) else None
            baseline = ModelStore(snapshot, collection, pipeline.reporter.note, requested)
            is_trainable = collection in snapshot.collections and collection in trainable(snapshot)
            for asset in selected:
                metadata, version = {"note": f"{collection} has no labelled train split."}, None
                if is_trainable:
                    metadata, version = _metadata(baseline, asset), _data_version(baseline, asset)
                    yield from _also_made(names, baseline, selected)
                    baseline.written.clear()
                yield dg.MaterializeResult(
                    asset_key=names.key(collection, asset),
                    metadata=metadata,
                    data_version=dg.DataVersion(version) if version else None,
                )

    return step


class SubmissionConfig(dg.Config):
    to: str | None = None
    """The CSV file to write. Null means one beside the models."""


def submission_asset(names: Names, collections: Sequence[str]) -> dg.AssetsDefinition:
    @dg.asset(
        key=names.key("submission"),
        deps=[names.key(collection, "predictions") for collection in collections],
        group_name=names.of("model"),
        kinds={"csv"},
        retry_policy=RETRIES,
        required_resource_keys={names.warehouse},
    )
    def submission(context: dg.AssetExecutionContext, config: SubmissionConfig) -> Iterator[Any]:
        """The best configs of each test graph, in the form that Kaggle asks for."""
        from tile_assets._src.evaluation.baseline.model_store import ModelStore, submittable
        from tile_assets._src.evaluation.submission import write_submission

        with open_step(context, names) as opened:
            snapshot = opened.store.latest()
            path = resolve_uri(config.to or snapshot.storage.path("models/submission.csv"))
            baselines = [ModelStore(snapshot, name) for name in submittable(snapshot, collections)]
            files = [baseline.predictions("test") for baseline in baselines]
            for baseline in baselines:
                yield from _also_made(names, baseline)
            written = write_submission(files, path, out=snapshot.root, snapshot=snapshot.number)
            opened.reporter.note(repr(written))
        yield dg.MaterializeResult(
            metadata={
                "dagster/row_count": sum(written.graphs.values()),
                "path": dg.MetadataValue.path(str(path)),
                "snapshot": snapshot.number,
                "graphs": written.graphs,
                "lacking": ", ".join(written.lacking) or "nothing",
            }
        )

    return submission

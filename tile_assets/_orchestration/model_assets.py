"""The `model` group. Its code is imported only when a step runs, since LightGBM is optional."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import dagster as dg
import polars as pl

from tile_assets._drawing.charts import Chart, markdown_image
from tile_assets._orchestration.metadata import table_value
from tile_assets._orchestration.resources import EngineResource, WarehouseResource
from tile_assets._orchestration.steps import RETRIES, Audience, key_of, working
from tile_assets._schema.collections import Collection
from tile_assets._schema.tables import AGGREGATES
from tile_assets._sources.discovery import absolute
from tile_assets._store.parquet import scan_parts

if TYPE_CHECKING:
    from tile_assets._model.workbench import Workbench

GROUP = "model"
Metadata = dict[str, Any]


def _ranker(bench: "Workbench") -> Metadata:
    shares = bench.importances()
    if not any(shares.values()) and bench.note:
        bench.note(f"The {bench.collection.name} ranker found nothing in train to rank configs by.")
    rows = pl.DataFrame({"feature": list(shares), "share_of_gain": list(shares.values())})
    bars = {name: round(1000 * share) for name, share in list(shares.items())[:12] if share}
    return {
        "path": dg.MetadataValue.path(bench.ranker()),
        "features": len(shares),
        "feature_importances": table_value(
            rows.head(30).with_columns(pl.col("share_of_gain").round(4))
        ),
        "plot": dg.MetadataValue.md(
            markdown_image(Chart("Feature importance, in thousandths of the gain", bars).svg())
        ),
    }


def _predictions(bench: "Workbench") -> Metadata:
    metadata: Metadata = {}
    for split in bench.splits:
        rows = scan_parts([path := bench.predictions(split)])
        metadata[f"{split}_path"] = dg.MetadataValue.path(path)
        metadata[f"{split}_rows"] = rows.select(pl.len()).collect().item()
        metadata["preview"] = table_value(rows.head(5).collect())
    return metadata


def _scores(bench: "Workbench") -> Metadata:
    if not (scores := bench.scores()):
        return {"note": "There are no labels in valid to score against."}
    rows = pl.DataFrame([{"ranking": name, **found["overall"]} for name, found in scores.items()])
    ours = {
        name: value for name, value in scores["LightGBM"]["overall"].items() if value is not None
    }
    return {
        **ours,
        "comparison": table_value(rows.with_columns(pl.col(pl.Float64).round(4))),
        "worst_graphs": table_value(pl.DataFrame(scores["LightGBM"]["worst_graphs"])),
    }


def _only(collection: Collection, table: str, *splits: str) -> dg.AssetDep:
    return dg.AssetDep(
        key_of(collection, table), partition_mapping=dg.SpecificPartitionsPartitionMapping(splits)
    )


def model_assets(collection: Collection, audience: Audience | None) -> list[dg.AssetsDefinition]:
    def asset(
        name: str,
        description: str,
        deps: Sequence[dg.AssetDep | dg.AssetKey],
        make: Callable[["Workbench"], Metadata],
    ) -> dg.AssetsDefinition:
        @dg.asset(
            key=key_of(collection, name),
            description=description,
            deps=deps,
            group_name=GROUP,
            kinds={"lightgbm"},
            retry_policy=RETRIES,
        )
        def step(
            context: dg.AssetExecutionContext, warehouse: WarehouseResource
        ) -> dg.MaterializeResult[None]:
            from tile_assets._model.workbench import Workbench, trainable

            with working(context, warehouse, EngineResource(), audience) as opened:
                if collection.name not in trainable(opened.output):
                    return dg.MaterializeResult(
                        metadata={"note": f"{collection.name} has no labelled train split."}
                    )
                synthetic = {"data": "synthetic"} if opened.output.is_synthetic else {}
                return dg.MaterializeResult(
                    metadata=make(Workbench(opened.output, collection, opened.observer.note))
                    | synthetic
                )

        return step

    unseen = [_only(collection, table, "valid", "test") for table in ("config", *AGGREGATES)]
    return [
        asset(
            "ranker",
            "A seeded LightGBM ranker, trained on train alone. It needs the `model` extra.",
            [_only(collection, table, "train") for table in ("training", "column_stats")],
            _ranker,
        ),
        asset(
            "predictions",
            "A prediction for every config of valid and test, where lower is faster.",
            [key_of(collection, "ranker"), *unseen],
            _predictions,
        ),
        asset(
            "scores",
            "The ranker's scores on valid, beside a random ranking and the compiler's default.",
            [key_of(collection, "predictions")],
            _scores,
        ),
    ]


class SubmissionConfig(dg.Config):
    to: str | None = None
    """The CSV file to write. Null means one beside the models."""


def submission_asset(
    collections: Sequence[Collection], audience: Audience | None
) -> dg.AssetsDefinition:
    @dg.asset(
        deps=[key_of(collection, "predictions") for collection in collections],
        group_name=GROUP,
        kinds={"csv"},
        retry_policy=RETRIES,
    )
    def submission(
        context: dg.AssetExecutionContext, config: SubmissionConfig, warehouse: WarehouseResource
    ) -> dg.MaterializeResult[None]:
        """The best configs of each test graph, in the form that Kaggle asks for."""
        from tile_assets._model.submission import write_submission

        with working(context, warehouse, EngineResource(), audience) as opened:
            path = absolute(config.to) if config.to else opened.output.models / "submission.csv"
            written = write_submission(opened.output, path)
            opened.observer.note(written.summary(opened.output.is_synthetic))
        return dg.MaterializeResult(
            metadata={
                "path": dg.MetadataValue.path(path),
                "graphs": written.graphs,
                "lacking": ", ".join(written.lacking) or "nothing",
            }
        )

    return submission

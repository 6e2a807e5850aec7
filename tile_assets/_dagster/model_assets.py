"""The `model` group. Its code is imported only when a step runs, since LightGBM is optional."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import dagster as dg
import polars as pl

from tile_assets._build.console import Console
from tile_assets._build.pipeline import Options
from tile_assets._dagster.metadata import table_value
from tile_assets._dagster.resources import EngineResource, ProjectResource
from tile_assets._dagster.steps import RETRIES, SNAPSHOT_TAG, key_of, working
from tile_assets._files import absolute
from tile_assets._kinds import kind_of
from tile_assets._parquet import scan_parquet
from tile_assets._report.charts import Chart, markdown_image
from tile_assets._tables import tables_of

if TYPE_CHECKING:
    from tile_assets._baseline.kept import Baseline

GROUP = "model"
Metadata = dict[str, Any]


def _ranker(baseline: "Baseline") -> Metadata:
    rows = baseline.model().importances()
    if not rows["share_of_gain"].sum() and baseline.note:
        baseline.note(
            f"The {baseline.collection} ranker found nothing in train to rank configs by."
        )
    bars = {name: round(1000 * share) for name, share in rows.head(12).rows() if share}
    return {
        "path": dg.MetadataValue.path(baseline.ranker()),
        "features": len(rows),
        "recipe": vars(baseline.recipe),
        "feature_importances": table_value(
            rows.head(30).with_columns(pl.col("share_of_gain").round(4))
        ),
        "plot": dg.MetadataValue.md(
            markdown_image(Chart("Feature importance, in thousandths of the gain", bars).svg())
        ),
    }


def _predictions(baseline: "Baseline") -> Metadata:
    metadata: Metadata = {}
    for split in baseline.splits:
        rows = scan_parquet(path := baseline.predictions(split))
        metadata[f"{split}_path"] = dg.MetadataValue.path(path)
        metadata[f"{split}_rows"] = rows.select(pl.len()).collect().item()
        metadata["preview"] = table_value(rows.head(5).collect())
    return metadata


def _scores(baseline: "Baseline") -> Metadata:
    if not (scores := baseline.scores()):
        return {"note": "There are no labels in valid to score against."}
    rows = pl.DataFrame([{"ranking": name, **found.overall} for name, found in scores.items()])
    (summary,) = scores["LightGBM"]._summaries().values()
    ours = {name: value for name, value in summary["overall"].items() if value is not None}
    return {
        **ours,
        "comparison": table_value(rows.with_columns(pl.col(pl.Float64).round(4))),
        "worst_graphs": table_value(pl.DataFrame(summary["worst_graphs"])),
    }


def _only(collection: str, table: str, *splits: str) -> dg.AssetDep:
    return dg.AssetDep(
        key_of(collection, table), partition_mapping=dg.SpecificPartitionsPartitionMapping(splits)
    )


class RankerConfig(dg.Config):
    """With all three null, the ranker is trained as it was last time."""

    params: dict[str, Any] | None = None
    """LightGBM's parameters."""
    rounds: int | None = None
    """The most trees."""
    early_stopping: int | None = None
    """Hold some programs out, and stop when they have ranked no better for this many rounds."""


def model_assets(
    options: Options, collection: str, console: Console | None
) -> list[dg.AssetsDefinition]:
    def asset(
        name: str,
        description: str,
        deps: Sequence[dg.AssetDep | dg.AssetKey],
        make: Callable[["Baseline"], Metadata],
        config: type[dg.Config] | None = None,
    ) -> dg.AssetsDefinition:
        @dg.asset(
            key=key_of(collection, name),
            description=description,
            deps=deps,
            group_name=GROUP,
            kinds={"lightgbm"},
            config_schema=config.to_fields_dict() if config else None,
            retry_policy=RETRIES,
        )
        def step(
            context: dg.AssetExecutionContext, warehouse: ProjectResource
        ) -> dg.MaterializeResult[None]:
            from tile_assets._baseline.kept import Baseline, trainable
            from tile_assets._baseline.recipe import Recipe

            with working(context, options, warehouse, EngineResource(), console) as opened:
                snapshot = opened.store.snapshot(context.run.tags.get(SNAPSHOT_TAG))
                if collection not in trainable(snapshot):
                    note = f"{collection} has no labelled train split."
                    return dg.MaterializeResult(metadata={"note": note})
                given = context.op_execution_context.op_config or {}
                said = [given.get(name) for name in RankerConfig.model_fields]
                recipe = Recipe.checked(*said) if said != [None] * len(said) else None
                metadata = make(Baseline(snapshot, collection, opened.reporter.note, recipe))
                synthetic = {"data": "synthetic"} if snapshot.is_synthetic else {}
                return dg.MaterializeResult(
                    metadata=metadata | synthetic | {"snapshot": snapshot.number}
                )

        return step

    joined = [
        n for n, table in tables_of(kind_of(collection), options.features).items() if table.joined
    ]
    unseen = [_only(collection, table, "valid", "test") for table in ("config", *joined)]
    return [
        asset(
            "ranker",
            "A seeded LightGBM ranker, trained on train alone. It needs the `model` extra.",
            [_only(collection, table, "train") for table in ("training", "column_stats")],
            _ranker,
            RankerConfig,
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
    options: Options, collections: Sequence[str], console: Console | None
) -> dg.AssetsDefinition:
    @dg.asset(
        deps=[key_of(collection, "predictions") for collection in collections],
        group_name=GROUP,
        kinds={"csv"},
        retry_policy=RETRIES,
    )
    def submission(
        context: dg.AssetExecutionContext, config: SubmissionConfig, warehouse: ProjectResource
    ) -> dg.MaterializeResult[None]:
        """The best configs of each test graph, in the form that Kaggle asks for."""
        from tile_assets._baseline.kept import Baseline, submittable
        from tile_assets._scoring.submission import write_submission

        with working(context, options, warehouse, EngineResource(), console) as opened:
            snapshot = opened.store.snapshot(context.run.tags.get(SNAPSHOT_TAG))
            path = absolute(config.to or snapshot.disk.path("models/submission.csv"))
            files = [Baseline(snapshot, name).predictions("test") for name in submittable(snapshot)]
            written = write_submission(files, path, out=snapshot.root, snapshot=snapshot.number)
            opened.reporter.note(repr(written))
        return dg.MaterializeResult(
            metadata={
                "path": dg.MetadataValue.path(path),
                "snapshot": snapshot.number,
                "graphs": written.graphs,
                "lacking": ", ".join(written.lacking) or "nothing",
            }
        )

    return submission

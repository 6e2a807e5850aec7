"""The `model` group: the baseline, users' models, their comparison and the submission."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dagster as dg

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.dagster.events import current_input_tags
from tile_assets._src.dagster.model_events import BASELINE_ASSETS, ModelEvents, inputs_of
from tile_assets._src.dagster.naming import Names, model_step
from tile_assets._src.dagster.resources import REMEMBERED
from tile_assets._src.dagster.steps import open_step
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.evaluation.baseline.stored_baseline import StoredBaseline
from tile_assets._src.evaluation.baseline.train_config import TrainConfig
from tile_assets._src.evaluation.project_models import (
    models_for,
    models_to_submit,
    stored_model,
    trainable,
)
from tile_assets._src.evaluation.submission import write_submission
from tile_assets._src.kinds import kind_of
from tile_assets._src.options import Options, read_variables
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.snapshots.provenance import BASELINE
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.storage.uri import resolve_uri
from tile_assets._src.tables.table import Tables

_DESCRIPTIONS = {
    "ranker": "A seeded LightGBM ranker, trained on train alone. It needs the `model` extra.",
    "predictions": "A prediction for every config of valid and test, where lower is faster.",
    "scores": "The ranker's scores on valid, beside a random ranking and the compiler's default.",
    "comparison": "The current models, ranked on valid with 95% intervals. It trains nothing.",
}
_PARAMETERS = {
    "params": "LightGBM's parameters.",
    "rounds": "The maximum number of trees.",
    "early_stopping": "Hold some programs out, and stop after this many rounds with no gain.",
}
_SNAPSHOT = {
    "snapshot": dg.Field(
        dg.Any,
        "latest",
        description="A number or a tag. `latest` is refused if it is behind the project's code.",
    )
}


def model_assets(
    names: Names, options: Options, collection: str, tables: Tables
) -> list[dg.AssetsDefinition]:
    def spec(asset: str, description: str, kind: str, version: str = "1") -> dg.AssetSpec:
        inputs = inputs_of(asset, tables, models_for(options, collection))
        return dg.AssetSpec(
            names.key(collection, asset),
            description=description,
            deps=[_dependency(names.key(collection, name), each) for name, each in inputs.items()],
            group_name=names.of("model"),
            kinds={kind},
            code_version=version,
        )

    last, versions = _stored_facts(options, collection)
    baseline = [spec(asset, _DESCRIPTIONS[asset], "lightgbm") for asset in BASELINE_ASSETS]
    config = _parameter_fields(last) | _SNAPSHOT
    assets = [_step(names, collection, "ranker", BASELINE, baseline, config)]
    for model in options.models:
        if kind_of(collection).name in model.kinds:
            version = versions.get(model.name, "unknown")
            specs = [spec(model.name, model.description, "python", version)]
            step = model_step(model.name)
            assets.append(_step(names, collection, step, model.name, specs, _SNAPSHOT))
    specs = [spec("comparison", _DESCRIPTIONS["comparison"], "python")]
    return [*assets, _step(names, collection, "comparison", None, specs, _SNAPSHOT)]


def _dependency(key: dg.AssetKey, splits: Sequence[str]) -> dg.AssetDep:
    mapping = dg.SpecificPartitionsPartitionMapping(splits) if splits else None
    return dg.AssetDep(key, partition_mapping=mapping)


def _stored_facts(options: Options, collection: str) -> tuple[TrainConfig, dict[str, str]]:
    """Return the baseline's last parameters, and each model's code version."""
    with suppress(TileAssetsError, OSError):  # If it cannot be opened, each run says why.
        latest = open_snapshot(read_variables(options, ["out"]).out, None)
        names = models_for(options, collection)
        versions = {n: stored_model(options, n, latest, collection).code_version for n in names}
        return StoredBaseline(latest, collection).config, versions
    return TrainConfig(), {}


def _parameter_fields(last: TrainConfig) -> dict[str, dg.Field]:
    note = (
        f" If all three are `{REMEMBERED}`, the ranker is trained as it was last time, which its "
        "metadata shows. Otherwise those that are left get their defaults."
    )
    return {
        name: dg.Field(
            dg.Any,
            REMEMBERED,
            description=f"{text}{note} When Dagster loaded this code, it was {vars(last)[name]}.",
        )
        for name, text in _PARAMETERS.items()
    }


def _step(
    names: Names,
    collection: str,
    name: str,
    model_name: str | None,
    specs: Sequence[dg.AssetSpec],
    config: dict[str, dg.Field],
) -> dg.AssetsDefinition:
    """Define the step of one model, or with no `model_name` of the comparison."""

    @dg.multi_asset(
        name=names.of(f"{collection}__{name}"),
        specs=specs,
        can_subset=len(specs) > 1,
        config_schema=config,
        required_resource_keys={names.warehouse},
    )
    def step(context: dg.AssetExecutionContext) -> Iterator[Any]:
        selected = [each.key.path[-1] for each in specs if each.key in context.selected_asset_keys]
        given = context.op_execution_context.op_config
        with open_step(context, names) as pipeline:
            snapshot = _snapshot(pipeline, given["snapshot"], [collection])
            if collection not in trainable(snapshot):
                note = {"note": f"{collection} has no labelled train split."}
                for asset in selected:
                    yield dg.MaterializeResult(
                        asset_key=names.key(collection, asset), metadata=note
                    )
                return
            events, model = _events(context, names, pipeline, snapshot, collection), None
            if model_name:
                say, requested = pipeline.reporter.note, _requested(given)
                model = stored_model(
                    pipeline.options, model_name, snapshot, collection, say, requested
                )
                say(f"The parameters of {model_name}: {model.parameters}")
            for asset in selected:
                yield from events.made_current(asset, model, selected)

    return step


def _requested(config: dict[str, Any]) -> TrainConfig | None:
    given = [None if config.get(name) == REMEMBERED else config.get(name) for name in _PARAMETERS]
    return None if given == [None] * len(given) else TrainConfig.checked(*given)


def _snapshot(pipeline: Pipeline, name: object, collections: Sequence[str]) -> Snapshot:
    snapshot = pipeline.store.snapshot(name)
    for collection in collections if name in (None, "latest") else ():
        pipeline.require_built_with_this_code(snapshot, collection)
    return snapshot


def _events(
    context: dg.AssetExecutionContext,
    names: Names,
    pipeline: Pipeline,
    snapshot: Snapshot,
    collection: str,
) -> ModelEvents:
    tables = pipeline.tables(snapshot, collection)
    return ModelEvents(names, context.instance, pipeline.options, snapshot, collection, tables)


def submission_asset(
    names: Names, options: Options, collections: Sequence[str]
) -> dg.AssetsDefinition:
    # A run chooses its model, so the submission counts as unsynced after any of them changes.
    inputs = [
        names.key(collection, "predictions" if model == BASELINE else model)
        for collection in collections
        for model in models_for(options, collection)
    ]
    to = "The CSV file to write. Null means one beside the models."
    config = {
        "to": dg.Field(dg.Noneable(str), None, description=to),
        "model": dg.Field(str, BASELINE, description="The model. It is trained if it is stale."),
    }

    @dg.asset(
        key=names.key("submission"),
        deps=inputs,
        group_name=names.of("model"),
        kinds={"csv"},
        config_schema=config | _SNAPSHOT,
        required_resource_keys={names.warehouse},
    )
    def submission(context: dg.AssetExecutionContext) -> Iterator[Any]:
        """The best configs of each test graph, in the form that Kaggle asks for."""
        given = context.op_execution_context.op_config
        with open_step(context, names) as pipeline:
            snapshot = _snapshot(pipeline, given["snapshot"], collections)
            path = resolve_uri(given["to"] or snapshot.storage.path("models/submission.csv"))
            project = replace(pipeline.options, collections=collections)
            models = models_to_submit(project, given["model"], snapshot, pipeline.reporter.note)
            files = [model.predictions("test") for model in models]
            for model in models:
                events = _events(context, names, pipeline, snapshot, model.collection)
                yield from events.also_made(model)
            written = write_submission(files, path, out=snapshot.root, snapshot=snapshot.number)
            pipeline.reporter.note(repr(written))
        yield dg.MaterializeResult(
            metadata={
                "dagster/row_count": sum(written.graphs.values()),
                "path": dg.MetadataValue.path(str(path)),
                "model": given["model"],
                "snapshot": snapshot.number,
                "graphs": written.graphs,
                "lacking": ", ".join(written.lacking) or "nothing",
            },
            tags=current_input_tags(context.instance, inputs),
        )

    return submission

"""What `tile-assets build` does: check the request, run the assets, and sum up."""

import gc
import time
from dataclasses import dataclass, replace

from tile_assets._cli.summary import say_settings, say_stale, say_summary
from tile_assets._cli.terminal import Terminal, hush, say
from tile_assets._engines.choice import open_engine
from tile_assets._engines.local import LocalEngine
from tile_assets._errors import TileAssetsError
from tile_assets._pipeline.base_plan import Scope
from tile_assets._pipeline.stages import STAGES
from tile_assets._pipeline.survey import survey
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import COLLECTIONS, SPLITS
from tile_assets._store.sharding import SHARD_FILES


@dataclass(frozen=True)
class Request:
    collections: list[str]
    splits: list[str]
    source: str | None
    out: str | None
    max_configs: int | None
    seed: int | None
    dedupe: bool | None
    on_bad_file: str | None
    workers: int | None
    memory: str | None
    engine: str
    master: str | None
    spark_conf: tuple[str, ...]
    dry_run: bool
    force: bool
    prune: bool
    verbose: bool


def run_build(request: Request) -> None:
    started, terminal = time.monotonic(), Terminal()
    hush(request.verbose)
    warehouse = Warehouse.open(
        request.source,
        request.out,
        source_collection=request.collections[0] if len(request.collections) == 1 else None,
        seed=request.seed,
        max_configs=request.max_configs,
        dedupe=request.dedupe,
        on_bad_file=request.on_bad_file,
    )
    collections, splits = request.collections or list(COLLECTIONS), request.splits or list(SPLITS)
    warehouse.source.require_files()
    if not request.prune:
        warehouse.require_source(collections, splits)
    found = {
        name: [s for s in warehouse.source.splits(name) if s in splits] for name in collections
    }
    if request.collections and not request.prune:
        _require_collections(warehouse, request.collections)

    # Opened here so that a Spark session starts once, and the assets' steps borrow it.
    with open_engine(
        request.engine,
        workers=request.workers,
        memory=request.memory,
        master=request.master,
        spark_conf=request.spark_conf,
    ) as engine:
        warehouse = replace(warehouse, engine=engine, observer=terminal)
        if request.dry_run:
            return _dry_run(warehouse, collections, splits, request.force)
        engine.prepare(list(warehouse.source.folders.values()), [warehouse.output.state])
        if request.prune:
            warehouse.prune(collections, splits)
        warehouse.remember()
        _warm_up(warehouse, found, request.force)
        succeeded = _run_assets(request, warehouse, found, terminal)
    if terminal.outcomes:
        say_summary(warehouse, terminal, time.monotonic() - started)
    return terminal.require_success(succeeded)


def _require_collections(warehouse: Warehouse, wanted: list[str]) -> None:
    present = [name for name in warehouse.source.folders if warehouse.source.splits(name)]
    if absent := [name for name in wanted if name not in present]:
        raise TileAssetsError(
            f"{warehouse.source.root} has no files for {' or '.join(absent)}, only for "
            f"{' and '.join(present)}. Choose from those, or get more with `tile-assets download`."
        )


def _dry_run(warehouse: Warehouse, collections: list[str], splits: list[str], force: bool) -> None:
    say_settings(warehouse)
    if warehouse.replaces_everything:
        say("Every table would be replaced, since synthetic rows never mix with others.")
    for collection, split in warehouse.gone(collections, splits):
        say(f"{collection} {split} would be removed.")
    surveys = survey(warehouse, collections, splits, Scope(force=force))
    say_stale([found for found in surveys if found.in_source])


def _warm_up(warehouse: Warehouse, found: dict[str, list[str]], force: bool) -> None:
    """Before a large build, let the workers start while Dagster is being imported."""
    unbuilt = force or warehouse.replaces_everything or not warehouse.output.built_collections()
    if unbuilt and isinstance(engine := warehouse.engine, LocalEngine):
        files = sum(warehouse.source.count(name, split) for name in found for split in found[name])
        engine.expect(files // SHARD_FILES, preload=Warehouse.__module__)


def _run_assets(
    request: Request, warehouse: Warehouse, found: dict[str, list[str]], terminal: Terminal
) -> bool:
    """One run for all the collections that have the same splits."""
    # Dagster's imports make many lasting objects, which the collector would scan in vain.
    gc.disable()
    from tile_assets._orchestration.instance import open_instance
    from tile_assets._orchestration.launch import launch
    from tile_assets._orchestration.resources import EngineResource, WarehouseResource
    from tile_assets._orchestration.steps import range_tags, split_ranges
    from tile_assets._orchestration.table_assets import table_assets

    wanted = request.splits or SPLITS
    runs: dict[tuple[str, ...], list[str]] = {}
    for name, splits in found.items():
        ranges = split_ranges(splits, wanted)
        for span in ranges:
            runs.setdefault(tuple(span), []).append(name)
        if warehouse.source.splits(name):
            for split in wanted:
                if not any(split in span for span in ranges):
                    terminal.note(f"Skipped {name} {split}: the source has no files for it.")
    resources = {
        "warehouse": WarehouseResource(
            source=str(warehouse.source.root),
            out=str(warehouse.output.root),
            force=request.force,
            **warehouse.chosen,
        ),
        "engine": EngineResource(
            engine=request.engine,
            workers=request.workers,
            memory=request.memory,
            master=request.master,
        ),
    }
    instance, succeeded = open_instance(warehouse.output), True
    gc.freeze()
    gc.enable()
    for span, names in runs.items():
        assets = [
            table_assets(COLLECTIONS[name], stage, terminal)
            for name in names
            for stage in STAGES.values()
        ]
        succeeded &= launch(instance, assets, resources, range_tags(span), verbose=request.verbose)
    instance.dispose()
    return succeeded

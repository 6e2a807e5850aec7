"""Builds and their plans, in words."""

from collections.abc import Sequence

from tile_assets._cli.terminal import Terminal, say, say_table
from tile_assets._errors import name_some, plural
from tile_assets._pipeline.cautions import CAUTIONS
from tile_assets._pipeline.outcome import describe
from tile_assets._pipeline.plan import NOT_BUILT
from tile_assets._pipeline.stages import STAGES
from tile_assets._pipeline.survey import Survey
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._sizes import format_size
from tile_assets._store.output import BASE_STAGE


def say_settings(warehouse: Warehouse) -> None:
    synthetic = " (synthetic data)" if warehouse.source.synthetic_id else ""
    say(f"Source:   {warehouse.source.root}{synthetic}")
    say(f"Tables:   {warehouse.output.root}")
    say(f"Settings: {warehouse.settings}")


def say_summary(warehouse: Warehouse, terminal: Terminal, seconds: float) -> None:
    """The first collection table by table, and any others in a line each, to keep it short."""
    totals: dict[str, dict[str, tuple[int, int, int, int]]] = {}
    for (collection, stage), by_split in terminal.outcomes.items():
        outcomes = by_split.values()
        for table in STAGES[stage].table_names:
            totals.setdefault(collection, {})[table] = (
                sum(outcome.rows(table) for outcome in outcomes),
                sum(outcome.size(table) for outcome in outcomes),
                sum(outcome.rebuilt for outcome in outcomes),
                sum(max(len(outcome.records), outcome.rebuilt) for outcome in outcomes),
            )
        for split, outcome in by_split.items():
            if stage == BASE_STAGE and outcome.reasons.keys() - {NOT_BUILT}:
                say(f"{collection} {split}: {describe(outcome.reasons)}")
    lines: dict[str, tuple[int, ...]] = {}
    for collection, tables in sorted(totals.items(), key=lambda item: item[0] != "tile_xla"):
        if lines:
            lines[f"{collection}/*"] = tuple(map(sum, zip(*tables.values(), strict=True)))
        else:
            lines = {f"{collection}/{table}": figures for table, figures in tables.items()}
    say_table(
        ("Table", "Rows", "Size", "Shards rebuilt"),
        [
            (name, f"{rows:,}", format_size(size), f"{rebuilt} of {shards}")
            for name, (rows, size, rebuilt, shards) in lines.items()
        ],
        "lrrr",
    )
    say()
    warnings = {caution.name: caution.warning for caution in CAUTIONS}
    for (collection, check), findings in terminal.cautions.items():
        if check == "no_skipped_files":
            for key, error in findings.items():
                say(f"Skipped {collection} {key}.npz: {error}.")
        else:
            say(
                f"Note: {collection} has {plural(len(findings), 'file')} {warnings[check]}: "
                f"{name_some(findings, 1)}."
            )
    say_settings(warehouse)
    if not terminal.problems:
        say(f"Done in {seconds:.1f} s.")


def say_stale(surveys: Sequence[Survey]) -> None:
    for found in surveys:
        place = f"{found.collection.name} {found.split}"
        if (
            all(plan.reasons.keys() <= {NOT_BUILT} for plan in found.plans.values())
            and found.plans[BASE_STAGE].reasons
        ):
            say(f"{place}: {NOT_BUILT}")
        elif found.stale:
            say(f"{place} is stale:")
            for stage, plan in found.plans.items():
                if plan.reasons:
                    name = "base tables" if stage == BASE_STAGE else stage
                    say(
                        f"  {name}, {len(plan.stale)} of {plural(len(plan.keys), 'shard')}: "
                        f"{describe(plan.reasons)}"
                    )
        for name, file in found.bad.items():
            say(f"Bad file in {found.collection.name}: {found.split}/{name}.npz: {file.error}.")
    if surveys and not any(found.stale for found in surveys):
        say(f"Nothing {'else ' * any(found.bad for found in surveys)}is stale.")

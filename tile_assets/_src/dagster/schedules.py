"""The nightly backfills."""

import dagster as dg

from tile_assets._src.dagster.automation import Automation, Job, Tick
from tile_assets._src.dagster.naming import Names
from tile_assets._src.dagster.resources import launchpad_message
from tile_assets._src.errors import TileAssetsError, plural
from tile_assets._src.tables.table import Tables


def nightly_schedule(
    names: Names, automation: Automation, collection: str, tables: Tables, job: Job
) -> dg.ScheduleDefinition:
    def backfill(context: dg.ScheduleEvaluationContext) -> list[dg.RunRequest] | dg.SkipReason:
        try:
            tick = Tick(context, names, automation, {collection: tables})
            found = tick.statuses(collection) if tick.collections else []
        except TileAssetsError as error:
            return dg.SkipReason(launchpad_message(error))
        if not tick.collections:
            return dg.SkipReason(f"{collection} is not among the project's collections.")
        present = {each.state.split: each.plan for each in found if each.in_source}
        if not present:
            return dg.SkipReason(f"{tick.pipeline.source.root} has no files for {collection}.")
        behind = tick.splits_shown_as(collection, "MISSING", "FAILED")
        due = [split for split, plan in present.items() if plan.is_stale or split in behind]
        if due:
            return list(tick.requests(collection, due, found))
        bad = sum(len(plan.bad) for plan in present.values())
        aside = f", apart from {plural(bad, 'bad file')}" if bad else ""
        return dg.SkipReason(f"Every partition of {collection} is current{aside}.")

    try:
        return dg.schedule(
            automation.cron,
            name=names.of(f"{collection}_nightly"),
            description="Backfills every split that is missing or stale.",
            job=job,
            execution_timezone=automation.timezone,
            default_status=dg.DefaultScheduleStatus.RUNNING,
            required_resource_keys={names.warehouse},
        )(backfill)
    except dg.DagsterInvalidDefinitionError as error:
        raise TileAssetsError(
            f"{error} Check cron and timezone, or TILE_ASSETS_CRON and TILE_ASSETS_TIMEZONE."
        ) from None

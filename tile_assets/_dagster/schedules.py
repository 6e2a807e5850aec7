"""The nightly backfills."""

import dagster as dg

from tile_assets._build.inspecting import split_statuses
from tile_assets._build.pipeline import Options
from tile_assets._dagster.automation import Automation, Job, usable
from tile_assets._dagster.partitions import FAILED, splits_shown_as
from tile_assets._errors import TileAssetsError, plural


def nightly_schedule(
    options: Options, automation: Automation, collection: str, job: Job
) -> dg.ScheduleDefinition:
    def backfill(context: dg.ScheduleEvaluationContext) -> list[dg.RunRequest] | dg.SkipReason:
        try:
            opened = usable(options)
        except TileAssetsError as error:
            return dg.SkipReason(str(error))
        latest, scope = opened.store.latest(), automation.scope()
        found = list(split_statuses(opened, latest, [collection], scope=scope))
        present = {each.state.split: each.plan for each in found if each.in_source}
        if not present:
            return dg.SkipReason(f"{opened.source.root} has no files for {collection}.")
        behind = splits_shown_as(context.instance, options, collection, None, FAILED)
        due = [split for split, plan in present.items() if plan.is_stale or split in behind]
        if due:
            return list(automation.requests(collection, due, found))
        bad = sum(len(plan.bad) for plan in present.values())
        aside = f", apart from {plural(bad, 'bad file')}" if bad else ""
        return dg.SkipReason(f"Every partition of {collection} is current{aside}.")

    try:
        return dg.schedule(
            automation.cron,
            name=f"{collection}_nightly",
            description="Backfills every split that is missing or stale.",
            job=job,
            execution_timezone=automation.timezone,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )(backfill)
    except dg.DagsterInvalidDefinitionError as error:
        raise TileAssetsError(f"{error} Check TILE_ASSETS_CRON and TILE_ASSETS_TIMEZONE.") from None

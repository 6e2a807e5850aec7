"""The nightly backfills."""

import dagster as dg

from tile_assets._src.dagster.automation import Automation, Job, Look, Tick
from tile_assets._src.dagster.naming import Names
from tile_assets._src.dagster.resources import launchpad_message
from tile_assets._src.dagster.steps import project_of
from tile_assets._src.errors import TileAssetsError, plural
from tile_assets._src.tables.table import Tables


def nightly_schedule(
    names: Names, automation: Automation, collection: str, tables: Tables, job: Job
) -> dg.ScheduleDefinition:
    def backfill(context: dg.ScheduleEvaluationContext) -> list[dg.RunRequest] | dg.SkipReason:
        try:
            pipeline = project_of(context, names).open()
            tick = Tick(context, names, automation, {collection: tables}, Look(pipeline))
            found = tick.statuses(collection) if tick.collections else []
        except TileAssetsError as error:
            return dg.SkipReason(launchpad_message(error))
        if not tick.collections:
            return dg.SkipReason(f"{collection} is not among the project's collections.")
        present = {each.state.split: each.plan for each in found if each.in_source}
        if not present:
            absent = f"{pipeline.source.root} has no files for {collection}."
            return dg.SkipReason(" ".join([absent, *tick.notes()]))
        behind = tick.splits_shown_as(collection, "MISSING", "FAILED")
        if pipeline.lacking_features(tick.latest, collection):
            behind = set(present)  # Such a run is refused, which shows the cause and the way out.
        due = [split for split, plan in present.items() if plan.is_stale or split in behind]
        if due:
            return list(tick.requests(collection, due, found))
        bad = sum(len(plan.bad) for plan in present.values())
        aside = f", apart from {plural(bad, 'bad file')}" if bad else ""
        notes = tick.notes()
        current = f"Every {'other ' * bool(notes)}partition of {collection} is current{aside}."
        return dg.SkipReason(" ".join([*notes, current]))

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

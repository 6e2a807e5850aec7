"""The nightly backfills."""

import dagster as dg

from tile_assets._errors import TileAssetsError, plural
from tile_assets._orchestration.automation import Automation, Job, usable
from tile_assets._orchestration.partitions import (
    FAILED,
    splits_shown_as,
)
from tile_assets._orchestration.resources import WarehouseResource
from tile_assets._pipeline.survey import survey
from tile_assets._schema.collections import Collection


def nightly_schedule(
    warehouse: WarehouseResource, automation: Automation, collection: Collection, job: Job
) -> dg.ScheduleDefinition:
    def backfill(context: dg.ScheduleEvaluationContext) -> list[dg.RunRequest] | dg.SkipReason:
        try:
            opened = usable(warehouse)
        except TileAssetsError as error:
            return dg.SkipReason(str(error))
        surveys = survey(opened, [collection.name], scope=automation.scope())
        present = [found for found in surveys if found.in_source]
        if not present:
            return dg.SkipReason(f"{opened.source.root} has no files for {collection.name}.")
        behind = splits_shown_as(context.instance, collection, None, FAILED)
        due = [found.split for found in present if found.stale or found.split in behind]
        if due:
            return list(automation.requests(collection, due, surveys))
        bad = sum(len(found.bad) for found in present)
        aside = f", apart from {plural(bad, 'bad file')}" if bad else ""
        return dg.SkipReason(f"Every partition of {collection.name} is current{aside}.")

    try:
        return dg.schedule(
            automation.cron,
            name=f"{collection.name}_nightly",
            description="Backfills every split that is missing or stale.",
            job=job,
            execution_timezone=automation.timezone,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )(backfill)
    except dg.DagsterInvalidDefinitionError as error:
        raise TileAssetsError(f"{error} Check TILE_ASSETS_CRON and TILE_ASSETS_TIMEZONE.") from None

import dagster as dg
import pytest

from tile_assets import Project
from tile_assets._dagster.automation import Automation
from tile_assets._dagster.code_location import build_definitions
from tile_assets._dagster.event_log import kept_connections
from tile_assets._dagster.steps import range_tags


class Site:
    """The real definitions on a test's own folders and instance."""

    def __init__(self, source, out, instance):
        self.instance, self.cursors = instance, {}
        self.source, self.out = source, out
        self.define(Automation(settle_seconds=0))

    def define(self, automation, **options):
        self.defs = build_definitions(
            Project(self.source, self.out, **options)._options, automation
        )

    def run(self, job, tags, assets=None, **config):
        return self.defs.resolve_job_def(job).execute_in_process(
            {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}, **config},
            instance=self.instance,
            tags=tags,
            asset_selection=assets and [dg.AssetKey(name.split("/")) for name in assets],
            raise_on_error=False,
        )

    def materialize(self, *keys, job="tile_xla_tables", assets=None, **settings):
        resources = {"warehouse": {"config": settings}}
        return self.run(job, range_tags(keys), assets, resources=resources)

    def tick(self, sensor="source_changes"):
        options = {
            "instance": self.instance,
            "definitions": self.defs,
            "cursor": self.cursors.get(sensor),
        }
        with dg.build_sensor_context(**options) as context:
            tick = self.defs.resolve_sensor_def(sensor).evaluate_tick(context)
        self.cursors[sensor] = tick.cursor
        for event in tick.asset_events:
            self.instance.report_runless_asset_event(event)
        return tick

    def nightly(self, collection="tile_xla"):
        with dg.build_schedule_context(
            self.instance, repository_def=self.defs.get_repository_def()
        ) as context:
            return self.defs.resolve_schedule_def(f"{collection}_nightly").evaluate_tick(context)

    def obey(self, tick):
        """Whether each run that a tick asks for succeeds."""
        return [self.run(request.job_name, request.tags).success for request in tick.run_requests]

    @property
    def partitions(self):
        return self.instance.get_dynamic_partitions("tile_xla_files")


@pytest.fixture
def site(source, out):
    with (
        dg.instance_for_test({"telemetry": {"enabled": False}}) as instance,
        kept_connections(instance),
    ):
        yield Site(source, out, instance)

import dagster as dg

from tile_assets import Project
from tile_assets._src.dagster.code_location import own_location
from tile_assets._src.dagster.steps import range_tags

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def key(name):
    return dg.AssetKey(name.split("/"))


class Site:
    """The real definitions on a test's own folders and instance, with the test as the daemon."""

    def __init__(self, source, out, instance):
        self.instance, self.cursors = instance, {}
        self.source, self.out = source, out
        self.define()

    def define(self, settle_seconds=0, **options):
        environment = {"TILE_ASSETS_SETTLE_SECONDS": str(settle_seconds)}
        self.defs = own_location(Project(self.source, self.out, **options), environment)

    def run(self, job, tags, assets=None, checks=None, **config):
        job = self.defs.resolve_job_def(job)
        if checks:
            job = job.get_subset(asset_selection=set(), asset_check_selection=set(checks))
        return job.execute_in_process(
            QUIET | config,
            instance=self.instance,
            tags=tags,
            asset_selection=assets and [key(name) for name in assets],
            raise_on_error=False,
        )

    def materialize(self, *keys, job="tile_xla_tables", assets=None, **settings):
        resources = {"warehouse": {"config": settings}}
        return self.run(job, range_tags(keys) if keys else {}, assets, resources=resources)

    def tick(self, sensor="source_changes"):
        with dg.build_sensor_context(
            instance=self.instance,
            definitions=self.defs,
            cursor=self.cursors.get(sensor),
            resources=self.defs.resources,
        ) as context:
            tick = self.defs.resolve_sensor_def(sensor).evaluate_tick(context)
        self.cursors[sensor] = tick.cursor or self.cursors.get(sensor)
        for event in tick.asset_events:
            self.instance.report_runless_asset_event(event)
        for request in tick.dynamic_partitions_requests or ():
            name, keys = request.partitions_def_name, request.partition_keys
            if isinstance(request, dg.AddDynamicPartitionsRequest):
                self.instance.add_dynamic_partitions(name, keys)
            else:
                for each in keys:
                    self.instance.delete_dynamic_partition(name, each)
        return tick

    def settle(self, sensor):
        """The requests of a sensor's ticks, until it has nothing more."""
        requests = []
        for _ in range(20):
            self.obey(tick := self.tick(sensor))
            if not (tick.asset_events or tick.run_requests):
                return requests
            requests += tick.run_requests
        raise AssertionError(f"{sensor} never comes to rest")

    def nightly(self, collection="tile_xla"):
        with dg.build_schedule_context(
            self.instance,
            resources=self.defs.resources,
            repository_def=self.defs.get_repository_def(),
        ) as context:
            return self.defs.resolve_schedule_def(f"{collection}_nightly").evaluate_tick(context)

    def obey(self, tick):
        """Whether each run that a tick asks for succeeds."""
        return [
            self.run(r.job_name, r.tags, checks=r.asset_check_keys, **r.run_config).success
            for r in tick.run_requests
        ]

    @property
    def partitions(self):
        return self.instance.get_dynamic_partitions("tile_xla_files")

    def shown(self, asset):
        """The status of each partition that has one."""
        definition = self.defs.resolve_assets_def(key(asset)).partitions_def
        keys = definition.get_partition_keys(dynamic_partitions_store=self.instance)
        found = self.instance.get_status_by_partition(key(asset), keys, definition) or {}
        return {name: status.name for name, status in found.items() if status}

    def latest(self, asset, partition):
        wanted = dg.AssetRecordsFilter(key(asset), [partition])
        return self.instance.fetch_materializations(wanted, 1).records[0].asset_materialization

    def check_results(self, asset, check):
        """What the UI counts: the latest for each split, if it is of the latest materialization."""
        storage, wanted = self.instance.event_log_storage, dg.AssetCheckKey(key(asset), check)
        return {
            info.partition_key: info.latest_execution_status.name
            for info in storage.get_asset_check_partition_info([wanted])
            if info.is_current and info.partition_key
        }


def spans(tick):
    return [
        (request.job_name, *(value for tag, value in request.tags.items() if "partition" in tag))
        for request in tick.run_requests
    ]

"""The sensors among queues, pools, other people's runs, other machines and billed listings."""

import json
import shutil
import subprocess
import sys
import threading
import time

import dagster as dg
import pytest
from dagster._core.events import EngineEventData
from dagster._core.execution.plan import objects
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteRepositoryOrigin
from dagster._utils.error import SerializableErrorInfo
from sqlalchemy import Engine, event

from tests.building import build, dead_pid, later
from tests.dagster.serving import eventually
from tests.dagster.sites import Site, key
from tests.needs import ROOT
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets._src.dagster import liveness, shared_listing
from tile_assets._src.dagster.steps import range_tags
from tile_assets._src.storage.uri import resolve_uri

pytestmark = pytest.mark.slow
SENSORS = ("source_changes", "file_partition_states", "table_states")


@dg.asset(key=["tile_xla", "my_model"])
def theirs(): ...


def created(site, status, *assets, **tags):
    job = site.defs.resolve_job_def("__ASSET_JOB").get_subset(asset_selection=set(map(key, assets)))
    location = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("here"), "__repository__")
    return site.instance.create_run_for_job(
        job,
        status=dg.DagsterRunStatus[status],
        asset_selection=job.asset_selection,
        tags=tags,
        remote_job_origin=location.get_job_origin(job.name),
    )


def beat_elsewhere(site, run, seconds=0):
    """Give a run one heartbeat from another machine, dated so many seconds ahead."""
    beat = {f"{liveness._BEAT_TAG}{run.run_id}.1": f"elsewhere {time.time() + seconds}"}
    site.instance.add_run_tags(run.run_id, beat)
    return site.instance.get_run_by_id(run.run_id)


def has_heartbeat(site):
    (run,) = site.instance.get_runs()
    return any(tag.startswith(liveness._BEAT_TAG) for tag in run.tags)


def move_to_another_container(monkeypatch):
    monkeypatch.setattr("tile_assets._src.utils.machine.digest", lambda *_: "another")


def test_a_run_that_waits_for_a_pool_is_neither_failed_nor_repeated(
    site, source, on_disk, monkeypatch
):
    tile_source(source, 1)
    monkeypatch.setattr(site.defs.resolve_assets_def(key("tile_xla/node")).op, "_pool", "scarce")
    slots = site.instance.event_log_storage
    slots.set_concurrency_slots("scarce", 0)
    tags = range_tags(["train"])
    (
        thread := threading.Thread(target=site.run, args=["tile_xla_tables", tags], daemon=True)
    ).start()
    try:
        eventually(lambda: slots.get_concurrency_info("scarce").pending_step_count, pause=0.1)
        later(monkeypatch, 3600, liveness)
        assert site.tick().run_requests == []
        assert [run.status.name for run in site.instance.get_runs()] == ["STARTED"]
        assert "silent" not in site.tick().skip_message
    finally:
        slots.set_concurrency_slots("scarce", 1)
        thread.join(60)
    assert [run.status.name for run in site.instance.get_runs()] == ["SUCCESS"]


WAITING_RUN = """
import sys, dagster as dg
from tests.dagster.sites import Site, key

source, out, home, asset = sys.argv[1:]
site = Site(source, out, dg.DagsterInstance.from_config(home))
site.defs.resolve_assets_def(key(asset)).op._pool = "scarce"
tables = [each.to_user_string() for each in site.defs.resolve_assets_def(key("tile_xla/file")).keys]
site.run("__ASSET_JOB", {"dagster/partition": "train"}, [*tables, "tile_xla/tfrecords"])
"""


@pytest.mark.parametrize(("waits", "steps_done"), [("tile_xla/file", 0), ("tile_xla/tfrecords", 1)])
def test_a_run_that_is_killed_while_it_waits_for_a_pool_is_failed_after_a_reboot(
    site, source, out, on_disk, monkeypatch, waits, steps_done
):
    tile_source(source, 1)
    slots = site.instance.event_log_storage
    slots.set_concurrency_slots("scarce", 0)
    arguments = [source, out, site.instance.root_directory, waits]
    with subprocess.Popen([sys.executable, "-c", WAITING_RUN, *arguments], cwd=ROOT) as process:
        try:
            eventually(
                lambda: process.poll() or slots.get_concurrency_info("scarce").pending_step_count
            )
            assert process.poll() is None
            eventually(lambda: has_heartbeat(site))
        finally:
            process.kill()
    move_to_another_container(monkeypatch)
    later(monkeypatch, 100, liveness)
    site.tick()
    (run,) = site.instance.get_runs()
    assert site.instance.get_run_stats(run.run_id).steps_succeeded == steps_done
    assert run.is_failure


def test_a_re_executed_run_is_not_judged_by_the_heartbeat_that_it_inherits(
    site, source, on_disk, monkeypatch
):
    tile_source(source, 1)
    killed = beat_elsewhere(site, created(site, "FAILURE", "tile_xla/node"))
    again = created(site, "STARTED", "tile_xla/node", **killed.tags)
    later(monkeypatch, 100, liveness)
    assert site.tick().run_requests == []
    assert site.instance.get_run_by_id(again.run_id).status.name == "STARTED"


STEP_DETAILS = {
    "WORKER_STARTING": EngineEventData(),
    "SUCCESS": objects.StepSuccessData(duration_ms=1.0),
    "FAILURE": objects.StepFailureData(error=None, user_failure_data=None),
    "UP_FOR_RETRY": objects.StepRetryData(error=SerializableErrorInfo("I/O", [], None)),
}


@pytest.mark.parametrize(
    ("events", "is_dead"),
    [
        ("tables:START tables:FAILURE", True),
        ("tables:WORKER_STARTING tables:START", True),
        ("tables:WORKER_STARTING tables:START tables:SUCCESS", False),
        ("tables:WORKER_STARTING tables:START tables:FAILURE", False),
        ("tables:WORKER_STARTING tables:START tables:UP_FOR_RETRY", False),
        ("tables:WORKER_STARTING tables:START tables:UP_FOR_RETRY tables:RESTARTED", True),
        ("tables:WORKER_STARTING tables:START tfrecords:START tfrecords:SUCCESS", True),
        ("tables:WORKER_STARTING tables:START tables:FAILURE my_model:START", False),
    ],
)
def test_a_stopped_heartbeat_proves_a_run_dead_unless_it_may_be_between_step_processes(
    site, source, monkeypatch, events, is_dead
):
    tile_source(source, 1)
    run = beat_elsewhere(site, created(site, "STARTED", "tile_xla/node"))
    for step, kind in (each.split(":") for each in events.split()):
        details = {"step_key": f"tile_xla__{step}", "event_specific_data": STEP_DETAILS.get(kind)}
        step_event = dg.DagsterEvent(f"STEP_{kind}", run.job_name, **details)
        site.instance.report_dagster_event(step_event, run.run_id)
    later(monkeypatch, 100, liveness)
    site.tick()
    assert site.instance.get_run_by_id(run.run_id).is_failure == is_dead


def test_a_heartbeat_goes_on_after_any_error_of_the_database(site, on_disk, monkeypatch):
    def add_run_tags(*arguments):
        if errors:
            raise errors.pop()
        write(*arguments)

    run, write = created(site, "STARTED", "tile_xla/node"), site.instance.add_run_tags
    errors = [Exception("too many retries for DB connection")]
    monkeypatch.setattr(site.instance, "add_run_tags", add_run_tags)
    monkeypatch.setattr(liveness, "_BEAT_SECONDS", 0.05)
    with liveness.heartbeat(site.instance, run.run_id):
        eventually(lambda: has_heartbeat(site), pause=0.05)
    assert errors == []


def test_a_run_in_memory_has_no_heartbeat_that_could_lock_its_tables(site, source):
    tile_source(source, 1)
    assert site.materialize("train").success
    assert not has_heartbeat(site)


def test_only_a_run_of_ours_whose_heartbeat_has_stopped_is_failed(
    site, source, on_disk, monkeypatch
):
    def beating(seconds, *assets):
        return beat_elsewhere(site, created(site, "STARTED", *assets), seconds).run_id

    tile_source(source)
    site.defs = dg.Definitions.merge(site.defs, dg.Definitions([theirs]))
    ids = {
        "ours": beating(0, "tile_xla/node"),
        "a model": beating(0, "tile_xla/scores", "submission"),
        "partly theirs": beating(0, "tile_xla/node", "tile_xla/my_model"),
        "still beating": beating(100, "layout_nlp_random/node"),
        "not yet begun": created(site, "STARTED", "layout_xla_random/node").run_id,
    }
    pools = site.instance.event_log_storage
    pools.set_concurrency_slots("scarce", 2)
    for name in ("ours", "still beating"):
        pools.claim_concurrency_slot("scarce", ids[name], "step")
    assert site.tick().run_requests == []
    later(monkeypatch, 100, liveness)
    assert len(site.tick().run_requests) == 1
    assert pools.get_concurrency_info("scarce").active_run_ids == {ids["still beating"]}
    failed = [name for name, each in ids.items() if site.instance.get_run_by_id(each).is_failure]
    assert failed == ["ours", "a model"]


def test_a_ticks_queries_do_not_grow_with_the_queue(site, source, on_disk):
    def queries():
        found = []

        def count(*arguments):
            found.append(arguments[2])

        event.listen(Engine, "before_cursor_execute", count)
        try:
            assert site.tick().run_requests == []
        finally:
            event.remove(Engine, "before_cursor_execute", count)
        return len(found)

    def enqueue(count):
        for asset in ("tile_xla/my_model", "tile_xla/node") * count:
            created(site, "QUEUED", asset)

    tile_source(source, 1)
    site.defs = dg.Definitions.merge(site.defs, dg.Definitions([theirs]))
    enqueue(1)
    few = min(queries(), queries())
    enqueue(6)
    assert 0 < queries() <= few


def test_a_run_that_sees_another_output_than_the_sensor_writes_nothing(site, source, out):
    tile_source(source, 1)
    tick = site.tick()
    shutil.rmtree(out)  # As in a new container.
    (request,) = tick.run_requests
    (failure,) = site.run(
        request.job_name, request.tags, **request.run_config
    ).get_step_failure_events()
    said = failure.step_failure_data.user_failure_data.description
    assert "is not the output that the sensor or schedule saw" in said
    assert not list(out.rglob("*.parquet"))


def test_idle_sensors_share_their_listings_and_back_off(
    bucket, bucket_server, instance, tmp_path, monkeypatch
):
    def put(name):
        save(path := tile_path(tmp_path / "new", name), tile_arrays())
        with (resolve_uri(bucket) / f"npz/tile/xla/train/{name}.npz").atomic_write() as draft:
            shutil.copy(path, draft)

    def listings(start, stop):
        bucket_server.behave()
        for seconds in range(start, stop, 10):
            later(monkeypatch, seconds, shared_listing)
            requests.extend(each for name in SENSORS for each in site.tick(name).run_requests)
        return bucket_server.behave()["LIST"]

    put("a")
    build(f"{bucket}/npz", f"{bucket}/out")
    site, requests = Site(f"{bucket}/npz", f"{bucket}/out", instance), []
    site.define(collections=["tile_xla"])
    for name in SENSORS:
        site.settle(name)
    listings(0, 10)
    one_look = listings(10, 20)
    assert 0 < one_look <= 8
    listings(20, 400)
    assert listings(400, 690) <= one_look
    assert requests == []
    put("b")
    listings(690, 1010)
    assert [request.job_name for request in requests] == ["tile_xla_tables"]


def test_a_run_of_many_files_points_to_their_split(site, source, monkeypatch):
    monkeypatch.setattr("tile_assets._src.dagster.file_assets._MANY_FILES", 1)
    tile_source(source, 2)
    site.tick()
    result = site.materialize(*site.partitions[:2], job="tile_xla_files")
    log = " ".join(entry.user_message for entry in site.instance.all_logs(result.run_id))
    assert "materialize their split of `file`" in log


@pytest.mark.parametrize(
    ("launcher", "status"),
    [
        ({"host": "localhost", "socket": __file__}, "FAILURE"),
        ({"host": "localhost", "socket": "/in/another/container"}, "STARTED"),
        ({"host": "localhost", "port": 4000}, "STARTED"),
        ({"host": "another-machine", "port": 4000}, "STARTED"),
    ],
    ids=["socket here", "socket elsewhere", "any localhost", "another machine"],
)
def test_a_run_that_died_before_its_first_step_is_failed_if_that_is_known_and_else_named(
    site, source, on_disk, monkeypatch, launcher, status
):
    tile_source(source, 1)
    tags = {liveness._LAUNCHER_TAG: json.dumps(launcher)}
    run = created(site, "STARTING", "tile_xla/node", **tags)
    started = dg.DagsterEvent("PIPELINE_START", run.job_name, pid=dead_pid())
    site.instance.report_dagster_event(started, run.run_id)
    later(monkeypatch, 100, liveness)
    tick = site.tick()
    assert site.instance.get_run_by_id(run.run_id).status.name == status
    if status == "STARTED":
        assert f"Run {run.run_id} is silent" in site.tick().skip_message
    else:
        assert len(tick.run_requests) == 1


def test_sensors_back_off_from_a_source_that_has_no_files_yet(
    bucket, bucket_server, instance, monkeypatch
):
    site = Site(f"{bucket}/npz", f"{bucket}/out", instance)
    site.define(collections=["tile_xla"])
    listings = []
    for seconds in range(0, 700, 10):
        later(monkeypatch, seconds, shared_listing)
        assert all(f"{bucket}/npz" in site.tick(name).skip_message for name in SENSORS)
        listings.append(bucket_server.behave()["LIST"])
    assert sum(listings[-25:]) <= listings[1]


@pytest.mark.parametrize("is_same_container", [True, False])
def test_a_run_between_step_processes_is_failed_only_where_its_process_id_can_be_looked_up(
    site, source, on_disk, monkeypatch, is_same_container
):
    tile_source(source, 1)
    run = created(site, "STARTING", "tile_xla/node")
    started = dg.DagsterEvent("PIPELINE_START", run.job_name, pid=dead_pid())
    site.instance.report_dagster_event(started, run.run_id)
    with monkeypatch.context() as patch:
        if not is_same_container:
            move_to_another_container(patch)
        with liveness.heartbeat(site.instance, run.run_id):
            pass
    later(monkeypatch, 100, liveness)
    site.tick()
    assert site.instance.get_run_by_id(run.run_id).is_failure == is_same_container

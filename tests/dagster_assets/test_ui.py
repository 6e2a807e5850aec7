"""The real webserver and daemon, driven by a real browser."""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress

import dagster as dg
import psutil
import pytest
from playwright.sync_api import expect

from tests.browser import open_page
from tests.building import command, run
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets import scan

pytestmark = pytest.mark.slow

PATIENCE = 240


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return found


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def url(source, out):
    run("build", "--source", tile_source(source, 3, 1), "--out", out)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    environment = os.environ | {"TILE_ASSETS_SETTLE_SECONDS": "1"}
    server = psutil.Popen(command("ui", "--out", out, "--port", port), env=environment, cwd=source)
    try:
        eventually(lambda: server.poll() is not None or answers(port))
        yield f"http://127.0.0.1:{port}"
    finally:
        family = server.children(recursive=True)
        server.send_signal(signal.SIGINT)
        with suppress(psutil.TimeoutExpired):
            server.wait(30)
        for process in (server, *family):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        subprocess.Popen.wait(server._Popen__subproc)


def test_a_split_materializes_from_the_browser_and_new_files_arrive_by_themselves(source, out, url):
    with (
        open_page() as page,
        dg.DagsterInstance.from_config(str(out / "_state/dagster")) as instance,
    ):
        assert not instance.telemetry_enabled
        assert [past.is_success for past in instance.get_runs()] == [True]

        # Until the sensor has marked the files, Dagster asks whether to go on without them.
        converted = dg.AssetKey(["tile_xla", "converted_npz"])
        eventually(lambda: len(instance.get_materialized_partitions(converted)) == 4)

        lost = next(out.glob("tile_xla/training/split=valid/*"))
        lost.write_bytes(b"")  # In place, which the sensor leaves to the nightly schedule.
        page.set_default_timeout(PATIENCE * 1000)
        page.goto(f"{url}/locations/tile_assets.definitions/asset-groups/tile_xla")
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_text("Select a partition").click()
        page.get_by_text("valid", exact=True).first.click()
        page.get_by_text("Launch runs to materialize").click()
        page.get_by_role("button", name="Launch 1 run").click()
        # The browser's requests are let through only while a call to it is waiting.
        page.get_by_text("Launched run").wait_for()
        (mine,) = eventually(
            lambda: instance.get_runs(dg.RunsFilter(tags={"dagster/from_ui": "true"}))
        )
        page.goto(f"{url}/runs/{mine.run_id}")
        expect(page.get_by_text("Success", exact=True).first).to_be_visible(timeout=PATIENCE * 1000)
        assert scan("training", "valid", out=out).collect().height == 12

        save(tile_path(source, "dropped_in"), tile_arrays(configs=7))
        eventually(
            lambda: (
                scan("training", "train", out=out).filter(file_id="dropped_in").collect().height
                == 7
            )
        )
        eventually(lambda: len(instance.get_materialized_partitions(converted)) == 5)

        home = os.environ | {"DAGSTER_HOME": str(out / "_state/dagster")}
        backfill = ("job", "backfill", "-m", "tile_assets.definitions", "-j", "tile_xla_tables")
        run(*backfill, "--partitions", "train,valid", "--noprompt", module="dagster", env=home)
        (job,) = instance.get_backfills()
        succeeded = dg.RunsFilter(
            statuses=[dg.DagsterRunStatus.SUCCESS], tags={"dagster/backfill": job.backfill_id}
        )
        eventually(lambda: len(instance.get_runs(succeeded)) == 2)

"""The real webserver and daemon, driven by a real browser. The tests go on from one another."""

import os
import re
from types import SimpleNamespace

import dagster as dg
import pytest
from playwright.sync_api import TimeoutError as PageTimeout
from playwright.sync_api import expect

from tests.browser import open_page
from tests.building import build, run, status
from tests.dagster.serving import PATIENCE, eventually, ui
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets import scan

pytestmark = pytest.mark.slow

LOCATION = "/locations/tile_assets.definitions"
PLACE = 'repositoryName: "__repository__", repositoryLocationName: "tile_assets.definitions"'
SCHEDULE = f'scheduleSelector: {{scheduleName: "tile_xla_nightly", {PLACE}}}'


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ui")
    source, out = tile_source(folder / "source", 3, 1), folder / "out"
    build(source, out)
    expect.set_options(timeout=PATIENCE * 1000)
    with (
        open_page() as page,
        ui("--out", out, cwd=source, TILE_ASSETS_CRON="* * * * *") as url,
        dg.DagsterInstance.from_config(str(out / "_state/dagster")) as instance,
    ):
        assert not instance.telemetry_enabled
        page.set_default_timeout(PATIENCE * 1000)
        live = SimpleNamespace(source=source, out=out, page=page, url=url, instance=instance)
        # Until the last test, so that the sensors do the work.
        found = graphql(live, f"{{scheduleOrError({SCHEDULE}) {{... on Schedule {{id}}}}}}")
        schedule_id = found["scheduleOrError"]["id"]
        graphql(live, f'mutation {{stopRunningSchedule(id: "{schedule_id}") {{__typename}}}}')
        # Dagster knows of the built tables only once a sensor has reported them.
        tables = status(out)["collections"]["tile_xla"]["tables"]
        keys = [dg.AssetKey(["tile_xla", name]) for name in tables]
        eventually(lambda: all(map(instance.get_latest_materialization_event, keys)))
        yield live


def finished(live, **tags):
    """The latest run with these tags, once there is one and it has ended."""
    wanted = dg.RunsFilter(tags={f"dagster/{name}": value for name, value in tags.items()})
    return eventually(
        lambda: [r for r in live.instance.get_runs(wanted, limit=1) if r.is_finished]
    )[0]


def graphql(live, query):
    return live.page.request.post(f"{live.url}/graphql", data={"query": query}).json()["data"]


def launched(live):
    live.page.get_by_text("Launched run").wait_for()
    leave_page(live)
    return finished(live, from_ui="true")


def until_shown(live, path, *texts, click=None):
    """Loads the page afresh until it has the texts, since it refreshes itself only slowly."""

    def look():
        live.page.goto(live.url + path)
        if click:
            click(live.page)
        live.page.get_by_text(re.compile(re.escape(texts[0].partition("(")[0]))).first.wait_for()
        body = live.page.inner_text("body")
        if all(text in body for text in texts):
            return True
        leave_page(live)
        return False

    eventually(look, pause=5)


def leave_page(live):
    """An open page keeps a core busy with its animations and queries."""
    live.page.goto("about:blank")


def choose_partition(page, name):
    """Whether it worked. While the Launchpad is still loading, its list may not stay open."""
    page.get_by_placeholder("Partition").blur()
    page.get_by_placeholder("Partition").click()
    try:
        page.get_by_text(name, exact=True).filter(visible=True).last.click(timeout=15_000)
    except PageTimeout:
        return False
    return True


def check_results_of(check):
    def click(page):
        page.get_by_text(check, exact=True).first.click()
        page.get_by_text("Execution history").wait_for()
        page.get_by_role("tab", name="Partitions").last.click()
        page.get_by_text("3 Partitions Selected").wait_for()

    return click


@pytest.mark.parametrize("group", ["tile_xla", "layout_nlp_random", "model", "tfrecord"])
def test_a_first_materialize_all_raises_no_false_alarm(live, group):
    page = live.page
    page.route("**/graphql?op=Launch*Execution*", lambda route: route.abort())
    page.goto(f"{live.url}{LOCATION}/asset-groups/{group}")
    if group == "model":  # It has no partitions to ask about, so it launches at once.
        with page.expect_request("**/graphql?op=Launch*Execution*"):
            page.get_by_role("button", name="Materialize all").click()
    else:
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_text(re.compile("Launch runs to materialize|may fail")).wait_for()
    assert "may fail" not in page.inner_text("body")
    leave_page(live)
    page.unroute("**/graphql?op=Launch*Execution*")


def test_what_a_command_built_gets_its_check_results_and_the_checks_run_alone(live):
    page = live.page
    assert finished(live).is_success
    page.goto(f"{live.url}/assets/tile_xla/training")
    expect(page.get_by_text("Row count").locator("..")).to_contain_text("48")
    page.goto(f"{live.url}/assets/tile_xla/training?view=checks")
    page.get_by_role("button", name="Execute all").click()
    assert launched(live).is_success
    until_shown(
        live,
        "/assets/tile_xla/training?view=checks",
        "Passed (2)",
        click=check_results_of("labels_valid"),
    )
    page.get_by_text("valid", exact=True).filter(visible=True).last.click()
    expect(page.get_by_role("row", name="rows 12")).to_be_visible()


def test_the_launchpad_shows_the_settings_and_the_log_says_what_a_change_did(live):
    page = live.page
    page.goto(f"{live.url}{LOCATION}/jobs/tile_xla_tables/playground")
    expect(page.locator(".CodeMirror")).to_contain_text("max_configs: remembered")
    eventually(lambda: choose_partition(page, "train"))
    page.get_by_text(re.compile("partition: train")).first.wait_for()
    page.evaluate(
        "const editor = document.querySelector('.CodeMirror').CodeMirror;"
        "editor.setValue('resources: {warehouse: {config: {max_configs: 10}}}')"
    )
    page.get_by_role("button", name="Launch Run").click()
    page.wait_for_url("**/runs/*")
    leave_page(live)
    mine = finished(live, from_ui="true")
    page.goto(f"{live.url}/runs/{mine.run_id}?logs=remembers")
    expect(
        page.get_by_text("training of valid. Snapshot 1 has the old tables").first
    ).to_be_visible()
    leave_page(live)
    eventually(lambda: len(scan("training", "valid", out=live.out).collect()) == 10)


def test_a_bad_file_has_a_real_failed_run_is_named_and_leaves_nothing_red(live):
    tile_path(live.source, "cut").write_bytes(b"PK\x03\x04")
    own = finished(live, partition="train/cut")
    live.page.goto(f"{live.url}/runs/{own.run_id}?logs=type%3ASTEP_FAILURE")
    expect(live.page.get_by_text("`on_bad_file: skip` in the Launchpad").first).to_be_visible()
    assert "Unable to build" not in live.page.inner_text("body")
    leave_page(live)

    save(tile_path(live.source, "good"), tile_arrays(configs=7))
    eventually(lambda: len(scan("training", out=live.out).filter(file_id="good").collect()) == 7)
    checks = "/assets/tile_xla/file?view=checks"
    until_shown(
        live, checks, "Failed (1)", "Passed (1)", click=check_results_of("no_skipped_files")
    )

    save(tile_path(live.source, "cut"), tile_arrays())
    until_shown(live, "/assets/tile_xla/raw_npz?view=partitions", "Materialized (6)", "Failed (0)")
    until_shown(live, "/assets/tile_xla/training?view=partitions", "Materialized (2)", "Failed (0)")
    leave_page(live)


def test_dagster_finds_no_table_unsynced(live):
    eventually(
        lambda: status(live.out)["current"] and all(r.is_finished for r in live.instance.get_runs())
    )
    group = f'{{groupName: "tile_xla", {PLACE}}}'
    answer = graphql(live, f'{{assetNodes(group: {group}) {{staleStatus(partition: "train")}}}}')
    assert [node["staleStatus"] for node in answer["assetNodes"]] == ["FRESH"] * 10


def test_the_schedule_fires_and_a_backfill_runs(live):
    selector = f'sensorSelector: {{sensorName: "source_changes", {PLACE}}}'
    sensor = graphql(live, f"{{sensorOrError({selector}) {{... on Sensor {{id}}}}}}")
    graphql(live, f'mutation {{stopSensor(id: "{sensor["sensorOrError"]["id"]}") {{__typename}}}}')
    graphql(live, f"mutation {{startSchedule({SCHEDULE}) {{__typename}}}}")

    def is_repaired_by_the_schedule():
        next(live.out.glob("tile_xla/training/split=valid/*")).write_bytes(b"")
        eventually(lambda: status(live.out)["current"])
        repair = finished(live, partition="valid")
        return repair.is_success and "dagster/schedule_name" in repair.tags

    eventually(is_repaired_by_the_schedule)  # The sensor's last tick may still be running.

    home = os.environ | {"DAGSTER_HOME": str(live.out / "_state/dagster")}
    backfill = ("job", "backfill", "-m", "tile_assets.definitions", "-j", "tile_xla_tables")
    run(*backfill, "--partitions", "valid", "--noprompt", module="dagster", env=home)
    (job,) = live.instance.get_backfills()
    assert finished(live, backfill=job.backfill_id).is_success

import time

import dagster as dg
import pytest
import requests

from tests.dagster.serving import eventually, postgres, ui
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets import scan

pytestmark = pytest.mark.slow

PROJECT = """\
import pathlib, time, tile_assets as ta

@ta.feature(per="graph")
def nodes(node):
    pathlib.Path("started").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.1)
    return node.group_by("file_id").len("nodes")

project = ta.Project("source", "out", features=[nodes], collections="tile_xla")
"""


def mutate(address, call):
    query = {"query": f"mutation {{{call} {{__typename}}}}"}
    (answer,) = requests.post(f"{address}/graphql", json=query, timeout=60).json()["data"].values()
    assert answer["__typename"].endswith("Success")


def test_on_postgresql_a_killed_run_heals_unaided_and_a_cancelled_one_can_be_executed_again(
    source, out, tmp_path, monkeypatch
):
    tile_source(source)
    (tmp_path / "mine.py").write_text(PROJECT)
    with postgres() as url:
        (tmp_path / "dagster.yaml").write_text(
            f"storage: {{postgres: {{postgres_url: '{url}'}}}}\n"
            "telemetry: {enabled: false}\nconcurrency: {runs: {max_concurrent_runs: 1}}\n"
        )
        options = {"cwd": tmp_path, "DAGSTER_HOME": str(tmp_path)}
        with ui("--project", "mine:project", **options):
            eventually((tmp_path / "started").exists)
        (tmp_path / "go").touch()
        with dg.DagsterInstance.from_config(str(tmp_path)) as instance:
            (killed,) = instance.get_runs()
            assert killed.status.name == "STARTED"
            with monkeypatch.context() as patch:  # Its last signs of life are now two minutes old.
                patch.setattr(time, "time", lambda: time.time_ns() / 1e9 - 120)
                beats = {tag: beat for tag, beat in killed.tags.items() if "heartbeat" in tag}
                old = {tag: f"{beat.split()[0]} {time.time()}" for tag, beat in beats.items()}
                instance.add_run_tags(killed.run_id, old)
                instance.report_engine_event("Still at work.", killed)
            ours = dg.RunsFilter(tags={"dagster/sensor_name": "source_changes"})
            with ui("--project", "mine:project", **options) as address:
                eventually(lambda: any(run.is_success for run in instance.get_runs()))
                assert [r.status.name for r in instance.get_runs(ours)] == ["SUCCESS", "FAILURE"]
                assert scan("training", out=out).collect()["nodes"].to_list() == [6] * 36

                (tmp_path / "go").unlink()
                (tmp_path / "started").unlink()
                save(tile_path(source, "new"), tile_arrays(configs=5))
                eventually((tmp_path / "started").exists)
                run_id = instance.get_runs(ours, limit=1)[0].run_id
                mutate(address, f'terminateRun(runId: "{run_id}")')
                eventually(lambda: instance.get_run_by_id(run_id).is_finished)
                assert instance.get_run_by_id(run_id).status.name == "CANCELED"
                assert len(scan("training", out=out).collect()) == 36

                (tmp_path / "go").touch()
                parent = f'{{parentRunId: "{run_id}", strategy: ALL_STEPS}}'
                mutate(address, f"launchRunReexecution(reexecutionParams: {parent})")
                children = dg.RunsFilter(tags={"dagster/parent_run_id": run_id})
                eventually(lambda: instance.get_runs(children)[0].is_finished)
                assert instance.get_runs(children)[0].is_success
    assert not (tmp_path / "history").exists()
    assert scan("training", out=out).collect()["nodes"].to_list() == [6] * 41

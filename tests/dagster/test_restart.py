import time

import dagster as dg
import pytest

from tests.dagster.serving import eventually, postgres, ui
from tests.npz_files import tile_source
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


def test_on_postgresql_a_ui_that_was_killed_in_a_run_recovers_unaided(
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
            with ui("--project", "mine:project", **options):
                eventually(lambda: any(run.is_success for run in instance.get_runs()))
            ours = instance.get_runs(dg.RunsFilter(tags={"dagster/sensor_name": "source_changes"}))
            assert [run.status.name for run in ours] == ["SUCCESS", "FAILURE"]
    assert not (tmp_path / "history").exists()
    assert scan("training", out=out).collect()["nodes"].to_list() == [6] * 36

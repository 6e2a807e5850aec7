"""A project inside someone else's Dagster project."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import psutil
import pytest

import tile_assets
from tests import needs
from tests.building import status
from tests.dagster.sites import key
from tests.invoking import invoke
from tests.npz_files import tile_source
from tile_assets import Project, TileAssetsError, scan
from tile_assets.dagster import build_definitions

pytestmark = pytest.mark.slow


def host(*upstream):
    @dg.asset(deps=upstream, required_resource_keys={"warehouse", "engine"}, group_name="tile_xla")
    def theirs(context):
        return dg.MaterializeResult(metadata={"warehouse": context.resources.warehouse})

    resources = {"warehouse": "snowflake", "engine": "diesel"}
    return dg.Definitions([theirs], resources=resources, executor=dg.in_process_executor)


def test_three_projects_share_a_code_location_with_a_host(site, tmp_path):
    projects = {
        prefix: Project(
            tile_source(tmp_path / name, files), tmp_path / f"{name}_out", collections="tile_xla"
        )
        for prefix, name, files in ((None, "a", 1), ("tpu", "b", 2), (("x", "y-z"), "c", 3))
    }
    parts = [build_definitions(each, prefix, settle_seconds=0) for prefix, each in projects.items()]
    site.defs = dg.Definitions.merge(host(["tpu", "tile_xla", "training"]), *parts)
    dg.Definitions.validate_loadable(site.defs)
    assert {
        each.path[-2] for each in site.defs.resolve_all_asset_keys() if each.path[-1] == "node"
    } == {"tile_xla"}
    for files, (stem, prefix) in enumerate([("", ""), ("tpu_", "tpu/"), ("x_y_z_", "x/y-z/")], 1):
        assert site.obey(site.tick(f"{stem}source_changes")) == [True]
        assert len(site.instance.get_dynamic_partitions(f"{stem}tile_xla_files")) == files
        metadata = site.latest(f"{prefix}tile_xla/training", "train").metadata
        assert metadata["dagster/row_count"].value == 12 * files
    assert site.instance.get_latest_materialization_event(key("theirs")) is None

    result = site.run(
        "__ASSET_JOB",
        {"dagster/partition": "train"},
        ["tpu/tile_xla/training", "theirs"],
        resources={"tpu_warehouse": {"config": {"max_configs": 5}}},
    )
    assert (
        result.asset_materializations_for_node("theirs")[0].metadata["warehouse"].value
        == "snowflake"
    )
    assert [len(scan("training", out=tmp_path / f"{n}_out").collect()) for n in "ab"] == [12, 10]


def test_the_automation_has_switches():
    def automation(**switches):
        defs = build_definitions(Project(collections="tile_xla"), **switches)
        repository = defs.get_repository_def()
        return len(repository.sensor_defs), [s.cron_schedule for s in repository.schedule_defs]

    assert automation(cron="5 4 * * *") == (4, ["5 4 * * *"])
    assert automation(sensors=False, schedules=False) == (0, [])
    for prefix in ("a b", ["a", 3], "é"):
        with pytest.raises(TileAssetsError, match="key_prefix"):
            build_definitions(Project(), prefix)


def test_every_setting_can_be_a_variable_that_is_read_when_it_is_needed(
    source, out, site, on_disk, monkeypatch
):
    values = {"source": tile_source(source, 2, 1), "out": out, "splits": "train, test", "seed": 7}
    values |= {"max_configs": 4, "dedupe": "true", "on_bad_file": "skip", "engine": "local"}
    values |= {"workers": 1, "memory": "1GB"}
    monkeypatch.setenv("collections", "tile_xla")
    monkeypatch.setenv("settle", "0")
    variables = {name: dg.EnvVar(name) for name in (*values, "collections")}
    project = Project(**variables | {"seed": dg.EnvVar.int("seed")})
    site.defs = build_definitions(project, settle_seconds=dg.EnvVar("settle"))
    assert re.search(r"environment variable \w+, which is not set", site.tick().skip_message)
    for name, value in values.items():
        monkeypatch.setenv(name, str(value))
    assert len(site.nightly().run_requests) == 1
    assert site.obey(site.tick()) == [True]
    assert status(out)["settings"] == {
        "seed": 7,
        "max_configs": 4,
        "dedupe": True,
        "on_bad_file": "skip",
    }
    assert len(scan("training", out=out).collect()) == 8
    assert project.build().rebuilt == {}
    monkeypatch.setenv("seed", "lucky")
    assert "seed comes from seed, and is 'lucky'. Input should be" in site.tick().skip_message


def test_a_few_lines_of_yaml_do_the_same_under_dg(tmp_path):
    needs.extra("dagster_dg_cli")
    tile_source(tmp_path / "raw")
    files = {
        "pyproject.toml": '[tool.dg]\ndirectory_type = "project"\n'
        '[tool.dg.project]\nroot_module = "host"\n',
        "home/dagster.yaml": "telemetry: {enabled: false}\n",
        "home/dg.toml": '[cli]\nsuppress_warnings = ["project_and_activated_venv_mismatch"]\n'
        "[cli.telemetry]\nenabled = false\n",
        "src/host/__init__.py": "",
        "src/host/defs/__init__.py": "",
        "src/host/definitions.py": "import pathlib, dagster as dg\n"
        "here = pathlib.Path(__file__).parent\n"
        "defs = dg.definitions(lambda: dg.load_from_defs_folder(path_within_project=here))\n",
        "src/host/tpu.py": "import tile_assets as ta\n"
        "@ta.feature(per='graph')\n"
        "def nodes(node): return node.group_by('file_id').len('nodes')\n"
        "project = ta.Project(features=[nodes])\n",
        "src/host/defs/tpu/defs.yaml": "type: tile_assets.dagster.TileAssetsComponent\n"
        "attributes:\n"
        "  project: host.tpu:project\n"
        "  source: raw\n"
        "  out: '{{ env.TABLES }}'\n"
        "  collections: [tile_xla]\n"
        "  max_configs: 5\n"
        "  key_prefix: tpu\n"
        "  schedules: false\n"
        "requirements:\n"
        "  env: [TABLES]\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    environment = os.environ | {
        "DAGSTER_HOME": str(tmp_path / "home"),
        "DG_CLI_CONFIG": str(tmp_path / "home/dg.toml"),
        "DAGSTER_DG_UPDATE_CHECK_ENABLED": "0",
        "PYTHONPATH": str(tmp_path / "src"),
        "TABLES": "tables",
    }

    def dg_command(*arguments):
        command = [Path(sys.executable).with_name("dg"), *arguments]
        done = subprocess.run(
            command, cwd=tmp_path / "src", env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    listed = json.loads(dg_command("list", "defs", "--json"))
    assert ([job["name"] for job in listed["jobs"]], listed["schedules"]) == (
        ["tpu_tile_xla_files", "tpu_tile_xla_tables"],
        [],
    )
    dg_command("launch", "--assets", "tpu/tile_xla/training", "--partition", "train")
    assert scan("training", out=tmp_path / "tables").collect()["nodes"].to_list() == [6] * 15


def test_no_private_part_of_dagster_is_named():
    paths = list(Path(tile_assets.__file__).parent.rglob("*.py"))
    modules = {
        name
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in (getattr(node, "module", None) or "", *(each.name for each in node.names))
    }
    assert {name for name in modules if name.startswith("dagster")} == {"dagster"}
    assert [p.name for p in paths if re.search(r"\b(dg|dagster)\._", p.read_text())] == []


def test_a_new_instance_keeps_off_a_network_and_one_that_is_there_warns(
    source, out, tmp_path, monkeypatch
):
    mounts = [("/", "ext4"), (str(out), "autofs"), (str(out), "nfs4")]
    found = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: found)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    invoke("sync", "--source", tile_source(source, 1), "--out", out)
    assert not (out / "_state/dagster").exists()
    assert len(list(tmp_path.glob("tile-assets-*/dagster-*/history/runs.db"))) == 1
    assert "network" not in invoke("sync", "--source", source, "--out", out)
    monkeypatch.setenv("DAGSTER_HOME", str(out / "mine"))
    assert "on a network file system" in invoke("sync", "--source", source, "--out", out)

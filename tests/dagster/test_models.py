"""What the UI shows of models. Staleness is asked of the class that the UI uses."""

import os
from pathlib import Path

import polars as pl
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.loader import LoadingContextForTest

import tile_assets as ta
from tests import needs
from tests.dagster.sites import key
from tests.invoking import invoke
from tests.npz_files import tile_source

SIGN, FACTOR = {"value": 1}, {"value": 1}
GROUP = ("ranker", "predictions", "scores", "oracle", "comparison")


@ta.model
def oracle(collection, out, snapshot):
    rows = ta.scan("examples", ["valid", "test"], collection, out, snapshot=snapshot)
    return rows.with_columns(prediction=SIGN["value"] * pl.col("label").fill_null(0))


@ta.feature(per="graph")
def scaled(node):
    return node.group_by("file_id").agg(scaled=pl.len() * FACTOR["value"])


OPTIONS = {"features": [scaled], "models": [oracle], "collections": "tile_xla"}


@pytest.fixture
def built(site, source):
    needs.extra("lightgbm")
    tile_source(source, 4, 3, 1)
    site.define(**OPTIONS)
    assert site.materialize("train", "valid", "test").success
    return site


def run(site, *assets, **config):
    ops = {"ops": {"tile_xla__ranker": {"config": config}}} if config else {}
    return site.run("__ASSET_JOB", {}, [f"tile_xla/{name}" for name in assets], **ops)


def unsynced(site, assets=tuple(f"tile_xla/{name}" for name in GROUP)):
    graph, context = site.defs.resolve_asset_graph(), LoadingContextForTest(site.instance)
    resolver = CachingStaleStatusResolver(site.instance, graph, context)
    return [k.path[-1] for k in map(key, assets) if resolver.get_status(k).name == "STALE"]


def metadata(site, asset):
    event = site.instance.get_latest_materialization_event(key(f"tile_xla/{asset}"))
    return {name: each.value for name, each in event.asset_materialization.metadata.items()}


def test_a_score_names_its_model_and_is_unsynced_only_when_it_is_old(built, monkeypatch):
    assert run(built, *GROUP).success
    assert unsynced(built) == []
    assert run(built, "ranker", rounds=2).success
    assert unsynced(built) == ["predictions", "scores"]
    assert run(built, "scores").success
    assert unsynced(built) == ["comparison"]
    shown = metadata(built, "scores")
    assert (shown["model"], '"rounds": 2' in shown["parameters"]) == ("baseline", True)
    assert "top_1_slowdown: lower is better" in shown["direction"]

    assert run(built, "comparison").success
    ranking = [row.data for row in metadata(built, "comparison")["ranking"].records]
    assert [row["name"] for row in ranking] == ["oracle", "baseline"]
    assert ranking[0]["score"] == metadata(built, "oracle")["top_1_slowdown"] == 0
    assert ranking[1]["low"] is None  # All of valid is one program.

    monkeypatch.setitem(SIGN, "value", -1)
    built.define(**OPTIONS)
    assert unsynced(built) == ["oracle"]
    assert run(built, "comparison").success
    assert "untrained or stale: oracle" in metadata(built, "comparison")["note"]


def test_the_sensor_shows_a_model_from_the_command_as_current(built, out):
    invoke("train", "--out", out)
    built.settle("table_states")
    assert (unsynced(built), metadata(built, "comparison")["best_model"]) == ([], "baseline")


def test_training_on_an_old_feature_is_refused_unless_a_snapshot_is_named(built, monkeypatch):
    monkeypatch.setitem(FACTOR, "value", 2)
    built.define(**OPTIONS)
    for asset in ("ranker", "oracle"):
        (failure,) = run(built, asset).get_step_failure_events()
        message = failure.step_failure_data.user_failure_data.description
        assert "older than the project's code: scaled" in message
        assert "`snapshot: 1` in the Launchpad" in message
    assert run(built, "ranker", snapshot=1).success


def test_a_file_that_a_model_reads_makes_it_unsynced_and_then_the_submission(
    built, tmp_path, monkeypatch
):
    @ta.model
    def tuned(collection, out):
        Path("weights.bin").write_bytes(os.urandom(8))
        rows = ta.scan("examples", ["valid", "test"], collection, out)
        return rows.with_columns(prediction=int(Path("sign.txt").read_text()) * pl.col("config_id"))

    def after_reloading():
        built.define(**OPTIONS | {"models": [tuned]})
        return unsynced(built, ["tile_xla/tuned", "submission"])

    monkeypatch.chdir(tmp_path)
    Path("sign.txt").write_text("1")
    after_reloading()
    ops = {"submission": {"config": {"model": "tuned"}}}
    assert built.run("__ASSET_JOB", {}, ["submission"], ops=ops).success
    assert after_reloading() == []
    Path("sign.txt").write_text("-1")
    assert after_reloading() == ["tuned"]
    assert run(built, "tuned").success
    assert after_reloading() == ["submission"]

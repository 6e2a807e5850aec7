import csv
import json
import shutil
import sys

import dagster as dg
import numpy as np
import pytest

from tests import needs
from tests.building import refresh_all, run
from tests.invoking import invoke
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets._model.workbench import Workbench
from tile_assets._schema.collections import TILE
from tile_assets._store.output import Output


@pytest.fixture(scope="module")
def submitted(tmp_path_factory):
    needs.extra("lightgbm")
    folder = tmp_path_factory.mktemp("model")
    for collection in ("tile/xla", "layout/nlp/random"):
        shutil.copytree(needs.SAMPLE / collection, folder / "source" / collection)
    refresh_all(folder / "source", folder / "out")
    return folder, run("submit", "--to", folder / "submission.csv", "--out", folder / "out")


def test_the_submission_lists_ids_that_exist_and_says_what_it_lacks(submitted):
    folder, printed = submitted
    assert "It lacks layout_xla_default, layout_xla_random, layout_nlp_default" in printed
    header, *rows = csv.reader((folder / "submission.csv").read_text().splitlines())
    assert header == ["ID", "TopConfigs"]
    listed = {name: list(map(int, configs.split(";"))) for name, configs in rows}
    for path in (folder / "source").glob("**/test/*.npz"):
        *collection, _ = path.parent.relative_to(folder / "source").parts
        with np.load(path) as arrays:
            count = len(arrays["config_runtime"])
        configs = listed.pop(":".join([*collection, path.stem]))
        assert (
            len(set(configs))
            == len(configs)
            == (min(5, count) if collection[0] == "tile" else count)
        )
        assert set(configs) <= set(range(count))
    assert listed == {}


def test_the_model_clearly_beats_chance_on_the_sample_and_the_ui_shows_it(submitted):
    out = submitted[0] / "out"
    printed = run("train", "--out", out)
    assert "Making" not in printed
    assert "compiler's default" in printed
    with dg.DagsterInstance.from_config(str(out / "_state/dagster")) as instance:
        shown = {
            key: instance.get_latest_materialization_event(
                dg.AssetKey(key.split("/"))
            ).asset_materialization.metadata
            for key in ("tile_xla/scores", "tile_xla/ranker", "layout_nlp_random/scores")
        }
    ours, random, _ = (record.data for record in shown["tile_xla/scores"]["comparison"].records)
    assert ours["top_1_slowdown"] < random["top_1_slowdown"] / 10
    assert shown["layout_nlp_random/scores"]["kendall_tau"].value > 0.7
    assert (
        shown["tile_xla/ranker"]["feature_importances"].records[0].data["feature"]
        == "output_bounds_product"
    )

    scored = json.loads(
        invoke("score", Workbench(Output(out), TILE).predictions("valid"), "--out", out, "--json")
    )
    assert (
        scored["collections"]["tile_xla"]["overall"]["top_1_slowdown"]
        == shown["tile_xla/scores"]["top_1_slowdown"].value
    )


def test_the_ranker_depends_on_train_and_the_seed_and_not_on_valid_or_test(source, tmp_path):
    needs.extra("lightgbm")

    def ranker(name, **settings):
        refresh_all(source, tmp_path / name, **settings)
        return Workbench(Output(tmp_path / name), TILE).ranker().read_text()

    tile_source(source, 8)
    alone = ranker("alone")
    tile_source(source, 8, 3, 3)
    assert ranker("with others") == alone != ranker("with others", seed=1)
    save(tile_path(source, "train_000"), tile_arrays(99))
    assert ranker("alone") != alone


def test_a_train_split_with_nothing_to_learn_ties_every_config_or_is_left_out(source, out):
    needs.extra("lightgbm")
    save(tile_path(source, "same"), tile_arrays(config_feat=np.zeros((12, 24))))
    refresh_all(tile_source(source, 0, 1), out)
    scores = Workbench(Output(out), TILE).scores()
    assert scores["LightGBM"] == scores["random"]
    save(tile_path(source, "same"), tile_arrays(labelled=False))
    refresh_all(source, out)
    assert "no labels in train" in invoke("train", "--out", out, code=1)


def test_without_the_extra_the_error_says_what_to_install(sample_out, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    assert "pip install '.[model]'" in invoke("train", "--out", sample_out, code=1)

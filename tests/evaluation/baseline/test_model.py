import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tile_assets as ta
from tests import needs
from tests.building import build, command, status
from tests.invoking import invoke
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets._src.evaluation.baseline.stored_baseline import StoredBaseline
from tile_assets._src.read.output import open_snapshot

pytestmark = pytest.mark.slow


def baseline(out):
    return StoredBaseline(open_snapshot(out, None), "tile_xla")


@pytest.fixture(scope="module")
def submitted(tmp_path_factory):
    needs.extra("lightgbm")
    folder = tmp_path_factory.mktemp("model")
    for collection in ("tile/xla", "layout/nlp/random"):
        shutil.copytree(needs.SAMPLE / collection, folder / "source" / collection)
    build(folder / "source", folder / "out")
    return folder, invoke("submit", "--to", folder / "submission.csv", "--out", folder / "out")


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


def test_the_model_clearly_beats_chance_on_the_sample(submitted):
    out = submitted[0] / "out"
    printed = invoke("train", "--out", out)
    assert "Making" not in printed
    assert "compiler's default" in printed
    scores = baseline(out).scores()
    slowdown = scores.overall["top_1_slowdown"]
    assert slowdown < baseline(out).simple_scores()["random"].overall["top_1_slowdown"] / 10
    layout = StoredBaseline(open_snapshot(out, None), "layout_nlp_random").scores()
    assert layout.overall["kendall_tau"] > 0.7
    best_feature = baseline(out).model().importances()["feature"][0]
    assert best_feature in ("output_bounds_product", "cost_tile_bytes")

    scored = json.loads(invoke("score", baseline(out).predictions("valid"), "--out", out, "--json"))
    assert scored["collections"]["tile_xla"]["overall"]["top_1_slowdown"] == slowdown


def test_the_ranker_depends_on_train_and_the_seed_and_not_on_valid_or_test(source, tmp_path):
    needs.extra("lightgbm")

    def ranker(name, **settings):
        build(source, tmp_path / name, **settings)
        return baseline(tmp_path / name).ranker().read_text()

    tile_source(source, 8)
    alone = ranker("alone")
    tile_source(source, 8, 3, 3)
    assert ranker("with others") == alone != ranker("with others", seed=1)
    save(tile_path(source, "train_000"), tile_arrays(99))
    assert ranker("alone") != alone


def test_train_takes_parameters_and_submit_keeps_the_model_that_they_gave(source, out, tmp_path):
    needs.extra("lightgbm")
    build(tile_source(source, 8, 1, 1), out)
    flags = ("--param", "max_leaves=3", "--param", "boosting=gbdt", "--rounds", 4)
    invoke("train", "--out", out, *flags)
    assert "ranker.txt" not in invoke("submit", "--out", out, "--to", tmp_path / "s.csv")
    mine = ta.baseline.train(out=out, params={"num_leaves": 3}, rounds=4)
    assert ta.baseline.predict(out=out).equals(mine.predict())
    assert "no parameter leafs" in invoke("train", "--out", out, "--param", "leafs=3", code=1)
    assert "not NAME=VALUE" in invoke("train", "--out", out, "--param", "leafs", code=2)
    assert baseline(out).model().booster.num_trees() == 4
    invoke("train", "--out", out)
    assert baseline(out).model().booster.num_trees() > 4


def test_a_train_split_with_nothing_to_learn_ties_every_config_or_is_left_out(source, out):
    needs.extra("lightgbm")
    save(tile_path(source, "same"), tile_arrays(config_feat=np.zeros((12, 24))))
    build(tile_source(source, 0, 1), out)
    assert baseline(out).scores().overall == baseline(out).simple_scores()["random"].overall
    save(tile_path(source, "same"), tile_arrays(labelled=False))
    build(source, out)
    assert "no labels in train" in invoke("train", "--out", out, code=1)


def test_without_the_extra_the_error_says_what_to_install(sample_out, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    assert "pip install '.[model]'" in invoke("train", "--out", sample_out, code=1)


def test_a_model_notes_its_snapshot_and_status_says_when_it_is_behind(source, out):
    needs.extra("lightgbm")
    build(tile_source(source, 3, 1), out)
    baseline(out).scores()
    assert [(each["snapshot"], each["behind"]) for each in status(out)["models"]] == [(1, [])] * 2
    save(tile_path(source, "valid_000", "valid"), tile_arrays(5))
    build(source, out)
    predictions, ranker = status(out)["models"]
    assert ("valid/config" in predictions["behind"], ranker["behind"]) == (True, [])
    assert "Run `tile-assets train`" in repr(status(out))
    assert "Making" not in invoke("train", "--out", out, "--snapshot", 1)
    assert "Making tile_xla/ranker.txt" not in invoke("train", "--out", out)
    assert "Nothing is stale" in repr(status(out))


def test_submitting_needs_no_write_access(source, out, tmp_path):
    needs.extra("lightgbm")
    build(tile_source(source, 3, 1, 1), out)
    before = sorted(out.rglob("*"))
    subprocess.run(["chmod", "-R", "a-w", out], check=True)
    # Root ignores modes until it gives up that power.
    unprivileged = (
        [needs.program("setpriv"), "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    )
    for arguments in (
        ("submit", "--to", tmp_path / "best.csv"),
        ("export", "--to", tmp_path),
        ("status",),
    ):
        subprocess.run([*unprivileged, *command(*arguments, "--out", out)], check=True)
    assert len((tmp_path / "best.csv").read_text().splitlines()) == 2
    assert sorted(out.rglob("*")) == before
    subprocess.run(["chmod", "-R", "u+w", out], check=True)


def test_commands_keep_to_the_collections_that_the_project_names(submitted, tmp_path, monkeypatch):
    out = str(submitted[0] / "out")
    code = f"import tile_assets\nproject = tile_assets.Project(out={out!r}, collections='tile_xla')"
    (tmp_path / "tile_only.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    flags = ("--project", "tile_only:project")
    assert "layout" not in invoke("train", *flags)
    invoke("submit", *flags, "--to", tmp_path / "best.csv")
    assert "layout" not in (tmp_path / "best.csv").read_text()
    invoke("export", *flags, "--split", "valid", "--to", tmp_path / "records")
    assert [path.name for path in (tmp_path / "records").glob("[!._]*")] == ["tile_xla"]

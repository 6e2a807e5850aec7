"""`score` and `write_submission` on frames, and the paper's lists of configs."""

import json
import re
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from scipy.stats import kendalltau

import tile_assets as ta
from tests import needs
from tests.building import build
from tests.invoking import invoke
from tests.needs import SAMPLE, real_files
from tests.npz_files import save, tile_arrays, tile_path

pytestmark = pytest.mark.slow

LAYOUT = "layout_xla_random"


def guesses(out, split="valid", collection="tile_xla"):
    rows = ta.scan("config", split, collection, out).select("file_id", "config_id").collect()
    return rows.with_columns(prediction=np.random.default_rng(0).random(len(rows)))


def npz(collection, split, name, root=SAMPLE):
    return dict(np.load(root.joinpath(*collection.split("_"), split, f"{name}.npz")))


def test_scores_by_graph_by_program_and_overall_agree_with_the_files(sample_out):
    rows, expected = guesses(sample_out), {}
    for (name,), own in rows.group_by("file_id"):
        file = npz("tile_xla", "valid", name)
        labels = file["config_runtime"] / file["config_runtime_normalizers"]
        expected[name] = labels[own["prediction"].arg_min()] / labels.min() - 1
    scores = ta.score(rows.sample(fraction=1, shuffle=True, seed=0), out=sample_out)
    assert dict(scores.by_graph["file_id", "top_1_slowdown"].rows()) == pytest.approx(expected)
    assert scores.overall["top_1_slowdown"] == pytest.approx(np.mean([*expected.values()]))
    for program, value in scores.by_program["program", "top_1_slowdown"].rows():
        own = [slowdown for name, slowdown in expected.items() if name.startswith(program)]
        assert value == pytest.approx(np.mean(own))
    assert f"{scores.overall['top_1_slowdown']:.1%}" in repr(scores).splitlines()[2]


def test_pandas_frames_lazy_frames_and_paths_score_alike(sample_out, tmp_path):
    needs.extra("pandas")
    rows = guesses(sample_out)
    rows.write_csv(tmp_path / "p.csv")
    frame = rows.to_pandas()
    indexed = frame.astype({"file_id": "category"}).set_index(["file_id", "config_id"])
    with pytest.raises(ta.TileAssetsError, match="plain text and numbers"):
        ta.score(frame.assign(prediction=object()), out=sample_out)
    with pytest.raises(ta.TileAssetsError, match="file_id, config_id, pred"):
        ta.score(frame.rename(columns={"prediction": "pred"}), out=sample_out)
    forms = frame.assign(note=object()), indexed, frame.set_index("file_id", drop=False)
    for form in (*forms, rows.lazy(), tmp_path / "p.csv"):
        assert ta.score(form, out=sample_out).overall == ta.score(rows, out=sample_out).overall


def test_files_are_scored_across_splits_and_other_predictions_passed_over(sample_out):
    rows = pl.concat([guesses(sample_out, split) for split in ("train", "valid")])
    files = [rows["file_id"][0], rows["file_id"][-1]]
    assert ta.score(rows, out=sample_out, files=files).by_graph["file_id"].to_list() == files
    with pytest.raises(ta.TileAssetsError, match=f"1 graph missing: {files[0]}"):
        ta.score(guesses(sample_out), out=sample_out, files=files)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.with_columns(prediction=-np.inf), "an infinite prediction"),
        (lambda rows: rows.with_columns(prediction=np.nan), "NaN or no prediction"),
        (lambda rows: rows.rename({"prediction": "y"}), "has the columns file_id, config_id, y"),
        (lambda rows: rows.head(0), "has no rows"),
        (lambda rows: rows.to_numpy(), "Pass a Polars or pandas frame"),
    ],
)
def test_a_wrong_frame_is_explained(sample_out, change, message):
    with pytest.raises(ta.TileAssetsError, match=message):
        ta.score(change(guesses(sample_out)), out=sample_out)


def test_files_pass_over_other_collections_and_a_list_is_for_one(sample_out):
    names = LAYOUT, "layout_nlp_random", "tile_xla"
    rows = pl.concat(
        guesses(sample_out, "valid", n).with_columns(collection=pl.lit(n)) for n in names
    )
    assert ta.score(rows, out=sample_out, files=rows["file_id"][-1]).overall["graphs"] == 1
    with pytest.raises(ta.TileAssetsError, match="is for one collection"):
        ta.score(rows, out=sample_out, configs={rows["file_id"][0]: [0, 1]})


def by_the_paper(runtimes, predictions):
    ranked = runtimes[np.argsort(predictions)]
    slowdowns = {f"top_{k}_slowdown": ranked[:k].min() / ranked.min() - 1 for k in (1, 10, 100)}
    return {"graphs": 1, "kendall_tau": kendalltau(runtimes, predictions).statistic, **slowdowns}


def test_only_listed_configs_are_scored_and_need_predicting_and_repeats_count(sample_out):
    rows = guesses(sample_out, "valid", LAYOUT)
    name, ids = rows["file_id"][0], np.random.default_rng(1).integers(30, size=150)
    expected = by_the_paper(
        npz(LAYOUT, "valid", name)["config_runtime"][ids], rows["prediction"].to_numpy()[ids]
    )
    scores = ta.score(rows.head(30), "valid", LAYOUT, sample_out, configs={name: ids, "gone": [0]})
    assert scores.overall == pytest.approx(expected)
    assert "listed but not in these tables: 1 graph" in repr(scores)
    assert f"no list of configs: {rows['file_id'][-1]}" in repr(scores)
    with pytest.raises(ta.TileAssetsError, match="ranked only in part"):
        ta.score(rows.head(10), "valid", LAYOUT, sample_out, configs={name: ids})


def test_the_official_list_scores_a_real_program_as_scipy_does(real_out, tmp_path):
    collection, name = "layout_xla_default", "unet_3d.4x4.bf16"
    (rows := guesses(real_out, "valid", collection)).write_parquet(tmp_path / "p.parquet")
    listed = real_files() / "eval_indices/xla_default.json"
    ids = json.loads(listed.read_text())[name]
    runtimes = npz(collection, "valid", name, real_files() / "npz")["config_runtime"]
    printed = invoke(
        "score", tmp_path / "p.parquet", "--out", real_out, "--configs", listed, "--json"
    )
    assert json.loads(printed)["collections"][collection]["overall"] == pytest.approx(
        by_the_paper(runtimes[ids], rows["prediction"].to_numpy()[ids])
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"NAME": [1, 2', "cannot be read as JSON"),
        ('{"NAME": [1], "NAME": [2]}', "is there twice"),
        ("[1, 2]", "Give the config ids of each graph"),
        ('{"NAME": [0.5]}', "Give the config ids of each graph"),
        ('{"NAME": [1000]}', "has config 1000"),
        ('{"other": [1]}', "Choose the collection and split"),
    ],
)
def test_a_wrong_list_is_explained(sample_out, tmp_path, text, message):
    rows = guesses(sample_out, "valid", LAYOUT)
    (tmp_path / "list.json").write_text(text.replace("NAME", rows["file_id"][0]), "utf-8-sig")
    with pytest.raises(ta.TileAssetsError, match=message):
        ta.score(rows, "valid", LAYOUT, sample_out, configs=tmp_path / "list.json")


def test_any_models_predictions_become_a_submission_with_the_best_first(sample_out, tmp_path):
    tile = guesses(sample_out, "test")
    layout = guesses(sample_out, "test", LAYOUT).with_columns(collection=pl.lit(LAYOUT))
    written = ta.write_submission([layout, tile], tmp_path / "a.csv", out=sample_out)
    assert written.graphs == {"tile_xla": 12, LAYOUT: 2}
    assert dict(pl.read_csv(written.path).rows()) == {
        prefix + name: ";".join(map(str, own["config_id"][:most]))
        for prefix, rows, most in (("tile:xla:", tile, 5), ("layout:xla:random:", layout, None))
        for (name,), own in rows.sort("prediction").group_by("file_id")
    }
    tile.write_csv(tmp_path / "tile.csv")
    layout.write_parquet(tmp_path / "layout.parquet")
    files = tmp_path / "tile.csv", tmp_path / "layout.parquet"
    printed = invoke(
        "submit", "--predictions", *files, "--to", tmp_path / "b.csv", "--out", sample_out
    )
    assert "It lacks layout_xla_default" in printed
    assert (tmp_path / "b.csv").read_bytes() == written.path.read_bytes()


def test_a_submission_from_some_configs_says_so(sample_out, tmp_path):
    for count, is_noted in ((9, True), (10**6, False)):
        rows = guesses(sample_out, "test").filter(pl.col("config_id") < count)
        written = ta.write_submission(rows, tmp_path / "s.csv", out=sample_out)
        assert ("predictions for only some configs" in repr(written)) == is_noted


def test_predictions_that_do_not_cover_test_leave_the_last_submission_alone(sample_out, tmp_path):
    (path := tmp_path / "s.csv").write_text("mine")
    rows = guesses(sample_out, "test")
    for wrong, message in [
        (guesses(sample_out), "12 graphs not in test"),
        (rows.filter(pl.col("file_id") != rows["file_id"][0]), "1 graph missing"),
        ([rows, rows], "repeated config ids"),
        (path, "holds the predictions"),
    ]:
        with pytest.raises(ta.TileAssetsError, match=message):
            ta.write_submission(wrong, path, out=sample_out)
    assert path.read_text() == "mine"


def test_the_loop_imports_no_dagster(sample_out, tmp_path):
    needs.extra("lightgbm")
    script = """
import sys, tile_assets as ta
fold = ta.folds(2)[0]
model = ta.baseline.train(files=fold.train, rounds=2)
ta.score(model.predict(files=fold.valid), files=fold.valid)
ta.write_submission(model.predict("test"), sys.argv[1])
list(ta.GraphBatches(files=fold.valid))
assert "dagster" not in sys.modules
"""
    subprocess.run(
        ["env", f"TILE_ASSETS_OUT={sample_out}", sys.executable, "-c", script, tmp_path / "s.csv"],
        check=True,
    )


def test_graphs_with_implausible_runtimes_are_named_and_also_left_out(source, out, tmp_path):
    runtimes = {"sound": [1100, 1000, 1200], "other": [1300, 1000, 1200], "broken": [1000, 1, 1200]}
    for name, values in runtimes.items():
        measured = {"config_runtime": np.array(values), "config_runtime_normalizers": np.full(3, 9)}
        save(tile_path(source, name, "valid"), tile_arrays(configs=3, **measured))
    build(source, out)
    rows = guesses(out).with_columns(prediction="config_id")
    scores = ta.score(rows, out=out)
    assert scores.implausible == {"tile_xla": ["broken"]}
    assert scores.overall["top_1_slowdown"] == pytest.approx((0.1 + 0.3 + 999) / 3)
    assert scores.without_implausible["top_1_slowdown"] == pytest.approx(0.2)
    assert re.search(
        r"without implausible +2 +20.0%.*1 graph are impl.*: broken", repr(scores), re.S
    )
    rows.write_csv(tmp_path / "rows.csv")
    printed = json.loads(invoke("score", tmp_path / "rows.csv", "--out", out, "--json"))
    assert printed["collections"]["tile_xla"]["implausible_graphs"] == ["broken"]

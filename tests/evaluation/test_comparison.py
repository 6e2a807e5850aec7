"""Intervals against SciPy and by simulation, and the comparison's page."""

import json

import numpy as np
import polars as pl
import pytest
from scipy import stats

import tile_assets as ta
from tests import needs
from tests.building import build
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import TileAssetsError
from tile_assets._src.evaluation.intervals import intervals

PROGRAMS, HOSTILE = 12, "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Programs of one to three kernels, and three models that are ever closer to the truth."""
    source = tmp_path_factory.mktemp("compared")
    for program in range(PROGRAMS):
        for kernel in range(1 + program % 3):
            arrays = tile_arrays([program, kernel], configs=30)
            save(tile_path(source, f"net{program}_{kernel}", "valid"), arrays)
    for program in range(3):
        save(layout_path(source, f"whole{program}", "valid"), layout_arrays(program))
    build(source, out := source / "out")
    rows, random = ta.scan("examples", "valid", out=out).collect(), np.random.default_rng(0)
    models = {
        name: rows.select(
            "file_id", "config_id", prediction=rows["label"] + random.normal(0, s, 720)
        )
        for name, s in (("old", 5), ("same", 5), ("new", 0.1))
    }
    return out, models


def test_intervals_equal_scipys_bootstrap_over_programs(tables):
    out, models = tables
    comparison = ta.compare(models, out=out)
    by_program = {
        name: ta.score(each, out=out)
        .by_graph.group_by("program", maintain_order=True)
        .agg(total=pl.col("top_1_slowdown").sum(), graphs=pl.len())
        for name, each in models.items()
    }
    widening = np.sqrt(PROGRAMS / (PROGRAMS - 1)) * stats.t.ppf(0.975, PROGRAMS - 1)
    for name, score, low, high, difference, *ends in comparison.table.rows():
        totals, graphs = by_program[name]["total"], by_program[name]["graphs"].to_numpy()
        differences = totals - by_program["old"]["total"]
        for sums, mean, ours in ((totals, score, (low, high)), (differences, difference, ends)):
            assert mean == pytest.approx(sums.sum() / graphs.sum())
            if not any(sums):
                continue
            theirs = stats.bootstrap(
                (sums.to_numpy(), graphs),
                lambda sums, graphs, axis: sums.sum(axis) / graphs.sum(axis),
                paired=True,
                method="percentile",
                confidence_level=1 - 2 * stats.norm.cdf(-widening),
                n_resamples=50_000,
                rng=0,
            ).confidence_interval
            assert tuple(ours) == pytest.approx(theirs, abs=0.03 * (theirs.high - theirs.low))
    assert [line.rsplit("  ")[-1] for line in repr(comparison).splitlines()[4:7]] == [
        "reference",
        "no clear difference",
        "better",
    ]
    assert ta.compare(models, out=out).table.equals(comparison.table)


@pytest.mark.parametrize("programs", [2, 3, 5, 7, 30])
def test_95_percent_of_intervals_cover_the_true_mean(programs):
    """A program's graphs are alike, so resampling graphs would cover it far less often."""
    random, trials = np.random.default_rng(1), 400
    owner = np.repeat(np.arange(programs), 5)
    values = random.normal(size=(programs, trials))[owner] + random.normal(
        0, 0.3, (len(owner), trials)
    )
    low, high = intervals(values, owner)
    assert 0.92 <= np.mean((low <= 0) & (high >= 0)) <= 0.98


@pytest.mark.parametrize("programs", range(2, 7))
def test_very_few_programs_get_students_interval(programs):
    values = np.random.default_rng(programs).normal(size=programs)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert intervals(values[:, None], np.arange(programs))[:, 0] == pytest.approx(expected, 1e-3)


def test_few_programs_are_said_to_be_too_few(tables):
    out, _ = tables
    rows = ta.scan("examples", "valid", "layout_xla_random", out).collect()
    models = {"old": rows.with_columns(prediction=0), "new": rows.with_columns(prediction="label")}
    comparison = ta.compare(models, out=out)
    assert comparison.table["score"].to_list() == pytest.approx([0, 1])
    assert "3 programs are too few" in repr(comparison)
    alone = ta.compare(models, out=out, files=["whole0"], metric="top_1_slowdown")
    assert alone.table["low"].to_list() == [None, None]
    assert "One program is too few" in repr(alone)


@pytest.mark.parametrize(
    ("metric", "end", "limit"), [("top_1_slowdown", "low", 0), ("kendall_tau", "high", 1)]
)
def test_an_interval_has_no_impossible_value(tables, metric, end, limit):
    out, _ = tables
    rows = ta.scan("examples", "valid", "layout_xla_random", out).collect()
    sign = pl.when(file_id="whole0").then(-1).otherwise(1)  # Perfect on two programs of three.
    model = rows.with_columns(prediction=sign * pl.col("label"))
    (row,) = ta.compare({"model": model}, out=out, metric=metric).table.to_dicts()
    assert row["low"] < row["score"] < row["high"]
    assert row[end] == limit


def test_bad_input_names_the_model(tables):
    out, models = tables
    for given, options, message in [
        ([models["old"]], {}, "Pass a dict"),
        (
            {"old": models["old"], "cut": models["new"][30:]},
            {},
            "(?s)cut cannot be scored.*missing",
        ),
        (models, {"metric": "kendall_tau"}, "There is no metric 'kendall_tau'"),
    ]:
        with pytest.raises(TileAssetsError, match=message):
            ta.compare(given, out=out, **options)


def test_the_command_gives_the_same_figures(tables, tmp_path):
    out, models = tables
    models["old"].write_csv(old := tmp_path / "old.csv")
    models["new"].write_parquet(new := tmp_path / "new.parquet")
    printed = json.loads(invoke("compare", old, new, "--out", out, "--json"))
    assert printed["models"] == ta.compare({"old": old, "new": new}, out=out).table.to_dicts()
    assert "holds predictions" in invoke("compare", old, new, "--out", out, "--to", new, code=2)


def test_the_commands_score_several_splits_together(source, out, tmp_path):
    build(tile_source(source, 2, 1, 1), out)
    rows = ta.scan("examples", ["train", "valid"], out=out)
    rows.select("file_id", "config_id", prediction="label").sink_csv(path := tmp_path / "all.csv")
    flags = "--out", out, "--split", "train", "--split", "valid"
    assert "3 graphs" in invoke("compare", path, *flags)
    scored = json.loads(invoke("score", path, *flags, "--json"))
    assert scored["split"] == "train,valid"
    assert scored["collections"]["tile_xla"]["overall"]["graphs"] == 3
    assert "has 1 graph without labels" in invoke("score", path, *flags, "--split", "test")


def test_the_command_compares_a_file_with_the_baseline_by_name(source, out, tmp_path, monkeypatch):
    needs.extra("lightgbm")
    build(tile_source(source, 2, 2), out)
    rows = ta.scan("examples", "valid", out=out).select("file_id", "config_id", prediction="label")
    rows.sink_csv(path := tmp_path / "oracle.csv")
    flags = "--model", "baseline", "--out", out
    invoke("train", "--rounds", "2", "--out", out)
    baseline, oracle = json.loads(invoke("compare", path, *flags, "--json"))["models"]
    expected = ta.score(ta.baseline.train(out=out, rounds=2).predict("valid"), out=out)
    assert (baseline["name"], oracle["name"], oracle["score"]) == ("baseline", "oracle", 0)
    assert baseline["score"] == pytest.approx(expected.by_graph["top_1_slowdown"].mean())
    assert "valid alone" in invoke("compare", *flags, "--split", "train", code=2)
    monkeypatch.chdir(tmp_path)
    assert "both a model and a file" in invoke("compare", path.rename("baseline"), *flags, code=2)


@pytest.mark.slow
def test_the_page_fits_a_phone_and_names_stay_text(tables, tmp_path):
    from tests.browser import open_page

    out, models = tables
    ta.compare({"old" * 20: models["old"], HOSTILE: models["new"]}, out=out).save(
        tmp_path / "c.html"
    )
    with open_page(viewport={"width": 360, "height": 700}) as page:
        page.goto((tmp_path / "c.html").as_uri())
        assert HOSTILE in page.inner_text("body")
        assert page.locator("img, script").count() == 0
        assert page.locator(".scatter circle").count() == 24
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_results_are_html_tables_in_a_notebook(tables):
    needs.extra("lightgbm")
    out, models = tables
    project = ta.Project(out=out)
    model = ta.baseline.train(out=out, files=["net0_0", "net1_0"], rounds=2)
    comparison = ta.compare({HOSTILE: models["old"]}, out=out)
    scores = ta.score(models["old"], out=out)
    for result in (comparison, scores, project.status(), project.build(), model):
        assert "<table>" in result._repr_html_()
    assert "&lt;img src=x" in comparison._repr_html_()


def frame(*predictions, file_id="a"):
    return pl.DataFrame(
        {"file_id": file_id, "config_id": range(len(predictions)), "prediction": predictions}
    )


def test_an_ensemble_averages_ranks_within_each_graph(tables):
    first = pl.concat([frame(0.1, 0.3, 0.2), frame(9.0, 8.0, file_id="b")])
    second = pl.concat([frame(500.0, 500.0, 1.0), frame(1.0, 2.0, file_id="b")]).reverse()
    assert ta.ensemble([first, second])["prediction"].to_list() == [1.75, 2.75, 1.5, 1.5, 1.5]
    assert ta.ensemble([first, second], [3, 1])["prediction"][3:].to_list() == [1.75, 1.25]
    out, models = tables
    blend = ta.ensemble([models["new"], models["old"]], [1, 0])
    assert ta.score(blend, out=out).overall == ta.score(models["new"], out=out).overall
    for given, weights, message in [
        ([first, second[1:]], None, r"predictions\[1\] lacks config 1 of b"),
        ([first, second], [1, -1], "Pass a number of at least 0"),
    ]:
        with pytest.raises(TileAssetsError, match=message):
            ta.ensemble(given, weights)


def test_an_ensemble_takes_tile_submissions_and_keeps_collections_apart(tmp_path, out):
    for name, best in (("a", "3;1"), ("b", "1;7")):
        (tmp_path / name).write_text(f"ID,TopConfigs\ntile:xla:net,{best}\n")
    blend = ta.ensemble([tmp_path / "a", tmp_path / "b"], out=out)
    assert blend["config_id", "prediction"].rows() == [(1, 1.5), (3, 2), (7, 2.5)]
    named = [frame(1.0, 2.0).with_columns(collection=pl.lit(f"layout_{c}_random")) for c in "ab"]
    with pytest.raises(TileAssetsError, match="a is in several collections"):
        ta.ensemble([*named, frame(1.0, 2.0)])


def test_a_baseline_of_chosen_columns_is_saved_and_loaded(tables, tmp_path):
    needs.extra("lightgbm")
    out, columns = tables[0], ["output_bounds_0", "node_count"]
    model = ta.baseline.train(out=out, files=["net1_0", "net1_1"], columns=columns, rounds=3)
    model.save(tmp_path / "model.txt")
    assert model.booster.feature_name() == columns
    assert ta.baseline.load(tmp_path / "model.txt", out).predict().equals(model.predict())
    with pytest.raises(TileAssetsError, match="columns has label, which is not a feature"):
        ta.baseline.train(out=out, files=["net1_0"], columns=["label"])


def test_folds_take_a_grouping_and_keep_identical_graphs_together(source, out):
    for group in "abcd":
        for number in range(3):
            save(tile_path(source, f"{group}{number}_0"), tile_arrays([ord(group), number]))
    save(tile_path(source, "b9_0"), tile_arrays([ord("a"), 0]))  # The graph of a0_0.
    build(source, out)
    folds = ta.folds(3, out=out, groups=lambda file_id: file_id[0])
    for fold in folds:
        assert {name[0] for name in fold.train}.isdisjoint(name[0] for name in fold.valid)
        for one, twin in (("a0_0", "b9_0"), ("b9_0", "a0_0")):
            assert not (one in fold.valid and twin in fold.train)
    assert sum(len(fold.valid) for fold in folds) == 13
    with pytest.raises(TileAssetsError, match="groups gives no group for a0_0"):
        ta.folds(3, out=out, groups={})

"""A curation, against the npz files themselves."""

import json

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kendalltau

import tile_assets as ta
from tests import needs
from tests.building import build, status
from tests.invoking import invoke
from tests.loaders.graphs.comparing import LAYOUT, drawn, npz_files
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import GraphBatches, TileAssetsError, tfrecord
from tile_assets.features import choice_costs, drop_implausible

COLLECTIONS = ["tile_xla", LAYOUT]
SLOWEST_DROPPED = {"runtime": 2500}


@ta.curation
def slow_only(config):
    """Drops the fast configs, and so each file's best one."""
    return config.reverse().select(
        "file_id",
        "config_id",
        keep=pl.col("config_runtime") > SLOWEST_DROPPED["runtime"],
        weight=pl.col("config_id") + 1,
        always=pl.col("config_id") % 25 == 0,
    )


@ta.feature(per="config")
def position(config):
    return config.select("file_id", "config_id", position=pl.col("config_id") * 1.0)


def kept(file):
    return np.flatnonzero(file["config_runtime"] > 2500)


def always(file):
    return {config for config in kept(file).tolist() if config % 25 == 0}


def labels(file):
    runtimes = file["config_runtime"]
    return runtimes / file.get("config_runtime_normalizers", runtimes[kept(file)].min())


@pytest.fixture(scope="module")
def curated(tmp_path_factory):
    source = tmp_path_factory.mktemp("curated")
    for seed, split in enumerate(("train", "train", "train", "valid", "valid", "test")):
        save(tile_path(source, f"p{seed}_0", split), tile_arrays(seed, configs=100))
        save(layout_path(source, f"p{seed}", split), layout_arrays(seed, 100))
    options = {"features": [position, choice_costs], "curation": slow_only, "max_configs": 10}
    build(source, source / "out", **options)
    return source, source / "out", options


@pytest.mark.parametrize("collection", COLLECTIONS)
def test_training_and_examples_have_only_kept_configs(curated, collection):
    source, out, _ = curated
    training, examples = (
        ta.scan(table, "train", collection, out).collect() for table in ("training", "examples")
    )
    for name, file in npz_files(source, collection).items():
        rows, sample = examples.filter(file_id=name), training.filter(file_id=name)
        assert_array_equal(rows["config_id"], kept(file))
        assert_array_equal(rows["label"], labels(file)[kept(file)])
        assert_array_equal(rows["weight"], kept(file) + 1)
        assert len(sample) == 10
        assert always(file) <= set(sample["config_id"]) <= set(kept(file))
    stats = ta.scan("column_stats", "train", collection, out).filter(column="position").collect()
    assert stats["mean"][0] == pytest.approx(training["position"].mean())
    assert len(ta.scan("config", "train", collection, out).collect()) == 300
    assert len(ta.scan("examples", "test", collection, out).collect()) == 100


def test_the_weight_reaches_batches_and_is_no_feature(curated):
    _, out, _ = curated
    names = ta.feature_names(out=out)
    assert "weight" not in names
    assert ta.feature_names("slow_only", out=out) == []
    (batch,) = ta.Batches.from_table(out=out, scale="minmax", shuffle=False)
    assert batch["x"].shape == (30, len(names))
    assert_array_equal(batch["weight"], ta.scan("training", "train", out=out).collect()["weight"])


@pytest.mark.parametrize("collection", COLLECTIONS)
@pytest.mark.parametrize(
    "options",
    [{}, {"sampler": "thirds"}, {"dedupe": True}, {"sampler": lambda labels, k, _: [0]}],
)
def test_graph_batches_draw_from_kept_configs_and_always_have_some(curated, collection, options):
    source, out, _ = curated
    files = npz_files(source, collection)
    batches = GraphBatches("train", collection, out, configs=6, **options)
    for batch in (batch for _ in range(10) for batch in batches):
        for at, name in enumerate(batch["file_id"]):
            file, mask = files[name], batch["config_mask"][at]
            ids = batch["config_id"][at, mask]
            assert always(file) <= set(ids) <= set(kept(file))
            assert len(set(ids)) == len(ids)
            assert_array_equal(batch["label"][at, mask], labels(file)[ids])
            assert_array_equal(batch["weight"][at], batch["config_id"][at] + 1)
            order = np.unique(labels(file)[kept(file)])
            assert_array_equal(batch["label_rank"][at, mask], order.searchsorted(labels(file)[ids]))


def test_a_scaling_of_graphs_is_fitted_on_kept_configs(curated):
    source, out, _ = curated
    batches = GraphBatches("train", LAYOUT, out, every_config=True, configs=99, scale="standard")
    expected = {name: kept(file).tolist() for name, file in npz_files(source, LAYOUT).items()}
    assert drawn(batches) == expected
    (batch,) = batches
    has_config = np.repeat(batch["config_mask"], batch["n_config_node"], axis=0)
    layouts = np.ma.masked_equal(batch["node_config_feat"][has_config], -1)
    extras = batch["config_extra"][batch["config_mask"]], batch["choice_extra"][has_config]
    for values in (layouts, *extras):
        assert_allclose(values.mean(axis=0), 0, atol=1e-4)
    with pytest.raises(TileAssetsError, match="into every sample, and configs is 1"):
        GraphBatches("train", LAYOUT, out, configs=1)


def test_scores_are_of_kept_configs_and_say_so(curated, tmp_path):
    source, out, _ = curated
    files = npz_files(source, LAYOUT, "valid")
    every = ta.scan("config", "valid", LAYOUT, out).select("file_id", "config_id")
    every = every.with_columns(prediction=pl.col("config_id") % 7).collect()
    only_kept = every.join(ta.scan("examples", "valid", LAYOUT, out).collect(), every.columns[:2])
    expected = [kendalltau(kept(f) % 7, f["config_runtime"][kept(f)])[0] for f in files.values()]
    dropped = sum(100 - len(kept(file)) for file in files.values())
    for predictions in (every, only_kept):
        scores = ta.score(predictions, out=out)
        assert scores.by_graph["kendall_tau"].to_list() == pytest.approx(expected)
        assert scores.curated == {LAYOUT: dropped}
        assert "not comparable with published figures" in repr(scores)
    with pytest.raises(TileAssetsError, match="ranked only in part"):
        ta.score(only_kept[1:], out=out)


def test_status_and_the_report_count_the_dropped_configs(curated, tmp_path):
    source, out, options = curated
    dropped = sum(100 - len(kept(file)) for file in npz_files(source, "tile_xla").values())
    found = status(out, **options)
    splits = found["collections"]["tile_xla"]["curation"]["splits"]
    assert (splits["train"], splits["test"]["dropped"]) == ({"configs": 300, "dropped": dropped}, 0)
    assert found["current"]
    invoke("report", "--out", out, "--to", tmp_path / "page.html")
    for text in (repr(found), (tmp_path / "page.html").read_text()):
        assert f"slow_only, which drops {dropped} of 300 configs in train" in text


@pytest.mark.parametrize("records", ["rows", "graphs"])
def test_the_export_has_kept_configs_with_their_weights(curated, tmp_path, records):
    source, out, _ = curated
    invoke("export", "--out", out, "--to", tmp_path, "--records", records, "--collection", LAYOUT)
    files, count = npz_files(source, LAYOUT), 0
    for record in tfrecord.read(tmp_path / LAYOUT, split="train"):
        file, ids = files[record["file_id"]], record["config_id"]
        assert np.isin(ids, kept(file)).all()
        assert_array_equal(record["weight"], ids + 1)
        assert_array_equal(record["label"], labels(file)[ids])
        count += np.size(ids)
    assert count == 30
    assert "weight" not in tfrecord.describe(tmp_path / LAYOUT)["features"].names


def test_the_baseline_ignores_configs_of_weight_0(source, out):
    needs.extra("lightgbm")

    @ta.curation
    def first_half(config):
        return config.select("file_id", "config_id", weight=(pl.col("config_id") < 100) * 1)

    # The runtime rises with one value in the first half, and falls more steeply in the second.
    arrays = layout_arrays(configs=200)
    value = arrays["node_config_feat"][:, 0, 0]
    arrays["config_runtime"] = np.where(np.arange(200) < 100, 5000 + value, 5000 - 99 * value)

    @ta.feature(per="choice")
    def first_value(choice):
        value = pl.col("output_layout_0") * (pl.col("node_id") == 4)
        return choice.select("file_id", "node_id", "choice_id", value=value)

    save(layout_path(source, "net"), arrays)
    for curation, sign in ((None, -1), (first_half, 1)):
        build(source, out, features=[first_value], curation=curation)
        model = ta.baseline.train(LAYOUT, out, columns=["value"], params={"min_data_in_leaf": 5})
        assert sign * np.corrcoef(model.predict("train")["prediction"], value)[0, 1] > 0.7


def test_an_edit_rebuilds_it_and_its_versions_never_mix(source, out, monkeypatch):
    build(tile_source(source, 2, 1, 1), out, curation=slow_only)
    assert build(source, out, curation=slow_only).rebuilt == {}
    with pytest.raises(TileAssetsError, match="a curation that this build lacks: slow_only"):
        build(source, out)
    monkeypatch.setitem(SLOWEST_DROPPED, "runtime", 1500)
    rebuilt = build(source, out, curation=slow_only, splits="train").rebuilt
    assert set(rebuilt) == {f"tile_xla/{n}" for n in ("slow_only", "training", "column_stats")}
    rows = ta.scan("config", "valid", out=out).with_columns(prediction=0)
    for use in (lambda: ta.score(rows, out=out), lambda: GraphBatches("valid", out=out)):
        with pytest.raises(TileAssetsError, match="different versions of slow_only"):
            use()
    build(source, out, prune=True)
    assert len(ta.scan("training", "train", out=out).collect()) == 24


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"kept": True}, "any of keep, weight and always"),
        ({"keep": 1}, "returned keep as Int32"),
        ({"weight": -1.0}, "train_000.npz, returned config_id 0, weight -1.0"),
        ({"keep": pl.lit(None, pl.Boolean)}, "Return no null"),
    ],
)
def test_a_wrong_result_is_refused_by_name(source, out, columns, message):
    @ta.curation
    def faulty(config):
        return config.select("file_id", "config_id", **columns)

    with pytest.raises(TileAssetsError, match=f"The curation faulty .*{message}"):
        build(tile_source(source), out, curation=faulty)


def test_no_feature_can_take_it():
    @ta.feature(per="config")
    def leaking(slow_only):
        return slow_only

    for options, message in [
        ({"features": [leaking], "curation": slow_only}, "takes slow_only, which is made from lab"),
        ({"features": [slow_only]}, "is not a feature. Pass it as curation="),
        ({"curation": position}, "with @tile_assets.curation above it"),
    ]:
        with pytest.raises(TileAssetsError, match=message):
            ta.Project(**options)


def test_the_built_in_curation_drops_what_the_check_flags(source, out):
    runtimes = np.array([1, 2000, 3000, 2, 1000, 10**9])
    save(
        tile_path(tile_source(source, 1), "odd_0"), tile_arrays(configs=6, config_runtime=runtimes)
    )
    invoke("build", "--source", source, "--out", out, "--curation", "drop_implausible")
    assert build(source, out).rebuilt == build(source, out, curation=drop_implausible).rebuilt == {}
    rows = ta.scan("examples", "train", out=out).collect()
    assert rows.filter(file_id="odd_0")["config_id"].to_list() == [1, 2, 4]
    assert len(rows) == 12 + 3
    assert not ta.score(rows.with_columns(prediction=0), "train", out=out).implausible


def test_a_file_with_no_kept_config_is_not_scored(source, out):
    @ta.curation(kinds="tile")
    def one_file(config):
        return config.select("file_id", "config_id", keep=pl.col("file_id") == "train_000")

    build(tile_source(source), out, curation=one_file, dedupe=True)
    assert drawn(GraphBatches(out=out, scale="minmax"))["train_001"] == []
    rows = ta.scan("examples", "train", out=out).with_columns(prediction=0)
    scores = ta.score(rows, "train", out=out)
    assert (scores.by_graph["file_id"].to_list(), scores.curated) == (
        ["train_000"],
        {"tile_xla": 24},
    )
    assert "drops all of their configs: train_001, train_002" in repr(scores)
    with pytest.raises(TileAssetsError, match="drops every config that would be scored"):
        ta.score(rows, "train", out=out, configs={"train_001": [0]})


def test_a_feature_may_be_called_keep_and_not_weight(source, out):
    @ta.feature(per="config")
    def flags(config):
        return config.select("file_id", "config_id", keep=1)

    @ta.feature(per="config")
    def masses(config):
        return config.select("file_id", "config_id", weight=1)

    build(tile_source(source), out, features=[flags, masses])
    with pytest.raises(TileAssetsError, match=r"masses .* has a column called weight"):
        build(source, out, features=[flags, masses], curation=slow_only)
    build(source, out, features=[flags], curation=slow_only, prune=True, force=True)
    assert "keep" in ta.feature_names(out=out)


def test_noise_is_estimated_from_identical_configs(source, out):
    random = np.random.default_rng(0)
    layouts = np.repeat(layout_arrays(configs=500)["node_config_feat"], 4, axis=0)
    noise = np.exp(random.normal(0, 0.01, 2000))
    for name, effect in (("flat", 1), ("varied", np.repeat(random.uniform(1, 3, 500), 4))):
        runtimes = (1e7 * noise * effect).astype(np.int64)
        arrays = layout_arrays(node_config_feat=layouts, config_runtime=runtimes)
        save(layout_path(source, name), arrays)
    save(layout_path(source, "distinct"), layout_arrays())
    build(source, out)
    rows = ta.scan("config", "train", LAYOUT, out).with_columns(prediction=0)
    scores = ta.score(rows, "train", out=out)
    found = dict(scores.by_graph["file_id", "noise"].rows())
    # Three quarters of the differences of two normal values are within 1.15 * sqrt(2) deviations.
    assert found.pop("distinct") is None
    assert found == pytest.approx({"flat": 0.0163, "varied": 0.0163}, rel=0.1)
    assert "noise" not in scores.overall
    assert "mostly chance: flat." in repr(scores)
    warnings = json.loads(invoke("status", "--out", out, "--json"))["collections"][LAYOUT][
        "warnings"
    ]
    assert list(warnings["spread_exceeds_noise"]) == ["train/flat"]

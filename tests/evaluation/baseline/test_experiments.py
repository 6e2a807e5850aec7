"""`tile_assets.baseline`."""

import numpy as np
import polars as pl
import pytest

import tile_assets as ta
from benchmarks.ranking import COLLECTION, split_configs
from tests import needs
from tests.building import build, flip_a_bit
from tests.invoking import invoke
from tests.needs import SAMPLE, real_files
from tests.npz_files import save, tile_arrays, tile_path, tile_source

pytestmark = pytest.mark.slow

needs.extra("lightgbm")


@pytest.fixture(scope="module")
def model(sample_out):
    return ta.baseline.train(out=sample_out, rounds=30)


@pytest.mark.parametrize("collection", ["tile_xla", "layout_nlp_random"])
def test_a_saved_booster_means_lower_is_faster_and_costs_need_not_be_built(
    sample_out, out, tmp_path, collection
):
    import lightgbm

    ta.baseline.train(collection, sample_out, rounds=40).save(tmp_path / "model.txt")
    features = [ta.features.layout_costs, ta.features.tile_costs]
    build(SAMPLE, out, collections=[collection], features=features)
    rows = ta.scan("examples", "valid", collection, out).collect()
    booster = lightgbm.Booster(model_file=tmp_path / "model.txt")
    direct = booster.predict(rows[booster.feature_name()].cast(pl.Float32).to_numpy())
    assert (
        rows.with_columns(y=direct).group_by("file_id").agg(pl.corr("y", "label"))["y"].min() > 0.3
    )
    for model in (
        ta.baseline.load(tmp_path / "model.txt", sample_out),
        ta.baseline.train(collection, out, rounds=40),
    ):
        found = model.predict()
        assert found["file_id", "config_id"].equals(rows["file_id", "config_id"])
        assert found["prediction"].to_list() == direct.tolist()


def test_a_model_learns_from_its_files_alone(source, tmp_path):
    files, found = ["train_001", "train_002", "valid_000", "valid_001"], []
    for seed in (50, 51):
        save(tile_path(tile_source(source, 3, 3), "train_000"), tile_arrays(seed))
        build(source, tmp_path / str(seed))
        params = {"min_data_in_leaf": 3}
        model = ta.baseline.train(out=tmp_path / str(seed), files=files, params=params)
        found.append(model.predict(files=["valid_002", "train_001"]))
    assert found[0].equals(found[1])
    assert found[0]["file_id"].unique().sort().to_list() == ["train_001", "valid_002"]
    assert found[0]["prediction"].n_unique() > 5


def test_importances_share_out_the_gain(model):
    shares = model.importances()["share_of_gain"]
    assert shares.sum() == pytest.approx(1)
    assert shares.is_sorted(descending=True)


def test_parameters_go_by_any_of_their_names(sample_out):
    params = {"max_leaves": np.int64(3), "eta": 0.5, "objective": "l2"}
    booster = ta.baseline.train(out=sample_out, params=params, rounds=5).booster
    assert [tree["num_leaves"] for tree in booster.dump_model()["tree_info"]] == [3] * 5
    assert "[learning_rate: 0.5]" in booster.model_to_string()


@pytest.mark.parametrize("collection", ["tile_xla", "layout_nlp_random"])
def test_early_stopping_keeps_the_best_round_of_files_that_it_does_not_train_on(
    sample_out, collection
):
    where = {"collection": collection, "out": sample_out}
    train, valid = ta.folds(3, **where)[0]
    stopped = ta.baseline.train(**where, files=train + valid, early_stopping=3, stop_on=valid)
    trees, name = (
        stopped.booster.num_trees(),
        "kendall_tau" if "layout" in collection else "top_1_slowdown",
    )
    assert trees < 197

    def merit(model):
        value = ta.score(model.predict(files=valid), **where, files=valid).overall[name]
        return value if name == "kendall_tau" else -value

    others = (ta.baseline.train(**where, files=train, rounds=trees + more) for more in range(4))
    same, *later = map(merit, others)
    assert merit(stopped) == same >= max(later)
    assert ta.baseline.train(**where, early_stopping=1).booster.num_trees() < 200


def test_mistakes_get_a_way_out(sample_out, model):
    one, hidden = (
        ta.scan("file", s, out=sample_out).collect()["file_id"][0] for s in ("train", "test")
    )
    for options, message in [
        ({"params": {"num_leafs": 3}}, "no parameter num_leafs. Did you mean num_leaf"),
        ({"params": {"num_leaves": 1}}, r"refuses the params: .*num_leaves"),
        ({"params": {"objective": "best"}}, "Unknown objective"),
        ({"params": {"linear_tree": True}, "rounds": 2}, "cannot take linear_tree"),
        ({"params": {"early_stopping_rounds": 5}}, "Use early_stopping"),
        ({"params": {"n_estimators": 5}}, "Use rounds"),
        ({"params": {"ignore_column": "0"}}, "ignore ignore_column, because .* text files"),
        ({"params": {"weight": "name:label"}}, "ignore weight_column"),
        ({"params": {"metric": "ndcg"}}, "ignore metric"),
        ({"params": {"subsample": 0.5}}, "ignore bagging_fraction without both a bagging_freq"),
        ({"params": {"drop_rate": 0.5}}, "without boosting=dart"),
        ({"params": {"objective": "l2", "lambdarank_norm": 0}}, "without objective=lambdarank"),
        ({"params": {"forced_splits": "absent.json"}}, "without a file at that path"),
        ({"params": [1]}, "params is"),
        ({"rounds": 0}, "rounds is 0"),
        ({"files": [hidden]}, f"no labels to learn from in test/{hidden}"),
        ({"files": [one], "early_stopping": 2}, "only one to train on"),
        ({"files": [one], "early_stopping": 2, "stop_on": [one]}, "that stop_on leaves"),
        ({"stop_on": [one]}, "Pass early_stopping too"),
    ]:
        with pytest.raises(ta.TileAssetsError, match=message):
            ta.baseline.train(out=sample_out, **options)
    with pytest.raises(ta.TileAssetsError, match="kind that it was trained on"):
        model.predict(collection="layout_nlp_random")


def test_a_model_file_survives_windows_and_lightgbm_but_not_damage(sample_out, model, tmp_path):
    import lightgbm

    data = lightgbm.Dataset(np.eye(50), np.arange(50))
    lightgbm.train({"verbosity": -1}, data, 1).save_model(tmp_path / "foreign.txt")
    model.save(path := tmp_path / "model.txt")
    (tmp_path / "crlf.txt").write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    model.booster.save_model(tmp_path / "bare.txt")
    for name in ("crlf.txt", "bare.txt"):
        assert ta.baseline.load(tmp_path / name, sample_out).predict().equals(model.predict())
    (tmp_path / "short.txt").write_text(path.read_text()[:5000])
    flip_a_bit(path)
    for name in ("model.txt", "short.txt", "absent.txt", "foreign.txt"):
        with pytest.raises(ta.TileAssetsError, match=f"{name}.*Give a file that `save` wrote"):
            ta.baseline.load(tmp_path / name)


def test_the_command_cross_validates_as_the_loop_does(sample_out):
    graphs = []
    for train, valid in ta.folds(2, out=sample_out):
        predictions = ta.baseline.train(out=sample_out, files=train, rounds=3).predict(files=valid)
        graphs.append(ta.score(predictions, out=sample_out, files=valid).by_graph)
    flags = ("--folds", 2, "--rounds", 3, "--collection", "tile_xla")
    last = invoke("train", "--out", sample_out, *flags).strip().splitlines()[-1]
    assert last.split()[:3] == ["all", "72", f"{pl.concat(graphs)['top_1_slowdown'].mean():.1%}"]
    assert list(sample_out.glob("_state/models/**/ranker.txt")) == []


def test_the_defaults_order_unseen_configs_of_the_labelled_program(source, out):
    (path,) = real_files().glob("labelled/**/*.npz")
    split_configs(path, source, 0)
    build(source, out)
    assert (
        ta.score(ta.baseline.train(COLLECTION, out).predict(), out=out).overall["kendall_tau"]
        >= 0.72
    )


@pytest.mark.parametrize(
    "params", [{"subsample": 0.5, "subsample_freq": 1}, {"boosting": "dart", "drop_rate": 0.9}]
)
def test_a_parameter_with_what_it_needs_has_an_effect(sample_out, params):
    def predictions(params):
        model = ta.baseline.train(out=sample_out, params=params, rounds=8)
        return model.predict()["prediction"].to_list()

    assert predictions(params) != predictions({})

"""Nothing that was fitted on one version of a feature meets another, and splits never mix two."""

import contextlib
import json
import os
import random
import shutil

import numpy as np
import polars as pl
import pytest

import tile_assets as ta
from tests import needs
from tests.building import build, build_part
from tests.invoking import invoke
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets import Batches, GraphBatches, TileAssetsError

LOADERS = {
    "rows": lambda split="train", **options: Batches.from_table("training", split, **options),
    "graphs": GraphBatches,
}


def features(factor=1, other=None, version=None):
    @ta.feature(per="config", version=version)
    def base(config):
        return config.select("file_id", "config_id", base=pl.col("config_id") * factor)

    @ta.feature(per="config")
    def derived(base):
        return base.select("file_id", "config_id", derived=pl.col("base") + 1)

    @ta.feature(per="graph")
    def constant(file):
        return file.select("file_id", constant=other)

    return [base, derived, *([] if other is None else [constant])]


@pytest.fixture
def built(source, out):
    build(tile_source(source, 4, 2), out, features=features())


@pytest.fixture
def mixed(built, source, out):
    build(source, out, features=features(-1), splits="train")


READS = {
    "scan": lambda out: ta.scan("training", out=out),
    "scan of the old split": lambda out: ta.scan("derived", "valid", out=out),
    "scan of a named snapshot": lambda out: ta.scan("training", out=out, snapshot=2),
    "examples": lambda out: ta.scan("examples", out=out),
    "folds": lambda out: ta.folds(2, out=out),
    "rows": lambda out: Batches.from_table(split="valid", out=out),
    "rows by id": lambda out: Batches.from_table(out=out, files=["train_000", "valid_000"]),
    "graphs": lambda out: GraphBatches("valid", out=out),
    "scaling": lambda out: GraphBatches(out=out, scale="minmax", fit_on=["valid_000"]),
}


@pytest.mark.parametrize("read", READS)
def test_a_mix_is_refused_with_the_build_that_repairs_it(mixed, source, out, read):
    message = r"versions of base.*`tile-assets build --collection tile_xla`"
    with pytest.raises(TileAssetsError, match=message):
        READS[read](out)
    build(source, out, features=features(-1))
    if "named" not in read:
        assert READS[read](out) is not None


def test_what_does_not_touch_the_mix_is_read(mixed, out):
    assert ta.scan("training", "train", out=out).collect()["base"].min() == -11
    assert ta.scan("training", "valid", out=out, snapshot=2).collect()["base"].max() == 11
    assert len(ta.scan("node", out=out).collect()) == 36


def test_the_baseline_and_the_export_refuse_a_mix(mixed, out, tmp_path):
    assert "versions of base" in invoke("export", "--out", out, "--to", tmp_path / "x", code=1)
    needs.extra("lightgbm")
    assert "versions of base" in invoke("train", "--out", out, code=1)
    with pytest.raises(TileAssetsError, match="versions of base"):
        ta.baseline.train(out=out, rounds=1).predict("valid")


def test_training_has_the_version_that_it_was_made_from(built, source, out):
    edited = features(-1)
    build_part(source, out, "train", "valid", tables=["base"], features=edited)
    assert ta.scan("training", out=out).collect()["base"].min() == 0
    build(source, out, features=edited, splits="train")
    with pytest.raises(TileAssetsError, match="versions of base"):
        ta.scan("training", out=out)


def test_a_folder_that_was_exported_again_in_part_is_not_read(built, source, out, tmp_path):
    export = ("export", "--out", out, "--to", tmp_path / "records")
    invoke(*export)
    build(source, out, features=features(-1))
    invoke(*export, "--split", "train")
    with pytest.raises(TileAssetsError, match=r"versions of the feature base.*tile-assets export"):
        ta.tfrecord.read(tmp_path / "records", split="valid")
    invoke(*export)
    assert len(list(ta.tfrecord.read(tmp_path / "records", split="valid"))) == 24


def fitted(kind, out, folder):
    """Fit something on an output, save it, and return a function that applies it to another."""
    if kind == "model":
        needs.extra("lightgbm")
        ta.baseline.train(out=out, rounds=2).save(folder / "model.txt")
        return lambda **where: ta.baseline.load(folder / "model.txt").predict("valid", **where)
    saved = json.dumps(LOADERS[kind](out=out, scale="standard").scaling, sort_keys=True)
    return lambda **where: list(LOADERS[kind]("valid", scale=json.loads(saved), **where))


@pytest.mark.parametrize("kind", ["model", *LOADERS])
def test_what_was_fitted_refuses_only_another_version(built, source, out, tmp_path, kind):
    apply = fitted(kind, out, tmp_path)
    save(tile_path(source, "new"), tile_arrays(9))
    build(source, out, features=features(other=1), seed=3, max_configs=5)
    assert len(apply(out=out))

    other = {"out": tmp_path / "other", "collection": "tile_mine"}
    bare = shutil.copytree(source / "tile/xla", tmp_path / "kernels")
    build(bare, other["out"], features=features(), collections="tile_mine")
    assert len(apply(**other))

    build(source, out, features=features(-1, other=1))
    build(bare, other["out"], features=features(-1), collections="tile_mine")
    for where in ({"out": out}, other):
        with pytest.raises(TileAssetsError, match=r"snapshot 1 of tile_xla.*columns base, derived"):
            apply(**where)
    assert len(apply(out=out, snapshot=1))
    build(source, out, features=features(other=2))
    assert len(apply(out=out))


def test_a_live_model_shows_its_snapshot_and_lightgbm_reads_its_file(source, out, tmp_path):
    needs.extra("lightgbm")
    import lightgbm

    build(tile_source(source, 4, 2), out, features=features(version="a=b"))
    model = ta.baseline.train(out=out, rounds=2)
    model.save(tmp_path / "model.txt")
    assert lightgbm.Booster(model_file=tmp_path / "model.txt").num_trees() >= 1
    assert model.snapshot == ta.baseline.load(tmp_path / "model.txt").snapshot == 1
    assert "snapshot 1" in repr(model)
    ta.baseline.predict(out=out)

    build(source, out, features=features(version="the same values"))
    with pytest.raises(TileAssetsError, match="columns base"):
        model.predict()
    assert len(ta.baseline.predict(out=out)) == 24, "the stored model is trained again"


@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
def test_a_state_resumes_only_under_the_same_scaling(source, out, loader):
    build(tile_source(source), out, features=features(other=1))
    scaled = loader(out=out, scale="standard")
    state = json.loads(json.dumps(scaled.state_dict()))
    again = loader(out=out, scale=json.loads(json.dumps(scaled.scaling, sort_keys=True)))
    again.load_state_dict(state)
    assert again.columns == scaled.columns
    for other in (
        {},
        {"scale": "minmax"},
        {"scale": "standard", "drop_constant": True},
        {"scale": "standard", "fit_on": ["train_000"]},
    ):
        with pytest.raises(TileAssetsError, match="another scaling"):
            loader(out=out, **other).load_state_dict(state)
    with pytest.raises(TileAssetsError, match="another scaling"):
        scaled.load_state_dict(loader(out=out).state_dict())


@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
def test_both_sides_of_a_fold_are_fitted_on_its_train(source, out, loader):
    for index in range(4):
        save(tile_path(source, f"program{index}_0"), tile_arrays(index))
    build(source, out)
    fold = ta.folds(2, out=out)[0]
    options = {"out": out, "scale": "minmax", "drop_constant": True}
    train, valid = (loader(files=side, **options) for side in fold)
    assert valid.scaling == train.scaling
    assert valid.scaling == loader(files=list(fold.valid), fit_on=fold.train, **options).scaling
    assert valid.scaling != loader(files=fold.valid, fit_on=fold.valid, **options).scaling
    for fitting in ({"scale": "standard"}, {"drop_constant": True}):
        with pytest.raises(TileAssetsError, match="need fit_on"):
            loader(out=out, files=list(fold.valid), **fitting)
    with pytest.raises(TileAssetsError, match="nothing to fit"):
        loader(out=out, fit_on=fold.train)


@pytest.mark.parametrize("seed", range(3))
def test_after_any_edits_a_read_equals_a_clean_build_or_is_refused(
    source, out, tmp_path, small_shards, monkeypatch, seed
):
    class Offset:
        value = 0

    weights, data = {"nodes": 0}, tmp_path / "weight.txt"

    @ta.feature(per="graph")
    def first(node):
        size = pl.len() * weights["nodes"] + 10 * int(data.read_text())
        return node.group_by("file_id").agg(first=size.cast(pl.Int64))

    @ta.feature(per="config")
    def second(config, first):
        value = pl.col("first") + 100 * Offset.value + 1000 * int(os.environ["HIDDEN"])
        return config.join(first, on="file_id").select("file_id", "config_id", second=value)

    def clean_values():
        """What a clean build gives, worked out for graphs of six nodes."""
        one = 6 * weights["nodes"] + 10 * int(data.read_text())
        return {(one, one + 100 * Offset.value + 1000 * int(os.environ["HIDDEN"]))}

    def from_rows(split, **options):
        rows = Batches.from_table(
            "training", split, out=out, columns=["first", "second"], **options
        )
        return {pair for batch in rows for pair in zip(*batch.values(), strict=True)}

    def from_graphs(split):
        batches = GraphBatches(split, out=out, configs=2)
        pairs = [(b["graph_extra"][:, 0], b["config_extra"][:, 0, 0]) for b in batches]
        return set(zip(*np.hstack(pairs), strict=True))

    reads = [
        lambda split: set(ta.scan("training", split, out=out).collect()["first", "second"].rows()),
        lambda split: set(ta.scan("examples", split, out=out).collect()["first", "second"].rows()),
        from_rows,
        from_graphs,
    ]
    edits = [
        lambda value: weights.update(nodes=value),
        lambda value: data.write_text(str(value)),
        lambda value: setattr(Offset, "value", value),
        lambda value: monkeypatch.setenv("HIDDEN", str(value)),
    ]
    for edit in edits:
        edit(0)
    draw, refusals = random.Random(seed), 0
    build(tile_source(source, 2, 1), out, features=[first, second])
    scaling, fitted_on = Batches.from_table(out=out, scale="minmax").scaling, clean_values()
    for step in range(8):
        for edit in draw.sample(edits, draw.randint(0, 2)):
            edit(draw.randint(0, 1))
        if draw.random() < 0.4:
            save(
                tile_path(source, f"new_{step}", draw.choice(["train", "valid"])), tile_arrays(step)
            )
        splits = draw.choice([["train"], ["valid"], ["train", "valid"]])
        build(source, out, features=[first, second], splits=splits)
        for split in (["train"], ["valid"], ["train", "valid"]):
            try:
                found = draw.choice(reads)(split)
            except TileAssetsError:
                assert not set(split) <= set(splits), "what was just built is refused"
                refusals += 1
            else:
                assert found == clean_values()
        with contextlib.suppress(TileAssetsError):
            from_rows(splits, scale=scaling)
            assert clean_values() == fitted_on
    assert refusals

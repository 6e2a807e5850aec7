import os
import textwrap

import numpy as np
import polars as pl
import pytest

import tile_assets as ta
from tests import needs
from tests.building import (
    assert_same_tables,
    build,
    build_part,
    stale,
    stamps,
    status,
    tables,
)
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import TileAssetsError


@ta.feature(per="graph")
def widest(node: pl.DataFrame) -> pl.DataFrame:
    """The most elements in one tensor."""
    return node.group_by("file_id").agg(widest=pl.col("shape_dimensions_product").max())


@ta.feature(per="config", kinds=["tile"])
def tiles(config: pl.DataFrame, widest: pl.DataFrame) -> pl.DataFrame:
    rows = config.join(widest, on="file_id").select(
        "file_id",
        "config_id",
        tiles=pl.col("widest") / (1 + pl.col("output_bounds_product")),
        odd=pl.when(pl.col("config_id") % 2 == 1).then(pl.col("config_id")),
    )
    return rows.reverse()


@ta.feature(per="config", kinds="layout")
def first_slot(config: pl.LazyFrame) -> pl.DataFrame:
    return pl.concat(
        rows.select(
            "file_id", "config_id", first_slot=pl.Series([each[0] for each in rows["layouts"]])
        )
        for rows in config.collect_batches()
    )


FEATURES = [tiles, widest, first_slot]


@pytest.fixture(scope="module")
def featured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("featured")
    source = tile_source(folder / "source", 5, 2, 1)
    save(tile_path(source, "a_without_configs"), tile_arrays(configs=0))
    tile_path(source, "b_bad").touch()
    save(layout_path(source, "x"), layout_arrays())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tile_assets._src.snapshots.sharding.SHARD_FILES", 2)
        build(source, folder / "out", features=FEATURES, max_configs=8, on_bad_file="skip")
    return source, folder / "out"


def expected(source, rows, split="train"):
    for file_id, config_id in rows["file_id", "config_id"].rows():
        with np.load(tile_path(source, file_id, split)) as arrays:
            most = arrays["node_feat"][:, 28].max()
            share = most / (1 + arrays["config_feat"][config_id, 15])
        yield most, pytest.approx(share, rel=1e-6), config_id if config_id % 2 else None


@pytest.mark.parametrize(("table", "rows"), [("training", 40), ("examples", 60)])
def test_the_columns_follow_the_built_in_ones(featured, table, rows):
    source, out = featured
    found = ta.scan(table, "train", out=out).collect()
    assert (found.shape, found.columns[304:]) == ((rows, 307), ["widest", "tiles", "odd"])
    assert found[:, 304:].rows() == list(expected(source, found))
    layout = ta.scan(table, "train", "layout_xla_random", out).collect()
    slots = layout_arrays()["node_config_feat"][layout["config_id"].to_numpy(), 0, 0]
    assert layout.columns[-2:] == ["widest", "first_slot"]
    assert layout["first_slot"].to_list() == slots.astype("i1").view("u1").tolist()


def test_a_feature_is_a_table_with_statistics_batches_and_a_place_in_the_report(featured, tmp_path):
    _, out = featured
    assert ta.scan("widest", "train", out=out).collect()["file_id"][0] == "a_without_configs"
    assert pl.read_parquet(out / "tile_xla/tiles").columns == [
        "file_id",
        "config_id",
        "tiles",
        "odd",
        "split",
    ]
    training = ta.scan("training", "train", out=out).collect()
    for name, count, low, high, mean, std, _ in (
        ta.scan("column_stats", "train", out=out).collect()[-3:].rows()
    ):
        values = training[name].drop_nulls().to_numpy().astype("f8")
        assert (count, low, high) == (len(values), values.min(), values.max())
        assert (mean, std) == pytest.approx((values.mean(), values.std()))

    (batch,) = ta.Batches.from_table(out=out, scale="minmax", shuffle=False)
    odd = training["odd"].to_numpy()
    np.testing.assert_allclose(
        batch["x"][:, -1], (odd - np.nanmin(odd)) / (np.nanmax(odd) - np.nanmin(odd)), rtol=1e-6
    )
    assert len(next(iter(ta.Batches.from_table("tiles", out=out)))["odd"]) == 60
    invoke("report", "--out", out, "--to", tmp_path / "report.html")
    assert (
        "<b>widest</b>: The most elements in one tensor." in (tmp_path / "report.html").read_text()
    )


@pytest.mark.parametrize("records", ["rows", "graphs"])
def test_the_columns_are_exported(featured, tmp_path, records):
    options = {"collection": "tile_xla", "split": "train"}
    invoke("export", "--out", featured[1], "--to", tmp_path, "--records", records)
    assert ta.tfrecord.describe(tmp_path, **options)["features"].names[-3:] == (
        "widest",
        "tiles",
        "odd",
    )
    found = np.vstack([record["features"] for record in ta.tfrecord.read(tmp_path, **options)])
    training = ta.scan("training", "train", out=featured[1]).collect()
    np.testing.assert_array_equal(found, training[:, -found.shape[1] :].to_numpy().astype("f4"))


def test_the_baseline_learns_from_a_feature(source, out):
    needs.extra("lightgbm")

    @ta.feature(per="config")
    def giveaway(config):
        return config.select("file_id", "config_id", giveaway=pl.col("config_id") * 7 % 12)

    for index in range(30):
        runtimes = {
            "config_runtime": 1000 + 100 * (np.arange(12) * 7 % 12),
            "config_runtime_normalizers": np.full(12, 1000),
        }
        save(
            tile_path(source, index, "train" if index < 28 else "valid"),
            tile_arrays(index, **runtimes),
        )
    build(source, out, features=[giveaway])
    assert invoke("train", "--out", out).split("LightGBM")[1].split()[1] == "0.0%"
    model = next(out.glob("_state/models/tile_xla/*/ranker.txt")).read_text()
    assert model.split("feature_importances:\n")[1].startswith("giveaway=")


def defined(body="pl.len()", helper="1", limit=1, version=None, comment=""):
    """As in a notebook, where a cell is run again."""
    names = {"ta": ta, "pl": pl, "__name__": "__main__"}
    cell = f"""
        LIMIT = {limit}
        def helper():
            return {helper}
        {comment}
        @ta.feature(per="graph", version={version!r})
        def size(edge):
            {comment}
            return edge.group_by("file_id").agg(size={body} + helper() * LIMIT)
        @ta.feature(per="graph")
        def double(size):
            return size.select("file_id", double=2 * pl.col("size"))
    """
    exec(textwrap.dedent(cell), names)
    return [widest, names["size"], names["double"]]


def test_an_edit_rebuilds_a_feature_and_what_follows_and_nothing_before(source, out):
    build(tile_source(source), out, features=defined())
    assert build(source, out, features=defined(comment="# Now with a comment.")).rebuilt == {}
    edits = {}
    for edit, double, changed in (
        ({"body": "pl.len() * 2"}, 42, "its code"),
        ({"helper": "2"}, 44, "helper"),
        ({"limit": 3}, 52, "LIMIT"),
        ({"version": 2}, 52, "its code"),
    ):
        features = defined(**(edits := edits | edit))
        assert list(stale(out, "size", features=features)) == [f"{changed} changed"]
        rebuilt = build(source, out, features=features).rebuilt
        assert [name[9:] for name in rebuilt] == ["size", "double", "training", "column_stats"]
        assert set(ta.scan("training", out=out).collect()["double"]) == {double}


def test_a_forced_feature_that_gives_other_values_gets_a_new_version(source, out, monkeypatch):
    @ta.feature(per="config")
    def late(config):
        """Only configs past the end of the stored sample show the change."""
        value = pl.when(pl.col("config_id") > 200).then(int(os.environ["LATE"]))
        return config.select("file_id", "config_id", late=value)

    save(tile_path(source, "long"), tile_arrays(configs=300))
    monkeypatch.setenv("LATE", "1")
    build(source, out, features=[late])
    scaling = ta.Batches.from_table(out=out, scale="standard").scaling
    build(source, out, features=[late], force=True)
    ta.Batches.from_table(out=out, scale=scaling)
    monkeypatch.setenv("LATE", "2")
    build_part(source, out, "train", tables=["late"], features=[late], force=True)
    build(source, out, features=[late])
    assert ta.scan("training", out=out).collect()["late"].max() == 2
    with pytest.raises(TileAssetsError, match="late has changed"):
        ta.Batches.from_table(out=out, scale=scaling)


def test_a_new_column_reaches_every_split_at_once(source, out, tmp_path):
    build(tile_source(source, 2, 1, 1), out)
    build(source, out, features=[widest], splits="valid")
    build(source, tmp_path / "clean", features=[widest])
    assert_same_tables(out, tmp_path / "clean")


def on_the_second_file(change):
    def faulty(node):
        rows = node.group_by("file_id").agg(value=pl.len())
        return (
            change(rows, pl.col("file_id") == "train_003")
            if "train_003" in rows["file_id"]
            else rows
        )

    return ta.feature(per="graph")(faulty)


FAULTS = {
    r"train/train_003.npz, raised ZeroDivisionError in <lambda> .*, line \d+": lambda rows, it: (
        1 / 0
    ),
    "train/train_003.npz, dropped the row": lambda rows, it: rows.filter(~it),
    "train/train_003.npz, repeated the row": lambda rows, it: pl.concat([rows, rows.filter(it)]),
    "made up the row of file_id 'x'": lambda rows, it: pl.concat(
        [rows, rows.head(1).with_columns(file_id=pl.lit("x"))]
    ),
    "train_003.npz, returned 'value' as String": lambda rows, it: rows.cast({"value": pl.String}),
    "'value' as Float64, where its table has UInt32": lambda rows, it: rows.with_columns(value=0.5),
    "other columns than on other files: extra": lambda rows, it: rows.with_columns(extra=1),
    "returned the columns value": lambda rows, it: rows.drop("file_id"),
    "returned a NoneType": lambda rows, it: None,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_names_the_feature_and_the_file_and_changes_nothing(
    source, out, small_shards, message
):
    save(tile_path(tile_source(source), "train_003"), tile_arrays(configs=90))
    build(source, out)
    before = stamps(out)
    with pytest.raises(
        TileAssetsError, match=f"The feature faulty .*test_user_features.py.*{message}"
    ):
        build(source, out, features=[on_the_second_file(FAULTS[message])])
    assert (stamps(out), status(out)["snapshot"]) == (before, 1)


@pytest.mark.parametrize("column", ["node_count", "Label", "split", "config_runtime", "widest"])
def test_a_column_name_in_use_is_refused(source, out, column):
    @ta.feature(per="graph")
    def clash(node):
        return node.group_by("file_id").agg(pl.len().alias(column))

    with pytest.raises(
        TileAssetsError, match=f"feature clash .*train_000.*'{column}', a name in use"
    ):
        build(tile_source(source, 1), out, features=[widest, clash])
    assert tables(out) == {}


def declared(*headers, per="graph"):
    names = {}
    exec("\n".join(f"def {header}: pass" for header in headers), names)
    return [ta.feature(per=per)(names[header.partition("(")[0]]) for header in headers]


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        (["a(b)", "b(c)", "c(a)"], "feature a .* cycle: a takes b takes c takes a"),
        (["a(a)"], "cycle: a takes a"),
        (["a(nodes)"], "takes nodes, which is no table.*Did you mean node"),
        (["a(training)"], "is made from labels"),
        (["a(column_stats)"], "is made from labels"),
        (["a(examples)"], "is made from labels"),
        (["a(shard)"], "no table"),
        (["a()"], "takes no table"),
        (["node(edge)"], "name of another table"),
        (["ranker(edge)"], "name of another table"),
        (["a(edge)", "A(edge)"], "name of another table"),
        (["_a(edge)"], "cannot be a feature"),
    ],
)
def test_a_wrong_declaration_is_refused_at_once(headers, message):
    with pytest.raises(TileAssetsError, match=message):
        ta.Project(features=declared(*headers))


def test_a_wrong_use_of_the_decorator_is_explained():
    for mistake, message in [
        (lambda: ta.feature(len), "Write @feature"),
        (lambda: ta.feature(per="nodes"), "per is 'nodes'"),
        (lambda: ta.feature(per="choice", kinds="tile")(widest.function), "widest .* only layout"),
        (lambda: ta.feature(per="graph", kinds=["tiles"]), "Did you mean tile"),
        (lambda: ta.feature(per="graph")(lambda node: node), "cannot be a feature"),
        (lambda: ta.Project(features=[len]), "is not a feature"),
        (lambda: ta.Project(features=[tiles]), "takes widest, which is no table"),
    ]:
        with pytest.raises(TileAssetsError, match=message):
            mistake()


def test_no_feature_sees_a_runtime_not_even_in_a_bad_files_error(source, out):
    given = []

    @ta.feature(per="graph")
    def spy(file, config, node, edge, computation, graph_features):
        given.extend([file, config, node, edge, computation, graph_features])
        return graph_features.select("file_id", spy=None)

    save(tile_path(tile_source(source), "bad"), tile_arrays(config_runtime=np.arange(-1, 11)))
    save(layout_path(source, "x"), layout_arrays())
    build(source, out, features=[spy], on_bad_file="skip")
    assert len(given) >= 12
    assert [
        name for rows in given for name in rows.columns if "runtime" in name or name == "label"
    ] == []
    assert not any("bad" in rows["file_id"] for rows in given)
    assert ta.scan("training", out=out).collect()["spy"].null_count() == 36


def test_an_output_with_features_is_built_only_with_them_or_when_told_to_drop_them(
    source, out, tmp_path
):
    build(tile_source(source), out, features=[widest, tiles])
    before = stamps(out)
    assert "lacks: widest, tiles" in invoke("build", "--out", out, code=1)
    with pytest.raises(TileAssetsError, match=r"lacks: tiles.*project.*prune=True"):
        build(source, out, features=[widest])
    with pytest.raises(TileAssetsError):
        build_part(source, out, "train", tables=["training"])
    assert stamps(out) == before
    assert status(out)["current"]
    said = repr(status(out))
    assert "Not checked: " in said
    assert "`tile-assets build --project MODULE:NAME --prune`" in said
    assert "Nothing is stale" not in said

    build(source, out, features=[widest], prune=True)
    build(source, tmp_path / "clean", features=[widest])
    assert_same_tables(out, tmp_path / "clean")
    assert "Dropped the feature tiles" in invoke("history", "--out", out)
    assert len(ta.scan("tiles", out=out, snapshot=1).collect()) == 36


def test_a_feature_is_an_asset_with_its_lineage_and_checks(featured):
    from tile_assets.dagster import build_definitions

    defs = build_definitions(ta.Project(*featured, features=FEATURES))
    specs = {spec.key.to_user_string(): spec for spec in defs.resolve_all_asset_specs()}
    assert {dep.asset_key.path[1] for dep in specs["tile_xla/tiles"].deps} == {"config", "widest"}
    assert {"tiles", "widest"} < {dep.asset_key.path[1] for dep in specs["tile_xla/training"].deps}
    assert specs["tile_xla/training"].metadata["dagster/column_schema"].columns[-1].name == "odd"
    assert "layout_xla_random/tiles" not in specs


def test_a_feature_that_is_one_or_null_is_not_constant(source, out):
    @ta.feature(per="config")
    def first(config):
        return config.select("file_id", "config_id", first=pl.when(config_id=0).then(1), same=1)

    build(tile_source(source), out, features=[first])
    assert ta.Batches.from_table(out=out, drop_constant=True).columns["x"][-1] == "first"


@pytest.mark.parametrize(
    ("per", "keys"),
    [("node", ["node_id"]), ("edge", ["from", "to"]), ("choice", ["node_id", "choice_id"])],
)
def test_the_keys_of_nodes_edges_and_choices_are_checked(source, out, per, keys):
    save(layout_path(source, "net"), layout_arrays())
    none = np.zeros(0, np.int64)  # This file has no rows of edges or choices, and is built first.
    empty = {"node_config_ids": none, "node_config_feat": np.zeros((9, 0, 18))}
    save(
        layout_path(source, "bare", "valid"), layout_arrays(edge_index=none.reshape(0, 2), **empty)
    )

    def faulty(change):
        @ta.feature(per=per, kinds="layout")
        def own(node, edge, choice):
            rows = {"node": node, "edge": edge, "choice": choice}[per]
            return change(rows.select("file_id", *keys, value=1).unique(maintain_order=True))

        return own

    for change, message in [
        (lambda rows: rows[1:], f"dropped the row of file_id '.*', {keys[0]} "),
        (lambda rows: pl.concat([rows, rows[:1]]), "repeated the row of file_id"),
        (lambda rows: rows.drop(keys[-1]), f"Return the keys file_id, .*{keys[-1]}, and at least"),
    ]:
        with pytest.raises(TileAssetsError, match=f"feature own .*/.*npz.*{message}"):
            build(source, out, features=[faulty(change)])
    build(source, out, features=[faulty(lambda rows: rows)])
    assert ta.scan("own", "train", "layout_xla_random", out).collect_schema().names()[1:-1] == keys
    assert ta.feature_names("own", "layout_xla_random", out) == ["value"]

import json
import pickle
import subprocess
import sys

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from tests import needs
from tests.building import build, build_part, copy_output, flip_a_bit, status
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tests.tfrecord.compare import contents, plainly, stamps
from tile_assets import TileAssetsError, tfrecord
from tile_assets._src.cli.main import main
from tile_assets._src.kinds import KINDS
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.schema.collections import OFFICIAL, SPLITS
from tile_assets._src.storage.uri import resolve_uri
from tile_assets._src.tfrecord import graph_records, row_records
from tile_assets._src.tfrecord.exporter import export_split

pytestmark = pytest.mark.slow

TILE, LAYOUT = "tile_xla", "layout_xla_random"
TILE_TRAIN = ("--collection", TILE, "--split", "train")


def export(out, to, *options, fails=False):
    arguments = ["export", "--out", out, "--to", to, *options]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == fails, result.output
    return result.output


def training(out, collection, split):
    files = sorted((out / collection / "training" / f"split={split}").glob("*.parquet"))
    return [row for path in files for row in pq.ParquetFile(path).read().to_pylist()]


def expected_rows(out, collection, split):
    return [
        {key: row.pop(key) for key in ("file_id", "config_id", "label")}
        | {"features": np.array(list(row.values()), np.float64).astype(np.float32)}
        for row in training(out, collection, split)
    ]


def check_graphs(source, out, to):
    """Against the npz files themselves."""
    export(out, to, "--records", "graphs", "--examples-per-file", 3)
    for name in OFFICIAL:
        for folder in source.joinpath(*name.split("_")).glob("*"):
            sampled = pl.read_parquet(out / name / "training" / f"split={folder.name}")
            records = list(tfrecord.read(to, collection=name, split=folder.name))
            features = tfrecord.describe(to, collection=name, split=folder.name)
            assert [r["file_id"] for r in records] == sorted(p.stem for p in folder.glob("*.npz"))
            for record in records:
                own = sampled.filter(file_id=record["file_id"])
                with np.load(folder / f"{record['file_id']}.npz") as npz:
                    expected = dict(npz)
                for key in expected:
                    if key.startswith("config_") or key == "node_config_feat":
                        expected[key] = expected[key][own["config_id"].to_numpy()]
                expected |= {key: own[key].to_numpy() for key in ("config_id", "label")}
                assert record.keys() == features.keys() == {"file_id", *expected}
                for key, array in expected.items():
                    assert record[key].shape == array.shape
                    np.testing.assert_array_equal(record[key], array, err_msg=key)
                assert record["config_runtime"].dtype == np.int64


@pytest.fixture(scope="module")
def exported(sample_out, tmp_path_factory):
    to = tmp_path_factory.mktemp("rows")
    export(sample_out, to, "--examples-per-file", 700)
    return to


@pytest.fixture
def tables(sample_out, tmp_path):
    """A copy that a test may change."""
    return copy_output(sample_out, tmp_path / "tables")


def test_everything_that_is_built_is_exported(exported):
    found = {(path.parent.name, path.name) for path in exported.glob("*/*.json")}
    assert found == {(c, f"{split}_feature_desc.json") for c in OFFICIAL for split in SPLITS}


@pytest.mark.parametrize(
    ("collection", "split"), [(TILE, "valid"), (TILE, "test"), (LAYOUT, "train")]
)
def test_a_record_is_a_training_row(sample_out, exported, collection, split):
    expected = expected_rows(sample_out, collection, split)
    records = tfrecord.read(exported, collection=collection, split=split)
    assert plainly(records) == plainly(expected)
    description = json.loads((exported / collection / f"{split}_feature_desc.json").read_text())
    full, rest = divmod(len(expected), 700)
    assert [s["records"] for s in description["shards"]] == [700] * full + [rest] * bool(rest)
    names = list(training(sample_out, collection, split)[0])[3:]
    assert description["features"]["features"]["names"] == names
    assert description["source"]["synthetic"] is True
    assert "null is stored as NaN" in description["features"]["label"]["note"]


def test_tensorflow_parses_rows_with_a_plain_specification(tf, sample_out, exported):
    expected = expected_rows(sample_out, TILE, "valid")
    specification = {
        "features": tf.io.FixedLenFeature([len(expected[0]["features"])], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.float32),
        "file_id": tf.io.FixedLenFeature([], tf.string),
        "config_id": tf.io.FixedLenFeature([], tf.int64),
    }
    raw = tf.data.TFRecordDataset(sorted(map(str, (exported / TILE).glob("valid_*.tfrecord"))))
    parsed = raw.map(lambda data: tf.io.parse_single_example(data, specification))
    rounded = [row | {"label": np.float32(row["label"])} for row in expected]
    assert plainly(parsed.as_numpy_iterator()) == plainly(rounded)


def test_extreme_rows_survive_batching(sample_out, tmp_path, monkeypatch):
    monkeypatch.setattr(row_records, "_BATCH", 7)
    monkeypatch.setattr(row_records, "_RUN", 3)
    ids = [0, 127, 128, 16_383, 16_384, 2**21, 2**31 - 1, 5, 6]
    names = ["é" * 100] * 8 + ["z"]
    table = pl.read_parquet(
        next(sample_out.glob(f"{TILE}/training/split=train/*")), hive_partitioning=False
    )
    table.head(9).with_columns(
        config_id=pl.Series(ids, dtype=pl.Int32), file_id=pl.Series(names), is_root=-1e300
    ).write_parquet(path := tmp_path / "training.parquet")
    with (tmp_path / "rows").open("wb") as file:
        file.writelines(row_records.frames(KINDS["tile"], [], {"training": path}, 0, 9))
    records = [
        record | {"file_id": record["file_id"][0].decode()}
        for record in tfrecord.read(tmp_path / "rows")
    ]
    assert [record["config_id"] for record in records] == ids
    assert [record["file_id"] for record in records] == names
    assert {record["features"].min() for record in records} == {np.finfo("f4").min}


def test_a_graph_record_holds_its_npz_with_the_sampled_configs(sample_out, tmp_path):
    check_graphs(needs.SAMPLE, sample_out, tmp_path)


def test_real_files_export_exactly(tmp_path):
    source, out = needs.real_files() / "npz", tmp_path / "tables"
    build = ["build", "--source", source, "--out", out, "--max-configs", "15"]
    subprocess.run([sys.executable, "-m", "tile_assets", *build], check=True)
    check_graphs(source, out, tmp_path / "to")


def test_graphs_of_tile_and_layout_mix_into_padded_batches(tf, sample_out, tmp_path):
    both = ("--collection", TILE, "--collection", LAYOUT, "--split", "valid")
    export(sample_out, tmp_path, *both, "--records", "graphs", "--compression", "gzip")
    options = {"collection": [TILE, LAYOUT], "weights": "equal"}
    records = list(tfrecord.read(tmp_path, **options))
    dataset = tfrecord.dataset(tmp_path, batch_size=len(records), **options)
    assert dataset.element_spec["node_feat"].shape.as_list() == [None, None, 140]
    (batch,) = dataset.as_numpy_iterator()
    for index, record in enumerate(records):
        for name in ("node_feat", "edge_index", "label", "config_feat", "node_config_feat"):
            unpadded = batch[name][index][tuple(map(slice, batch[f"{name}/shape"][index]))]
            np.testing.assert_array_equal(unpadded, record[name], strict=True)


# Keras 3 converts its variables in a way that NumPy 2 has deprecated.
@pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword")
def test_a_keras_model_learns_from_tile_and_layout_mixed(tf, exported):
    keras, heads = tf.keras, [TILE, LAYOUT]
    keras.utils.set_random_seed(0)

    def for_keras(batch):
        x = tf.sign(batch["features"]) * tf.math.log1p(tf.abs(batch["features"])) / 20
        weights = {head: batch[f"{head}_loss_multiplier"] for head in heads}
        return x, dict.fromkeys(heads, batch["label"]), weights

    mixed = tfrecord.dataset(exported, collection=heads, weights="equal", batch_size=32)
    batches = mixed.map(for_keras).take(8)
    inputs = keras.Input(mixed.element_spec["features"].shape[1:])
    hidden = keras.layers.Dense(8, activation="tanh")(inputs)
    model = keras.Model(inputs, {head: keras.layers.Dense(1, name=head)(hidden) for head in heads})
    model.compile(keras.optimizers.Adam(0.003), loss=dict.fromkeys(heads, "mae"))
    history = model.fit(batches, epochs=3, verbose=0, shuffle=False).history
    for head in heads:
        assert 0 < history[f"{head}_loss"][-1] < history[f"{head}_loss"][0]


def test_a_current_export_is_left_alone_and_a_damaged_shard_is_repaired(sample_out, tmp_path):
    options = (*TILE_TRAIN, "--examples-per-file", 500)
    export(sample_out, tmp_path, *options)
    good, before = contents(tmp_path), stamps(tmp_path / TILE)
    assert "already current" in export(sample_out, tmp_path, *options, "--replace")
    assert stamps(tmp_path / TILE) == before
    (tmp_path / TILE / "train_00000.tfrecord").unlink()
    (tmp_path / TILE / "train_00001.tfrecord").write_bytes(b"cut")
    assert "2 rewritten" in export(sample_out, tmp_path, *options)
    flip_a_bit(tmp_path / TILE / "train_00001.tfrecord")
    assert "1 rewritten" in export(sample_out, tmp_path, *options, "--replace")
    assert contents(tmp_path) == good


def test_only_shards_whose_rows_changed_are_rewritten(source, out, tmp_path):
    for seed, name in enumerate("abc"):
        save(layout_path(source, name), layout_arrays(seed))
    build(source, out)
    options = ("--examples-per-file", 9)
    export(out, tmp_path / "to", *options)
    before = stamps(tmp_path / "to" / LAYOUT)
    assert [each["behind"] for each in status(out)["exports"]] == [[]]

    save(layout_path(source, "a"), layout_arrays(9))
    build(source, out)
    assert "from snapshot 1, is behind train/training" in repr(status(out))
    assert "Nothing is stale" not in repr(status(out))
    assert "already current" in export(out, tmp_path / "to", *options, "--snapshot", 1)
    assert "1 rewritten" in export(out, tmp_path / "to", *options)
    assert "Nothing is stale" in repr(status(out))
    changed = dict(stamps(tmp_path / "to" / LAYOUT).items() - before.items())
    assert changed.keys() == {"train_00000.tfrecord", "train_feature_desc.json"}
    export(out, tmp_path / "fresh", *options)
    assert contents(tmp_path / "to") == contents(tmp_path / "fresh")


@pytest.mark.parametrize(
    "options", [(), ("--records", "graphs"), ("--examples-per-file", 300, "--compression", "gzip")]
)
def test_a_re_export_with_other_options_equals_a_fresh_one(sample_out, tmp_path, options):
    export(sample_out, tmp_path / "again", *TILE_TRAIN, "--examples-per-file", 300)
    for name in ("again", "fresh"):
        export(sample_out, tmp_path / name, *TILE_TRAIN, *options)
    assert contents(tmp_path / "again") == contents(tmp_path / "fresh")


def test_records_that_no_export_made_need_replace(sample_out, tmp_path):
    tfrecord.write([{"mine": 1}], tmp_path / TILE)
    assert "--replace" in export(sample_out, tmp_path, *TILE_TRAIN, fails=True)
    assert list(tfrecord.read(tmp_path)) == [{"mine": 1}]
    export(sample_out, tmp_path, *TILE_TRAIN, "--replace")
    assert "features" in next(tfrecord.read(tmp_path))


class Unreliable:
    """Runs each task twice, from a pickle, in reverse order, and may die after some shards."""

    def __init__(self, shards=None):
        self.shards = shards

    def prepare(self, readable, writable):
        assert all(path.is_dir() for path in [*readable, *writable])

    def map(self, function, tasks, memory=None):
        for done, task in enumerate(reversed(tasks)):
            if memory and done == self.shards:
                raise KeyboardInterrupt
            copy, argument = pickle.loads(pickle.dumps((function, task)))
            results = [copy(argument) for _ in range(2)]
            yield task, pickle.loads(pickle.dumps(results[done % 2]))


def test_interrupted_repeated_and_reordered_tasks_do_no_harm(sample_out, exported, tmp_path):
    def attempt(engine):
        options = {"examples_per_file": 700, "compression": None, "replace": False}
        output = open_snapshot(sample_out, None)
        return export_split(
            output, TILE, "train", resolve_uri(tmp_path), records="rows", engine=engine, **options
        )

    with pytest.raises(KeyboardInterrupt):
        attempt(Unreliable(shards=1))
    assert contents(tmp_path) == {}
    with pytest.raises(TileAssetsError, match="Export it again"):
        tfrecord.read(tmp_path / TILE)
    assert attempt(Unreliable()).changed
    expected = {k: v for k, v in contents(exported / TILE).items() if k.startswith("train")}
    assert contents(tmp_path / TILE) == expected


def test_what_is_not_built_is_named(source, tmp_path):
    assert "tile-assets build" in export(tmp_path / "nothing", tmp_path / "to", fails=True)
    save(layout_path(tile_source(source), "x", "test"), layout_arrays())
    build(source, tables := tmp_path / "tables")
    options = ("--collection", LAYOUT, "--collection", TILE, "--split", "test")
    assert "is not built for test" in export(tables, tmp_path / "to", *options, fails=True)
    assert not (tmp_path / "to").exists()
    assert TILE not in export(tables, tmp_path / "to", "--split", "test")


def test_shards_never_land_among_the_tables(tables):
    assert "inside the tables' folders" in export(tables, tables / TILE / "node", fails=True)


def test_tables_of_different_ages_are_not_joined(source, out, tmp_path):
    build(tile_source(source), out)
    save(tile_path(source, "train_000"), tile_arrays(7))
    build_part(source, out, "train", tables=["config"])
    assert "cannot be joined" in export(out, tmp_path / "to", "--records", "graphs", fails=True)
    assert "36 records" in export(out, tmp_path / "to")


def test_a_damaged_table_is_named(tables, tmp_path):
    flip_a_bit(path := next(tables.glob(f"{TILE}/training/split=train/*")))
    output = export(tables, tmp_path / "to", *TILE_TRAIN, fails=True)
    assert path.name in output
    assert "tile-assets build" in output


def test_a_graph_past_the_limit_is_refused_with_a_way_out(sample_out, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_records, "MAX_BYTES", 1000)
    options = ("--collection", LAYOUT, "--records", "graphs")
    assert "--max-configs" in export(sample_out, tmp_path, *options, fails=True)

"""Real TensorFlow as the other party, and the `tf.data` reader against the NumPy one."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.dagster.serving import free_port
from tests.tfrecord.compare import plainly
from tile_assets import TileAssetsError, tfrecord

pytestmark = pytest.mark.slow

BOTH = ["large", "small"]


def stored_lists(tf, data):
    features = tf.train.Example.FromString(data).features.feature
    return {
        name: list(getattr(feature, feature.WhichOneof("kind") or "float_list").value)
        for name, feature in features.items()
    }


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_tensorflow_alone_parses_what_we_write(tf, tmp_path, varied, compression):
    tfrecord.write(varied, tmp_path, compression=compression)
    features = tfrecord.describe(tmp_path)
    raw = tf.data.TFRecordDataset(
        str(tmp_path / "train_00000.tfrecord"), (compression or "").upper()
    )
    for data, record in zip(raw.as_numpy_iterator(), plainly(varied), strict=True):
        lists = stored_lists(tf, data)
        for name, (shape, values) in record.items():
            assert lists[name] == values
            assert tuple(lists.get(features[name].shape_key, ())) == shape


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_we_read_what_tensorflow_writes(tf, tmp_path, varied, compression):
    expected = []
    for index, record in enumerate(varied):
        example = tf.train.Example()
        lists = example.features.feature
        lists["floats"].float_list.value.extend(record["image"].ravel())
        lists["integers"].int64_list.value.extend(record["integers"])
        lists["raw"].bytes_list.value.extend([record["raw"], b""])
        with tf.io.TFRecordWriter(str(tmp_path / f"part-{index}"), compression) as writer:
            writer.write(example.SerializeToString())
        expected.append(
            {"floats": record["image"].ravel(), "integers": record["integers"]}
            | {"raw": np.array([record["raw"], b""], object)}
        )
    assert plainly(tfrecord.read(tmp_path / "part-*")) == plainly(expected)
    with pytest.raises(TileAssetsError, match="give `read` a pattern"):
        tfrecord.read(tmp_path)


def test_the_dataset_restores_shapes_and_knows_the_fixed_ones(tf, tmp_path, varied):
    folder = tmp_path / "odd [name]*"
    tfrecord.write(varied, folder, examples_per_file=4, compression="gzip")
    dataset = tfrecord.dataset(folder)
    assert plainly(dataset) == plainly(varied)
    assert len(dataset) == 10
    assert dataset.element_spec["image"] == tf.TensorSpec([None, 4, 2], tf.float32)
    assert dataset.element_spec["fixed"] == tf.TensorSpec([2, 3], tf.float32)
    assert dataset.element_spec["flag"] == tf.TensorSpec([], tf.bool)


@pytest.mark.parametrize("values", [[0.1, None, 1e300], [[0.1], [], [1e300, None]]])
def test_kept_float64_is_exact(tf, tmp_path, values):
    records = [{"y": value} for value in values]
    tfrecord.write(records, tmp_path, float64="keep")
    assert plainly(tfrecord.dataset(tmp_path)) == plainly(records)


def test_batches_are_padded_and_tell_the_true_shapes(tf, tmp_path, varied):
    tfrecord.write(varied, tmp_path)
    dataset = tfrecord.dataset(tmp_path, batch_size=4, drop_remainder=True)
    assert dataset.element_spec["image"].shape.as_list() == [4, None, 4, 2]
    first, _ = dataset.as_numpy_iterator()
    assert first["integers/shape"].tolist() == [[0], [10], [20], [30]]
    assert first["integers"][1].tolist() == [*varied[1]["integers"], *[0] * 20]
    assert first["image/shape"][0] == b"a name that looks like ours 0"


@pytest.mark.parametrize(
    "options",
    [
        {"collection": "large", "rank": 1, "world_size": 3},
        {"collection": "small", "rank": 0, "world_size": 50},
        {"collection": BOTH, "weights": "equal", "seed": 3},
        {"collection": BOTH, "weights": [0, 1]},
        {"collection": BOTH, "rank": 0, "world_size": 50},
    ],
    ids=str,
)
def test_both_readers_give_the_same_records_in_the_same_order(tf, pair, options):
    dataset = tfrecord.dataset(pair, **options)
    assert plainly(dataset.as_numpy_iterator()) == plainly(tfrecord.read(pair, **options))


def test_shuffling_is_seeded_and_loses_nothing(tf, pair):
    def passes(seed):
        dataset = tfrecord.dataset(pair, collection=BOTH, shuffle=10, seed=seed, batch_size=2000)
        return [batch["id"].tolist() for batch in dataset.repeat(2).as_numpy_iterator()]

    first, second = passes(0)
    assert [first, second] == passes(0) != passes(1)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(-40, 1200))
    assert max(first[:50]) > 1000, "the last shard comes early too"


def test_a_chain_is_the_same_in_both_readers_and_is_checked(tf, twins):
    expected = plainly(tfrecord.read(twins, chain=["id", "gap"]))
    assert plainly(tfrecord.dataset(twins, chain=["id", "gap"])) == expected
    assert len(list(tfrecord.dataset(twins, chain=["id"], shuffle=3))) == 5
    with pytest.raises(tf.errors.InvalidArgumentError, match="differs between right"):
        list(tfrecord.dataset(twins, chain=True))


def test_a_mixed_dataset_never_calls_back_into_python(tf, pair):
    graph = tfrecord.dataset(pair, collection=BOTH, batch_size=8)._as_serialized_graph().numpy()
    assert b"TFRecordDataset" in graph
    assert b"PyFunc" not in graph


def test_a_cut_shard_is_reported_before_training_starts(tf, tmp_path, varied):
    tfrecord.write(varied, tmp_path)
    shard = tmp_path / "train_00000.tfrecord"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(TileAssetsError, match=rf"{shard}: the file is cut .* offset \d"):
        tfrecord.dataset(tmp_path)


def test_without_tensorflow_the_error_says_what_to_install(pair):
    script = (
        "import sys; sys.modules['tensorflow'] = None\n"
        "from tile_assets import tfrecord; tfrecord.dataset(sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-c", script, pair], capture_output=True, text=True)
    assert "pip install '.[tensorflow]'" in result.stderr


def test_sequence_examples_are_read_and_no_sound_file_is_called_damaged(tf, tmp_path):
    def ints(*values):
        return tf.train.Feature(int64_list=tf.train.Int64List(value=values))

    steps = {
        "even": [ints(1, 2), ints(3, 4)],
        "ragged": [ints(1), ints()],
        "id": [ints(5)],
        "no": [],
    }
    record = tf.train.SequenceExample(
        context=tf.train.Features(feature={"id": ints(7)}),
        feature_lists={"feature_list": {name: {"feature": each} for name, each in steps.items()}},
    )
    with tf.io.TFRecordWriter(str(path := tmp_path / "a.tfrecord")) as writer:
        writer.write(record.SerializeToString())
        writer.write(tf.compat.v1.Event(wall_time=1.5).SerializeToString())
    records = tfrecord.read(path)
    assert {name: [step.tolist() for step in each] for name, each in next(records).items()} == {
        "id": [7],
        "even": [[1, 2], [3, 4]],
        "ragged": [[1], []],
        "feature_lists/id": [[5]],
        "no": [],
    }
    with pytest.raises(TileAssetsError, match="is intact, but is not a usable") as raised:
        next(records)
    assert "delete" not in str(raised.value)


def test_an_empty_source_of_no_weight_and_a_negative_zero_are_as_in_numpy(tf, tmp_path):
    for name, records in {"empty": [], "plus": [{"v": 0.0}], "minus": [{"v": -0.0}]}.items():
        tfrecord.write(records, tmp_path / name)
    for options in (
        {"collection": ["empty", "plus"], "weights": [0, 1]},
        {"collection": ["plus", "minus"], "chain": True},
    ):
        (found,) = tfrecord.dataset(tmp_path, **options).as_numpy_iterator()
        assert [found] == list(tfrecord.read(tmp_path, **options))


STRATEGY = """
import json, sys, tensorflow as tf, tile_assets as ta

strategy = tf.distribute.MultiWorkerMirroredStrategy()
dataset = strategy.experimental_distribute_dataset(ta.tfrecord.dataset(sys.argv[1], batch_size=4))
local = strategy.experimental_local_results
print(json.dumps([local(batch["id"])[0].numpy().tolist() for batch in dataset]))
"""


def test_two_workers_of_a_strategy_read_each_record_once(tmp_path):
    tfrecord.write(({"id": number} for number in range(17)), tmp_path, examples_per_file=5)
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": n}} for n in range(2)]
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", STRATEGY, tmp_path],
            env=os.environ | {"TF_CONFIG": json.dumps(task), "no_proxy": "127.0.0.1"},
            stdout=subprocess.PIPE,
        )
        for task in tasks
    ]
    try:
        first, second = (json.loads(each.communicate(timeout=200)[0]) for each in workers)
    finally:
        for each in workers:
            each.kill()
    assert len(first) == len(second)
    assert sorted(number for batch in first + second for number in batch) == list(range(17))


def test_a_generator_that_a_strategy_may_divide_again_is_refused(tmp_path, monkeypatch):
    import tensorflow as tf

    tfrecord.write([{"id": 1}, {"id": 2}], tmp_path)
    cluster = {"worker": ["127.0.0.1:1"] * 2}
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}})
    )

    def generated(**ranks):
        spec = {"id": tf.TensorSpec((), tf.int64)}
        return list(
            tf.data.Dataset.from_generator(
                lambda: tfrecord.read(tmp_path, **ranks), output_signature=spec
            )
        )

    assert len(generated(world_size=1)) == 2
    with pytest.raises(tf.errors.OpError, match="Pass world_size=1"):
        generated()


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_ranks_take_equal_steps_with_varying_shapes(tmp_path, drop_remainder):
    records = 11 if drop_remainder else 13
    tfrecord.write(({"id": n, "x": np.ones(1 + n % 3)} for n in range(records)), tmp_path)
    options = {"world_size": 3, "batch_size": 2, "drop_remainder": drop_remainder}
    ranks = [tfrecord.dataset(tmp_path, rank=rank, **options) for rank in range(3)]
    seen = [[batch["id"].numpy().tolist() for batch in rank] for rank in ranks]
    assert {*map(len, ranks), *map(len, seen)} == {1 if drop_remainder else 3}
    ids = sorted(number for rank in seen for batch in rank for number in batch)
    assert ids == ([0, 1, 3, 4, 7, 8] if drop_remainder else list(range(13)))

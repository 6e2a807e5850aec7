import json
import re
from collections import Counter

import numpy as np
import pytest

from tests.tfrecord.compare import plainly
from tile_assets import TileAssetsError, tfrecord
from tile_assets._src.tfrecord.framing import frame


@pytest.fixture
def shard(tmp_path):
    """Three records of one length."""
    tfrecord.write(({"id": index} for index in range(3)), tmp_path)
    return tmp_path / "train_00000.tfrecord"


def test_any_changed_byte_is_reported_with_its_file_and_offset(shard):
    good = shard.read_bytes()
    size = len(good) // 3
    for at in range(len(good)):
        shard.write_bytes(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        with pytest.raises(
            TileAssetsError, match=rf"{shard}: bad check.*offset {at - at % size}\."
        ):
            list(tfrecord.read(shard.parent))


def test_a_cut_anywhere_is_reported_with_its_file_and_offset(shard):
    good = shard.read_bytes()
    size = len(good) // 3
    for at in range(len(good)):
        shard.write_bytes(good[:at])
        with pytest.raises(TileAssetsError, match=rf"{shard}: .* cut .*offset {at - at % size}\."):
            list(tfrecord.read(shard.parent))


def test_a_cut_or_changed_gzip_shard_is_reported(tmp_path, varied):
    tfrecord.write(varied[:2], tmp_path, compression="gzip")
    shard = tmp_path / "train_00000.tfrecord"
    good = shard.read_bytes()
    changed = [good[:at] + bytes([good[at] ^ 255]) + good[at + 1 :] for at in (-200, -20, -6)]
    for bad in [*(good[:at] for at in range(len(good))), *changed]:
        shard.write_bytes(bad)
        with pytest.raises(TileAssetsError, match=rf"{shard}: .*offset \d"):
            list(tfrecord.read(tmp_path))


def test_extra_records_and_a_lost_shard_are_reported(shard):
    shard.write_bytes(shard.read_bytes() * 2)
    with pytest.raises(TileAssetsError, match="more than the 3 described"):
        list(tfrecord.read(shard.parent))
    shard.unlink()
    with pytest.raises(TileAssetsError, match=f"lacks {shard.name}"):
        tfrecord.read(shard.parent)


@pytest.mark.parametrize("data", [b"plain text", b"\x0a\x7f", b"\x0a" + b"\xff" * 20])
def test_a_record_that_is_no_example_is_reported(tmp_path, data):
    (tmp_path / "other").write_bytes(b"".join(frame(data)))
    with pytest.raises(TileAssetsError, match=r"other: .* not a usable tf.train.Example"):
        list(tfrecord.read(tmp_path / "other"))


def test_a_plain_record_whose_length_spells_the_gzip_magic_is_read(tmp_path):
    tfrecord.write([{"x": bytes(0x8B1F - 23)}], tmp_path)
    assert (tmp_path / "train_00000.tfrecord").read_bytes().startswith(b"\x1f\x8b")
    assert len(list(tfrecord.read(tmp_path))) == 1


def test_a_newer_description_is_neither_read_nor_replaced(shard):
    path = shard.with_name("train_feature_desc.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    for use in (tfrecord.read, lambda folder: tfrecord.write([], folder)):
        with pytest.raises(TileAssetsError, match="Upgrade"):
            use(shard.parent)


@pytest.mark.parametrize("world_size", [1, 3, 4, 12])
def test_ranks_share_the_records_evenly(tmp_path, varied, world_size):
    tfrecord.write(varied, tmp_path, examples_per_file=4)
    shares = [
        [record["id"] for record in tfrecord.read(tmp_path, rank=rank, world_size=world_size)]
        for rank in range(world_size)
    ]
    assert [index for share in shares for index in share] == list(range(10))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "holds large, small"),
        ({"collection": "smal"}, "Did you mean small"),
        ({"collection": "small", "split": "test"}, "it has only train"),
        ({"collection": "small", "rank": 1}, "Pass both"),
        ({"collection": "small", "rank": 2, "world_size": 2}, "no rank 2"),
        ({"collection": "small", "weights": "equal"}, "need a list"),
        ({"collection": []}, "at least one"),
        ({"collection": ["small", "small"]}, "name of its own"),
        *(
            ({"collection": ["large", "small"], "weights": weights}, "a number for each of large")
            for weights in ("even", [1], [0, 0], [1, -1], [1, np.nan], {"large": 1, "tiny": 1}, 3)
        ),
        ({"collection": ["large", "small"], "weights": [1e-12, 1]}, "Raise the smallest"),
        ({"collection": ["large", "small"], "seed": -1}, "seed is -1"),
        ({"collection": ["large", "small"], "chain": True}, "large has 1,200, small has 40"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(pair, options, message):
    with pytest.raises(TileAssetsError, match=re.escape(message)):
        tfrecord.read(pair, **options)


def mix(pair, **options):
    return list(tfrecord.read(pair, collection=["large", "small"], **options))


def test_a_mixed_record_has_every_feature_and_vectors_line_up_by_name(pair):
    records = {record["id"]: record for record in mix(pair)}
    expected = [
        {"id": 5, "vector": [1, 2, 0], "edges": np.ones((2, 2)), "tag": "", "weights": [0, 0]}
        | {"large_loss_multiplier": 1, "small_loss_multiplier": 0},
        {"id": -1, "vector": [0, 20, 30], "edges": np.ones((0, 2)), "tag": "t", "weights": [1, 1]}
        | {"large_loss_multiplier": 0, "small_loss_multiplier": 1},
    ]
    assert plainly([records[5], records[-1]]) == plainly(expected)
    assert (records[-1]["edges"].dtype, records[5]["weights"].dtype) == (np.int64, np.float32)
    vector = tfrecord.describe(pair, collection=["large", "small"])["vector"]
    assert (vector.shape, vector.names) == ((3,), ("a", "b", "c"))


@pytest.mark.parametrize(
    ("weights", "large", "small"),
    [
        ("size", 1200, 40),
        ("equal", 1200, 1200),
        ([0.75, 0.25], 1200, 400),
        ({"small": 1, "large": 60}, 2400, 40),
        (np.array([0, 1]), 0, 40),
    ],
)
def test_a_pass_keeps_to_the_weights_and_holds_every_record(pair, weights, large, small):
    ids = np.array([record["id"] for record in mix(pair, weights=weights)])
    assert ids[ids >= 0].tolist() == [index % 1200 for index in range(large)]
    assert ids[ids < 0].tolist() == [-1 - index % 40 for index in range(small)]
    assert np.mean(ids[: len(ids) // 3] < 0) == pytest.approx(small / len(ids), abs=0.06)


def test_the_seed_decides_the_order(pair):
    first, again, other = ([r["id"] for r in mix(pair, seed=seed)] for seed in (1, 1, 2))
    assert first == again != other


def test_ranks_of_a_mix_share_its_records_even_when_they_outnumber_a_collection(pair):
    seen = Counter(r["id"] for rank in range(50) for r in mix(pair, rank=rank, world_size=50))
    assert seen == Counter(range(-40, 1200))
    share = mix(pair, weights="equal", rank=0, world_size=50)
    assert Counter(record["small_loss_multiplier"] for record in share) == {0: 24, 1: 24}


def test_features_that_disagree_between_collections_are_named(tmp_path):
    tfrecord.write([{"x": 1}], tmp_path / "a")
    tfrecord.write([{"x": [1]}], tmp_path / "b")
    with pytest.raises(TileAssetsError, match="'x' is int64 of rank 0 in a, but int64 of rank 1"):
        tfrecord.read([tmp_path / "a", tmp_path / "b"])


def test_chained_collections_become_one_record(twins):
    first, *rest = tfrecord.read(twins, chain=["id", "gap"])
    expected = {"id": 0, "gap": np.nan, "image": [1, 2], "text": "no. 0"}
    expected |= {"left_y": 0, "right_y": 0, "left_loss_multiplier": 1, "right_loss_multiplier": 1}
    assert plainly([first]) == plainly([expected])
    assert [record["right_y"] for record in rest] == [-1, -2, -3, -4]


def test_chained_collections_must_agree_on_what_they_share(twins):
    with pytest.raises(TileAssetsError, match="Record 1: 'y' differs"):
        list(tfrecord.read(twins, chain=True))
    with pytest.raises(TileAssetsError, match="Cannot chain on 'text'"):
        tfrecord.read(twins, chain=["text"])

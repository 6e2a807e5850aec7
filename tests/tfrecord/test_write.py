import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.building import flip_a_bit
from tests.tfrecord.compare import contents, plainly, stamps
from tile_assets import TileAssetsError, tfrecord
from tile_assets._src.tfrecord import example


def factorize(count, start=0):
    return ({"id": index} for index in range(start, start + count))


def ids(folder, **options):
    return [record["id"] for record in tfrecord.read(folder, **options)]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_records_come_back_in_order_with_their_shapes(tmp_path, varied, compression):
    written = tfrecord.write(iter(varied), tmp_path, examples_per_file=4, compression=compression)
    shards = [f"train_0000{index}.tfrecord" for index in range(3)]
    assert sorted(os.listdir(tmp_path)) == [*shards, "train_feature_desc.json"]
    assert (written.records, written.shards) == (10, 3)
    assert written.bytes == sum((tmp_path / name).stat().st_size for name in shards)
    records = list(tfrecord.read(tmp_path))
    assert plainly(records) == plainly(varied)
    types = [type(records[1][name]) for name in ("id", "flag", "raw", "image/shape")]
    assert types == [np.int64, np.bool_, bytes, str]
    assert records[1]["image"].flags.writeable


def test_the_description_covers_all_records(tmp_path):
    records = [{"x": np.zeros((2, 3), "f4"), "late": []}] * 4
    records += [{"late": [1], "x": np.zeros((5, 3), "f4")}]
    tfrecord.write(records, tmp_path, split="dev", examples_per_file=2, names={"x": "rgb"})
    description = json.loads((tmp_path / "dev_feature_desc.json").read_text())
    x, late = description["features"].values()
    assert (x["type"], x["shape"], x["fixed"]) == ("float32", [None, 3], False)
    assert x["names"] == ["r", "g", "b"]
    assert (late["type"], late["shape"]) == ("int64", [None])
    assert [shard["records"] for shard in description["shards"]] == [2, 2, 1]


def test_float64_and_null_are_stored_as_the_description_states(tmp_path):
    records = [{"y": 0.1}, {"y": None}]
    tfrecord.write(records, tmp_path)
    note = tfrecord.describe(tmp_path)["y"].note
    assert "rounded" in note
    assert "NaN" in note
    np.testing.assert_array_equal(
        [r["y"] for r in tfrecord.read(tmp_path)], np.float32([0.1, None])
    )
    tfrecord.write([*records, {"y": 1e300}], tmp_path, float64="keep")
    np.testing.assert_array_equal([r["y"] for r in tfrecord.read(tmp_path)], [0.1, np.nan, 1e300])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"x": [1.5]}, "is float32 of rank 1, but in record 0 it is int64 of rank 1"),
        ({"x": [[1]]}, "is int64 of rank 2"),
        ({"x": ["a"]}, "is string"),
        ({"x": [None]}, "A null counts as a float"),
        ({"x": [[1], [1, 2]]}, "ragged"),
        ({"x": [1, "a"]}, "holds int and str"),
        ({"x": [2**63]}, "too large for int64"),
        ({"x": [2**63, -1]}, "too large for int64"),
        ({"x": [2**70]}, "too large for int64"),
        ({"x": [1e39]}, "too large for float32"),
        ({"x": [1j]}, "complex"),
        ({"x": ["\ud800"]}, "not valid Unicode"),
        ({"x": {"a": 1}}, "holds dict"),
        ({"x": np.ma.array([1], mask=[True])}, "masked"),
        ({"y": [1]}, "but not in record 2"),
    ],
)
def test_a_bad_record_is_named_and_what_was_there_stays(tmp_path, bad, cause):
    tfrecord.write(factorize(3), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(TileAssetsError, match=re.escape(cause)) as raised:
        tfrecord.write([{"x": [1]}, {"x": [2, 3]}, bad], tmp_path, examples_per_file=1)
    assert "record 2" in str(raised.value)
    assert "'x'" in str(raised.value)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "options",
    [
        {"split": "../up"},
        {"examples_per_file": 0},
        {"compression": "zip"},
        {"float64": "exact"},
        {"names": {"id": ["a"]}},
        {"names": {"nothing": ["a"]}},
    ],
)
def test_bad_options_are_named(tmp_path, options):
    with pytest.raises(TileAssetsError, match=next(iter(options))):
        tfrecord.write(factorize(1), tmp_path, **options)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("records", [{"x": 1}, [(1, 2)], [{}], 7])
def test_what_is_not_records_is_refused(tmp_path, records):
    with pytest.raises(TileAssetsError, match="dicts"):
        tfrecord.write(records, tmp_path)


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(example, "MAX_BYTES", 1000)
    with pytest.raises(TileAssetsError, match=r"record 0.*2 GiB.*'big'"):
        tfrecord.write([{"small": 1, "big": np.zeros(250, "f4")}], tmp_path)


def test_records_reach_the_disk_while_more_are_still_to_come(tmp_path):
    def records():
        for index in range(20):
            on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*.part"))
            assert on_disk >= (index - 2) * 2**20
            yield {"x": np.zeros(2**18, "f4")}

    assert tfrecord.write(records(), tmp_path).records == 20


def test_no_records_make_a_complete_empty_split(tmp_path):
    assert tfrecord.write([], tmp_path).shards == 0
    assert ids(tmp_path) == []


def test_current_output_is_left_alone_and_a_smaller_one_leaves_no_old_shards(tmp_path):
    tfrecord.write(factorize(3), tmp_path, split="train_1")
    tfrecord.write(factorize(9), tmp_path, examples_per_file=2)
    before = stamps(tmp_path)
    assert not tfrecord.write(factorize(9), tmp_path, examples_per_file=2).changed
    assert stamps(tmp_path) == before
    assert tfrecord.write(factorize(3), tmp_path, examples_per_file=2).shards_written == 1
    assert len(list(tmp_path.glob("train_0*"))) == 2
    assert ids(tmp_path) == ids(tmp_path, split="train_1") == [0, 1, 2]


@pytest.mark.parametrize("ours_too", [False, True])
@pytest.mark.parametrize("name", ["train_00007.tfrecord", "train_feature_desc.json"])
def test_files_of_others_need_replace(tmp_path, name, ours_too):
    if ours_too:
        tfrecord.write(factorize(1), tmp_path)
    (tmp_path / name).write_text("{}")
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(TileAssetsError, match=f"{name}.*replace=True"):
        tfrecord.write(factorize(1), tmp_path)
    assert contents(tmp_path) == before
    tfrecord.write(factorize(1), tmp_path, replace=True)
    assert set(contents(tmp_path)) == {
        "notes.txt",
        "train_00000.tfrecord",
        "train_feature_desc.json",
    }


@pytest.mark.parametrize("step", range(9))
def test_an_interruption_at_any_step_never_looks_complete(tmp_path, monkeypatch, step):
    tfrecord.write(factorize(8), tmp_path, examples_per_file=2)
    steps = iter(range(100))

    def interruptible(action):
        def act(*arguments, **options):
            if next(steps) == step:
                raise KeyboardInterrupt
            return action(*arguments, **options)

        return act

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interruptible(Path.replace))
        patch.setattr(Path, "unlink", interruptible(Path.unlink))
        with pytest.raises(KeyboardInterrupt):
            tfrecord.write(factorize(4, 100), tmp_path, examples_per_file=2)
    if (tmp_path / "train_feature_desc.json").exists():
        assert ids(tmp_path) in ([*range(8)], [*range(100, 104)])
    else:
        with pytest.raises(TileAssetsError, match="interrupted"):
            ids(tmp_path)
    tfrecord.write(factorize(1), tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["train_00000.tfrecord", "train_feature_desc.json"]


def test_a_killed_writer_is_cleaned_up_after_and_never_needed_tensorflow(tmp_path):
    script = """
import os, sys
sys.modules["tensorflow"] = None
from tile_assets import tfrecord
tfrecord.write([{"id": 1}], sys.argv[1], split="valid")
assert len(list(tfrecord.read(sys.argv[1]))) == 1
tfrecord.write(({"id": i if i < 5 else os._exit(9)} for i in range(9)), sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    with pytest.raises(TileAssetsError, match="interrupted"):
        ids(tmp_path)
    tfrecord.write(factorize(2), tmp_path)
    assert not list(tmp_path.glob(".*"))


def test_writers_of_one_split_take_turns(tmp_path):
    def write(start):
        return tfrecord.write(factorize(200, start), tmp_path, examples_per_file=10)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(0, 8000, 1000)))
    found = ids(tmp_path)
    assert found == list(range(found[0], found[0] + 200))


def test_a_url_is_not_mistaken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TileAssetsError, match="not a known scheme"):
        tfrecord.write(factorize(1), "nosuch://bucket/records")
    assert os.listdir(tmp_path) == []


def test_writing_again_mends_a_flipped_bit(tmp_path):
    tfrecord.write(factorize(50), tmp_path, examples_per_file=np.int64(30))
    flip_a_bit(tmp_path / "train_00001.tfrecord")
    assert tfrecord.write(factorize(50), tmp_path, examples_per_file=30).shards_written == 1
    assert ids(tmp_path) == list(range(50))


def test_names_may_come_from_a_generator(tmp_path):
    names = {"x": (f"x{at}" for at in range(2))}
    tfrecord.write([{"x": [1, 2]}] * 2, tmp_path, names=names)
    assert tfrecord.describe(tmp_path)["x"].names == ("x0", "x1")


def test_a_pattern_goes_to_any_depth_and_a_file_is_not_called_a_missing_folder(tmp_path):
    tfrecord.write(factorize(3), tmp_path / "a/b")
    assert len(ids(tmp_path / "**/*.tfrecord")) == 3
    with pytest.raises(TileAssetsError, match="it is a file"):
        tfrecord.describe(tmp_path / "a/b/train_00000.tfrecord")

"""Order, ranks, groups and resuming, on real files."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
from itertools import groupby, islice

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.loaders.rows.writing import flat, ids, write, write_ids
from tile_assets import Batches, TileAssetsError


@pytest.fixture
def data(tmp_path):
    return write_ids(tmp_path / "data", [[40, 7], [], [1, 52]])


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(
    files=st.lists(st.lists(st.integers(0, 19), max_size=4), min_size=1, max_size=5),
    batch_size=st.integers(2, 9),
    world=st.integers(1, 4),
    memory=st.sampled_from([1500, 4000, "1MB"]),
    shuffle=st.booleans(),
    group=st.sampled_from([None, 1, 3, 11]),
)
@pytest.mark.slow
def test_rows_come_once_in_equal_steps_and_resume_at_every_step(
    tmp_path_factory, files, batch_size, world, memory, shuffle, group
):
    total = sum(map(sum, files))
    sizes = group and np.bincount(
        np.sort(np.random.default_rng(0).integers(0, total // group + 1, total))
    )
    folder = write_ids(tmp_path_factory.mktemp("data"), files, sizes)
    options = {"shuffle": shuffle, "memory": memory, "group_by": group and "key"}
    try:
        ranks = [
            Batches(folder, batch_size, rank=r, world_size=world, **options) for r in range(world)
        ]
    except TileAssetsError as error:
        assume("impossible" not in str(error))
        raise
    seen, keys = [], []
    for batches in ranks:
        batches.set_epoch(2)
        states, epoch = [batches.state_dict()], []
        for batch in batches:
            assert batch["twice"].tolist() == (2 * batch["id"]).tolist()
            epoch.append(batch["id"].tolist())
            states.append(json.loads(json.dumps(batches.state_dict())))
            if group:
                runs = [(key, len(list(run))) for key, run in groupby(batch["key"])]
                assert batch["group_sizes"].tolist() == [size for _, size in runs]
                keys += [key for key, _ in runs]
        assert len(epoch) == len(batches) == len(ranks[0])
        seen += flat(epoch)
    assert sorted(seen) == list(range(total))
    assert len(keys) == len(set(keys))
    resumed = Batches(folder, batch_size, rank=world - 1, world_size=world, **options)
    for step, state in enumerate(states):
        resumed.load_state_dict(state)
        assert ids(resumed) == epoch[step:]


def test_order_follows_seed_and_epoch_alone(data):
    batches = Batches(data, 10)
    first = ids(batches)
    batches.set_epoch(0)
    copied = pickle.loads(pickle.dumps(batches))
    assert first == ids(batches) == ids(Batches(data, 10)) == ids(copied)
    assert first != ids(Batches(data, 10, seed=1))
    batches.set_epoch(1)
    assert first != ids(batches) != ids(Batches(data, 10, seed=1))
    assert flat(ids(Batches(data, 10, shuffle=False))) == list(range(100))


def test_a_batch_mixes_many_files_on_a_small_budget(tmp_path):
    folder = write_ids(tmp_path, [[2000]] * 16)
    batches = Batches(folder, 200, ["id", "file"], memory="40kB")
    assert min(len(set(batch["file"])) for batch in batches) >= 6


def test_batches_stay_valid_and_writable_after_later_ones(data):
    kept = list(Batches(data, 5, ["id"], memory=400))
    assert sorted(flat(ids(kept))) == list(range(100))
    assert all(batch["id"].flags.writeable for batch in kept)


def test_a_loaded_state_outlasts_set_epoch_of_its_epoch_and_applies_once(data):
    batches = Batches(data, 10)
    batches.set_epoch(4)
    whole = ids(batches)
    batches.set_epoch(4)
    list(islice(batches, 3))
    other = Batches(data, 10)
    other.load_state_dict(batches.state_dict())
    other.set_epoch(4)
    assert ids(islice(other, 2)) == whole[3:5]
    assert other.state_dict()["step"] == 5
    other.set_epoch(4)
    assert ids(other) == whole
    other.load_state_dict(batches.state_dict())
    other.set_epoch(5)
    assert len(ids(other)) == 10


def test_resuming_does_not_read_what_came_before(tmp_path):
    folder = write_ids(tmp_path, [[50]] * 40)
    options = {"batch_size": 10, "columns": ["id", "file"], "memory": "12kB"}
    batches = Batches(folder, **options)
    steps = iter(batches)
    early = {file for batch in islice(steps, 50) for file in batch["file"]}
    list(islice(steps, 140))
    resumed = Batches(folder, **options)
    resumed.load_state_dict(batches.state_dict())
    rest = ids(steps)
    for file in early:
        (folder / f"part-{file}.parquet").unlink()
    assert len(rest) == 10
    assert ids(resumed) == rest


def test_a_state_serves_a_copy_of_the_data(data, tmp_path):
    batches = Batches(data, 10)
    steps = iter(batches)
    next(steps)
    copy = Batches(shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copy), 10)
    copy.load_state_dict(batches.state_dict())
    assert ids(copy) == ids(steps)


def test_a_state_refuses_changed_data_of_the_same_size_and_statistics(tmp_path):
    options = {"compression": "none", "use_dictionary": False}
    path = write(tmp_path / "a.parquet", {"id": [1, 2, 3, 4]}, **options)
    state = Batches(path).state_dict()
    write(path, {"id": [1, 3, 2, 4]}, **options)
    os.utime(path, (1, 1))
    with pytest.raises(TileAssetsError, match="data has changed"):
        Batches(path).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"seed": 1}, "seed"),
        ({"batch_size": 9}, "batch_size"),
        ({"rank": 0, "world_size": 2}, "world_size"),
        ({"memory": 3000}, "same memory"),
    ],
)
def test_a_state_refuses_settings_that_give_another_order(data, options, named):
    with pytest.raises(TileAssetsError, match=named):
        Batches(data, **{"batch_size": 10, **options}).load_state_dict(
            Batches(data, 10).state_dict()
        )


@pytest.mark.parametrize("change", [{"version": 2}, {"step": -1}, {"step": 11}, {"epoch": "1"}])
def test_a_damaged_state_is_refused(data, change):
    batches = Batches(data, 10)
    with pytest.raises(TileAssetsError, match="state_dict"):
        batches.load_state_dict(batches.state_dict() | change)


def test_a_file_that_changes_under_the_loader_is_an_error(data):
    batches = Batches(data)
    write(data / "part-0.parquet", {"id": [1]})
    with pytest.raises(TileAssetsError, match=r"part-0\.parquet has changed"):
        list(batches)


def test_groups_may_span_files_and_have_null_keys(tmp_path):
    write(tmp_path / "0.parquet", {"key": [None, None, 5]}, row_group_size=1)
    write(tmp_path / "1.parquet", {"key": [5, 5, 5, 6]})
    batches = Batches(tmp_path, 3, group_by="key", dtype="float32", shuffle=False)
    assert [batch["group_sizes"].tolist() for batch in batches] == [[2], [4], [1]]


@pytest.mark.parametrize("row_group", [1, 3])
def test_scattered_groups_are_refused_by_name(tmp_path, row_group):
    path = write(tmp_path / "a.parquet", {"key": ["a", "b", "a"]}, row_group_size=row_group)
    with pytest.raises(TileAssetsError, match=r"key = 'a' are not next.*Sort"):
        Batches(path, group_by="key")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.5}, "whole number"),
        ({"seed": -1}, "seed is -1"),
        ({"rank": 2, "world_size": 2}, "no rank 2"),
        ({"world_size": 2}, "Pass both"),
        ({"rank": 0, "world_size": 101}, "Equal steps are impossible"),
        ({"rank": 0, "world_size": 3, "batch_size": 1}, "Equal steps are impossible"),
        ({"rank": 0, "world_size": 3, "group_by": "file"}, "impossible: 2 groups"),
        ({"drop_last": True}, "100 rows cannot give 1 rank a full batch"),
        ({"drop_last": True, "group_by": "key"}, "drop_last cannot"),
        ({"group_by": "kee"}, "Did you mean key"),
        ({"memory": "lots"}, "not a size"),
        ({"memory": 100}, "One batch of 100 rows"),
    ],
)
def test_impossible_settings_are_refused_at_once(data, options, message):
    with pytest.raises(TileAssetsError, match=message):
        Batches(data, **options)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", (0, 1)),
        ("RANK=1 WORLD_SIZE=2", (1, 2)),
        ("HOROVOD_RANK=2 HOROVOD_SIZE=3", (2, 3)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4", (3, 4)),
        ("PMI_RANK=1 PMI_SIZE=5", (1, 5)),
        ("SLURM_PROCID=0 SLURM_NTASKS=6 SLURM_JOB_ID=9 SLURM_STEP_ID=0", (0, 6)),
        ("SLURM_PROCID=0 SLURM_NTASKS=6 SLURM_JOB_ID=9", (0, 1)),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=5 WORLD_SIZE=8", (5, 8)),
    ],
)
def test_rank_and_size_come_from_the_launcher(data, monkeypatch, environment, expected):
    for pair in environment.split():
        monkeypatch.setenv(*pair.split("="))
    batches = Batches(data)
    assert (batches.rank, batches.world_size) == expected
    assert len(flat(ids(Batches(data, world_size=1)))) == 100


def test_the_loader_imports_nothing_heavy(data):
    script = (
        "import sys, tile_assets.spark, tile_assets.transforms\n"
        "list(tile_assets.Batches(sys.argv[1], group_by='key'))\n"
        "print({'torch', 'pyspark', 'dagster', 'pandas', 'polars'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, data], text=True) == "set()\n"


def test_a_copy_has_a_position_of_its_own(tmp_path):
    batches = Batches(write_ids(tmp_path, [[20]]), 5)
    other = copy.copy(batches)
    other.set_epoch(7)
    assert (batches.state_dict()["epoch"], other.state_dict()["epoch"]) == (0, 7)

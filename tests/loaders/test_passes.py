"""Epochs and ranks, in one process."""

import copy
import pickle
import sys
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

import tile_assets as ta
from tests.building import build
from tests.loaders.rows.writing import ids, write_ids
from tests.loaders.test_launchers import tf_config
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets import Batches, GraphBatches, TileAssetsError


@pytest.fixture
def rows(tmp_path):
    data = write_ids(tmp_path / "data", [[50]])
    return lambda **options: Batches(data, 10, ["id"], **options)


def epoch(rows, number):
    batches = rows()
    batches.set_epoch(number)
    return ids(batches)


def test_each_pass_is_a_new_epoch_unless_it_is_pinned_or_unshuffled(rows):
    batches = rows()
    assert [ids(batches) for _ in range(2)] == [epoch(rows, 0), epoch(rows, 1)]
    batches.set_epoch(1)
    assert [ids(batches) for _ in range(2)] == [epoch(rows, 1), epoch(rows, 2)]
    plain = rows(shuffle=False)
    assert ids(plain) == ids(plain)


def test_a_look_at_one_batch_is_no_pass_and_a_longer_part_is(rows):
    batches = rows()
    next(iter(batches))
    assert ids(islice(batches, 2)) == epoch(rows, 0)[:2]
    for other in (copy.copy(batches), pickle.loads(pickle.dumps(batches)), batches):
        assert ids(other) == epoch(rows, 1)


def test_one_graph_brings_new_configs_in_each_pass_only_if_shuffled(source, out):
    save(tile_path(source, "only"), tile_arrays(configs=500))
    build(source, out)
    for shuffle, different in ((True, 3), (False, 1)):
        batches = GraphBatches(out=out, configs=8, shuffle=shuffle)
        assert len({str(next(iter(batches))["config_id"]) for _ in range(3)}) == different


def test_a_loop_that_counts_from_zero_continues_a_loaded_state(rows):
    saver, resumed = rows(), rows()
    saver.set_epoch(5)
    list(islice(saver, 2))
    resumed.load_state_dict(saver.state_dict())
    seen = []
    for count in (0, 1, 9):
        resumed.set_epoch(count)
        seen.append(ids(resumed))
    assert seen == [epoch(rows, 5)[2:], epoch(rows, 6), epoch(rows, 9)]


def test_a_state_from_after_the_loop_resumes_with_the_next_epoch(rows):
    saver, resumed = rows(), rows()
    for _ in saver:
        within = saver.state_dict()
    resumed.load_state_dict(within)
    assert [ids(resumed), ids(resumed)] == [[], epoch(rows, 1)]
    resumed.load_state_dict(saver.state_dict())
    assert ids(resumed) == epoch(rows, 1)
    resumed.load_state_dict(saver.state_dict())
    resumed.set_epoch(0)
    assert ids(resumed) == epoch(rows, 1)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (tf_config("worker", 1, worker=3), (1, 3)),
        (tf_config("worker", 1, chief=1, worker=3, evaluator=1), (2, 4)),
        (tf_config("evaluator", 0, worker=3, evaluator=1), (0, 1)),
        (tf_config("chief", 0, chief=1, worker=3, ps=1), (0, 1)),
    ],
)
def test_tf_config_counts_the_chief_and_the_workers(rows, monkeypatch, task, expected):
    monkeypatch.setenv("TF_CONFIG", task["TF_CONFIG"])
    assert (rows().rank, rows().world_size) == expected
    monkeypatch.setenv("TF_CONFIG", "{")
    with pytest.raises(TileAssetsError, match="TF_CONFIG is"):
        rows()


def test_torch_xla_is_asked_only_once_it_runs(rows, monkeypatch):
    """A mock, since torch_xla needs a PyTorch of its own version."""
    core = SimpleNamespace(_xla_runtime_is_initialized=lambda: False)
    monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(_XLAC=core))
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", runtime := SimpleNamespace())
    batches = rows()
    assert batches.world_size == 1
    core._xla_runtime_is_initialized = lambda: True
    core._xla_get_replication_devices_count = lambda: 4
    vars(runtime).update(is_spmd=lambda: False, global_ordinal=lambda: 3, world_size=lambda: 4)
    assert (batches.rank, batches.world_size) == (3, 4)


def test_tfrecord_readers_follow_the_launcher_unless_told_to_read_all(tmp_path, monkeypatch):
    ta.tfrecord.write(({"id": n} for n in range(6)), tmp_path)
    monkeypatch.setenv("HOROVOD_RANK", "1")
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    for source, share in ((tmp_path, [3, 4, 5]), (tmp_path / "*.tfrecord", [1, 3, 5])):
        assert np.ravel([record["id"] for record in ta.tfrecord.read(source)]).tolist() == share
        assert len(list(ta.tfrecord.read(source, world_size=1))) == 6


@pytest.mark.parametrize("shape", [{"graphs": 1}, {"max_nodes": 7}])
def test_drop_last_leaves_out_a_different_graph_in_each_epoch(source, out, shape):
    build(tile_source(source, 7), out)
    with pytest.raises(TileAssetsError, match="drop_last=True"):
        GraphBatches(out=out, rank=0, world_size=3, **shape)
    ranks = [GraphBatches(out=out, rank=r, world_size=3, drop_last=True, **shape) for r in range(3)]
    epochs = set()
    for _ in range(6):
        shares = [[name for batch in rank for name in batch["file_id"]] for rank in ranks]
        assert [len(share) for share in shares] == [len(rank) for rank in ranks] == [2, 2, 2]
        epochs.add(frozenset(name for share in shares for name in share))
    assert {len(names) for names in epochs} == {6}
    assert len(epochs) > 2
    assert (
        sum(len(batch["file_id"]) for batch in GraphBatches(out=out, graphs=4, drop_last=True)) == 7
    )

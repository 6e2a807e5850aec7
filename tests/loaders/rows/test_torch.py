"""Real DataLoader workers and ranks, in scripts, since this process may have run Polars."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests import needs
from tests.building import build
from tests.loaders.rows.writing import flat, ids, write, write_ids
from tests.npz_files import tile_source
from tile_assets import Batches, TileAssetsError

pytestmark = pytest.mark.slow

needs.extra("torch")

WORKERS = """
import gc, json, multiprocessing, sys
from itertools import islice
from torch.utils.data import DataLoader
from tile_assets import Batches, TileAssetsError
from tile_assets.torch import BatchDataset, BatchLoader

def batches(size=10):
    return Batches(sys.argv[1], size, memory=4000 if size == 10 else "1MB")

def ids(loader):
    return [batch["id"].tolist() for batch in loader]

def refusal(action):
    try:
        action()
    except TileAssetsError as error:
        return str(error)

if __name__ == "__main__":
    gc.disable()
    fork = {"multiprocessing_context": "fork"}
    found = {"types": {k: type(v).__name__ for k, v in next(iter(BatchDataset(batches()))).items()}}
    found["none"] = ids(DataLoader(BatchDataset(batches()), batch_size=None))
    found["idle"] = ids(BatchLoader(batches(200), num_workers=3, **fork))

    source = batches()
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = DataLoader(BatchDataset(source), batch_size=None, **options)
    found["epochs"] = []
    for epoch in range(2):
        source.set_epoch(epoch)
        found["epochs"].append(ids(loader))
    found["uncounted"] = refusal(source.state_dict)
    alone = batches()
    list(islice(alone, 4))
    source.load_state_dict(alone.state_dict())
    found["from_alone"], found["after"] = ids(loader), ids(loader)

    loader = BatchLoader(batches(), num_workers=3, **fork)
    states, found["whole"] = [loader.state_dict()], []
    for batch in loader:
        found["whole"].append(batch["id"].tolist())
        states.append(loader.state_dict())
    loader = BatchLoader(batches(), num_workers=3, persistent_workers=True, **fork)
    found["resumed"] = []
    for state in states:
        loader.load_state_dict(state)
        first = ids(islice(iter(loader), min(1, 11 - len(found["resumed"]))))
        loader.load_state_dict(loader.state_dict())
        found["resumed"].append(first + ids(loader))
    other = BatchLoader(batches(), num_workers=2, **fork)
    other.load_state_dict(states[4])
    found["other_workers"] = refusal(lambda: ids(other))
    del loader, other
    found["left"] = len(multiprocessing.active_children())
    print(json.dumps(found))
"""

RANK = """
import datetime, json, sys, torch
import torch.distributed as dist
from tile_assets import Batches
from tile_assets.torch import BatchLoader

batches = Batches(sys.argv[1], 8, ["id", "twice"], dtype={"twice": "float32"}, group_by="key")
patience = datetime.timedelta(seconds=120)
dist.init_process_group("gloo", "file://" + sys.argv[2], patience, batches.world_size, batches.rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
seen = []
for batch in BatchLoader(batches, num_workers=2, multiprocessing_context="fork"):
    optimizer.zero_grad()
    model(batch["twice"][:, None]).square().mean().backward()
    optimizer.step()
    seen.append(batch["id"].tolist())
dist.barrier()
dist.destroy_process_group()
print(json.dumps({"seen": seen, "len": len(batches), "weight": model.module.weight.item()}))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data"), [[50, 3], [1], [49]], [9, *[2] * 40, 13, 1])


@pytest.fixture(scope="module")
def found(data, tmp_path_factory):
    script = tmp_path_factory.mktemp("script") / "workers.py"
    script.write_text(WORKERS)
    return json.loads(subprocess.check_output([sys.executable, script, data], timeout=300))


def expected(data, epoch=0):
    batches = Batches(data, 10, memory=4000)
    batches.set_epoch(epoch)
    return ids(batches)


def test_numbers_become_tensors(found):
    assert found["types"] == {"id": "Tensor", "twice": "Tensor", "key": "ndarray", "file": "Tensor"}


def test_any_number_of_workers_gives_the_same_batches_once(found, data):
    assert found["none"] == expected(data)
    assert sorted(found["whole"]) == sorted(expected(data))
    assert sorted(flat(found["idle"])) == list(range(103))


def test_set_epoch_reaches_persistent_workers(found, data):
    assert [sorted(epoch) for epoch in found["epochs"]] == [
        sorted(expected(data, n)) for n in (0, 1)
    ]


def test_workers_resume_at_every_step(found):
    assert found["resumed"] == [found["whole"][step:] for step in range(12)]


def test_workers_take_up_a_single_process_state_once(found, data):
    assert sorted(found["from_alone"]) == sorted(expected(data)[4:])
    assert found["after"] == found["epochs"][1]


def test_persistent_workers_end_with_their_loader(found):
    assert found["left"] == 0


def test_a_state_that_would_be_wrong_is_refused(found):
    assert "BatchLoader" in found["uncounted"]
    assert "num_workers=3" in found["other_workers"]


def test_two_gloo_processes_train_an_epoch_in_step(data, tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-c", RANK, data, tmp_path / "rendezvous"]
    ranks = [
        subprocess.Popen(command, env=environment | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        first, second = (json.loads(rank.communicate(timeout=300)[0]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert len(first["seen"]) == len(second["seen"]) == first["len"] == second["len"]
    assert sorted(flat(first["seen"] + second["seen"])) == list(range(103))
    assert first["weight"] == second["weight"]


REBUILT = """
import sys, tile_assets as ta
from tile_assets.torch import BatchLoader

def labels(loader):
    return sorted(y for batch in loader for y in batch["y"].tolist())

if __name__ == "__main__":
    old = ta.Batches.from_table(out=sys.argv[1], batch_size=2, snapshot=1)
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = BatchLoader(ta.Batches.from_table(out=sys.argv[1], batch_size=2), **options)
    assert labels(loader) != labels(old)
    old.set_epoch(1)
    loader.load_state_dict(old.state_dict())
    assert labels(loader) == labels(old)
"""


def test_workers_that_are_already_running_follow_a_state_to_its_snapshot(source, out, tmp_path):
    for seed in (0, 1):
        build(tile_source(source), out, max_configs=4, seed=seed)
    (tmp_path / "script.py").write_text(REBUILT)
    subprocess.run([sys.executable, tmp_path / "script.py", out], check=True)


def test_times_stay_numpy_and_what_is_no_loader_is_refused(tmp_path):
    from tile_assets.torch import BatchLoader

    times = np.array(["2024-02-29"], "datetime64[us]")
    (batch,) = BatchLoader(Batches(write(tmp_path / "a.parquet", {"at": times})))
    assert batch["at"].tolist() == times.tolist()
    with pytest.raises(TileAssetsError, match="is not a Batches"):
        BatchLoader([1], num_workers=2)


IN_A_SPAWNED_WORKER = """
import json, os, sys
import torch
from torch.utils.data import DataLoader, IterableDataset
from tile_assets import Batches, TileAssetsError

class Making(IterableDataset):
    def __init__(self, **options):
        self.options = options
    def __iter__(self):
        try:
            yield sum(len(batch["id"]) for batch in Batches(sys.argv[1], 10, **self.options))
        except TileAssetsError as error:
            yield str(error)

def report(*options):
    datasets = torch.utils.data.ChainDataset([Making(**each) for each in options])
    loader = DataLoader(datasets, None, num_workers=1, multiprocessing_context="spawn")
    print(json.dumps(list(loader)), flush=True)

def as_a_rank(_):
    report({}, {"rank": 1, "world_size": 2})

if __name__ == "__main__":
    report({})
    torch.multiprocessing.spawn(as_a_rank)
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    report({}, {"world_size": 1})
"""


def test_a_spawned_worker_of_what_may_be_a_rank_must_be_told_its_rank(tmp_path):
    (script := tmp_path / "job.py").write_text(IN_A_SPAWNED_WORKER)
    data = write_ids(tmp_path / "data", [[20, 20]])
    printed = subprocess.check_output([sys.executable, script, data], text=True, timeout=200)
    alone, child, launched = map(json.loads, printed.splitlines())
    assert (alone, child[1], launched[1]) == ([40], 20, 40)
    assert "cannot tell its rank" in child[0]
    assert "cannot tell its rank" in launched[0]

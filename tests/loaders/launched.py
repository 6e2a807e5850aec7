"""One rank of a job. It reads in every way, and writes down what it saw.

    python -m tests.loaders.launched FOLDER LAUNCHER RANK PORT

It is a program of its own, since a test's process has run Polars and must not fork.
"""

import json
import os
import sys
import time
from itertools import islice
from pathlib import Path

import torch
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import tile_assets as ta
from tile_assets.torch import BatchDataset, BatchLoader


class Wrapper(IterableDataset):
    """A user's own dataset, which knows nothing of workers."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches

    def state_dict(self):
        return self.batches.state_dict()

    def load_state_dict(self, state):
        self.batches.load_state_dict(state)


class Records(IterableDataset):
    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        return ta.tfrecord.read(self.folder)


def stateful(dataset, workers):
    return StatefulDataLoader(dataset, batch_size=None, num_workers=workers, collate_fn=dict)


def readers(folder):
    """By name, a function that makes a new reader."""
    sources = {
        "rows": lambda: ta.Batches(folder / "rows", 10, ["id"]),
        "graphs": lambda: ta.GraphBatches(out=folder / "out", graphs=1, configs=2),
    }
    adapters = {
        "BatchLoader": lambda batches, workers: BatchLoader(batches, num_workers=workers),
        "BatchDataset": lambda batches, workers: stateful(BatchDataset(batches), workers),
        "a wrapper": lambda batches, workers: stateful(Wrapper(batches), workers),
    }
    found = dict(sources)
    for workers in (0, 2):
        found[f"records, {workers} workers"] = lambda w=workers: stateful(
            Records(folder / "records"), w
        )
        for name, source in sources.items():
            for adapter, adapt in adapters.items():
                key = f"{name}, {adapter}, {workers} workers"
                found[key] = lambda s=source, a=adapt, w=workers: a(s(), w)
    return found


def keys(batches):
    def of(batch):
        ids = batch["id"] if "id" in batch else batch["file_id"]
        return ids.reshape(-1).tolist()

    return [of(batch) for batch in batches]


def observe(reader, make):
    first, steps = keys(reader), iter(reader)
    begun, state = keys(islice(steps, 3)), reader.state_dict()
    passes = [first, begun + keys(steps), keys(reader)]
    resumed = make()
    resumed.load_state_dict(state)
    return {"passes": passes, "resumed": [begun + keys(resumed), keys(resumed)]}


def observe_dataset(folder):
    dataset = ta.tfrecord.dataset(folder / "records", batch_size=17, shuffle=20)
    return {"passes": [keys(dataset.as_numpy_iterator()) for _ in range(3)]}


def wait_for(path):
    while not path.exists():
        time.sleep(0.02)


def start_group(launcher, rank, port):
    if launcher == "torch.distributed":
        torch.distributed.init_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2
        )
        return torch.distributed.destroy_process_group
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    return jax.distributed.shutdown


def snapshots_around_a_build(folder, launcher, rank, port):
    """The test commits a snapshot after rank 0 has opened the tables, and before rank 1 does."""
    where = {"out": folder / "changing"}
    if rank == 1:
        wait_for(folder / "committed")
    early = [ta.GraphBatches(**where), ta.Batches.from_table(**where, batch_size=4)]
    if rank == 0:
        (folder / "opened").touch()
    stop = start_group(launcher, rank, port)
    if rank == 0:  # As for validation on one rank, which must wait for no other.
        list(ta.GraphBatches(**where, graphs=2, world_size=1))
        list(ta.GraphBatches(**where, graphs=3))
    late = ta.Batches.from_table(**where, batch_size=4)
    return stop, [[len(list(each)), each.snapshot] for each in (*early, late)]


def main(folder, launcher, rank, port):
    makers, found = readers(folder), {}
    made = {name: make() for name, make in makers.items()}  # Before any process group.
    if "TEST_GROUP" in os.environ:
        stop, found["snapshots"] = snapshots_around_a_build(folder, launcher, rank, port)
    found |= {name: observe(made[name], make) for name, make in makers.items()}
    found["dataset"] = observe_dataset(folder)
    (folder / f"{launcher}.{rank}.json").write_text(json.dumps(found))
    if "TEST_GROUP" in os.environ:
        (folder / f"done.{rank}").touch()
        wait_for(folder / f"done.{1 - rank}")  # Rank 0 hosts the group's store.
        stop()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))

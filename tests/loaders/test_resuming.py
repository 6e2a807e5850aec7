"""A job that stops in mid-epoch goes on exactly, under each framework."""

import json
import subprocess
import sys

import pytest

from tests import needs
from tests.loaders.rows.writing import flat, write_ids
from tile_assets import tfrecord

pytestmark = pytest.mark.slow

JOBS = """
import json, sys, lightning, torch, tile_assets as ta
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from itertools import chain, islice
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info
from pathlib import Path
from torchdata.stateful_dataloader import StatefulDataLoader
from tile_assets.torch import BatchDataset, BatchLoader

def rows(**options):
    return ta.Batches(sys.argv[1], 10, ["id"], **options)

def pytorch(**options):
    loader = BatchLoader(rows(), **options)
    return loader, loader

def fabric(**options):
    loader = BatchLoader(rows(), **options)
    return lightning.Fabric(accelerator="cpu").setup_dataloaders(loader), loader

def accelerate(**options):
    loader = BatchLoader(rows(), **options)
    return Accelerator(cpu=True).prepare(loader), loader

def stateful_accelerate(**options):
    settings = DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = Accelerator(cpu=True, dataloader_config=settings)
    loader = accelerator.prepare(BatchLoader(rows(), **options))
    return loader, loader

def torchdata(**options):
    loader = StatefulDataLoader(BatchDataset(rows()), batch_size=None, **options)
    return loader, loader

def loop(make, options):
    "Three epochs. Then the same from a state that was saved after four steps of the second."
    (loader, keeper), whole, resumed = make(**options), [], []
    for _ in range(3):
        for batch in loader:
            whole.append(batch["id"].tolist())
            if len(whole) == 15:
                state = keeper.state_dict()
    loader, keeper = make(**options)
    keeper.load_state_dict(state)
    return whole, [batch["id"].tolist() for _ in range(2) for batch in loader]

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        return self.weight.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def trainer(options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    folder, seen = f"{sys.argv[2]}/{len(options)}", []
    for checkpoint in (None, f"{folder}/step=15.ckpt"):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "{step}", every_n_train_steps=15, save_top_k=-1
        )
        job = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], **quiet)
        job.fit(model := Model(), BatchLoader(rows(), **options), ckpt_path=checkpoint)
        seen.append(model.seen)
    return seen

class Wrapper(IterableDataset):
    def __init__(self, batches):
        self.batches = batches
    def __iter__(self):
        yield from self.batches

class Striding(Wrapper):
    def __iter__(self):
        worker = get_worker_info()
        return islice(chain(self.batches), worker.id, None, worker.num_workers)

def own_share():
    return {"rank": get_worker_info().id, "world_size": get_worker_info().num_workers}

class Ranking(Wrapper):
    def __iter__(self):
        yield from rows(**own_share())

class Records(Wrapper):
    def __iter__(self):
        return ta.tfrecord.read(f"{sys.argv[2]}/records", **own_share())

class OwnFile(Wrapper):
    def __iter__(self):
        return iter(ta.Batches(sorted(Path(sys.argv[1]).iterdir())[get_worker_info().id], 10))

class Seeding(Wrapper):
    def __iter__(self):
        torch.manual_seed(get_worker_info().num_workers)
        yield from BatchDataset(self.batches)

class Making(Wrapper):
    def __iter__(self):
        return iter(rows())

if __name__ == "__main__":
    found = {}
    for name, options in {
        "alone": {},
        "workers": {"num_workers": 2},
        "persistent": {"num_workers": 2, "persistent_workers": True},
    }.items():
        found[f"lightning {name}"] = trainer(options)
        for make in (pytorch, fabric, accelerate, stateful_accelerate, torchdata):
            try:
                found[f"{make.__name__} {name}"] = loop(make, options)
            except ta.TileAssetsError as error:
                found[f"{make.__name__} {name}"] = str(error)
    chained = ChainDataset([BatchDataset(rows()), Wrapper(rows())])
    loader = DataLoader(chained, batch_size=None, num_workers=2, persistent_workers=True)
    found["after breaks"] = []
    for steps in range(5, 12):
        list(islice(loader, steps))
        found["after breaks"].append([batch["id"].tolist() for batch in loader])
    graphs = BatchLoader(ta.GraphBatches(out=sys.argv[3], configs=4, shuffle=False))
    loader = lightning.Fabric(accelerator="cpu").setup_dataloaders(graphs)
    found["unshuffled"] = [[batch["config_id"].tolist() for batch in loader] for _ in range(2)]
    kinds = Wrapper, Striding, Ranking, Making, Records, OwnFile, Seeding
    datasets = {kind.__name__: kind(rows()) for kind in kinds}
    for name, dataset in (datasets | {"twice": Wrapper(BatchDataset(rows()))}).items():
        loader = DataLoader(dataset, batch_size=None, num_workers=3)
        found[name] = []
        for _ in range(3):
            torch.manual_seed(0)
            found[name].append([batch["id"].tolist() for batch in loader])
    open(f"{sys.argv[2]}/found.json", "w").write(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory, sample_out):
    for module in ("lightning", "accelerate", "torchdata"):
        needs.extra(module)
    folder = tmp_path_factory.mktemp("jobs")
    (folder / "jobs.py").write_text(JOBS)
    data = write_ids(folder / "data", [[50, 3], [1], [49]])
    tfrecord.write(({"id": [number]} for number in range(103)), folder / "records")
    subprocess.run(
        [sys.executable, folder / "jobs.py", data, folder, sample_out], check=True, timeout=300
    )
    return json.loads((folder / "found.json").read_text())


def assert_three_different_epochs(epochs):
    assert [sorted(flat(each)) for each in epochs] == [list(range(103))] * 3
    assert len({str(sorted(each)) for each in epochs}) == 3


@pytest.mark.parametrize("workers", ["alone", "workers", "persistent"])
@pytest.mark.parametrize(
    "job", ["pytorch", "lightning", "fabric", "accelerate", "stateful_accelerate", "torchdata"]
)
def test_a_job_resumes_at_its_step_and_goes_on_to_the_next_epoch(found, job, workers):
    if job == "accelerate" and workers != "alone":
        assert "use_stateful_dataloader" in found[f"{job} {workers}"]
        return
    whole, resumed = found[f"{job} {workers}"]
    assert_three_different_epochs([whole[:11], whole[11:22], whole[22:]])
    assert resumed == whole[15:]


@pytest.mark.parametrize("dataset", ["Wrapper", "Striding", "Seeding", "twice"])
def test_a_users_dataset_has_each_row_once_and_a_new_epoch_in_each_pass(found, dataset):
    assert_three_different_epochs(found[dataset])


@pytest.mark.parametrize("dataset", ["Ranking", "Making", "Records", "OwnFile"])
def test_a_loader_that_is_made_in_a_worker_is_divided_once(found, dataset):
    assert [sorted(flat(each)) for each in found[dataset]] == [list(range(103))] * 3


def test_persistent_workers_stay_in_one_epoch_after_an_early_break(found):
    for batches in found["after breaks"]:
        assert sorted(flat(batches)) == sorted([*range(103)] * 2)


def test_a_frameworks_count_does_not_change_an_unshuffled_loader(found):
    first, second = found["unshuffled"]
    assert first == second != []

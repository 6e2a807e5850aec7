"""Two real CPU processes under Lightning and Accelerate, and a shell as Slurm starts one."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests import needs
from tests.loaders.rows.writing import flat, write_ids
from tile_assets import Batches, GraphBatches

pytestmark = pytest.mark.slow

LOADERS = """
import json, sys, torch, tile_assets as ta
from pathlib import Path
from tile_assets.torch import BatchLoader

DATA, OUT, NOTES = sys.argv[1:4]

def rows(**options):
    return ta.Batches(DATA, 10, ["id"], **options)

def graphs():
    return ta.GraphBatches(out=OUT, graphs=4)

def note(rank, *values):
    with Path(NOTES, f"{rank}.notes").open("a") as file:
        print(json.dumps(values), file=file)
"""

LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def training_step(self, batch):
        keys = batch["id"] if "id" in batch else batch["file_id"]
        note(self.global_rank, self.current_epoch, keys.tolist())
        return self.weight.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

if __name__ == "__main__":
    make, strategy, workers = globals()[sys.argv[4]], sys.argv[5], int(sys.argv[6])
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    for epochs in (2, 4):
        loader = BatchLoader(make(), num_workers=workers)  # Before any process group.
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy=strategy, max_epochs=epochs, **quiet,
            default_root_dir=NOTES,
        )
        trainer.fit(Model(), loader, ckpt_path=next(Path(NOTES).glob("*/*.ckpt"), None))
"""

ACCELERATE = """
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration

loader = BatchLoader(rows())
for dispatch in (None, False):
    settings = DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = Accelerator(cpu=True, dataloader_config=settings)
    for make in (rows, graphs):
        try:
            list(accelerator.prepare(BatchLoader(make())))
        except ta.TileAssetsError as error:
            note(accelerator.process_index, "refused", str(error))
note(accelerator.process_index, "read", [batch["id"].tolist() for batch in loader])
accelerator.wait_for_everyone()
torch.distributed.destroy_process_group()
"""


@pytest.fixture
def launch(tmp_path, sample_out):
    """Runs a script once for each environment, side by side, and returns the ranks' notes."""
    data = write_ids(tmp_path / "data", [[50, 3], [1], [49]])
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    group["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

    def launched(script, *arguments, environments=({},)):
        (tmp_path / "script.py").write_text(LOADERS + script)
        command = [sys.executable, tmp_path / "script.py", data, sample_out, tmp_path, *arguments]
        ranks = [subprocess.Popen(command, env=os.environ | group | own) for own in environments]
        try:
            assert [rank.wait(timeout=300) for rank in ranks] == [0] * len(ranks)
        finally:
            for rank in ranks:
                rank.kill()
        return [
            [*map(json.loads, (tmp_path / f"{rank}.notes").read_text().splitlines())]
            for rank in (0, 1)
        ]

    return launched


@pytest.mark.parametrize(
    ("make", "strategy", "workers"), [("rows", "ddp", "0"), ("graphs", "ddp_fork", "2")]
)
def test_lightning_ranks_share_out_each_epoch_in_its_own_order_also_after_resuming(
    launch, tmp_path, sample_out, make, strategy, workers
):
    needs.extra("lightning")
    for rank, notes in enumerate(launch(LIGHTNING, make, strategy, workers)):
        share = {"rank": rank, "world_size": 2}
        expected, key = (
            (Batches(tmp_path / "data", 10, ["id"], **share), "id")
            if make == "rows"
            else (GraphBatches(out=sample_out, graphs=4, **share), "file_id")
        )
        for epoch in range(4):
            expected.set_epoch(epoch)
            seen = sorted(keys for number, keys in notes if number == epoch)
            assert seen == sorted(batch[key].tolist() for batch in expected)


def test_accelerate_is_refused_a_second_sharding_and_its_way_out_loses_nothing(launch):
    needs.extra("accelerate")
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    ranks = launch(ACCELERATE, environments=[shared | {"RANK": r, "LOCAL_RANK": r} for r in "01"])
    for notes in ranks:
        assert [what for what, _ in notes] == ["refused"] * 4 + ["read"]
        assert "Prepare only the model and the optimizer" in notes[0][1]
    assert sorted(flat(ranks[0][-1][1] + ranks[1][-1][1])) == list(range(103))


@pytest.mark.parametrize(
    ("shell", "size"), [("set -m; {}; true", 1), ("exec {}", 4)], ids=["typed", "task"]
)
def test_a_command_typed_in_sruns_shell_reads_everything_and_a_task_says_its_rank_once(
    tmp_path, shell, size
):
    data = write_ids(tmp_path / "data", [[40]])
    slurm = "JOB_ID=7 STEP_ID=0 PROCID=0 NTASKS=4 STEP_NUM_TASKS=4 PTY_PORT=1 TASK_PID=$$"
    code = "import sys, tile_assets as t; print([t.Batches(sys.argv[1]).world_size for _ in 'ab'])"
    exports = " ".join(f"SLURM_{pair}" for pair in slurm.split())
    done = subprocess.run(
        [
            "bash",
            "-c",
            f"export {exports}; " + shell.format('"$@"'),
            "-",
            sys.executable,
            "-c",
            code,
            data,
        ],
        start_new_session=True,  # As Slurm starts a task.
        capture_output=True,
        text=True,
    )
    assert json.loads(done.stdout) == [size] * 2
    assert done.stderr.count("rank 0 of 4, detected from SLURM_PROCID") == (size == 4)

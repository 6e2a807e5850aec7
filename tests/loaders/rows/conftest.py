import os

import pytest


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("RANK", "WORLD_SIZE", "HOROVOD_", "OMPI_", "PMI_", "MV2_", "SLURM_")):
            monkeypatch.delenv(name)

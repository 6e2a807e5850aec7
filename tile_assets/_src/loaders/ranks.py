"""This process's rank and world size."""

import json
import logging
import os
from collections.abc import Mapping
from functools import cache
from typing import Any

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.callers import is_called_from, may_miss_parents_group
from tile_assets._src.loaders.process_groups import Group, process_group
from tile_assets._src.utils.arguments import check_int

# Innermost first: torchrun or Horovod may itself have been started by MPI or Slurm.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)

TF_CONFIG, ACCELERATE = "TF_CONFIG", "accelerate.data_loader"


class Ranks:
    """A value that the caller leaves out comes from a process group, or else the launcher."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._size = None if world_size is None else check_int("world_size", world_size, 1)
        self._rank = None if rank is None else check_int("rank", rank, 0)
        if self._rank is None and self._size == 1:
            self._rank = 0
        self._is_open = self._rank is None or self._size is None
        found = (process_group() or _launched(os.environ)) if self._is_open else None
        is_unknown = self._is_open and not found
        if is_unknown and (self._rank or self._size):
            raise TileAssetsError(
                "Only one of rank and world_size is given, and no launcher has set the other. "
                "Pass both."
            )
        if is_unknown and may_miss_parents_group():
            raise TileAssetsError(
                "This spawned DataLoader worker cannot tell its rank, so every rank would read all "
                "the data. Find rank and world_size in the dataset's __init__, and pass them. If "
                "there is only one process, pass world_size=1."
            )
        self._take(found)

    @property
    def reads_alone(self) -> bool:
        return self._size == 1

    def current(self) -> tuple[int, int]:
        """Return the rank and world size now.

        A trainer may make its process group after the loaders.
        """
        if self._is_open and (found := process_group()) and found[:3] != self._found:
            self._take(found)
        return self._current

    def __getstate__(self) -> dict[str, Any]:
        self.current()  # A spawned worker has no group to ask.
        return vars(self)

    def refuse_second_sharding(self) -> None:
        """Raise if the framework that is reading would divide this rank's share again."""
        if self.current()[1] > 1 and is_called_from(ACCELERATE):
            raise accelerate_error()
        is_from_tf_config = self._found[2] == TF_CONFIG and self._current[1] > 1
        if is_from_tf_config and is_called_from("tensorflow.python.data."):
            raise TileAssetsError(
                "TF_CONFIG gives this worker a share of the data, and a tf.distribute strategy may "
                "divide a generator's dataset again. Pass world_size=1 to leave that to the "
                "strategy. Or pass rank and world_size, and turn its auto-sharding off."
            )

    def _take(self, found: Group | None) -> None:
        rank, size, source = self._found = (found or Group(0, 1, ""))[:3]
        rank, size = rank if self._rank is None else self._rank, self._size or size
        if not 0 <= rank < size:
            raise TileAssetsError(
                f"There is no rank {rank} in a world_size of {size}. Ranks count from 0: "
                "check the arguments, or the launcher's environment."
            )
        self._current = rank, size
        if source:
            _announce(rank, size, source)


@cache
def _announce(rank: int, size: int, source: str) -> None:
    logging.getLogger("tile_assets").warning(
        f"tile-assets: this process reads as rank {rank} of {size}, detected from {source}. "
        "Pass rank and world_size to choose otherwise."
    )


def accelerate_error() -> TileAssetsError:
    return TileAssetsError(
        "Accelerate's prepare shards these batches a second time, which loses most of them. "
        "Prepare only the model and the optimizer, and move each batch with "
        "accelerate.utils.send_to_device(batch, accelerator.device)."
    )


def _launched(environment: Mapping[str, str]) -> Group | None:
    if found := _tensorflow_cluster(environment.get(TF_CONFIG, "")):
        return found
    for names in _LAUNCHERS:
        texts = [environment.get(name, "") for name in names]
        if not all(texts) or (names[0] == "SLURM_PROCID" and _is_alone(environment)):
            continue
        try:
            return Group(int(texts[0]), int(texts[1]), " and ".join(names))
        except ValueError:
            raise TileAssetsError(
                f"{names[0]}={texts[0]} and {names[1]}={texts[1]} must be whole numbers. "
                "Correct them, or pass rank and world_size."
            ) from None
    return None


def _tensorflow_cluster(text: str) -> Group | None:
    """Return this task's place among the chief and the workers, which all train."""
    try:
        config = json.loads(text or "{}")
        cluster, task = config.get("cluster", {}), config.get("task", {})
        chiefs, workers = (len(cluster.get(job, ())) for job in ("chief", "worker"))
        # With parameter servers, the chief defines one dataset for all workers.
        if task.get("type") not in ("chief", "worker") or cluster.get("ps") or chiefs + workers < 2:
            return None
        rank = int(task["index"]) + (chiefs if task["type"] == "worker" else 0)
    except (ValueError, TypeError, AttributeError, KeyError):
        raise TileAssetsError(
            f"TF_CONFIG is {text!r}, which is not JSON with a cluster and a task. Correct it, or "
            "pass rank and world_size."
        ) from None
    return Group(rank, chiefs + workers, TF_CONFIG)


def _is_alone(environment: Mapping[str, str]) -> bool:
    """Whether this is a Slurm batch script or shell, which are told the whole job's task count."""
    in_step = "SLURM_STEP_ID" in environment or "SLURM_STEPID" in environment
    is_batch_script = "SLURM_JOB_ID" in environment and not in_step
    # An srun that is typed in such a shell passes the shell's SLURM_PTY_PORT on. But its task 0
    # leads its own process group, and a command that is typed there is not in the shell's.
    is_task = environment.get("SLURM_TASK_PID") == str(os.getpgrp())
    is_typed = "SLURM_PTY_PORT" in environment and not is_task
    return environment["SLURM_PROCID"] == "0" and (is_batch_script or is_typed)

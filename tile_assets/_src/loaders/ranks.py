"""This process's rank and world size."""

import logging
import os
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from tile_assets._src.errors import TileAssetsError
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

_Found = tuple[int, int, str]
"""A rank, a world size, and what says so."""


class Ranks:
    """A value that the caller leaves out comes from PyTorch's process group, or the launcher."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._size = None if world_size is None else check_int("world_size", world_size, 1)
        self._rank = None if rank is None else check_int("rank", rank, 0)
        if self._rank is None and self._size == 1:
            self._rank = 0
        self._is_open = self._rank is None or self._size is None
        found = (_process_group() or _launched(os.environ)) if self._is_open else None
        if self._is_open and not found and (self._rank or self._size):
            raise TileAssetsError(
                "Only one of rank and world_size is given, and no launcher has set the other. "
                "Pass both."
            )
        self._take(found)

    def current(self) -> tuple[int, int]:
        """Return the rank and world size now.

        A trainer may make its process group after the loaders.
        """
        if self._is_open and (found := _process_group()) and found[:2] != self._found:
            self._take(found)
        return self._current

    def __getstate__(self) -> dict[str, Any]:
        self.current()  # A spawned worker has no group to ask.
        return vars(self)

    def _take(self, found: _Found | None) -> None:
        rank, size, source = found or (0, 1, "")
        self._found = rank, size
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
        f"tile-assets: this process reads as rank {rank} of {size}, going by {source}. "
        "Pass rank and world_size to choose otherwise."
    )


def _process_group() -> _Found | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size(), "torch.distributed"
    return None


def _launched(environment: Mapping[str, str]) -> _Found | None:
    for names in _LAUNCHERS:
        texts = [environment.get(name, "") for name in names]
        if not all(texts) or (names[0] == "SLURM_PROCID" and _is_alone(environment)):
            continue
        try:
            return int(texts[0]), int(texts[1]), " and ".join(names)
        except ValueError:
            raise TileAssetsError(
                f"{names[0]}={texts[0]} and {names[1]}={texts[1]} must be whole numbers. "
                "Correct them, or pass rank and world_size."
            ) from None
    return None


def _is_alone(environment: Mapping[str, str]) -> bool:
    """Whether this is a Slurm batch script or shell, which are told the whole job's task count."""
    in_step = "SLURM_STEP_ID" in environment or "SLURM_STEPID" in environment
    is_batch_script = "SLURM_JOB_ID" in environment and not in_step
    # An srun that is typed in such a shell passes the shell's SLURM_PTY_PORT on. But its task 0
    # leads its own process group, and a command that is typed there is not in the shell's.
    is_task = environment.get("SLURM_TASK_PID") == str(os.getpgrp())
    is_typed = "SLURM_PTY_PORT" in environment and not is_task
    return environment["SLURM_PROCID"] == "0" and (is_batch_script or is_typed)

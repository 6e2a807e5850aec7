"""Which of how many processes this one is."""

import os
from collections.abc import Mapping

from tile_assets._errors import TileAssetsError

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


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what the caller left open from the launcher's environment."""
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        launched = _launched(os.environ)
        if launched is None and (rank or world_size):
            raise TileAssetsError(
                "Only one of rank and world_size is given, and no launcher has set the other. "
                "Pass both."
            )
        found_rank, found_size = launched or (0, 1)
        rank = found_rank if rank is None else rank
        world_size = found_size if world_size is None else world_size
    if not 0 <= rank < world_size:
        raise TileAssetsError(
            f"There is no rank {rank} in a world_size of {world_size}. Ranks count from 0: "
            "check the arguments, or the launcher's environment."
        )
    return rank, world_size


def _launched(environment: Mapping[str, str]) -> tuple[int, int] | None:
    for names in _LAUNCHERS:
        texts = [environment.get(name, "") for name in names]
        if not all(texts) or (names[0] == "SLURM_PROCID" and _is_batch_script(environment)):
            continue
        try:
            return int(texts[0]), int(texts[1])
        except ValueError:
            raise TileAssetsError(
                f"{names[0]}={texts[0]} and {names[1]}={texts[1]} must be whole numbers. "
                "Correct them, or pass rank and world_size."
            ) from None
    return None


def _is_batch_script(environment: Mapping[str, str]) -> bool:
    """sbatch tells its one process the whole job's task count. Only srun starts the tasks."""
    in_step = "SLURM_STEP_ID" in environment or "SLURM_STEPID" in environment
    return "SLURM_JOB_ID" in environment and environment["SLURM_PROCID"] == "0" and not in_step

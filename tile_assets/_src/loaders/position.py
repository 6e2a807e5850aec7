"""The position within an epoch, and its saved form."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.utils.hashing import digest

_VERSION = 1


@dataclass(frozen=True)
class Position:
    """The steps before `step` are done. Of the rest, `workers` have delivered `taken`, in turn."""

    epoch: int = 0
    step: int = 0
    workers: int = 1
    taken: int = 0

    def after(self, steps: int, workers: int) -> "Position":
        if workers == 1:
            return Position(self.epoch, self.step + steps)
        return Position(self.epoch, self.step, workers, self.taken + steps)

    def remaining(self, total: int, worker: int = 0, workers: int = 1) -> range:
        """Return a worker's steps. They are consecutive, so that workers read different rows."""
        if self.step + self.taken >= total:
            return range(0)
        self.check_workers(total, workers)
        # A DataLoader asks worker 0 first, so it takes over from the one whose turn it was.
        done, lane = divmod(self.taken + worker, workers)
        size, longer = divmod(total - self.step, workers)
        start = self.step + lane * size + min(lane, longer)
        return range(start + done, start + size + (lane < longer))

    def check_workers(self, total: int, workers: int) -> None:
        if 0 < self.taken < total - self.step and workers != self.workers:
            raise TileAssetsError(
                f"The state was saved from a DataLoader with {self.workers} workers. "
                f"Finish its epoch with num_workers={self.workers}."
            )


class Data(Protocol):
    @property
    def stamp(self) -> str:
        """Return a value that stays the same while these files are untouched."""

    @property
    def digest(self) -> str:
        """Return a value that is the same for a copy of these files."""

    def check_unchanged(self) -> None: ...


def summarize_scaling(scaling: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return what a state keeps of a scaling. A checksum of its numbers allows for rounding."""
    if scaling is None:
        return None
    arrays = sorted(scaling["columns"].items())
    numbers = [number for _, pairs in arrays for pair in pairs.values() for number in pair]
    return {
        "method": scaling["method"],
        "columns": digest([(array, list(pairs)) for array, pairs in arrays]),
        "checksum": math.fsum(math.asinh(n) * (1 + at % 7) for at, n in enumerate(numbers)),
    }


def require_same_scaling(state: Mapping[str, Any], scaling: Mapping[str, Any] | None) -> None:
    now = summarize_scaling(scaling)
    saved = state.get("scaling", now)
    if isinstance(saved, Mapping) and now:
        is_same = all(saved.get(key) == now[key] for key in ("method", "columns"))
        is_same &= math.isclose(saved.get("checksum", math.nan), now["checksum"], rel_tol=1e-7)
    else:
        is_same = saved == now
    if not is_same:
        raise TileAssetsError(
            "The state was saved by a loader with another scaling, so the model would continue "
            "with other inputs. Use the same scale, drop_constant and fit_on, or pass the "
            "`scaling` that was saved with the model as scale."
        )


def save_state(position: Position, data: Data, settings: Mapping[str, Any]) -> dict[str, Any]:
    identity = {"stamp": data.stamp, "digest": data.digest}
    return {"version": _VERSION, **asdict(position), **settings, **identity}


def restore_position(
    state: Mapping[str, Any], data: Data, settings: Mapping[str, Any], steps: int
) -> Position:
    numbers = list(asdict(Position()))
    if (
        not isinstance(state, Mapping)
        or state.get("version") != _VERSION
        or not {*settings, "stamp", "digest"} <= set(state)
        or not all(type(state.get(key)) is int and state[key] >= 0 for key in numbers)
    ):
        raise TileAssetsError(
            "This is not a state that this version of tile-assets can resume. "
            "Pass what state_dict() returned, or upgrade if a newer version saved it."
        )
    data.check_unchanged()
    if state["stamp"] != data.stamp and state["digest"] != data.digest:
        raise TileAssetsError(
            "The data has changed since the state was saved, so resuming would repeat or miss "
            "rows. Restore the files, or start a new epoch with set_epoch."
        )
    for key, value in settings.items():
        if state[key] != value:
            arguments = "memory, columns and dtype" if key == "window_rows" else key
            raise TileAssetsError(
                f"The state was saved with {key}={state[key]!r}, and now it is {value!r}, which "
                f"gives another order. Use the same {arguments}, or start a new epoch with "
                "set_epoch."
            )
    position = Position(*(state[key] for key in numbers))
    if position.step + position.taken > steps:
        raise TileAssetsError(
            f"The state is at step {position.step + position.taken:,} of an epoch that has "
            f"{steps:,}. Pass what state_dict() returned."
        )
    return position

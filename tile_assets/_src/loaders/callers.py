"""Which code is reading a loader: a `DataLoader`'s worker, or a framework that shards by itself."""

import inspect
import logging
import sys
from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import NamedTuple


class Worker(NamedTuple):
    id: int
    total: int
    splits: bool
    """Whether we divide the data among the workers. If not, the user's dataset does."""

    @property
    def share(self) -> tuple[int, int]:
        return (self.id, self.total) if self.splits else (0, 1)


def is_in_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())


def dataloader_worker() -> Worker | None:
    """Return this process's place among the workers of a `DataLoader` over an iterable dataset."""
    data = sys.modules.get("torch.utils.data")
    info = data and data.get_worker_info()
    if not (data and info and isinstance(info.dataset, data.IterableDataset)):
        return None
    splitter = _dataset_that_splits()
    if splitter and info.id == 0:
        _announce(splitter)
    return Worker(info.id, info.num_workers, splits=not splitter)


def is_called_from(module_prefix: str) -> bool:
    return any(_module_of(frame).startswith(module_prefix) for frame in _callers())


def _dataset_that_splits() -> str | None:
    """Return the caller that divides the data among workers itself, if there is one.

    To do that, its code must ask `get_worker_info` for `num_workers`.
    """
    for frame in _callers():
        module = _module_of(frame)
        if frame.f_code.co_name == "_worker_loop":
            break
        if module.startswith("tile_assets."):
            continue
        names, owner = set(frame.f_code.co_names), frame.f_locals.get("self")
        if owner is not None:
            methods = inspect.getmembers(type(owner), inspect.isfunction)
            names.update(name for _, method in methods for name in method.__code__.co_names)
        if {"get_worker_info", "num_workers"} <= names:
            return f"{module}.{frame.f_code.co_qualname}"
    return None


@cache
def _announce(splitter: str) -> None:
    logging.getLogger("tile_assets").warning(
        f"tile-assets: {splitter} reads get_worker_info().num_workers, so dividing the data among "
        "workers is left to it."
    )


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))

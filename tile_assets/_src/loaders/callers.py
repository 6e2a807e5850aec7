"""Which code is reading a loader: a `DataLoader`'s worker, or a framework that shards by itself."""

import inspect
import logging
import multiprocessing
import os
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import NamedTuple

from tile_assets._src.utils.user_code import is_user_file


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


def may_miss_parents_group() -> bool:
    """Whether this is a spawned worker whose parent looks like a rank.

    Such a worker cannot see the parent's process group.
    """
    parent = multiprocessing.parent_process()
    if not (parent and is_in_worker()) or multiprocessing.get_start_method() == "fork":
        return False
    # Lightning sets this variable, and `torch.multiprocessing.spawn` starts ranks as children.
    return "MASTER_ADDR" in os.environ or parent.name != "MainProcess"


def dataloader_worker(splits: bool | None = True) -> Worker | None:
    """Return this process's place among the workers of a `DataLoader` over an iterable dataset.

    If `splits` is None, we split unless the dataset's code asks for the number of workers.
    """
    data = sys.modules.get("torch.utils.data")
    info = data and data.get_worker_info()
    if not (data and info and isinstance(info.dataset, data.IterableDataset)):
        return None
    if splits is None:
        splits = not {"get_worker_info", "num_workers"} <= _names_in_dataset(info.dataset)
    if not splits and info.id == 0:
        _announce(type(info.dataset).__name__)
    return Worker(info.id, info.num_workers, splits)


def splits_new_loader() -> bool | None:
    """Return False if a worker is making a loader for itself alone, and else None for undecided.

    Code that asks which worker it is may give each one its own ranks or files.
    """
    if not is_in_worker():
        return None
    dataset = sys.modules["torch.utils.data"].get_worker_info().dataset
    return False if "get_worker_info" in _names_in_dataset(dataset) else None


def pass_in_worker() -> object:
    """Return the caller that lasts for exactly this pass of the `DataLoader`, if any."""
    frames = (frame for frame in _callers() if _module_of(frame).endswith("._utils.fetch"))
    return next((frame.f_locals.get("self") for frame in frames), None)


def is_called_from(module_prefix: str) -> bool:
    return any(_module_of(frame).startswith(module_prefix) for frame in _callers())


def _names_in_dataset(dataset: object) -> set[str]:
    """Return the names that a dataset's methods, our callers and their helper functions use."""
    classes, pending = [type(dataset)], []
    for frame in _callers():
        if frame.f_code.co_name == "_worker_loop":
            break
        pending.append((frame.f_code, frame.f_globals))
        classes.append(type(frame.f_locals.get("self")))
    for each in set(classes):
        methods = inspect.getmembers(each, inspect.isfunction)
        pending += [(method.__code__, method.__globals__) for _, method in methods]

    names, seen = set[str](), set[CodeType]()
    while pending:
        code, namespace = pending.pop()
        if code in seen or str(namespace.get("__name__")).startswith(("tile_assets.", "torch.")):
            continue
        seen.add(code)
        names.update(code.co_names)
        helpers = [each for each in map(namespace.get, code.co_names) if inspect.isfunction(each)]
        pending += [
            (f.__code__, f.__globals__) for f in helpers if is_user_file(f.__code__.co_filename)
        ]
    return names


@cache
def _announce(dataset: str) -> None:
    logging.getLogger("tile_assets").warning(
        f"tile-assets: {dataset} uses get_worker_info, so it must divide the data among workers "
        "itself. To have that done for it, iterate over BatchDataset(batches)."
    )


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))

"""The PyTorch `DataLoader` over our loaders, and the conversion to PyTorch Geometric."""

import inspect
import os
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING, Any

from tile_assets._src.errors import TileAssetsError, import_extra
from tile_assets._src.loaders.cursor import Bookmark, Cursor
from tile_assets._src.loaders.loader import Loader, cursor_of
from tile_assets._src.loaders.position import Position
from tile_assets._src.loaders.rows.batches import Batches
from tile_assets._src.loaders.source import Batch

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch")


_MOST_WORKERS = 1024


class _SharedStart:
    """The workers' start position. It is in shared memory, so persistent workers see changes."""

    def __init__(self) -> None:
        self._allocate()

    def _allocate(self) -> None:
        self._owner = os.getpid()
        self._numbers = torch.zeros(len(astuple(Position())) + 2, dtype=torch.int64).share_memory_()
        self._claimed = torch.zeros(_MOST_WORKERS, dtype=torch.bool).share_memory_()

    def publish(self, bookmark: Bookmark) -> None:
        if self._owner != os.getpid() and not torch.utils.data.get_worker_info():
            self._allocate()  # Ranks that one parent started must not share it.
        numbers = (bookmark.snapshot or 0, bookmark.window_rows or 0, *astuple(bookmark.position))
        self._numbers[:] = torch.tensor(numbers)
        self._claimed[:] = False

    def bookmark(self) -> Bookmark:
        snapshot, window_rows, *position = self._numbers.tolist()
        return Bookmark(Position(*position), snapshot or None, window_rows or None)

    def claim(self, worker: int, workers: int) -> Bookmark:
        """Take the position for a new pass. A loaded state applies to one pass only."""
        bookmark = self.bookmark()
        if self._claimed[worker]:
            return replace(bookmark, position=Position(bookmark.position.epoch))
        self._claimed[worker::workers] = True
        return bookmark

    def check_counted(self) -> None:
        if self._claimed.any():
            raise TileAssetsError(
                "The workers of a plain DataLoader are reading these batches, so it is unknown "
                "how many have been used. Use tile_assets.torch.BatchLoader, which counts them."
            )


class BatchDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """For `DataLoader(dataset, batch_size=None)`. Numbers become tensors, and text stays NumPy.

    Any number of workers gives the same batches. Each worker has the whole `memory` budget.
    """

    def __init__(self, batches: Loader) -> None:
        if not isinstance(batches, Loader):
            raise TileAssetsError(
                f"{batches!r} is not a Batches. Pass tile_assets.Batches(...) or GraphBatches(...)."
            )
        self.batches = batches
        self._cursor = cursor = cursor_of(batches)
        if not isinstance(cursor.shared, _SharedStart):
            cursor.shared = _SharedStart()
            cursor.shared.publish(cursor.bookmark)
        self._shared = cursor.shared
        self._is_counted = False

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            return map(_tensors, self.batches)
        shared = self._shared
        start = (
            shared.bookmark() if self._is_counted else shared.claim(worker.id, worker.num_workers)
        )
        return self._share(start, worker.id, worker.num_workers)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order, for persistent workers too."""
        self._refuse_accelerate()
        self.batches.set_epoch(epoch)

    def _refuse_accelerate(self) -> None:
        """Raise under Accelerate's loaders, which are recognized by how they set the epoch."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") != "accelerate.data_loader":
            frame = frame.f_back
        if not frame or not torch.distributed.is_initialized():
            return
        # Rows that every rank has all of can be shared out again. Graphs would be cut apart.
        is_dealt = self.batches.world_size > 1 or not isinstance(self.batches, Batches)
        if is_dealt and torch.distributed.get_world_size() > 1:
            raise TileAssetsError(
                "Accelerate's prepare shards these batches a second time, which loses most of "
                "them. Prepare only the model and the optimizer, and move each batch with "
                "accelerate.utils.send_to_device(batch, accelerator.device)."
            )

    def _share(self, start: Bookmark, worker: int, workers: int) -> Iterator[dict[str, Any]]:
        # A generator, because an error in `__iter__` itself kills a persistent worker.
        yield from map(_tensors, self._cursor.read_as_worker(start, worker, workers))


@dataclass
class _LateEpoch:
    """Detects a late `set_epoch`. When Lightning resumes, it starts to iterate before that."""

    cursor: Cursor
    has_changed: bool = False

    def __call__(self, epoch: int) -> None:
        self.has_changed = epoch != self.cursor.start.epoch
        if self.has_changed:
            self.cursor.set_epoch(epoch)


class BatchLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """A DataLoader over `BatchDataset(batches)` that can resume. Options are DataLoader's."""

    def __init__(self, batches: Loader, **options: Any) -> None:
        for name in ("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler"):
            if options.pop(name, None):
                raise TileAssetsError(
                    f"BatchLoader takes no {name}: Batches makes the batches. Set it up there."
                )
        if not options.get("in_order", True):
            raise TileAssetsError("BatchLoader cannot resume with in_order=False. Leave it out.")
        dataset = BatchDataset(batches)
        options.setdefault("collate_fn", dict)  # PyTorch's own refuses an array of times.
        if options.get("num_workers") and cursor_of(batches).source.is_remote:
            # obstore does not survive a fork.
            options.setdefault("multiprocessing_context", "spawn")
        super().__init__(dataset, batch_size=None, **options)
        self.batches = batches
        self.dataset._is_counted = True
        # Lightning calls no other set_epoch. A method of ours here would be a cycle of references,
        # which keeps persistent workers alive.
        self.sampler.set_epoch = self._epoch = _LateEpoch(cursor_of(batches))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._epoch.has_changed = False
        return self._unless_outdated(self._started())

    def _unless_outdated(self, started: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        if self._epoch.has_changed:
            started, self._epoch.has_changed = self._started(), False
        yield from started

    def _started(self) -> Iterator[dict[str, Any]]:
        if not self.num_workers:
            in_process: Iterator[dict[str, Any]] = super().__iter__()
            return in_process
        cursor = cursor_of(self.batches)
        start = cursor.start
        start.check_workers(len(self.batches), self.num_workers)
        cursor.move_to(start)
        return cursor.count(start, super().__iter__(), self.num_workers)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order, for the workers too."""
        self.batches.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position. It counts the batches that were yielded, not those prefetched."""
        return self.batches.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a state."""
        self.batches.load_state_dict(state)


def to_pyg(batch: Mapping[str, Any]) -> Any:
    """Convert a batch of `GraphBatches`, of arrays or tensors, to a PyTorch Geometric `Batch`.

    `node_feat` becomes `x`, `senders` and `receivers` become `edge_index`, and `node_config_ids`
    becomes `node_config_index`. The other arrays keep their names. Padding is left out.
    """
    from tile_assets._src.loaders.graphs.graph_collate import graphs_of

    data = import_extra("torch_geometric.data", "pyg")
    if not isinstance(batch, Mapping) or "n_node" not in batch:
        raise TileAssetsError("to_pyg takes one batch of GraphBatches. Call it on each in turn.")
    graphs = []
    for graph in graphs_of(batch):
        names = {name: str(graph.pop(name)[0]) for name in ("file_id", "collection")}
        tensors = {name: torch.as_tensor(values) for name, values in graph.items()}
        tensors["x"] = tensors.pop("node_feat")
        tensors["edge_index"] = torch.stack([tensors.pop("senders"), tensors.pop("receivers")])
        if "node_config_ids" in tensors:  # PyG shifts what has "index" in its name.
            tensors["node_config_index"] = tensors.pop("node_config_ids")
        graphs.append(data.Data(**tensors, **names))
    return data.Batch.from_data_list(graphs)


def _tensors(batch: Batch) -> dict[str, Any]:
    return {
        name: torch.from_numpy(values) if values.dtype.kind in "biuf" else values
        for name, values in batch.items()
    }

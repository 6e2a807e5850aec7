"""`Batches` for PyTorch: dicts of tensors, with a rank's share split among DataLoader workers."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

from tile_assets._batches.batches import Batches
from tile_assets._batches.finishing import Batch
from tile_assets._batches.position import Position
from tile_assets._errors import TileAssetsError, import_extra

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch")

__all__ = ["BatchDataset", "BatchLoader"]

_MOST_WORKERS = 1024


class _SharedStart:
    """Where workers start, in shared memory, since persistent ones keep their copy of the rest."""

    def __init__(self) -> None:
        self._position = torch.zeros(len(astuple(Position())), dtype=torch.int64).share_memory_()
        self._snapshot = torch.zeros((), dtype=torch.int64).share_memory_()
        self._claimed = torch.zeros(_MOST_WORKERS, dtype=torch.bool).share_memory_()

    def publish(self, position: Position, snapshot: int | None) -> None:
        self._snapshot.fill_(snapshot or 0)
        self._position[:] = torch.tensor(astuple(position))
        self._claimed[:] = False

    def position(self) -> Position:
        return Position(*self._position.tolist())

    def snapshot(self) -> int | None:
        return int(self._snapshot) or None

    def claim(self, worker: int, workers: int) -> Position:
        """A loaded state holds for one pass, and the next is a whole epoch again."""
        position = self.position()
        if self._claimed[worker]:
            return Position(position.epoch)
        self._claimed[worker::workers] = True
        return position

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

    def __init__(self, batches: Batches) -> None:
        if not isinstance(batches, Batches):
            raise TileAssetsError(f"{batches!r} is not a Batches. Pass tile_assets.Batches(...).")
        self.batches = batches
        if not isinstance(batches._mirror, _SharedStart):
            batches._mirror = _SharedStart()
            batches._mirror.publish(batches._start, batches.snapshot)
        self._shared = batches._mirror
        self._is_counted = False

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            return map(_tensors, self.batches)
        shared = self._shared
        start = (
            shared.position() if self._is_counted else shared.claim(worker.id, worker.num_workers)
        )
        return self._share(start, worker.id, worker.num_workers)

    def set_epoch(self, epoch: int) -> None:
        """Reaches persistent workers too."""
        self.batches.set_epoch(epoch)

    def _share(self, start: Position, worker: int, workers: int) -> Iterator[dict[str, Any]]:
        # A generator, because an error in `__iter__` itself kills a persistent worker.
        self.batches._become(self.batches._on_snapshot(self._shared.snapshot()))
        steps = start.remaining(len(self), worker, workers)
        yield from map(_tensors, self.batches._read(start.epoch, steps))


class BatchLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """A DataLoader over `BatchDataset(batches)` that can resume. Options are DataLoader's."""

    def __init__(self, batches: Batches, **options: Any) -> None:
        for name in ("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler"):
            if options.pop(name, None):
                raise TileAssetsError(
                    f"BatchLoader takes no {name}: Batches makes the batches. Set it up there."
                )
        if not options.get("in_order", True):
            raise TileAssetsError("BatchLoader cannot resume with in_order=False. Leave it out.")
        super().__init__(BatchDataset(batches), batch_size=None, **options)
        self.batches = batches
        self.dataset._is_counted = True

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self.num_workers:
            in_process: Iterator[dict[str, Any]] = super().__iter__()
            return in_process
        start = self.batches._start
        start.check_workers(len(self.batches), self.num_workers)
        self.batches._move(start)
        return self.batches._counted(start, super().__iter__(), self.num_workers)

    def set_epoch(self, epoch: int) -> None:
        self.batches.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Counts the batches handed out, and not those that workers have fetched ahead."""
        return self.batches.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.batches.load_state_dict(state)


def _tensors(batch: Batch) -> dict[str, Any]:
    return {
        name: torch.from_numpy(values) if values.dtype.kind in "biuf" else values
        for name, values in batch.items()
    }

"""The PyTorch `DataLoader` over our loaders, and the conversion to PyTorch Geometric."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tile_assets._src.errors import TileAssetsError, import_extra
from tile_assets._src.loaders.callers import is_called_from
from tile_assets._src.loaders.loader import Loader, cursor_of
from tile_assets._src.loaders.process_groups import process_group
from tile_assets._src.loaders.ranks import ACCELERATE, accelerate_error
from tile_assets._src.loaders.rows.batches import Batches
from tile_assets._src.loaders.source import Batch

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch")


class BatchDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """For a `DataLoader` or a `StatefulDataLoader`, with `batch_size=None`.

    Numbers become tensors, and text stays NumPy.
    Any number of workers gives the same batches. Each worker has the whole `memory` budget.
    """

    def __init__(self, batches: Loader) -> None:
        if not isinstance(batches, Loader):
            raise TileAssetsError(
                f"{batches!r} is not a Batches. Pass tile_assets.Batches(...) or GraphBatches(...)."
            )
        self.batches = batches
        self._cursor = cursor_of(batches)
        self._is_counted = False

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(_tensors, self._cursor.iterate(is_counted=self._is_counted, must_split=True))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, for persistent workers too."""
        if not is_called_from(ACCELERATE):
            self.batches.set_epoch(epoch)
            return
        # Rows that every rank has all of can be divided again. Graphs would be cut apart.
        is_divided = self.batches.world_size > 1 or not isinstance(self.batches, Batches)
        if is_divided and (group := process_group()) and group.size > 1:
            raise accelerate_error()
        self._cursor.follow_count(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return this process's position. `StatefulDataLoader` calls it, in each worker."""
        return self._cursor.get_state(with_read_ahead=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        self._cursor.set_state(state)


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
        # Lightning and Fabric call no other set_epoch.
        self.sampler.set_epoch = cursor_of(batches).follow_count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        started = self._start()
        return self._unless_outdated(started, cursor_of(self.batches).epochs.moves)

    def _unless_outdated(
        self, started: Iterator[dict[str, Any]], moves: int
    ) -> Iterator[dict[str, Any]]:
        # When Lightning resumes, it sets the epoch after it has started to iterate.
        if cursor_of(self.batches).epochs.moves != moves:
            started = self._start()
        yield from started

    def _start(self) -> Iterator[dict[str, Any]]:
        if not self.num_workers:
            in_process: Iterator[dict[str, Any]] = super().__iter__()
            return in_process
        cursor, steps = cursor_of(self.batches), len(self.batches)
        cursor.epochs.start.check_workers(steps, self.num_workers)
        cursor.epochs.begin_pass()
        # Only for our own workers. Accelerate puts this dataset into a loader of its own.
        self.dataset._is_counted = True
        try:
            return cursor.count(super().__iter__(), self.num_workers)
        finally:
            self.dataset._is_counted = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, for the workers too."""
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
    from tile_assets._src.loaders.graphs.batch_axes import graphs_of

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

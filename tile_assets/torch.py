"""Batches for PyTorch: dicts of tensors, with a rank's share split among DataLoader workers."""

from tile_assets._src.loaders.torch_loader import BatchDataset, BatchLoader, to_pyg

__all__ = ["BatchDataset", "BatchLoader", "to_pyg"]

"""Comparing records and folders."""

import numpy as np


def plain(value):
    """A shape and its values, the same for NumPy, Python and TensorFlow."""
    value = value.numpy() if hasattr(value, "numpy") else value
    array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    items = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
    return array.shape, [None if item != item else item for item in items]


def plainly(records):
    return [{name: plain(value) for name, value in record.items()} for record in records]


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def stamps(folder):
    return {p.name: (p.stat().st_ino, p.stat().st_mtime_ns) for p in folder.iterdir()}

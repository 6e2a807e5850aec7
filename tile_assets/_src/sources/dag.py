"""Longest paths, which also reveal cycles."""

import numpy as np

from tile_assets._src.utils.numbers import Ints


def depths(count: int, tails: Ints, heads: Ints) -> Ints:
    """Count the edges on the longest path into each vertex. A vertex after a cycle gets -1."""
    order = np.argsort(tails, kind="stable")
    starts = np.searchsorted(tails[order], np.arange(count + 1)).tolist()
    successors = heads[order].tolist()
    waiting = np.bincount(heads, minlength=count)
    ready, pending = np.flatnonzero(waiting == 0).tolist(), waiting.tolist()
    depth = [0] * count
    # Kahn's algorithm on lists. NumPy would pay its overhead once a level, and programs are deep.
    for vertex in ready:
        below = depth[vertex] + 1
        for successor in successors[starts[vertex] : starts[vertex + 1]]:
            if depth[successor] < below:
                depth[successor] = below
            pending[successor] -= 1
            if not pending[successor]:
                ready.append(successor)
    return np.where(np.array(pending, np.int64) > 0, -1, np.array(depth, np.int64))

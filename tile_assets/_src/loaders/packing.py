"""Packs whole groups into batches. A batch is a list of positions in `sizes`."""

import bisect
import heapq
from collections.abc import Container, Iterable, Sequence

Packing = list[list[int]]


def pack_in_order(sizes: Sequence[int], capacity: int, breaks: Container[int]) -> Packing:
    """Pack groups into batches in order. Each group in `breaks` starts a new batch."""
    batches: Packing = []
    room = 0
    for group, size in enumerate(sizes):
        if size > room or group in breaks:
            batches.append([])
            room = capacity
        batches[-1].append(group)
        room -= size
    return batches


def pack_tightly(sizes: Sequence[int], capacity: int, order: Iterable[int]) -> Packing:
    """Pack each group into the fullest batch that has room for it."""
    batches: Packing = []
    rooms: list[tuple[int, int]] = []
    for group in order:
        size = sizes[group]
        found = bisect.bisect_left(rooms, (size, 0))
        if found < len(rooms):
            room, batch = rooms.pop(found)
        else:
            room, batch = capacity, len(batches)
            batches.append([])
        batches[batch].append(group)
        if room > size:
            bisect.insort(rooms, (room - size, batch))
    return batches


def split_up(batches: Packing, count: int) -> Packing:
    """Halve the batches that have the most groups until there are `count`, keeping the order."""
    heap = [(-len(batch), index, 0, batch) for index, batch in enumerate(batches)]
    heapq.heapify(heap)
    while len(heap) < count:
        _, index, offset, batch = heapq.heappop(heap)
        half = len(batch) // 2
        heapq.heappush(heap, (-half, index, offset, batch[:half]))
        heapq.heappush(heap, (half - len(batch), index, offset + half, batch[half:]))
    return [entry[3] for entry in sorted(heap, key=lambda entry: entry[1:3])]

"""Ranges of a remote file, fetched into a sparse local one that any library can read."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from tile_assets._src.storage.object_cache import cached_object, writing_cached
from tile_assets._src.utils.hashing import digest
from tile_assets._src.utils.machine import spill_folder

_GAP = 1 << 18
"""A gap of fewer bytes costs less to fetch than a request does."""

Fetch = Callable[[Iterable[range]], Iterable[tuple[int, bytes]]]
"""Yields the content of some ranges in pieces, each with its offset."""


class SparseCopy:
    """Closing it frees its disk space."""

    def __init__(self, size: int, fetch: Fetch, identity: str) -> None:
        self.size, self._fetch, self._identity = size, fetch, identity
        self._file = tempfile.NamedTemporaryFile(dir=spill_folder())  # noqa: SIM115
        self._file.truncate(size)
        self._filled: list[range] = []
        self.path = Path(self._file.name)

    def close(self) -> None:
        self._file.close()

    def fill(self, parts: Iterable[range]) -> None:
        wanted: list[range] = []
        for part in sorted(parts, key=lambda part: part.start):
            part = range(part.start, min(part.stop, self.size))
            if not part or self._has(part):
                continue
            if wanted and part.start - wanted[-1].stop < _GAP:
                previous = wanted.pop()
                part = range(previous.start, max(previous.stop, part.stop))
            wanted.append(part)
        for offset, piece in self._fetch(wanted):
            self._write(offset, piece)
        self._filled += wanted

    def fill_cached(self, part: range) -> bytes:
        """Fill a range that every reader of the file needs, through the cache, and return it."""
        path = cached_object(digest(self._identity, part.start, part.stop))
        content = path.read_bytes() if path.exists() else b""
        if len(content) != len(part):
            content = b"".join(piece for _, piece in self._fetch([part]))
            with writing_cached(path) as draft:
                draft.write_bytes(content)
        self._write(part.start, content)
        self._filled.append(part)
        return content

    def _has(self, part: range) -> bool:
        return any(had.start <= part.start and part.stop <= had.stop for had in self._filled)

    def _write(self, offset: int, content: bytes) -> None:
        self._file.seek(offset)
        self._file.write(content)
        self._file.flush()

"""A build's claim on the files that it writes and the snapshots that it reads.

Each build writes into a folder of its own, and takes files only from there and from the latest
snapshot. So whatever neither a kept snapshot nor a live lease covers can never be needed again,
and `gc` needs no lock.
"""

import errno
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tile_assets._src.snapshots.manifest import Blob, Part, to_json_bytes
from tile_assets._src.snapshots.store import Store
from tile_assets._src.snapshots.stored_file import hash_of
from tile_assets._src.storage.keyed import Storage
from tile_assets._src.utils.hashing import bytes_hash, content_hash
from tile_assets._src.utils.machine import has_died, is_running_here, this_process

_LEASE_SECONDS = 24 * 3600
"""How long a lease holds after its last sign of life, unless its process is seen to have ended."""


@dataclass(frozen=True)
class Writer:
    """Writes files in a worker. A file is named after its content, so a task may run twice."""

    storage: Storage
    lease: str

    def name(self, content_hash: str, suffix: str) -> str:
        return f"files/{self.lease}/{content_hash.partition(':')[2][:32]}{suffix}"

    def add(self, write: Callable[[Path], object], suffix: str) -> Blob:
        """Write a file. `Lease.note_finished` flushes it, so that no worker waits for the disk."""
        with self.storage.path(f"files/{self.lease}").temp_file() as draft:
            write(draft)
            with draft.open("rb") as file:
                found = content_hash(file)
            blob = Blob(self.name(found, suffix), found, draft.stat().st_size)
            self.storage.path(blob.name).publish_immutable(draft, found.partition(":")[2])
        return blob


class Lease:
    def __init__(self, store: Store, collection: str | None) -> None:
        self.storage, self.name = store.storage, uuid.uuid4().hex[:16]
        self.writer = Writer(store.storage, self.name)
        since = max([0, *store.numbers()])
        self._terms = to_json_bytes(
            {"process": this_process(), "since": since, "collection": collection}
        )
        self._renewed_at = 0.0

    def renew(self, *, force: bool = False) -> None:
        if force or time.time() - self._renewed_at > _LEASE_SECONDS / 100:
            if self._renewed_at and self.storage.get(f"leases/{self.name}") is None:
                raise OSError(
                    errno.ETIMEDOUT,
                    "The build made no progress for a day, and gc removed its files",
                )
            self._renewed_at = time.time()
            self.storage.put(f"leases/{self.name}", self._terms)

    def put(self, content: bytes) -> Blob:
        """Write a manifest. That also flushes the names of all the files written so far."""
        found = bytes_hash(content)
        self.storage.put(name := self.writer.name(found, ".json"), content)
        return Blob(name, found, len(content))

    def note_finished(self, shard: str, parts: Mapping[str, Part]) -> None:
        """Flush a shard's files, and record them so that a later build need not make them again."""
        for part in parts.values():
            for blob in part.blobs:
                if blob.name.startswith(f"files/{self.name}/"):
                    self.storage.path(blob.name).flush()
        self.storage.put(
            f"finished/{shard}.{uuid.uuid4().hex[:8]}.{self.name}", to_json_bytes(parts)
        )
        self.renew()

    @cached_property
    def notes(self) -> dict[str, list[str]]:
        """The names of other builds' notes, by shard."""
        found = defaultdict(list)
        for name in self.storage.list("finished"):
            found[Path(name).name.rsplit(".", 2)[0]].append(name)
        return dict(found)

    def finished(self, shard: str) -> Iterator[tuple[Part, bool]]:
        """Yield each part that other builds made of a shard, and whether that build has ended."""
        for name in self.notes.get(shard, ()):
            ended = self.storage.get(f"leases/{name.rpartition('.')[2]}") is None
            yield from ((part, ended) for part in noted_parts(self.storage, name))

    def adopt(self, blob: Blob) -> Blob | None:
        """Link another build's file into our folder. Returns None if it is gone or damaged."""
        ours = blob._replace(name=self.writer.name(blob.hash, Path(blob.name).suffix))
        with suppress(FileNotFoundError):
            if hash_of(self.storage.path(blob.name)) == blob.hash:
                self.storage.link(blob.name, ours.name)
                return ours
        return None

    def discard_all_but(self, kept: set[str]) -> None:
        self.storage.delete(*self.storage.list(f"files/{self.name}").keys() - kept)


@contextmanager
def leased(store: Store, collection: str | None = None) -> Iterator[Lease]:
    lease = Lease(store, collection)
    lease.renew()
    try:
        store.storage.path(f"leases/{lease.name}").require_create_only()
        yield lease
    finally:
        with suppress(OSError):  # If it cannot be deleted, it expires later.
            store.storage.delete(f"leases/{lease.name}")


def live_leases(storage: Storage, now: float) -> dict[str, int]:
    """Return each live lease with the oldest snapshot that it may read.

    `now` is the storage's time.
    """
    live = {}
    for name, status in storage.list("leases").items():
        if now - status.modified < _LEASE_SECONDS and (content := storage.get(name)) is not None:
            try:
                terms = json.loads(content)
                if not has_died(terms["process"]):
                    live[Path(name).name] = int(terms["since"])
            except (ValueError, KeyError, TypeError, AttributeError):
                live[Path(name).name] = 0  # Its build may still be running, and may need anything.
    return live


def collections_being_built(storage: Storage) -> set[str]:
    """Return the collections that a live process on this machine is building."""
    building = set()
    for name in storage.list("leases"):
        with suppress(ValueError, KeyError, TypeError):
            terms = json.loads(storage.get(name) or "")
            if is_running_here(terms["process"]):
                building.add(terms["collection"])
    return building


def noted_parts(storage: Storage, name: str) -> list[Part]:
    try:
        return [Part.of(*part) for part in json.loads(storage.get(name) or "").values()]
    except (ValueError, TypeError, AttributeError):
        return []

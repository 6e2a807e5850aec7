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

from tile_assets._src.snapshots.disk import Disk
from tile_assets._src.snapshots.manifest import Blob, Part, to_json_bytes
from tile_assets._src.snapshots.store import Store
from tile_assets._src.snapshots.stored_file import hash_of
from tile_assets._src.storage.files import bytes_hash, content_hash, fsync, publish, temp_file
from tile_assets._src.storage.object_cache import mirrored
from tile_assets._src.utils.machine import has_died, is_running_here, this_process

_LASTS = 24 * 3600
"""How long a lease holds after its last sign of life, unless its process is seen to have ended."""


@dataclass(frozen=True)
class Writer:
    """Goes to the workers. A name is made from the content, so a task can run twice, anywhere."""

    disk: Disk
    lease: str

    def name(self, content_hash: str, suffix: str) -> str:
        return f"files/{self.lease}/{content_hash.partition(':')[2][:32]}{suffix}"

    def add(self, write: Callable[[Path], object], suffix: str) -> Blob:
        folder = self.disk.path(f"files/{self.lease}")
        with temp_file(folder if isinstance(folder, Path) else mirrored("draft").parent) as draft:
            write(draft)
            with draft.open("rb") as file:
                found = content_hash(file)
            blob = Blob(self.name(found, suffix), found, draft.stat().st_size)
            if isinstance(target := self.disk.path(blob.name), Path):
                fsync(draft)
                publish(draft, target)
            else:
                target.write_bytes(draft)
                publish(draft, mirrored(found.partition(":")[2]))
        return blob


class Lease:
    def __init__(self, store: Store, collection: str | None) -> None:
        self.disk, self.name = store.disk, uuid.uuid4().hex[:16]
        self.writer = Writer(store.disk, self.name)
        since = max([0, *store.numbers()])
        self._terms = to_json_bytes(
            {"process": this_process(), "since": since, "collection": collection}
        )
        self._renewed_at = 0.0

    def renew(self, *, surely: bool = False) -> None:
        if surely or time.time() - self._renewed_at > _LASTS / 100:
            if self._renewed_at and self.disk.get(f"leases/{self.name}") is None:
                raise OSError(
                    errno.ETIMEDOUT, "The build stood still for a day, and gc took its files"
                )
            self._renewed_at = time.time()
            self.disk.put(f"leases/{self.name}", self._terms)

    def put(self, content: bytes) -> Blob:
        """Also makes the names of all the files written so far survive a power cut."""
        found = bytes_hash(content)
        self.disk.put(name := self.writer.name(found, ".json"), content)
        return Blob(name, found, len(content))

    def note_finished(self, shard: str, parts: Mapping[str, Part]) -> None:
        """So that a later build need not make these again, whatever becomes of this one."""
        self.disk.put(f"finished/{shard}.{uuid.uuid4().hex[:8]}.{self.name}", to_json_bytes(parts))
        self.renew()

    @cached_property
    def notes(self) -> dict[str, list[str]]:
        """The names of other builds' notes, by shard."""
        found = defaultdict(list)
        for name in self.disk.list("finished"):
            found[Path(name).name.rsplit(".", 2)[0]].append(name)
        return dict(found)

    def finished(self, shard: str) -> Iterator[tuple[Part, bool]]:
        """Each part that others made of a shard, and whether its build has come to an end."""
        for name in self.notes.get(shard, ()):
            ended = self.disk.get(f"leases/{name.rpartition('.')[2]}") is None
            yield from ((part, ended) for part in noted_parts(self.disk, name))

    def adopt(self, blob: Blob) -> Blob | None:
        """A copy of our own, unless the file has been collected or harmed."""
        ours = blob._replace(name=self.writer.name(blob.hash, Path(blob.name).suffix))
        with suppress(FileNotFoundError):
            if hash_of(self.disk.path(blob.name)) == blob.hash:
                self.disk.copy(self.disk.path(blob.name), ours.name)
                return ours
        return None

    def discard_all_but(self, kept: set[str]) -> None:
        self.disk.delete(*self.disk.list(f"files/{self.name}").keys() - kept)


@contextmanager
def leased(store: Store, collection: str | None = None) -> Iterator[Lease]:
    lease = Lease(store, collection)
    lease.renew()
    try:
        store.disk.require_conditional_puts(f"leases/{lease.name}")
        yield lease
    finally:
        with suppress(OSError):  # Cut off from a bucket, it lapses as a killed build's does.
            store.disk.delete(f"leases/{lease.name}")


def live_leases(disk: Disk, now: float) -> dict[str, int]:
    """Each with the oldest snapshot that it may be reading. `now` is by the storage's clock."""
    live = {}
    for name, status in disk.list("leases").items():
        if now - status.st_mtime < _LASTS and (content := disk.get(name)) is not None:
            try:
                terms = json.loads(content)
                if not has_died(terms["process"]):
                    live[Path(name).name] = int(terms["since"])
            except (ValueError, KeyError, TypeError, AttributeError):
                live[Path(name).name] = 0  # Its build may still be running, and may need anything.
    return live


def collections_being_built(disk: Disk) -> set[str]:
    """Return the collections that a live process on this machine is building."""
    building = set()
    for name in disk.list("leases"):
        with suppress(ValueError, KeyError, TypeError):
            terms = json.loads(disk.get(name) or "")
            if is_running_here(terms["process"]):
                building.add(terms["collection"])
    return building


def noted_parts(disk: Disk, name: str) -> list[Part]:
    try:
        return [Part.of(*part) for part in json.loads(disk.get(name) or "").values()]
    except (ValueError, TypeError, AttributeError):
        return []

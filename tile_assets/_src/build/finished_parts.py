"""Taking finished parts into a build, from its own tasks and from other builds."""

from collections.abc import Mapping
from contextlib import suppress

from tile_assets._src.build.planner import MissingPart
from tile_assets._src.build.split_state import SplitState
from tile_assets._src.snapshots.lease import Lease
from tile_assets._src.snapshots.manifest import Blob, Part
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.stored_file import fresh_hash


class FinishedParts:
    def __init__(self, lease: Lease, collection: str) -> None:
        self._lease, self._storage, self._collection = lease, lease.storage, collection
        self._others: dict[str, dict[str, tuple[Part, bool]]] = {}
        self._signatures: dict[str, str | None] = {}
        """The signature of each file that a task wrote, taken just after the task hashed it."""

    def noted_shards(self, split: str) -> set[str]:
        """Return the shards of which other builds have left parts."""
        prefix = self._place(split, "")
        return {name.removeprefix(prefix) for name in self._lease.notes if name.startswith(prefix)}

    def add(
        self, state: SplitState, start: Snapshot, shard: str, parts: Mapping[str, Part]
    ) -> None:
        """Take a task's parts, and note them so that they outlast this build."""
        kept = {name: self._prefer_stored(state, start, part) for name, part in parts.items()}
        state.made |= {part.key: part for part in kept.values()}
        for part in parts.values():
            self._signatures |= {blob.name: self._signature(blob) for blob in part.blobs}
        if kept:
            self._lease.note_finished(self._place(state.split, shard), kept)

    def adopt(self, state: SplitState, start: Snapshot, missing: MissingPart) -> bool:
        """Copy a part from another build, if one has made it. Returns whether it did."""
        place = self._place(state.split, missing.shard)
        if place not in self._others:
            found = self._lease.finished(place)
            self._others[place] = {part.key: (part, has_ended) for part, has_ended in found}
        part, has_ended = self._others[place].pop(missing.key, (None, False))
        # A feature's part from a failed build was never checked against a sample.
        if not part or (missing.table.is_feature and has_ended):
            return False
        data = self._lease.adopt(part.data)
        summary = part.summary and self._lease.adopt(part.summary)
        if not data or bool(summary) != bool(part.summary):
            return False
        copied = part._replace(data=data, summary=summary)
        state.made[missing.key] = self._prefer_stored(state, start, copied)
        return True

    def is_untouched(self, blob: Blob) -> bool:
        """Whether a task wrote this file, and nothing has changed it since."""
        return blob.name in self._signatures and self._signatures[blob.name] == self._signature(
            blob
        )

    def _place(self, split: str, shard: str) -> str:
        return f"{self._collection}.{split}.{shard}"

    def _prefer_stored(self, state: SplitState, start: Snapshot, part: Part) -> Part:
        """Use the snapshot's own files where it has the same bytes, and repair damaged ones."""
        stored = start.manifest(self._collection, state.split).blobs_by_hash

        def choose(blob: Blob) -> Blob:
            twin = stored.get(blob.hash, blob)
            if twin != blob and fresh_hash(self._storage.path(twin.name)) != twin.hash:
                self._storage.copy(self._storage.path(blob.name), twin.name)
                state.cache.distrust()
            return twin

        return part._replace(data=choose(part.data), summary=part.summary and choose(part.summary))

    def _signature(self, blob: Blob) -> str | None:
        """Return the file's signature, or None for a remote file, where it would cost a request."""
        path = self._storage.path(blob.name)
        with suppress(FileNotFoundError):
            return None if path.is_remote else path.status().signature
        return None

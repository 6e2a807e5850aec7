"""One split's source files, and what is known of their present content."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.source_reader import hash_files
from tile_assets._src.kinds import kind_of
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.cache import Cache
from tile_assets._src.snapshots.sharding import SHARD_FILES
from tile_assets._src.sources.discovery import SourceFile
from tile_assets._src.tables.registry import tables_of


@dataclass(frozen=True)
class Scope:
    """What a run is about. The other files keep their rows, and the other tables stay."""

    tables: frozenset[str] | None = None
    """None for every table. Those that they are made from are brought up to date too."""
    only: frozenset[str] | None = None
    """Keys of the form `<split>/<file_id>`, or None for every file."""
    settled_by: float | None = None
    """Set by automation. Files that changed after this time may still be being copied."""
    force: bool = False
    hash_limit: float = math.inf
    """Past this many bytes to hash, a file that may have been only touched counts as changed."""

    def is_settled(self, file: SourceFile) -> bool:
        return self.settled_by is None or file.changed_at <= self.settled_by

    def selects(self, table: str) -> bool:
        return self.tables is None or table in self.tables


class Listing:
    def __init__(
        self, pipeline: Pipeline, collection: str, split: str, scope: Scope, cache: Cache
    ) -> None:
        self._pipeline, self._place, self._scope, self._cache = (
            pipeline,
            (collection, split),
            scope,
            cache,
        )
        self._kind = kind_of(collection)
        # What was bad for one version of the base tables may not be for the next.
        self._version = [t.version for t in tables_of(self._kind).values() if t.is_base]
        self.files: dict[str, SourceFile] = {}
        self.known: dict[str, FileMetadata] = {}
        """A file that was only hashed counts as good until it is read."""
        self.refresh()
        cached = (
            cache.sources.get("files", {}) if cache.sources.get("version") == self._version else {}
        )
        self.known_bad: set[str] = set()
        """Those that an earlier run had already found."""
        self._cached: dict[str, FileMetadata] = {}
        for name, (signature, *facts) in cached.items():
            if file := self.files.get(name):
                then = self._cached[name] = FileMetadata(*facts)
                is_same = (
                    then.error == file.problem if file.problem else signature == file.signature
                )
                if is_same and then.error:
                    self.known_bad.add(name)
                if is_same and then.hash and not (file.problem or scope.force):
                    self.known[name] = then

    def refresh(self) -> None:
        before, self._listed_at = self.files, time.time()
        self.files = self._pipeline.source.files(*self._place)
        self.known = {n: f for n, f in self.known.items() if self.files.get(n) == before[n]}
        for name, file in self.files.items():
            if file.problem:
                self.known[name] = FileMetadata(None, file.size, file.problem)

    @property
    def bad(self) -> dict[str, FileMetadata]:
        return {
            name: self.known[name]
            for name in self.files
            if name in self.known and self.known[name].error
        }

    def recognise(self, names: Iterable[str], published: Mapping[str, FileMetadata]) -> None:
        """Hash those that may only have been touched or copied, to spare converting them."""
        suspects = [
            self.files[name]
            for name in {*names, *self._cached} & self.files.keys() - self.known.keys()
            if self._scope.is_settled(self.files[name])
        ]
        if self._scope.force or sum(file.size for file in suspects) > self._scope.hash_limit:
            return
        step = 1 if self._kind.streams else SHARD_FILES
        batches = [suspects[at : at + step] for at in range(0, len(suspects), step)]
        for _, hashed in self._pipeline.engine.map(hash_files, batches):
            for name, facts in hashed.items():
                earlier = filter(None, (self._cached.get(name), published.get(name)))
                self.known[name] = next((f for f in earlier if f.hash == facts.hash), facts)
                if self.known[name].error:
                    self.known_bad.add(name)

    def save(self) -> None:
        files = {
            name: [self.files[name].lasting_signature(self._listed_at), *facts[:3]]
            for name, facts in self.known.items()
        }
        self._cache.sources = {"version": self._version, "files": files}

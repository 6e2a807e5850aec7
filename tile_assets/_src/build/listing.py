"""One split's source files, and what is known about their present content."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.scope import Scope
from tile_assets._src.build.source_reader import hash_files
from tile_assets._src.kinds import kind_of
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.cache import Cache
from tile_assets._src.snapshots.sharding import SHARD_FILES
from tile_assets._src.sources.discovery import SourceFile
from tile_assets._src.tables.registry import tables_of


@dataclass(frozen=True)
class Listing:
    files: Mapping[str, SourceFile]
    known: Mapping[str, FileMetadata]
    """The files whose content is known. A file that was only hashed counts as good."""

    @property
    def bad(self) -> dict[str, FileMetadata]:
        known = self.known
        return {name: known[name] for name in self.files if name in known and known[name].error}


class SourceTracker:
    """Lists a split, and keeps what hashing and reading its files has found."""

    def __init__(
        self, pipeline: Pipeline, collection: str, split: str, scope: Scope, cache: Cache
    ) -> None:
        self._pipeline, self._collection, self._split = pipeline, collection, split
        self._scope, self._cache, self._kind = scope, cache, kind_of(collection)
        # A file that was bad for one version of the base tables may be good for the next.
        # `config` stands for `choice`, which is read with it.
        base = [each for each in tables_of(self._kind).values() if each.is_base]
        self._version = [each.version for each in base if each.name != "choice"]
        self.files: dict[str, SourceFile] = {}
        self.known: dict[str, FileMetadata] = {}
        self.known_bad: set[str] = set()
        """The bad files that an earlier build had already found."""
        self._cached: dict[str, FileMetadata] = {}
        self.refresh()
        if cache.sources.get("version") == self._version:
            self._load(cache.sources.get("files", {}))

    @property
    def listing(self) -> Listing:
        return Listing(dict(self.files), dict(self.known))

    def refresh(self) -> None:
        """List the files again, and forget what was known about those that have changed."""
        before, self._listed_at = self.files, time.time()
        self.files = self._pipeline.source.files(self._collection, self._split)
        self.known = {n: each for n, each in self.known.items() if self.files.get(n) == before[n]}
        for name, file in self.files.items():
            if file.problem:
                self.known[name] = FileMetadata(None, file.size, file.problem)

    def hash_unknown(self, names: Iterable[str], stored: Mapping[str, FileMetadata]) -> None:
        """Hash the files that may only have been touched or copied, to avoid converting them."""
        unknown = ({*names, *self._cached} & self.files.keys()) - self.known.keys()
        files = [self.files[name] for name in unknown if self._scope.is_settled(self.files[name])]
        if self._scope.force or sum(file.size for file in files) > self._scope.hash_limit:
            return
        size = 1 if self._kind.streams else SHARD_FILES
        batches = [files[start : start + size] for start in range(0, len(files), size)]
        for _, hashed in self._pipeline.engine.map(hash_files, batches):
            for name, found in hashed.items():
                earlier = filter(None, (self._cached.get(name), stored.get(name)))
                self.known[name] = next(
                    (each for each in earlier if each.hash == found.hash), found
                )
                if self.known[name].error:
                    self.known_bad.add(name)

    def save(self) -> None:
        """Put what is known into the cache, which the caller then saves."""
        files = {
            name: [
                self.files[name].lasting_signature(self._listed_at),
                each.hash,
                each.size,
                each.error,
            ]
            for name, each in self.known.items()
        }
        self._cache.sources = {"version": self._version, "files": files}

    def _load(self, cached: Mapping[str, Sequence[Any]]) -> None:
        for name, (signature, *values) in cached.items():
            file = self.files.get(name)
            if not file:
                continue
            earlier = self._cached[name] = FileMetadata(*values)
            is_same = earlier.error == file.problem if file.problem else signature == file.signature
            if is_same and earlier.error:
                self.known_bad.add(name)
            if is_same and earlier.hash and not (file.problem or self._scope.force):
                self.known[name] = earlier

"""Every table of an output at one moment. A reader opens one, and stays on it."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

from tile_assets._src.errors import DamagedError, Option, TileAssetsError
from tile_assets._src.schema.collections import SPLITS, in_order
from tile_assets._src.schema.settings import Settings
from tile_assets._src.snapshots.manifest import Blob, Manifest, StoredTable
from tile_assets._src.snapshots.stored_file import StoredFile, fetch_all
from tile_assets._src.storage.keyed import Storage
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.utils.hashing import digest


def snapshot_name(number: int) -> str:
    return f"snapshots/{number:08}.json"


@dataclass(frozen=True)
class Snapshot:
    storage: Storage = field(compare=False)
    number: int = 0
    """0 stands for the time before the first."""
    time: float = 0
    source: str | None = None
    synthetic_id: str | None = None
    """The synthetic sample that the tables hold, or None for any other data."""
    settings: Settings = field(default_factory=Settings)
    manifests: dict[str, dict[str, Blob]] = field(default_factory=dict)
    """By collection and split."""
    features: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """By collection."""
    folders: list[str] = field(default_factory=list)
    """Each `<collection>/<table>` that was ever built. No other folder is ours to touch."""
    changes: list[str] = field(default_factory=list)
    """What its commit did, in words."""
    _opened: dict[Blob, Manifest] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_json(cls, storage: Storage, content: bytes) -> Self:
        fields = json.loads(content)
        manifests = {
            collection: {split: Blob(*blob) for split, blob in splits.items()}
            for collection, splits in fields.pop("manifests").items()
        }
        settings = Settings(**fields.pop("settings"))
        return cls(storage, manifests=manifests, settings=settings, **fields)

    def to_json(self) -> bytes:
        fields = {
            name: value for name, value in vars(self).items() if name not in ("storage", "_opened")
        }
        return json.dumps(fields | {"settings": asdict(self.settings)}, indent=1).encode()

    @property
    def root(self) -> StoragePath:
        return self.storage.root.parent

    @property
    def id(self) -> str:
        """A digest of its manifests. Numbers start again if the snapshots folder is removed."""
        return digest(self.manifests, self.features)

    @property
    def reference(self) -> str:
        """A name for `snapshot=` that opens this snapshot, and no other of the same number."""
        return f"{self.number}@{self.id}"

    @property
    def is_synthetic(self) -> bool:
        return self.synthetic_id is not None

    @property
    def collections(self) -> list[str]:
        return in_order(*self.manifests)

    def splits(self, collection: str, table: str | None = None) -> list[str]:
        """Return the built splits, or only those that have this table."""
        built = [split for split in SPLITS if split in self.manifests.get(collection, ())]
        return [s for s in built if table is None or table in self.manifest(collection, s).tables]

    def manifest(self, collection: str, split: str) -> Manifest:
        if not (blob := self.manifests.get(collection, {}).get(split)):
            return Manifest()
        if blob not in self._opened:
            self._opened[blob] = _parsed(self._read(blob, f"The manifest of {collection} {split}"))
        return self._opened[blob]

    def readable(self, *collections: str) -> Self:
        """Return the snapshot without these collections' splits that have damaged manifests."""
        manifests = {name: dict(blobs) for name, blobs in self.manifests.items()}
        for name in collections:
            for split in self.splits(name):
                try:
                    self.manifest(name, split)
                except DamagedError:
                    del manifests[name][split]
        return replace(self, manifests={name: kept for name, kept in manifests.items() if kept})

    def file_names(self, collection: str) -> set[str]:
        """Return the keys of all the stored files that a collection needs."""
        names = set()
        for split, blob in self.manifests.get(collection, {}).items():
            names |= {blob.name, *(each.name for each in self.manifest(collection, split).blobs)}
        return names

    def table(self, collection: str, table: str, split: str) -> StoredTable:
        if stored := self.manifest(collection, split).tables.get(table):
            return stored
        raise self.not_built(collection, table, split)

    def plain_folder(self, collection: str, table: str, split: str) -> StoragePath:
        return self.root / collection / table / f"split={split}"

    def file(self, blob: Blob, label: str) -> StoredFile:
        own = self.storage.path(snapshot_name(self.number))
        return StoredFile(self.storage.path(blob.name), blob.hash, label, own)

    def files(self, collection: str, table: str, split: str) -> dict[str, StoredFile]:
        """Return a table's files by shard, in the order of the rows."""
        shards = self.table(collection, table, split).parts
        return {shard: self.shard_file(collection, table, split, shard) for shard in shards}

    def shard_file(self, collection: str, table: str, split: str, shard: str) -> StoredFile:
        stored = self.table(collection, table, split)
        label = f"{collection}/{table}/split={split}/{stored.plain_name(shard)}"
        if shard not in stored.parts:
            raise TileAssetsError(f"{self.root} has lost {label}. Run `tile-assets build`.")
        part = stored.parts[shard]
        return replace(self.file(part.data, label), content_id=part.identity[1])

    def summary(self, blob: Blob) -> Any:
        return json.loads(self._read(blob, "A table's summary"))

    def summaries(self, collection: str, table: str, split: str) -> list[Any]:
        parts = self.table(collection, table, split).parts.values()
        fetch_all(self.file(part.summary, "A table's summary") for part in parts if part.summary)
        return [self.summary(part.summary) for part in parts if part.summary]

    def require_joinable(
        self, collection: str, tables: Iterable[str], split: str, *, directly: bool = False
    ) -> None:
        manifest = self.manifest(collection, split)
        if not manifest.tables:
            raise self.not_built(collection, next(iter(tables)), split)
        if behind := [table for table in tables if manifest.is_behind(table, directly=directly)]:
            raise TileAssetsError(
                f"In snapshot {self.number} of {self.root}, {collection} {split} has "
                f"{', '.join(behind)} missing, or older than their inputs, so they cannot be "
                "joined. Run "
                "`tile-assets build`, or choose an earlier snapshot from `tile-assets history`."
            )

    def not_built(self, collection: str, table: str, split: str | None) -> TileAssetsError:
        if built := self.splits(collection, table):
            return TileAssetsError(
                f"{collection}/{table} in {self.root} is not built for {split}, only for "
                f"{' and '.join(built)}. Choose one of those. If the source has {split} files, "
                "run `tile-assets build`."
            )
        parts = [
            f"{collection}/{table} is not built in {self.root}. Run `tile-assets build`, or name "
            "the folder of your tables with TILE_ASSETS_OUT or ",
            Option("out"),
            ".",
        ]
        if self.collections and not self.splits(collection):
            others = ", ".join(self.collections)
            parts += [f" It has {others}: name one with ", Option("collection"), "."]
        return TileAssetsError(*parts)

    def _read(self, blob: Blob, label: str) -> bytes:
        return self.file(blob, label).verified().read_bytes()


_parsed = lru_cache(64)(Manifest.from_json)

"""The output folder: where everything is, and what it remembers."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from tile_assets._errors import TileAssetsError
from tile_assets._schema.collections import COLLECTIONS, SPLITS, TILE
from tile_assets._schema.settings import Settings
from tile_assets._sources.discovery import absolute
from tile_assets._sources.fingerprint import content_hash, digest
from tile_assets._store import disk
from tile_assets._store.locks import locked
from tile_assets._store.manifest import Part, ShardRecord, SplitRecord, parts_in

FORMAT_VERSION = 1
BASE_STAGE = "base"
# The order in which locks are taken, which rules out deadlock.
_STAGES = (BASE_STAGE, "opcode_counts", "node_sums", "graph_features", "training", "column_stats")


def stage_of(table: str) -> str:
    """The base tables are written together. Every other table is a stage of its own."""
    return table if table in _STAGES else BASE_STAGE


@dataclass(frozen=True)
class Memory:
    source: str | None = None
    source_collection: str = TILE.name
    synthetic_id: str | None = None
    """The synthetic sample that the tables hold, or None for any other data."""
    settings: Settings = field(default_factory=Settings)


@dataclass(frozen=True)
class Output:
    root: Path

    @classmethod
    def at(cls, out: str | os.PathLike[str] | None) -> Self:
        output = cls(absolute(out or os.environ.get("TILE_ASSETS_OUT") or "data/tables"))
        if output.root.exists() and not output.root.is_dir():
            raise TileAssetsError(f"The output {output.root} is a file. Give --out a folder.")
        output.recall()
        return output

    @property
    def state(self) -> Path:
        return self.root / "_state"

    @property
    def models(self) -> Path:
        return self.state / "models"

    def folder(self, collection: str, table: str, split: str) -> Path:
        return self.root / collection / table / f"split={split}"

    def manifest(self, collection: str, split: str) -> Path:
        return self.state / "manifest" / collection / split

    def record_path(
        self, collection: str, split: str, stage: str, sharding: str, shard: str
    ) -> Path:
        return self.manifest(collection, split) / stage / f"{sharding}-{shard}.json"

    def split_record(self, collection: str, split: str) -> SplitRecord | None:
        return SplitRecord.load(self.manifest(collection, split) / "split.json")

    def save_split_record(self, collection: str, split: str, record: SplitRecord) -> None:
        record.save(self.manifest(collection, split) / "split.json")

    def recall(self) -> Memory:
        path = self.state / "output.json"
        if not path.exists():
            return Memory()
        fields = disk.read_json(path)
        try:
            version = fields.pop("format_version")
            if version > FORMAT_VERSION:
                raise TileAssetsError(
                    f"The tables in {self.root} have format version {version}, but this "
                    f"tile-assets knows versions up to {FORMAT_VERSION}. Upgrade it, or use "
                    "another --out."
                )
            return Memory(**fields | {"settings": Settings(**fields["settings"])})
        except (AttributeError, KeyError, TypeError):
            raise TileAssetsError(
                f"{path} is damaged, so the source and settings are unknown. Delete that file, "
                "and build again with --source and your settings, and for a sample with --prune."
            ) from None

    def remember(self, settings: Mapping[str, Any] | None = None, **changes: Any) -> None:
        path = self.state / "output.json"
        with locked(self.state / "locks" / "memory"):
            old = self.recall()
            new = replace(old, settings=replace(old.settings, **settings or {}), **changes)
            if new != old or not path.exists():
                disk.write_json(path, {"format_version": FORMAT_VERSION, **asdict(new)})

    @property
    def is_synthetic(self) -> bool:
        return self.recall().synthetic_id is not None

    def built_splits(self, collection: str, table: str) -> list[str]:
        return [split for split in SPLITS if parts_in(self.folder(collection, table, split))]

    def known_splits(self, collection: str) -> list[str]:
        """The splits that have any table file at all."""
        tables = [folder.name for folder in (self.root / collection).glob("*")]
        built = {split for table in tables for split in self.built_splits(collection, table)}
        return [split for split in SPLITS if split in built]

    def built_collections(self) -> list[str]:
        return [collection for collection in COLLECTIONS if self.known_splits(collection)]

    def table_files(self, collection: str, table: str, split: str) -> list[Path]:
        folder = self.folder(collection, table, split)
        if parts := parts_in(folder):
            return [folder / str(part) for part in parts]
        raise self.not_built(collection, table, split)

    def not_built(self, collection: str, table: str, split: str | None) -> TileAssetsError:
        if built := self.built_splits(collection, table):
            return TileAssetsError(
                f"{collection}/{table} in {self.root} has no {split} split, only "
                f"{' and '.join(built)}. Choose one of those, or run `tile-assets build`."
            )
        return TileAssetsError(
            f"{collection}/{table} is not built in {self.root}. Run `tile-assets build`, "
            "or name the folder of your tables with --out, out= or TILE_ASSETS_OUT."
        )

    def records(self, collection: str, split: str, table: str) -> dict[Part, ShardRecord | None]:
        """The record of each file that a table's folder holds now."""
        stage = stage_of(table)
        return {
            part: ShardRecord.load(
                self.record_path(collection, split, stage, part.sharding, part.shard)
            )
            for part in parts_in(self.folder(collection, table, split))
        }

    def table_version(self, collection: str, table: str, split: str) -> str:
        """A digest that changes when the table's files do."""
        folder, hashes = self.folder(collection, table, split), []
        for part, record in self.records(collection, split, table).items():
            if record and record.parts[table].verified(folder):
                hashes.append(record.parts[table].hash)
            else:
                with open(folder / str(part), "rb") as file:
                    hashes.append(content_hash(file))
        return digest(hashes)

    @contextmanager
    def reading(
        self, collection: str, tables: Iterable[str], splits: Iterable[str]
    ) -> Iterator[None]:
        """Keep builds from replacing these tables meanwhile, and explain a file that is damaged."""
        with ExitStack() as stack:
            if self.state.is_dir():
                wanted = {(stage_of(table), split): True for split in splits for table in tables}
                stack.enter_context(self.in_use())
                stack.enter_context(self.locking(collection, wanted))
            try:
                yield
            except Exception as error:
                # By name, since the libraries are slow to import, and not every reader uses both.
                theirs = type(error).__module__.startswith(("polars", "pyarrow"))
                if not (theirs and "parquet" in str(error).lower()):
                    raise
                raise TileAssetsError(
                    f"A table file of {collection} in {self.root} is damaged "
                    f"({str(error).splitlines()[0]}). Run `tile-assets build` to write it anew."
                ) from error

    @contextmanager
    def in_use(
        self, *, alone: bool = False, note: Callable[[str], None] | None = None
    ) -> Iterator[None]:
        """Held by everything that works on tables, and alone by what replaces them all."""
        waiting = note and partial(note, f"Waiting for another process that is using {self.root}.")
        with locked(self.state / "locks" / "output", shared=not alone, on_wait=waiting):
            yield

    @contextmanager
    def locking(
        self,
        collection: str,
        shared: Mapping[tuple[str, str], bool],
        note: Callable[[str], None] | None = None,
    ) -> Iterator[None]:
        """Lock each (stage, split), to read it where `shared` says so, and else to write it."""
        with ExitStack() as stack:
            for stage, split in sorted(shared, key=lambda key: (_STAGES.index(key[0]), key[1])):
                what = "the base tables" if stage == BASE_STAGE else stage
                message = f"Waiting for another build that is using {what} of {collection} {split}."
                path = self.state / "locks" / f"{collection}.{split}.{stage}"
                waiting = note and partial(note, message)
                stack.enter_context(locked(path, shared=shared[stage, split], on_wait=waiting))
            yield

"""Export one split of the tables: plan its shards, map over those that are stale, publish."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from tile_assets._engines.local import Engine
from tile_assets._errors import TileAssetsError
from tile_assets._schema.collections import COLLECTIONS, Kind, collection_named
from tile_assets._store.output import Output
from tile_assets._tfrecord import graphs, rows
from tile_assets._tfrecord.description import Shard
from tile_assets._tfrecord.destination import Destination, Written
from tile_assets._tfrecord.shards import Sharding, Staged, stage
from tile_assets._tfrecord.sources import absolute

_RECORDS = {"rows": rows, "graphs": graphs}
ENCODING_VERSION = 1
"""Raise it when the same tables would give other bytes, so that old exports become stale."""


class _Input(NamedTuple):
    """The files of each table that cover the same graphs."""

    files: dict[str, Path]
    hashes: list[str]
    records: int
    memory: int


class _Slice(NamedTuple):
    input: _Input
    start: int
    stop: int


@dataclass(frozen=True)
class _Exporter:
    """Its methods are the tasks. They may run anywhere, and more than once."""

    kind: Kind
    records: str
    compression: str | None
    staging: Path

    def survey(self, files: dict[str, Path]) -> _Input:
        hashes = []
        for path in files.values():
            with path.open("rb") as file:
                hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
        with _naming_damage(files):
            return _Input(files, hashes, *_RECORDS[self.records].measure(self.kind, files))

    def digest(self, slices: Sequence[_Slice]) -> str:
        inputs = [(part.input.hashes, part.start, part.stop) for part in slices]
        recipe = (ENCODING_VERSION, self.records, self.compression, inputs)
        return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()

    def write(self, slices: Sequence[_Slice]) -> Staged:
        path = stage(self._frames(slices), self.staging, self.compression)
        return Staged(path, _count(slices), self.digest(slices))

    def _frames(self, slices: Sequence[_Slice]) -> Iterator[Any]:
        for item, start, stop in slices:
            with _naming_damage(item.files):
                yield from _RECORDS[self.records].frames(self.kind, item.files, start, stop)


@contextmanager
def _naming_damage(files: dict[str, Path]) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pa.ArrowInvalid) as error:
        raise TileAssetsError(
            f"Cannot read {' or '.join(map(str, files.values()))}: {str(error).splitlines()[0]}. "
            "Run `tile-assets build` to write it anew."
        ) from None


def export_split(
    output: Output,
    collection: str,
    split: str,
    to: Path,
    *,
    records: str,
    examples_per_file: int,
    compression: str | None,
    replace: bool,
    engine: Engine,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Written:
    """Bring `to/<collection>/<split>_*` up to date. `progress` counts records to be written."""
    if records not in _RECORDS:
        raise TileAssetsError(f"records is {records!r}. Use {' or '.join(_RECORDS)}.")
    sharding = Sharding(examples_per_file, compression)
    kind, tables = collection_named(collection).kind, _RECORDS[records].TABLES
    destination = Destination(_folder(output, absolute(to), collection), split)
    exporter = _Exporter(kind, records, compression, destination.staging)

    with output.reading(collection, tables, [split]):
        groups = _file_groups(output, collection, split, tables)
        source = {
            "collection": collection,
            "synthetic": output.is_synthetic,
            "records": records,
            "examples_per_file": examples_per_file,
            "encoding": ENCODING_VERSION,
            "tables": {table: output.table_version(collection, table, split) for table in tables},
        }
        with destination.claimed(is_export=True, replace=replace) as previous:
            intact = destination.intact(previous)
            shards: Sequence[Shard | Staged]
            if (
                previous
                and (previous.source, previous.compression) == (source, compression)
                and len(intact) == len(previous.shards)
            ):
                shards = previous.shards
            else:
                engine.prepare([output.root / collection], [destination.staging])
                surveyed = {_key(f): found for f, found in engine.map(exporter.survey, groups)}
                inputs = [surveyed[_key(files)] for files in groups]
                planned = list(_cut(inputs, sharding.examples_per_file))
                shards = _refresh(exporter, planned, intact, engine, progress)
            features = _RECORDS[records].features(kind)
            return destination.publish(shards, features, compression, source, previous)


def _folder(output: Output, to: Path, collection: str) -> Path:
    folder = to / collection
    if any(folder.resolve().is_relative_to((output.root / name).resolve()) for name in COLLECTIONS):
        raise TileAssetsError(
            f"{folder} is among the tables, where only Parquet belongs. Export to another folder."
        )
    return folder


def _file_groups(
    output: Output, collection: str, split: str, tables: Sequence[str]
) -> list[dict[str, Path]]:
    listings = [output.table_files(collection, table, split) for table in tables]
    if _is_behind(output, collection, split, joined="config" in tables):
        raise TileAssetsError(
            f"The training table of {collection} {split} in {output.root} does not match the "
            "tables that it is made from. Run `tile-assets build`."
        )
    return [dict(zip(tables, paths, strict=True)) for paths in zip(*listings, strict=True)]


def _is_behind(output: Output, collection: str, split: str, joined: bool) -> bool:
    """Whether `training` is half built, or is too old to be joined with the base tables."""
    made, bases = (output.records(collection, split, table) for table in ("training", "config"))
    if bases and [(p.shard, p.sharding) for p in made] != [(p.shard, p.sharding) for p in bases]:
        return True
    return joined and any(
        record and base and record.made_from != base.key
        for record, base in zip(made.values(), bases.values(), strict=True)
    )


def _key(files: dict[str, Path]) -> Path:
    return files["training"]


def _cut(inputs: Sequence[_Input], size: int) -> Iterator[list[_Slice]]:
    """Every shard but the last gets exactly `size` records."""
    slices, room = [], size
    for item in inputs:
        start = 0
        while taken := min(room, item.records - start):
            slices.append(_Slice(item, start, start + taken))
            start, room = start + taken, room - taken
            if not room:
                yield slices
                slices, room = [], size
    if slices:
        yield slices


def _refresh(
    exporter: _Exporter,
    planned: list[list[_Slice]],
    intact: dict[tuple[int, str], Shard],
    engine: Engine,
    progress: Callable[[int, int], None],
) -> list[Shard | Staged]:
    keys = list(enumerate(map(exporter.digest, planned)))
    stale = [slices for key, slices in zip(keys, planned, strict=True) if key not in intact]
    staged, done, total = {}, 0, sum(map(_count, stale))
    progress(done, total)
    for _, shard in engine.map(exporter.write, stale, memory=_memory):
        staged[shard.digest] = shard
        done += shard.records
        progress(done, total)
    return [intact.get(key) or staged[key[1]] for key in keys]


def _count(slices: Sequence[_Slice]) -> int:
    return sum(part.stop - part.start for part in slices)


def _memory(slices: Sequence[_Slice]) -> int:
    return max(part.input.memory for part in slices)

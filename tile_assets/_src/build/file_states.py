"""Single source files, by `<split>/<file_id>`: their validation and their state."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.scope import Scope
from tile_assets._src.build.source_reader import STREAMING_MEMORY, read_file
from tile_assets._src.build.status import bad_files, split_statuses
from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.kinds import kind_of
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.read.output import file_metadata
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.sharding import SHARD_FILES
from tile_assets._src.sources.discovery import SourceFile, prefetch_files

MetadataByFile = dict[str, FileMetadata]


def source_files(pipeline: Pipeline, collection: str) -> dict[str, SourceFile]:
    return {
        f"{split}/{file_id}": file
        for split in SPLITS
        for file_id, file in pipeline.source.files(collection, split).items()
    }


def files_named(pipeline: Pipeline, collection: str, keys: Iterable[str]) -> dict[str, SourceFile]:
    pipeline.source.require_files()
    files = source_files(pipeline, collection)
    if missing := [key for key in keys if key not in files]:
        raise TileAssetsError(
            f"{pipeline.source.root} has no {collection} file for {format_list(missing)}. "
            "Restore it, or run `tile-assets sync` to update the partitions."
        )
    return {key: files[key] for key in keys}


def validate(pipeline: Pipeline, collection: str, files: dict[str, SourceFile]) -> MetadataByFile:
    """Read files as a build would, and write nothing."""
    kind, entries = kind_of(collection), list(files.items())
    step, memory = (1, STREAMING_MEMORY) if kind.streams else (SHARD_FILES, 0)
    batches = [dict(entries[at : at + step]) for at in range(0, len(entries), step)]
    pipeline.engine.prepare(list(pipeline.source.folders.values()), [])
    results = pipeline.engine.map(partial(_validate, kind), batches, lambda _: memory)
    return {key: metadata for _, found in results for key, metadata in found.items()}


def _validate(kind: Kind, files: dict[str, SourceFile]) -> MetadataByFile:
    fetched = zip(files, prefetch_files(list(files.values())), strict=True)
    return {key: read_file(file, kind, key.partition("/")[0])[0] for key, file in fetched}


def file_states(
    pipeline: Pipeline, collection: str, scope: Scope
) -> tuple[MetadataByFile, MetadataByFile]:
    """Return the files whose rows are current, and the bad files. The rest are not converted."""
    current, latest = MetadataByFile(), pipeline.store.latest()
    for each in (found := list(split_statuses(pipeline, latest, [collection], scope=scope))):
        split, known = each.state.split, each.state.source.known
        with suppress(TileAssetsError):
            for name, file in file_metadata(
                pipeline.starting_point(latest), collection, split
            ).items():
                if name in known and known[name].identity == file.identity and not file.error:
                    current[f"{split}/{name}"] = file
    return current, bad_files(found)

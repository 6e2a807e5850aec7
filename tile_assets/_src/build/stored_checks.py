"""Running the blocking checks again, on tables that are already stored."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import kind_of
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.read.output import stored_tables
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.schema.settings import Settings
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.stored_file import StoredFile
from tile_assets._src.tables.checks import Findings, checks_of, run_checks
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.table import Tables


@dataclass(frozen=True)
class _ShardCheck:
    kind: Kind
    tables: Tables
    settings: Settings
    split: str
    stored: dict[str, StoredFile]
    """The shard's file of each table that is not behind."""
    files: dict[str, FileMetadata]
    wanted: Collection[str]


def check_stored(
    pipeline: Pipeline,
    snapshot: Snapshot,
    collection: str,
    splits: Sequence[str],
    wanted: Collection[str],
) -> dict[str, Findings]:
    """Check the stored tables, and return the findings of each failed `table/check`.

    A table that is behind its inputs is skipped.
    """
    tables, tasks = stored_tables(snapshot, collection), []
    for split in splits:
        manifest = snapshot.manifest(collection, split)
        files = {
            name: snapshot.files(collection, name, split)
            for name in manifest.tables
            if not manifest.is_behind(name)
        }
        chosen = {k: v for name in files for k, v in manifest.tables[name].settings.items()}
        whole = {n: next(iter(each.values())) for n, each in files.items() if tables[n].whole_split}
        for shard, part in snapshot.table(collection, "file", split).parts.items():
            assert part.summary
            stored = whole | {n: each[shard] for n, each in files.items() if shard in each}
            whole = {}
            metadata = {
                n: FileMetadata(*each) for n, each in snapshot.summary(part.summary).items()
            }
            settings = replace(snapshot.settings, **chosen)
            tasks.append(
                _ShardCheck(kind_of(collection), tables, settings, split, stored, metadata, wanted)
            )
    pipeline.engine.prepare([], [snapshot.storage.root])
    failures: dict[str, Findings] = defaultdict(dict)
    for _, found in pipeline.engine.map(_check_shard, tasks):
        for check, findings in found.items():
            failures[check] |= findings
    return failures


def _check_shard(task: _ShardCheck) -> dict[str, Findings]:
    files = task.files
    stored = {name: file.verified for name, file in task.stored.items()}
    shard, found = Shard(task.kind, task.tables, task.settings, task.split, dict(stored), files), {}
    for table in (task.tables[name] for name in task.stored if name in task.wanted):
        try:
            failed, detail = run_checks(shard, table, shard.rows_to_check(table)), ""
        except TileAssetsError as error:
            failed = {f"{table.name}/{check.__name__}": list(files) for check in checks_of(table)}
            detail = str(error)
        for check, names in failed.items():
            found[check] = {f"{task.split}/{name}": detail for name in names}
    return found

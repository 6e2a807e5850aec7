"""What every asset's step has in common: partitions, retries, logging and failure."""

import errno
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import dagster as dg

from tile_assets._build.console import Console
from tile_assets._build.listing import Scope
from tile_assets._build.pipeline import Options, Pipeline
from tile_assets._dagster.resources import EngineResource, ProjectResource
from tile_assets._errors import TileAssetsError
from tile_assets._schema.collections import SPLITS

SPLIT_PARTITIONS = dg.StaticPartitionsDefinition(list(SPLITS))
RETRIES = dg.RetryPolicy(max_retries=3, delay=1, backoff=dg.Backoff.EXPONENTIAL)
SINGLE_RUN = dg.BackfillPolicy.single_run()
SNAPSHOT_TAG = "tile_assets/snapshot"
"""Makes the models and exports of a run take this snapshot, and not the latest."""
SETTLE_TAG = "tile_assets/settle_seconds"
"""Marks a run that automation asked for, and says how long a file must have been still."""

_LASTING = (
    *(errno.EACCES, errno.EDQUOT, errno.EEXIST, errno.EFBIG, errno.EISDIR, errno.ENOSPC),
    *(errno.ENOTDIR, errno.EPERM, errno.EROFS),
)


def key_of(collection: str, name: str) -> dg.AssetKey:
    return dg.AssetKey([collection, name])


def range_tags(splits: Sequence[str]) -> dict[str, str]:
    """The tags of one run over consecutive splits."""
    if len(splits) == 1:
        return {"dagster/partition": splits[0]}
    return {
        "dagster/asset_partition_range_start": splits[0],
        "dagster/asset_partition_range_end": splits[-1],
    }


def split_ranges(wanted: Sequence[str], harmless: Sequence[str] = ()) -> list[Sequence[str]]:
    """The fewest ranges that cover the wanted splits, passing through harmless ones only."""
    if {"train", "test"} <= set(wanted) and "valid" not in (*wanted, *harmless):
        return [["train"], ["test"]]
    places = [SPLITS.index(split) for split in wanted]
    return [SPLITS[min(places) : max(places) + 1]] if places else []


@dataclass
class _RunLog:
    """Tells the run's log, and the console if there is one."""

    context: dg.AssetExecutionContext
    console: Console | None
    _told_at: float = field(default_factory=time.monotonic)

    def note(self, message: str) -> None:
        self.context.log.info(message)
        if self.console:
            self.console.note(message)

    def progress(self, label: str, done: int, total: int) -> None:
        if self.console:
            self.console.progress(label, done, total)
        if time.monotonic() - self._told_at > 10:
            self._told_at = time.monotonic()
            self.context.log.info(f"{label}: {done:,} of {total:,} shards done.")


@contextmanager
def working(
    context: dg.AssetExecutionContext,
    options: Options,
    project: ProjectResource,
    engine: EngineResource,
    console: Console | None,
) -> Iterator[Pipeline]:
    """Only I/O errors that may pass are left for the retry policy."""
    log = _RunLog(context, console)
    try:
        with nullcontext(console.engine) if console and console.engine else engine.open() as opened:
            prunes = bool(console and console.prunes)
            yield replace(project.open(options), engine=opened, reporter=log, prunes=prunes)
    except Exception as error:
        if isinstance(error, TileAssetsError):
            message = str(error)
        elif isinstance(error, OSError):
            message = (
                f"{context.op_def.name.replace('__', ' ')} stopped: {error}. Finished shards are "
                "kept, so fix that on the source's or the output's disk, and build again."
            )
            if error.errno not in _LASTING and context.retry_number < RETRIES.max_retries:
                log.note(f"Trying again after: {error}")
                raise
        else:
            message = (
                f"Unexpected {type(error).__name__}: {error}. The run's log has the traceback."
            )
        if console:
            console.close()
            console.problems.append(message)
        cause = None if isinstance(error, TileAssetsError) else error
        raise dg.Failure(message, allow_retries=False) from cause


def scope_of(context: dg.AssetExecutionContext, project: ProjectResource) -> Scope:
    settle = context.run.tags.get(SETTLE_TAG)
    settled_by = None if settle is None else time.time() - float(settle)
    return Scope(settled_by=settled_by, force=project.force)

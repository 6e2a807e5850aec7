"""What every asset's step has in common: partitions, retries, logging and failure."""

import errno
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

import dagster as dg

from tile_assets._errors import TileAssetsError
from tile_assets._orchestration.resources import EngineResource, WarehouseResource
from tile_assets._pipeline.base_plan import Scope
from tile_assets._pipeline.outcome import Observer, Outcome
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import SPLITS, Collection

SPLIT_PARTITIONS = dg.StaticPartitionsDefinition(list(SPLITS))
RETRIES = dg.RetryPolicy(max_retries=3, delay=1, backoff=dg.Backoff.EXPONENTIAL)
SINGLE_RUN = dg.BackfillPolicy.single_run()
SETTLE_TAG = "tile_assets/settle_seconds"
"""Marks a run that automation asked for, and says how long a file must have been still."""

_LASTING = (
    *(errno.EACCES, errno.EDQUOT, errno.EEXIST, errno.EFBIG, errno.EISDIR, errno.ENOSPC),
    *(errno.ENOTDIR, errno.EPERM, errno.EROFS),
)


def key_of(collection: Collection, name: str) -> dg.AssetKey:
    return dg.AssetKey([collection.name, name])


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


class Audience(Observer, Protocol):
    """A command that is running the assets, and wants to hear from them directly."""

    def refreshed(self, collection: str, stage: str, outcomes: dict[str, Outcome]) -> None: ...

    def problem(self, message: str) -> None: ...

    def caution(self, collection: str, check: str, findings: dict[str, str]) -> None: ...


@dataclass
class Log:
    """Tells the run's log, and the audience if there is one."""

    context: dg.AssetExecutionContext
    audience: Audience | None
    _told_at: float = field(default_factory=time.monotonic)

    def note(self, message: str) -> None:
        self.context.log.info(message)
        if self.audience:
            self.audience.note(message)

    def progress(self, label: str, done: int, total: int) -> None:
        if self.audience:
            self.audience.progress(label, done, total)
        if time.monotonic() - self._told_at > 10:
            self._told_at = time.monotonic()
            self.context.log.info(f"{label}: {done:,} of {total:,} shards done.")


@contextmanager
def working(
    context: dg.AssetExecutionContext,
    warehouse: WarehouseResource,
    engine: EngineResource,
    audience: Audience | None,
) -> Iterator[Warehouse]:
    """Only I/O errors that may pass are left for the retry policy."""
    try:
        with engine.open() as opened:
            yield replace(warehouse.open(), engine=opened, observer=Log(context, audience))
    except Exception as error:
        if isinstance(error, TileAssetsError):
            message = str(error)
        elif isinstance(error, OSError):
            message = (
                f"{context.op_def.name.replace('__', ' ')} stopped: {error}. Finished shards are "
                "kept, so fix that on the source's or the output's disk, and build again."
            )
            if error.errno not in _LASTING and context.retry_number < RETRIES.max_retries:
                Log(context, audience).note(f"Trying again after: {error}")
                raise
        else:
            message = (
                f"Unexpected {type(error).__name__}: {error}. The run's log has the traceback."
            )
        if audience:
            audience.problem(message)
        cause = None if isinstance(error, TileAssetsError) else error
        raise dg.Failure(message, allow_retries=False) from cause


def scope_of(context: dg.AssetExecutionContext, warehouse: WarehouseResource) -> Scope:
    settle = context.run.tags.get(SETTLE_TAG)
    settled_by = None if settle is None else time.time() - float(settle)
    return Scope(settled_by=settled_by, force=warehouse.force)

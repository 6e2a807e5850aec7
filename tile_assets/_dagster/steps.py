"""What every asset's step has in common: partitions, retries, logging and failure."""

import errno
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import dagster as dg

from tile_assets._build.console import Console
from tile_assets._build.listing import Scope
from tile_assets._build.pipeline import Pipeline
from tile_assets._dagster.launchpad import for_the_ui
from tile_assets._dagster.liveness import heartbeat
from tile_assets._dagster.naming import Names
from tile_assets._dagster.resources import ProjectResource
from tile_assets._errors import TileAssetsError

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


def range_tags(keys: Sequence[str]) -> dict[str, str]:
    """The tags of one run over consecutive partitions."""
    if len(keys) == 1:
        return {"dagster/partition": keys[0]}
    return {
        "dagster/asset_partition_range_start": keys[0],
        "dagster/asset_partition_range_end": keys[-1],
    }


def project_of(context: object, names: Names) -> ProjectResource:
    """For the context of a step, a sensor or a schedule."""
    project: ProjectResource = getattr(getattr(context, "resources"), names.warehouse)  # noqa: B009
    return project


@dataclass
class _RunLog:
    """Tells the run's log, and the console if there is one."""

    context: dg.AssetExecutionContext
    console: Console | None
    _told_at: float = field(default_factory=time.monotonic)

    def note(self, message: str) -> None:
        self.context.log.info(for_the_ui(message))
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
    context: dg.AssetExecutionContext, names: Names, engine_for: str | None = None
) -> Iterator[Pipeline]:
    """Only I/O errors that may pass are left for the retry policy.

    The engine, which may be a cluster, is opened if there is such a collection as `engine_for`.
    """
    project = project_of(context, names)
    log = _RunLog(context, console := project.console)
    try:
        with heartbeat(context.instance, context.run.run_id), ExitStack() as stack:
            pipeline = project.open(is_automated=SETTLE_TAG in context.run.tags)
            if console and console.engine:
                pipeline = replace(pipeline, engine=console.engine)
            elif engine_for and engine_for in pipeline.collections(pipeline.store.latest()):
                engine = stack.enter_context(getattr(context.resources, names.engine).open())
                pipeline = replace(pipeline, engine=engine)
            stack.enter_context(_telling_of_new_settings(context, pipeline, project))
            yield replace(pipeline, reporter=log)
    except Exception as error:
        if isinstance(error, TileAssetsError):
            message = str(error)
        elif isinstance(error, OSError):
            message = (
                f"{context.op_def.name.replace('__', ' ')} stopped: {error}. Finished shards are "
                "kept, so fix that where the source or the output is, and build again."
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
        raise dg.Failure(for_the_ui(message), allow_retries=False) from cause


@contextmanager
def _telling_of_new_settings(
    context: dg.AssetExecutionContext, pipeline: Pipeline, project: ProjectResource
) -> Iterator[None]:
    store = pipeline.store
    old, number = store.defaults().settings, max(store.numbers(), default=0)
    if (console := project.console) and console.before:
        (old, number), console.before = console.before, None
    try:
        yield
    finally:
        new = store.defaults().settings
        changes = {
            name: f"{name} is now {value}, and was {getattr(old, name)}."
            for name, value in pipeline.options.chosen_settings().items()
            if getattr(old, name) != value == getattr(new, name)
        }
        if changes and number:
            latest, stale = store.latest(), defaultdict(list)
            latest = latest.readable(*latest.collections)
            for collection in latest.collections:
                for split in latest.splits(collection):
                    for name, table in latest.manifest(collection, split).tables.items():
                        if not table.settings.items() <= vars(new).items():
                            stale[f"{collection}/{name}"].append(split)
            listed = "; ".join(f"{name} of {', '.join(each)}" for name, each in stale.items())
            own = project.project.checked(changes).chosen_settings()
            restored = [
                name for name in changes if own.get(name, vars(new)[name]) != vars(new)[name]
            ]
            lines = [
                *changes.values(),
                "The output remembers that, for every collection and split.",
                f"Now stale: {listed}." if stale else "No other table became stale.",
                f"Snapshot {number} has the old tables: `tile-assets tag NAME {number}` keeps it.",
                f"The project has its own {' and '.join(restored)}, which its next run restores."
                if restored
                else "Automation, if it is on, rebuilds what is stale.",
            ]
            context.log.warning(" ".join(lines))


def scope_of(context: dg.AssetExecutionContext, names: Names) -> Scope:
    settle = context.run.tags.get(SETTLE_TAG)
    settled_by = None if settle is None else time.time() - float(settle)
    return Scope(settled_by=settled_by, force=project_of(context, names).force)

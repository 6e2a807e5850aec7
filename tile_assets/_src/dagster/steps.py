"""What every asset's step has in common: partitions, retries, logging and failure."""

import os
import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import dagster as dg

from tile_assets._src.build.builder import RETRY_DELAYS, io_error
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.scope import Scope
from tile_assets._src.dagster.naming import Names
from tile_assets._src.dagster.resources import ProjectResource, launchpad_message
from tile_assets._src.engines.factory import open_engine
from tile_assets._src.errors import TileAssetsError, format_list, is_transient
from tile_assets._src.options import Options, chosen_settings, read_variables, variable_of
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.storage.keyed import Storage
from tile_assets._src.storage.uri import resolve_uri
from tile_assets._src.utils.hashing import digest

SINGLE_RUN = dg.BackfillPolicy.single_run()
SETTLE_TAG = "tile_assets/settle_seconds"
"""Marks a run that automation asked for, and says how long a file must have been unchanged."""
MARK_TAG = "tile_assets/output_mark"
"""The `output_mark` that automation saw when it asked for a run."""
_MARK = "cache/mark"


def range_tags(keys: Sequence[str]) -> dict[str, str]:
    """Return the tags of one run over consecutive partitions."""
    if len(keys) == 1:
        return {"dagster/partition": keys[0]}
    return {
        "dagster/asset_partition_range_start": keys[0],
        "dagster/asset_partition_range_end": keys[-1],
    }


def project_of(context: object, names: Names) -> ProjectResource:
    """Return the project resource from the context of a step, a sensor or a schedule."""
    project: ProjectResource = getattr(getattr(context, "resources"), names.warehouse)  # noqa: B009
    return project


@dataclass
class _RunLog:
    """Reports a build's notes and progress in the run's log."""

    context: dg.AssetExecutionContext
    _logged_at: float = field(default_factory=time.monotonic)

    def note(self, message: str) -> None:
        self.context.log.info(message)

    def progress(self, label: str, done: int, total: int) -> None:
        if time.monotonic() - self._logged_at > 10:
            self._logged_at = time.monotonic()
            self.context.log.info(f"{label}: {done:,} of {total:,} shards done.")


@contextmanager
def open_step(
    context: dg.AssetExecutionContext, names: Names, engine_for: str | None = None
) -> Iterator[Pipeline]:
    """Open the pipeline for a step, and turn its errors into failures.

    Only I/O errors that may pass are retried. The engine, which may be a cluster,
    is opened only if the collection `engine_for` is in the source or the output.
    """
    project = project_of(context, names)
    try:
        with ExitStack() as stack:
            pipeline = project.open(is_automated=SETTLE_TAG in context.run.tags)
            _require_same_output(context, pipeline, project)
            _announce_new_source(context, pipeline, project)
            if engine_for in (*pipeline.source.folders, *pipeline.store.latest().collections):
                options = read_variables(Options(**getattr(context.resources, names.engine)))
                pipeline = replace(pipeline, engine=stack.enter_context(open_engine(options)))
            stack.enter_context(_logging_new_settings(context, pipeline, project.project))
            yield replace(pipeline, reporter=_RunLog(context))
    except TileAssetsError as error:
        raise dg.Failure(launchpad_message(error)) from None
    except OSError as error:
        if is_transient(error) and context.retry_number < len(RETRY_DELAYS):
            context.log.info(f"Trying again after: {error}")
            # With a RetryPolicy, Dagster would also retry the step of a run that is cancelled.
            delay = RETRY_DELAYS[context.retry_number]
            raise dg.RetryRequested(len(RETRY_DELAYS), delay) from error
        message = str(io_error(context.op_def.name.replace("__", " "), error))
        raise dg.Failure(message) from error
    except Exception as error:
        message = f"Unexpected {type(error).__name__}: {error}. The run's log has the traceback."
        raise dg.Failure(message) from error


def output_mark(storage: Storage, path: str) -> str:
    """Identify an output by its path, and by a random mark that is stored in it."""
    if (mark := storage.get(_MARK)) is None:
        storage.put_if_absent(_MARK, uuid.uuid4().hex.encode())
        mark = storage.get(_MARK)
    return f"{digest(path)}-{digest(str(mark))}"


def _require_same_output(
    context: dg.AssetExecutionContext, pipeline: Pipeline, project: ProjectResource
) -> None:
    path, _, mark = context.run.tags.get(MARK_TAG, "").partition("-")
    out = project.given.get("out")
    if variable_of(out) or path != digest(str(out)):  # Automation did not choose this output.
        return
    if mark != digest(str(pipeline.store.storage.get(_MARK))):
        raise TileAssetsError(
            f"On {socket.gethostname()}, {pipeline.store.root} is not the output that the sensor "
            "or schedule saw, so nothing was written. If runs start on other machines, put the "
            "output in a bucket or on a volume that all of them mount. If it was deleted, start "
            "a new run."
        )


def _announce_new_source(
    context: dg.AssetExecutionContext, pipeline: Pipeline, project: ProjectResource
) -> None:
    """Refuse a source that only this run names, and warn of one that the project has changed to."""
    store, new = pipeline.store, pipeline.source.root
    if not pipeline.is_new_source:
        return
    old, latest = store.defaults().source, store.latest()
    if not (old and latest.manifests):
        return
    own = read_variables(project.project, ["source"]).source or os.environ.get("TILE_ASSETS_SOURCE")
    if not (own and resolve_uri(own) == new):
        way = "change the project's source" if own else f"run `tile-assets build --source {new}`"
        raise TileAssetsError(
            f"This run names the source {new}, but the tables in {store.root} are built from "
            f"{old}. A run may not change the source, because every collection and split would "
            f"follow. Nothing was changed. To change it on purpose, {way}. To try other data, "
            "also give the run another `out`."
        )
    context.log.warning(
        f"The project's source is now {new}, and was {old}. All splits of "
        f"{format_list(latest.collections)} will follow it. Snapshot {latest.number} has the old "
        f"tables: `tile-assets tag NAME {latest.number}` keeps it."
    )


@contextmanager
def _logging_new_settings(
    context: dg.AssetExecutionContext, pipeline: Pipeline, project: Options
) -> Iterator[None]:
    """Warn if the step changes a setting, since the output remembers that for all later runs."""
    store = pipeline.store
    old, number = store.defaults().settings, max(store.numbers(), default=0)
    try:
        yield
    finally:
        new = vars(store.defaults().settings)
        changed = [
            name
            for name, value in chosen_settings(pipeline.options).items()
            if value == new[name] and value != getattr(old, name)
        ]
        if changed and number:
            own = chosen_settings(read_variables(project, changed))
            restored = [name for name in changed if name in own and own[name] != new[name]]
            stale = _tables_with_other_settings(store.latest(), new)
            lines = [
                *(f"{name} is now {new[name]}, and was {getattr(old, name)}." for name in changed),
                "The output remembers that, for every collection and split.",
                f"Now stale: {stale}." if stale else "No other table became stale.",
                f"Snapshot {number} has the old tables: `tile-assets tag NAME {number}` keeps it.",
                f"The project has its own {' and '.join(restored)}, which its next run restores."
                if restored
                else "Automation, if it is on, rebuilds what is stale.",
            ]
            context.log.warning(" ".join(lines))


def _tables_with_other_settings(snapshot: Snapshot, settings: dict[str, Any]) -> str:
    snapshot, splits_by_table = snapshot.readable(*snapshot.collections), defaultdict(list)
    for collection in snapshot.collections:
        for split in snapshot.splits(collection):
            for name, table in snapshot.manifest(collection, split).tables.items():
                if not table.settings.items() <= settings.items():
                    splits_by_table[f"{collection}/{name}"].append(split)
    return "; ".join(f"{name} of {', '.join(each)}" for name, each in splits_by_table.items())


def scope_of(context: dg.AssetExecutionContext, names: Names) -> Scope:
    settle = context.run.tags.get(SETTLE_TAG)
    settled_by = None if settle is None else time.time() - float(settle)
    return Scope(settled_by=settled_by, force=project_of(context, names).force)

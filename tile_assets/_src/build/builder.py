"""A whole build, as `Project.build` and the command run it: every collection, and one result."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from tile_assets._src.build import formatting
from tile_assets._src.build.commit import prune
from tile_assets._src.build.outcome import Outcome
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.progress import TerminalReporter
from tile_assets._src.build.run import build_collection, convert_old_layouts
from tile_assets._src.build.scope import Scope
from tile_assets._src.build.status import split_statuses
from tile_assets._src.engines.factory import open_engine
from tile_assets._src.errors import TileAssetsError, is_transient, printable
from tile_assets._src.migrations.layout_conversion import splits_to_convert
from tile_assets._src.migrations.stores import migrate, needs_migration
from tile_assets._src.read.output import open_store, stored_features
from tile_assets._src.snapshots.store import FORMAT_VERSION
from tile_assets._src.utils.display import as_html

RETRY_DELAYS = (1, 3, 7)
"""Seconds to wait before each retry of an I/O error that may pass."""


@dataclass(frozen=True)
class BuildResult:
    snapshot: int | None
    """The snapshot that has the tables as this build left them."""
    rebuilt: dict[str, int]
    """How many shards were made of each `<collection>/<table>` that needed any."""
    _lines: Sequence[str] = field(compare=False)

    def __repr__(self) -> str:
        return printable("\n".join(self._lines))

    def _repr_html_(self) -> str:
        return as_html(self._lines)


def build(pipeline: Pipeline, *, force: bool, dry_run: bool, verbose: bool) -> BuildResult:
    """Build the project's collections. If some fail, the others are still built."""
    started = time.monotonic()
    collections = pipeline.collections(pipeline.store.latest())
    if _is_old_and_without_source(pipeline) and not dry_run:
        return _upgrade_alone(pipeline)
    pipeline.require_safe_build(collections, pipeline.splits)
    _require_named_collections(pipeline)
    with open_engine(pipeline.options) as engine, closing(TerminalReporter()) as reporter:
        pipeline = replace(pipeline, engine=engine, reporter=reporter)
        for note in pipeline.source.notes():
            reporter.note(note)
        if dry_run:
            return _dry_run(pipeline, force)
        pipeline = _upgraded(pipeline)
        if pipeline.prunes:
            prune(pipeline, collections, pipeline.splits)
        outcomes, errors = _build_each(pipeline, collections, Scope(force=force))

    lines = list(formatting.reason_lines(outcomes)) if verbose else []
    lines += [*formatting.summary_lines(outcomes), *formatting.settings_lines(pipeline)]
    if errors:
        if any(outcome.committed for outcome in outcomes.values()):
            reporter.note("\n".join(lines))
        raise _combined(errors)

    numbers = [outcome.snapshot.number for outcome in outcomes.values()]
    number = max(numbers or [open_store(pipeline.store.root).latest().number])
    lines += [f"Snapshot: {number or 'none'}", f"Done in {time.monotonic() - started:.1f} s."]
    return BuildResult(number or None, _count_rebuilt(outcomes), lines)


def _upgraded(pipeline: Pipeline) -> Pipeline:
    """Convert an output of an older format."""
    if needs_migration(pipeline.store):
        pipeline = replace(pipeline, store=migrate(pipeline.store))
    convert_old_layouts(pipeline, pipeline.store.latest().collections)
    return pipeline


def _is_old_and_without_source(pipeline: Pipeline) -> bool:
    """Whether the output has old layouts, and the source that it remembers has no files.

    Any other source may be a typing mistake.
    """
    latest = pipeline.store.latest()
    if pipeline.is_new_source or not any(splits_to_convert(latest, c) for c in latest.collections):
        return False
    try:
        pipeline.source.require_files()
    except TileAssetsError:
        return True
    return False


def _upgrade_alone(pipeline: Pipeline) -> BuildResult:
    with open_engine(pipeline.options) as engine, closing(TerminalReporter()) as reporter:
        pipeline = _upgraded(replace(pipeline, engine=engine, reporter=reporter))
    number = pipeline.store.latest().number
    lines = [
        f"Converted {pipeline.store.root} to format {FORMAT_VERSION}. Nothing else was built, "
        f"because the source {pipeline.source.root} has no npz files.",
        f"Snapshot: {number}",
    ]
    return BuildResult(number, {}, lines)


def _require_named_collections(pipeline: Pipeline) -> None:
    source = pipeline.source
    present = [name for name in source.folders if source.splits(name)]
    absent = [name for name in pipeline.options.collections if name not in present]
    if absent and not pipeline.prunes:
        raise TileAssetsError(
            f"{source.root} has no files for {' or '.join(absent)}, only for "
            f"{' and '.join(present)}. Choose from those, or get more with "
            "`tile-assets download`." + "".join(f"\n{note}" for note in source.notes())
        )


def _build_each(
    pipeline: Pipeline, collections: Sequence[str], scope: Scope
) -> tuple[dict[str, Outcome], list[TileAssetsError]]:
    outcomes, errors = {}, []
    for name in collections:
        present = pipeline.source.splits(name)
        for split in pipeline.splits:
            if present and split not in present:
                pipeline.reporter.note(f"Skipped {name} {split}: the source has no files for it.")
        splits = [split for split in pipeline.splits if split in present]
        if not splits:
            continue
        try:
            outcomes[name] = _build_with_retries(pipeline, name, splits, scope)
            outcomes[name].require_success(name)
        except TileAssetsError as error:
            errors.append(error)
    return outcomes, errors


def _build_with_retries(
    pipeline: Pipeline, collection: str, splits: Sequence[str], scope: Scope
) -> Outcome:
    delays = list(RETRY_DELAYS)
    while True:
        try:
            return build_collection(pipeline, collection, splits, scope)
        except OSError as error:
            if not (delays and is_transient(error)):
                raise io_error(collection, error) from error
            pipeline.reporter.note(f"Trying again after: {error}")
            time.sleep(delays.pop(0))
            pipeline.refresh()


def io_error(work: str, error: OSError) -> TileAssetsError:
    return TileAssetsError(
        f"{work} stopped: {error}. Finished shards are kept, so fix that where the source or the "
        "output is, and build again."
    )


def _combined(errors: Sequence[TileAssetsError]) -> TileAssetsError:
    """Return one error with each distinct message. It keeps the first one's cause."""
    distinct = {str(error): error for error in errors}.values()
    parts = [part for error in distinct for part in ("\n", *error.args)]
    combined = TileAssetsError(*parts[1:])
    combined.__cause__ = errors[0].__cause__
    return combined


def _count_rebuilt(outcomes: dict[str, Outcome]) -> dict[str, int]:
    rebuilt: Counter[str] = Counter()
    for collection, outcome in outcomes.items():
        for counts in outcome.rebuilt.values():
            rebuilt.update({f"{collection}/{table}": count for table, count in counts.items()})
    return dict(rebuilt)


def _dry_run(pipeline: Pipeline, force: bool) -> BuildResult:
    latest = pipeline.store.latest()
    start, collections = pipeline.starting_point(latest), pipeline.collections(latest)
    lines = [*formatting.settings_lines(pipeline), *formatting.format_lines(pipeline)]
    if latest.manifests and latest.synthetic_id != start.synthetic_id:
        lines.append("Every table would be replaced, since synthetic rows never mix with others.")
    for collection, split in pipeline.gone(start, collections, pipeline.splits):
        lines.append(f"{collection} {split} would be removed.")
    for collection in collections:
        nouns = {each.name: each.noun for each in stored_features(start, collection)}
        for name in pipeline.lacking_features(start, collection):
            lines.append(f"{collection} would lose the {nouns[name]} {name}.")
    statuses = split_statuses(pipeline, latest, scope=Scope(force=force))
    lines += formatting.stale_lines([each for each in statuses if each.in_source])
    return BuildResult(latest.number or None, {}, lines)

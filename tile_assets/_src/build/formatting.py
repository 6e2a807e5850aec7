"""Format build results, plans and the status as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tile_assets._src.build.outcome import Outcome
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.planner import NOT_BUILT, Reasons, describe
from tile_assets._src.build.status import SplitStatus
from tile_assets._src.errors import format_list, plural
from tile_assets._src.read.output import warnings_of
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.snapshots.provenance import BASELINE
from tile_assets._src.snapshots.store import FORMAT_VERSION
from tile_assets._src.tables.file import LOST_SPLIT, NO_SKIPPED_FILES, PRUNING_NOTE
from tile_assets._src.utils.display import TextTable
from tile_assets._src.utils.sizes import format_size


def settings_lines(pipeline: Pipeline) -> Iterator[str]:
    synthetic = " (synthetic data)" if pipeline.source.synthetic_id else ""
    yield f"Source:   {pipeline.source.root}{synthetic}"
    yield f"Tables:   {pipeline.store.root}"
    yield f"Settings: {pipeline.settings}"


def reason_lines(outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    """Say why each table was rebuilt."""
    for collection, outcome in outcomes.items():
        for split, by_table in outcome.reasons.items():
            for table, reasons in by_table.items():
                if reasons:
                    yield f"{collection}/{table} {split}: {describe(reasons)}"


def summary_lines(outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    """Sum up a build: the first collection table by table, and each other one in a line."""
    lines: dict[str, list[int]] = {}
    names = list(outcomes)
    for collection, outcome in outcomes.items():
        for split, reasons in outcome.reasons.items():
            if (why := reasons.get("file", {})).keys() - {NOT_BUILT}:
                yield f"{collection} {split}: {describe(why)}"
            stored = outcome.snapshot.manifest(collection, split).tables
            for name in (name for name in outcome.tables if name in stored):
                table, label = stored[name], name if collection == names[0] else "*"
                figures = table.rows, table.size, outcome.rebuilt[split][name], len(table.parts)
                totals = lines.setdefault(f"{collection}/{label}", [0] * len(figures))
                totals[:] = map(sum, zip(totals, figures, strict=True))
    rows = [
        (name, f"{rows:,}", format_size(size), f"{min(rebuilt, shards)} of {shards}")
        for name, (rows, size, rebuilt, shards) in lines.items()
    ]
    yield from (TextTable.of(("Table", "Rows", "Size", "Shards rebuilt"), rows, "lrrr"), "")
    for collection, outcome in outcomes.items():
        for check, findings in warnings_of(outcome.snapshot, collection).items():
            if check is NO_SKIPPED_FILES:
                yield from (
                    f"Skipped {collection} {key}.npz: {why}."
                    for key, why in findings.items()
                    if key not in outcome.bad
                )
            elif findings:
                files = plural(len(findings), "file")
                example = format_list(findings, 1)
                yield f"Warning: {collection} has {files} {check.phrase}: {example}."


def stale_lines(found: Sequence[SplitStatus], is_all_else_well: bool = True) -> Iterator[str]:
    for each in found:
        plan, place = each.plan, f"{each.state.collection} {each.state.split}"
        if not plan.manifest.tables and plan.is_stale:
            yield f"{place}: {NOT_BUILT}"
        elif plan.is_stale:
            yield f"{place} is stale:"
            merged: dict[str, tuple[set[str], Reasons]] = {}
            for name, reasons in plan.reasons.items():
                label = "base tables" if each.tables[name].is_base else name
                shards, why = merged.setdefault(label, (set(), {}))
                shards |= plan.stale[name]
                why |= {
                    key: [*dict.fromkeys(why.get(key, []) + files)]
                    for key, files in reasons.items()
                }
            for label, (shards, why) in merged.items():
                total = (
                    1 if label in each.tables and each.tables[label].whole_split else plan.shards
                )
                if why:
                    yield f"  {label}, {len(shards)} of {plural(total, 'shard')}: {describe(why)}"
        for name, file in plan.bad.items():
            key = f"{each.state.split}/{name}"
            yield f"Bad file in {each.state.collection}: {key}.npz: {file.error}."
    if found and is_all_else_well and not any(each.plan.is_stale for each in found):
        yield f"Nothing {'else ' * any(each.plan.bad for each in found)}is stale."


def format_lines(pipeline: Pipeline) -> Iterator[str]:
    if (version := pipeline.store.defaults().format_version) < FORMAT_VERSION:
        yield (
            f"The output has format {version}. A build converts it to format {FORMAT_VERSION}, "
            "which earlier releases cannot open."
        )


def curation_line(collection: str, name: str, counts: Mapping[str, Mapping[str, int]]) -> str:
    parts = [
        f"{each['dropped']:,} of {plural(each['configs'], 'config')} in {split}"
        for split, each in counts.items()
        if split != "test"
    ]
    return f"{collection} is curated by {name}, which drops {' and '.join(parts) or 'nothing'}."


def _model_flag(entry: Mapping[str, Any]) -> str:
    return f" --model {name}" if (name := entry.get("model", BASELINE)) != BASELINE else ""


def status_lines(
    pipeline: Pipeline, status: Mapping[str, Any], found: Sequence[SplitStatus]
) -> Iterator[str]:
    def cell(entry: Mapping[str, Any] | None) -> str:
        if not (entry and entry["shards"]):
            return "-"
        return f"{entry['rows']:,}" + (
            " (behind)" if entry["behind"] else " (stale)" * bool(entry["stale"])
        )

    yield from settings_lines(pipeline)
    yield from format_lines(pipeline)
    yield f"Snapshot: {status['snapshot'] or 'none'}\n"
    rows = [
        (f"{name}/{table}", *(cell(splits.get(split)) for split in SPLITS), format_size(size))
        for name, collection in status["collections"].items()
        for table, splits in collection["tables"].items()
        if (size := sum(entry["bytes"] for entry in splits.values()))
    ]
    table = TextTable.of(("Rows in", *SPLITS, "Size"), rows, "lrrrr")
    yield from (table, "") if rows else ["Nothing is built. Run `tile-assets build`."]
    if status["synthetic"] and pipeline.source.folders and not pipeline.source.synthetic_id:
        yield "The tables hold synthetic data. The next build replaces them all."
    is_all_checked, latest = True, pipeline.store.latest()
    for name, collection in status["collections"].items():
        if lacking := pipeline.lacking_features(latest, name):
            is_all_checked = False
            yield (
                f"Not checked: {format_list(lacking)} in {name}. To check a feature, name a "
                "project that has it: `tile-assets status --project MODULE:NAME`. To remove "
                "the feature, name a project that lacks it: "
                f"`tile-assets build --project MODULE:NAME --prune`. {PRUNING_NOTE}"
            )
        if curation := collection["curation"]:
            yield curation_line(name, curation["name"], curation["splits"])
        for split in collection["missing_from_source"]:
            yield f"{name} {split} {LOST_SPLIT}"
        for check, findings in collection["warnings"].items():
            yield f"{name} has the warning {check}: {format_list(findings, 2)}"
        for check, ids in collection["failed_checks"].items():
            yield f"{name} fails {check}: {format_list(ids, 2)}"
    behind = [
        f"The {kind} {each['path']}, from snapshot {each['snapshot'] or 'unknown'}, is behind "
        f"{format_list(each['behind'], 3)}. Run `tile-assets {command}{_model_flag(each)}`."
        for kind, command in (("model", "train"), ("export", "export"))
        for each in status[f"{kind}s"]
        if each["behind"] and not each.get("replaced")
    ]
    behind += [
        f"The export {each['path']} has been replaced by other records. To export this output "
        "there again, run `tile-assets export --replace`."
        for each in status["exports"]
        if each["replaced"]
    ]
    yield from behind
    damaged = status.get("damaged")
    is_all_else_well = is_all_checked and not (behind or damaged)
    yield from stale_lines([each for each in found if each.in_source], is_all_else_well)
    if damaged is not None:
        yield from (f"Damaged: {label}" for label in damaged)
        yield (
            "`tile-assets build` repairs those of the latest snapshot."
            if damaged
            else "Every file matches its hash."
        )

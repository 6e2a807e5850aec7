"""The profile of every built table, as one self-contained page."""

from collections.abc import Sequence
from typing import Any

from tile_assets._src.build.formatting import curation_line, stale_lines
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.status import SplitStatus, bad_files, split_statuses
from tile_assets._src.options import Options
from tile_assets._src.read.output import dropped_configs, file_metadata, stored_tables, warnings_of
from tile_assets._src.report.profile import profile
from tile_assets._src.report.templates import render
from tile_assets._src.schema.collections import TILE_XLA
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.table import curation_among


def report_page(snapshot: Snapshot, options: Options) -> str:
    """Make the report. `options` are those of the next build, which decide what is stale."""
    if not snapshot.collections:
        raise snapshot.not_built(TILE_XLA, "file", None)
    pipeline, found = Pipeline.open(options), []
    if (latest := pipeline.store.latest().number) != snapshot.number:
        stale = [f"The output has moved on to snapshot {latest}."]
    else:
        found = list(split_statuses(pipeline, snapshot))
        stale = [*stale_lines(found, is_all_else_well=False)] + [
            f"{each.state.collection} {each.state.split}: the source has no files for it now."
            for each in found
            if not each.in_source
        ]
    return render(
        "page.html",
        snapshot=snapshot,
        stale=stale,
        collections=[
            _section(snapshot, name, found)
            for name in snapshot.collections
            if name in (options.collections or snapshot.collections)
        ],
    )


def _noise_share(file: FileMetadata) -> float:
    return (file.noise or 0) / (file.spread or 1e-300)


def _section(snapshot: Snapshot, name: str, found: Sequence[SplitStatus]) -> dict[str, Any]:
    bad = bad_files(each for each in found if each.state.collection == name)
    lost = [
        each.state.split for each in found if each.state.collection == name and not each.in_source
    ]
    manifests = {split: snapshot.manifest(name, split) for split in snapshot.splits(name)}
    tables, splits = stored_tables(snapshot, name), snapshot.splits(name)
    by_key = {f"{s}/{n}": f for s in splits for n, f in file_metadata(snapshot, name, s).items()}
    files, curation = by_key.values(), curation_among(tables.values())
    measured = [(key, file) for key, file in by_key.items() if file.noise is not None]
    repeating = sum(file.labelled and file.distinct_configs < file.configs for file in files)
    return {
        "name": name,
        "splits": splits,
        "tables": tables,
        "manifests": manifests,
        "profiles": {
            table: {
                split: profile(snapshot, name, table, split)
                for split in snapshot.splits(name, table)
            }
            for table in tables
        },
        "configs": sum(file.configs for file in files),
        "distinct": sum(file.distinct_configs for file in files),
        "curation": curation
        and curation_line(name, curation.name, dropped_configs(snapshot, name)),
        "noise": sorted(measured, key=lambda each: -_noise_share(each[1])),
        "noise_unknown": repeating - len(measured),
        "warnings": [
            (check, list(f.items())) for check, f in warnings_of(snapshot, name, bad, lost).items()
        ],
    }

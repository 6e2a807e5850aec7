"""The profile of every built table, as one self-contained page."""

from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from tile_assets._src.build.formatting import stale_lines
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.status import SplitStatus, bad_files, split_statuses
from tile_assets._src.options import Options
from tile_assets._src.read.output import file_metadata, stored_tables, warnings_of
from tile_assets._src.report.profile import profile
from tile_assets._src.schema.collections import TILE_XLA
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.utils.sizes import format_size


def report_page(snapshot: Snapshot, options: Options) -> str:
    """Make the report. `options` are those of the next build, which decide what is stale."""
    if not snapshot.collections:
        raise snapshot.not_built(TILE_XLA, "file", None)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"size": format_size, "number": "{:,}".format, "cell": cell_text}
    template = environment.from_string(
        (resources.files(__package__) / "page.html").read_text("utf-8")
    )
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
    return template.render(
        snapshot=snapshot,
        stale=stale,
        collections=[
            _section(snapshot, name, found)
            for name in snapshot.collections
            if name in (options.collections or snapshot.collections)
        ],
    )


def cell_text(value: object) -> str:
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    return "null" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _section(snapshot: Snapshot, name: str, found: Sequence[SplitStatus]) -> dict[str, Any]:
    bad = bad_files(each for each in found if each.state.collection == name)
    manifests = {split: snapshot.manifest(name, split) for split in snapshot.splits(name)}
    tables, splits = stored_tables(snapshot, name), snapshot.splits(name)
    files = [file for split in splits for file in file_metadata(snapshot, name, split).values()]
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
        "warnings": [
            (check, list(f.items())) for check, f in warnings_of(snapshot, name, bad).items()
        ],
    }

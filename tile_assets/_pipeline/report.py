"""The profile of every built table, as one self-contained page."""

from importlib import resources
from typing import Any

import jinja2

from tile_assets._pipeline.cautions import CAUTIONS, published_files
from tile_assets._pipeline.profile import profile, standing_outcome
from tile_assets._schema.collections import COLLECTIONS, TILE
from tile_assets._schema.tables import tables_of
from tile_assets._sizes import format_size
from tile_assets._store.output import Output


def report_page(output: Output) -> str:
    if not (built := output.built_collections()):
        raise output.not_built(TILE.name, "file", None)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"size": format_size, "number": "{:,}".format, "cell": _cell}
    template = environment.from_string(
        (resources.files(__package__) / "report.html").read_text("utf-8")
    )
    return template.render(
        memory=output.recall(), collections=[_section(output, name) for name in built]
    )


def _cell(value: object) -> str:
    return "null" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _section(output: Output, name: str) -> dict[str, Any]:
    tables, splits = tables_of(COLLECTIONS[name].kind), output.known_splits(name)
    with output.reading(name, tables, splits):
        files = published_files(output, name)
        profiles = {
            table: {
                split: profile(
                    output, name, split, table, standing_outcome(output, name, split, table)
                )
                for split in output.built_splits(name, table)
            }
            for table in tables
        }
    return {
        "name": name,
        "splits": splits,
        "tables": tables,
        "profiles": profiles,
        "configs": sum(file.configs for file in files.values()),
        "distinct": sum(file.distinct_configs for file in files.values()),
        "cautions": [(caution, list(caution.find(files).items())) for caution in CAUTIONS],
    }

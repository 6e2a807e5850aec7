"""The table reference in the manual, as Markdown."""

from collections.abc import Iterator
from itertools import groupby

from tile_assets._schema.names import CONFIG_FEATURES, LAYOUT_SLOTS, NODE_FEATURES, OPCODES
from tile_assets._schema.tables import AGGREGATES, Table, tables_of

_HEAD = """\
# Table reference

`make docs` writes this page from the schema. Every table is plain Parquet, under
`<out>/<collection>/<table>/split=<split>/`. One file's rows are consecutive, and tile tables are
in `file_id` order. `examples` has the columns of `training` for every config, and is never stored:
see [reading](reading.md).
"""


def _section(title: str, table: Table) -> Iterator[str]:
    key = f" Key: {', '.join(f'`{name}`' for name in table.key)}." if table.key else ""
    yield f"\n## {title}\n\n{table.description}{key}\n\n| Column | Type | Meaning |\n|---|---|---|"
    own = [c for c in table.columns if not (c.sources and c.sources[0].startswith(AGGREGATES))]
    for family, group in groupby(own, lambda column: column.family):
        columns = list(group)
        if family:
            names = f"`{columns[0].name}` … `{columns[-1].name}`"
            yield f"| {names} | {columns[0].dtype} | {family} ([{len(columns)}](#names)). |"
        else:
            yield from (f"| `{c.name}` | {c.dtype} | {c.description} |" for c in columns)
    if len(own) < len(table.columns):
        yield f"\nThen every column of {', '.join(f'`{name}`' for name in AGGREGATES)}."


def reference() -> str:
    lines = [_HEAD.rstrip()]
    for (name, tile), layout in zip(
        tables_of("tile").items(), tables_of("layout").values(), strict=True
    ):
        if tile.schema == layout.schema:
            lines += _section(f"`{name}`", tile)
        else:
            lines += [*_section(f"`{name}`, tile", tile), *_section(f"`{name}`, layout", layout)]
    lines.append(
        "\n## Names\n\nIn array order, from 0. "
        "An opcode's column is `opcode_<name>`, with `_` for `-`."
    )
    arrays = {
        "node_feat": NODE_FEATURES,
        "config_feat": CONFIG_FEATURES,
        "node_config_feat": LAYOUT_SLOTS,
        "node_opcode": OPCODES,
    }
    lines += [
        f"\n**{array}**: {', '.join(f'`{name}`' for name in names)}"
        for array, names in arrays.items()
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference())

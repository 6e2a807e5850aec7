"""The table reference in the manual, as Markdown."""

import inspect
from collections.abc import Iterator
from itertools import groupby

from tile_assets._src.kinds import KINDS
from tile_assets._src.schema.names import CONFIG_FEATURES, LAYOUT_SLOTS, NODE_FEATURES, OPCODES
from tile_assets._src.tables.costs import ALL_COSTS
from tile_assets._src.tables.registry import BUILT_IN, tables_of
from tile_assets._src.tables.table import Table, Tables

_HEAD = """\
# Table reference

`make docs` writes this page from the declared tables. Every table is plain Parquet, under
`<out>/<collection>/<table>/split=<split>/`. One file's rows are consecutive, and tile tables are
in `file_id` order. `examples` has the columns of `training` for every config, and is never stored:
see [reading](reading.md).
"""


def _section(title: str, table: Table, tables: Tables) -> Iterator[str]:
    key = f" Key: {', '.join(f'`{name}`' for name in table.key)}." if table.key else ""
    yield f"\n## {title}\n\n{table.description}{key}\n\n| Column | Type | Meaning |\n|---|---|---|"
    joined = [name for name in table.inputs if tables[name].joined and table.joins]
    own = table.columns[: len(table.columns) - sum(len(tables[name].values) for name in joined)]
    for family, group in groupby(own, lambda column: column.family):
        columns = list(group)
        if family:
            names = f"`{columns[0].name}` … `{columns[-1].name}`"
            yield f"| {names} | {columns[0].dtype} | {family} ([{len(columns)}](#names)). |"
        else:
            yield from (f"| `{c.name}` | {c.dtype} | {c.description} |" for c in columns)
    if joined:
        names = ", ".join(f"`{name}`" for name in joined)
        yield f"\nThen every column of {names}, and of your [features](extending.md)."


def _feature_section(feature: Table) -> Iterator[str]:
    """Describe a built-in feature.

    The last paragraph of its docstring has a line for each column.
    """
    *paragraphs, columns = (inspect.getdoc(feature.function) or "").split("\n\n")
    yield f"\n## `{feature.name}`\n\nA [built-in feature](extending.md#built-in-features)."
    yield "\n\n".join(paragraphs) + "\n\n| Column | Type | Meaning |\n|---|---|---|"
    for line in columns.replace("\n    ", " ").splitlines():
        yield "| `{}` | Float64 | {} |".format(*line.split(": ", 1))


def reference() -> str:
    lines = [_HEAD.rstrip()]
    by_kind = {name: tables_of(kind) for name, kind in KINDS.items()}
    for name in BUILT_IN:
        having = {kind: tables for kind, tables in by_kind.items() if name in tables}
        schemas = {tables[name].schema_id for tables in having.values()}
        is_shared = len(having) == len(KINDS) and len(schemas) == 1
        for kind, tables in list(having.items())[: 1 if is_shared else None]:
            lines += _section(f"`{name}`" + f", {kind}" * (not is_shared), tables[name], tables)
    lines += [line for feature, _ in ALL_COSTS for line in _feature_section(feature)]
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

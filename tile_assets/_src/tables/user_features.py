"""Users' features: declared as tables, and recorded without their code."""

from __future__ import annotations  # So that `help` shows them as they are written.

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import polars as pl

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import KINDS
from tile_assets._src.schema.columns import BOOLEAN, CONFIG_ID, FILE_ID, FLOAT32, INT32, Column
from tile_assets._src.tables.table import KEYS, Table
from tile_assets._src.utils.arguments import as_tuple, check_choice

DTYPES: dict[str, pl.DataType] = {
    str(dtype()): dtype()
    for dtype in (
        *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64),
        *(pl.Float32, pl.Float64),
    )
}


KEY_TABLES = {
    "graph": "node",
    "config": "config",
    "node": "node",
    "edge": "edge",
    "choice": "choice",
}
"""What a feature can be per, and the table that has its keys."""
_JOINED = ("graph", "config", "choice")
"""Such features reach `training`. A choice's columns are summed over the config's nodes."""
CURATION_COLUMNS = (
    Column("keep", BOOLEAN, "False for a config that is dropped."),
    Column("weight", FLOAT32, "How much the config counts in training. Never a feature."),
    Column("always", BOOLEAN, "True for a kept config that is in every draw."),
)
_KEY_COLUMNS = {
    column.name: replace(column, sources=())
    for column in (
        FILE_ID,
        CONFIG_ID,
        Column("node_id", INT32, "The node's position in its file."),
        Column("from", INT32, "The edge's consumer."),
        Column("to", INT32, "The edge's operand."),
        Column("choice_id", INT32, "One of the node's layouts, as in `choice`."),
    )
}


def feature(
    per: Literal["graph", "config", "node", "edge", "choice"] | None = None,
    *,
    kinds: Sequence[str] | None = None,
    version: int | str | None = None,
) -> Callable[[Callable[..., Any]], Table]:
    """Make a function a table of its own, whose columns reach batches. Give it to a `Project`.

    The function's parameters name tables or other features, and each gets the rows of one shard,
    without runtimes. It returns a Polars frame of its keys and some numeric columns.

    Args:
        per: What it has one row for. The keys are `file_id`, and for "config" also `config_id`,
            for "node" `node_id`, for "edge" `from` and `to`, and for a layout's "choice" `node_id`
            and `choice_id`. A "graph" has no other key.
        kinds: ["tile"] or ["layout"], if it is not for both.
        version: A label of your own. Changing it rebuilds the feature.
    """
    if not isinstance(per, str) or per not in KEY_TABLES:
        raise TileAssetsError(
            f'per is {per!r}. Write @feature(per="graph") above the function, or one of '
            f"{', '.join(list(KEY_TABLES)[1:])} in place of graph."
        )
    possible = ("layout",) if per == "choice" else tuple(KINDS)
    chosen = checked_kinds(kinds) or possible

    def declare(function: Callable[..., Any]) -> Table:
        table = users_table(function, "feature", per, chosen, version)
        if not set(chosen) <= set(possible):
            raise TileAssetsError(
                f"{table.title} is per choice, and only layout collections have choices. Leave "
                'out kinds, or use per="config" for tile.'
            )
        return with_columns(replace(table, joined=per in _JOINED), {})

    return declare


def users_table(
    function: Callable[..., Any], noun: str, per: str, kinds: tuple[str, ...], version: object
) -> Table:
    """Declare a user's function as a table, whose inputs are the function's parameters."""
    name, origin = name_and_origin(function, noun)
    table = Table(
        name,
        (inspect.getdoc(function) or f"A {noun} of each {per}.").split("\n\n")[0],
        per,
        "" if version is None else str(version),
        required_parameters(function),
        function,
        kinds=kinds,
        origin=origin,
        is_curation=noun == "curation",
    )
    if table.is_base:
        raise TileAssetsError(
            f"{table.title} takes no table. Give it one, such as {KEY_TABLES[per]}."
        )
    return table


def name_and_origin(function: Callable[..., Any], noun: str) -> tuple[str, str]:
    """Return the name of a user's function, which must suit an asset, and where it is defined."""
    name, inner = getattr(function, "__name__", ""), inspect.unwrap(function)
    if not (inspect.isfunction(inner) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        raise TileAssetsError(
            f"{function!r} cannot be a {noun}. Define a function with `def`, and a name of "
            "ASCII letters, digits and underscores that starts with a letter."
        )
    return name, f"{inner.__code__.co_filename}, line {inner.__code__.co_firstlineno}"


def required_parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return tuple(each.name for each in named if each.default is each.empty)


def checked_kinds(kinds: object) -> tuple[str, ...]:
    return tuple(check_choice("kind", kind, KINDS) for kind in as_tuple(kinds))


def with_columns(table: Table, dtypes: Mapping[str, object]) -> Table:
    """Return a feature with its columns, which are known only once it has run."""
    keys = [_KEY_COLUMNS[name] for name in KEYS[table.per]]
    if table.is_curation:
        return replace(table, columns=(*keys, *CURATION_COLUMNS))
    values = [Column(name, DTYPES[str(dtype)], table.description) for name, dtype in dtypes.items()]
    return replace(table, columns=(*keys, *values))


def to_record(table: Table) -> dict[str, Any]:
    """Return what a snapshot stores about a feature. It is data, and names no code."""
    fields = {name: getattr(table, name) for name in ("description", "per", "version")}
    columns = {column.name: str(column.dtype) for column in table.values}
    record = {"name": table.name, **fields, "inputs": list(table.inputs), "columns": columns}
    return record | {"curation": True} if table.is_curation else record


def from_record(record: Mapping[str, Any]) -> Table:
    fields = (record[name] for name in ("name", "description", "per", "version"))
    name, description, per, version = fields
    table = Table(name, description, per, version, tuple(record["inputs"]), None)
    is_curation, origin = "curation" in record, "recorded in the output"
    is_joined = per in _JOINED and not is_curation
    table = replace(table, joined=is_joined, is_curation=is_curation, origin=origin)
    return with_columns(table, record["columns"])

"""Users' features: declared as tables, versioned by their code, and recorded without it."""

from __future__ import annotations  # So that `help` shows them as they are written.

import dis
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any, Literal

import numpy as np
import polars as pl

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import KINDS
from tile_assets._src.schema.columns import CONFIG_ID, FILE_ID, Column
from tile_assets._src.tables.table import Table
from tile_assets._src.utils.arguments import as_tuple, check_choice
from tile_assets._src.utils.hashing import digest

DTYPES: dict[str, pl.DataType] = {
    str(dtype()): dtype()
    for dtype in (
        *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64),
        *(pl.Float32, pl.Float64),
    )
}
_PLAIN = (str, bytes, Number, type(None), np.generic, range, pl.DataType, PurePath)


def feature(
    per: Literal["graph", "config"] | None = None,
    *,
    kinds: Sequence[str] | None = None,
    version: int | str | None = None,
) -> Callable[[Callable[..., Any]], Table]:
    """Make a function a table of its own, whose columns reach `training`. Give it to a `Project`.

    The function's parameters name tables or other features, and each gets the rows of one shard,
    without runtimes. It returns a Polars frame of its keys and some numeric columns.

    Args:
        per: "graph" for a row for each `file_id`, or "config" for each `file_id` and `config_id`.
        kinds: ["tile"] or ["layout"], if it is not for both.
        version: Change it to rebuild the feature when something outside its code has changed.
    """
    if per not in ("graph", "config"):
        raise TileAssetsError(
            f"per is {per!r}. "
            'Write @feature(per="graph") or @feature(per="config") above the function.'
        )
    chosen = tuple(check_choice("kind", kind, KINDS) for kind in as_tuple(kinds)) or tuple(KINDS)

    def declare(function: Callable[..., Any]) -> Table:
        name, inner = getattr(function, "__name__", ""), inspect.unwrap(function)
        if not (inspect.isfunction(inner) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
            raise TileAssetsError(
                f"{function!r} cannot be a feature. Define a function with `def`, and a name of "
                "ASCII letters, digits and underscores that starts with a letter."
            )
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        table = Table(
            name,
            (inspect.getdoc(function) or f"A feature of each {per}.").split("\n\n")[0],
            per,
            "" if version is None else str(version),
            tuple(each.name for each in named if each.default is each.empty),
            function,
            kinds=chosen,
            joined=True,
            origin=f"{inner.__code__.co_filename}, line {inner.__code__.co_firstlineno}",
        )
        if table.is_base:
            raise TileAssetsError(f"{table.title} takes no table. Give it one, such as node.")
        return with_columns(table, {})

    return declare


def with_columns(table: Table, dtypes: Mapping[str, object]) -> Table:
    """Return a feature with its columns, which are known only once it has run."""
    keys = [FILE_ID, CONFIG_ID][: len(table.key)]
    values = [Column(name, DTYPES[str(dtype)], table.description) for name, dtype in dtypes.items()]
    return replace(table, columns=(*(replace(key, sources=()) for key in keys), *values))


def with_fingerprint(table: Table) -> Table:
    """Return a feature whose version is a fingerprint of its current code."""
    assert table.function
    traces = _traces(table.function, inspect.unwrap(table.function).__globals__, set())
    code = digest(table.per, table.inputs, list(traces))[:12]
    return replace(table, version=f"{table.version}+{code}".lstrip("+"))


def _traces(value: object, home: object, seen: set[object]) -> Iterator[str]:
    """Yield what a value contributes to a function's results, without comments or line numbers.

    From the compiled code, since a notebook has no source file, and a file may have been edited
    since it was imported. What can be changed in place is left out: it may be a cache or a log.
    """
    parts: Iterable[object] = ()
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, pl.Expr):
        yield str(value) if "python_udf" in str(value) else value.meta.serialize(format="json")
    elif isinstance(value, tuple | frozenset):
        items = [repr(list(_traces(item, home, seen))) for item in value]
        yield repr(items if isinstance(value, tuple) else sorted(items))
    elif isinstance(value, CodeType):
        parts = [(value.co_code, value.co_names, value.co_consts)]
    elif isinstance(value, Table):
        parts = [value.function]
    elif isinstance(value, partial):
        parts = [value.func, value.args, tuple(value.keywords.items())]
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif callable(value) and id(value) not in seen:
        seen.add(id(value))
        yield str(getattr(value, "__name__", ""))
        parts = [getattr(value, name, None) for name in ("__wrapped__", "pyfunc")]
        if inspect.isfunction(value) and value.__globals__ is home:
            defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            parts = [
                value.__code__,
                *(tuple(each) if isinstance(each, list) else each for each in defaults),
                *inspect.getclosurevars(value).nonlocals.values(),
                *(value.__globals__.get(name) for name in _names(value.__code__)),
            ]
    for part in parts:
        yield from _traces(part, home, seen)


def _names(code: CodeType) -> Iterator[str]:
    """Return the globals that some code reads."""
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def to_record(table: Table) -> dict[str, Any]:
    """Return what a snapshot stores about a feature. It is data, and names no code."""
    fields = {name: getattr(table, name) for name in ("description", "per", "version")}
    columns = {column.name: str(column.dtype) for column in table.values}
    return {"name": table.name, **fields, "inputs": list(table.inputs), "columns": columns}


def from_record(record: Mapping[str, Any]) -> Table:
    fields = (record[name] for name in ("name", "description", "per", "version"))
    name, description, per, version = fields
    table = Table(name, description, per, version, tuple(record["inputs"]), None, joined=True)
    return with_columns(replace(table, origin="recorded in the output"), record["columns"])

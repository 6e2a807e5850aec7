"""A table as a value. Built-in tables and users' features are both made of it."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from tile_assets._src.kinds import KINDS
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.schema.columns import Column
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.schema.settings import Settings
from tile_assets._src.utils.hashing import digest

if TYPE_CHECKING:
    from tile_assets._src.tables.checks import Check, WarningCheck
    from tile_assets._src.tables.inputs import Shard

KEYS = {
    "file": ("file_id",),
    "graph": ("file_id",),
    "node": ("file_id", "node_id"),
    "edge": ("file_id", "from", "to"),
    "config": ("file_id", "config_id"),
    "choice": ("file_id", "node_id", "choice_id"),
    "computation": ("file_id", "computation_id"),
    "sampled config": ("file_id", "config_id"),
    "column": ("column",),
}
"""What a table can have one row per, and the columns that then identify a row."""

Tables = Mapping[str, "Table"]
Declared = Sequence[Column] | Callable[[Kind, Tables], Sequence[Column]]


@dataclass(frozen=True)
class Table:
    name: str
    description: str
    per: str
    version: str
    inputs: tuple[str, ...]
    """The tables that it is made from. A base table has none: it is made from npz files."""
    function: Callable[..., Any] | None
    columns: tuple[Column, ...] = ()
    declared: Declared = ()
    kinds: tuple[str, ...] = tuple(KINDS)
    settings: tuple[str, ...] = ()
    """The settings that its rows depend on."""
    checks: Sequence["Check"] = ()
    warnings: Sequence["WarningCheck"] = ()
    joined: bool = False
    """Whether its columns reach the table that `joins`."""
    joins: bool = False
    whole_split: str | None = None
    """Set for a table that is made for this split alone, from the summaries of its shards."""
    summary: Callable[["Shard", pl.DataFrame], Any] | None = None
    """JSON to keep beside each shard's rows, for those who need no more than that."""
    origin: str = field(default="", compare=False)
    """For a feature, where its function is."""
    is_curation: bool = False
    """A curation is built like a feature. It sees runtimes, and its columns are never features."""
    unused_columns: tuple[str, ...] = field(default=(), compare=False)
    """For a feature, those of `config`'s large columns that its code does not name."""
    changes: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For a feature, how it differs from each version that the output has."""

    @cached_property
    def schema(self) -> pl.Schema:
        return pl.Schema({column.name: column.dtype for column in self.columns})

    @cached_property
    def schema_id(self) -> str:
        return digest([(column.name, str(column.dtype)) for column in self.columns])[:6]

    @property
    def key(self) -> tuple[str, ...]:
        has_repeats = self.per == "edge" and not self.is_feature
        return () if has_repeats else KEYS[self.per]

    @property
    def values(self) -> tuple[Column, ...]:
        return self.columns[len(self.key) :]

    @property
    def is_base(self) -> bool:
        return not self.inputs

    @property
    def is_feature(self) -> bool:
        return bool(self.origin)

    @property
    def has_labels(self) -> bool:
        return self.joins or bool(self.whole_split) or self.is_curation

    @property
    def title(self) -> str:
        return f"The {self.noun} {self.name} ({self.origin})"

    @property
    def noun(self) -> str:
        return "curation" if self.is_curation else "feature" if self.is_feature else "table"

    @property
    def declaration(self) -> tuple[object, ...]:
        """What a fingerprint covers besides the function."""
        return self.per, self.inputs, self.version

    def __repr__(self) -> str:
        return f"<{self.noun} {self.name}, per {self.per}>"

    def __call__(self, *frames: Any, **named: Any) -> Any:
        """Call the function itself, so that a user can try it on their own frames."""
        assert self.function, "only a project has the code of its features"
        return self.function(*frames, **named)

    def resolved(self, kind: Kind, earlier: Tables) -> "Table":
        columns = self.declared(kind, earlier) if callable(self.declared) else self.declared
        joined = [n for n, t in earlier.items() if self.joins and (t.joined or t.is_curation)]
        own = [name for name in self.inputs if name in earlier]  # Tile has no `choice`.
        return replace(self, columns=tuple(columns), inputs=(*own, *joined))

    def chosen(self, settings: Settings) -> dict[str, Any]:
        return {name: getattr(settings, name) for name in self.settings}

    def key_for(self, settings: Settings, inputs: Iterable[object]) -> str:
        """Return a digest of everything that one shard's rows depend on."""
        return digest(self.name, self.version, self.schema_id, self.chosen(settings), list(inputs))


def table(
    *, per: str, columns: Declared, version: int, reads: Sequence[str] = (), **options: Any
) -> Callable[[Callable[..., pl.DataFrame]], Table]:
    """Declare a built-in table. Raise its version whenever its values change.

    The function's parameters name the tables whose rows it gets, or `graphs` for the npz files'
    arrays, or `shard`. `reads` names tables that it takes from `shard` in its own way.
    """

    def declare(function: Callable[..., pl.DataFrame]) -> Table:
        names = [n for n in inspect.signature(function).parameters if n not in ("shard", "graphs")]
        description, inputs = inspect.getdoc(function) or "", (*names, *reads)
        return Table(
            function.__name__,
            description,
            per,
            str(version),
            inputs,
            function,
            (),
            columns,
            **options,
        )

    return declare


def curation_among(tables: Iterable[Table]) -> Table | None:
    return next((each for each in tables if each.is_curation), None)


def with_inputs(tables: Tables, names: Iterable[str]) -> dict[str, Table]:
    """Return these tables and all that they are made from. The base tables always come together."""
    needed = {*names, *(name for name, table in tables.items() if table.is_base)}
    for name, each in reversed(list(tables.items())):
        if name in needed:
            needed.update(each.inputs)
    return {name: each for name, each in tables.items() if name in needed}


def files_identity(files: Mapping[str, FileMetadata]) -> Sequence[object]:
    """Return the inputs of a base table's key."""
    return sorted((file_id, *file.identity) for file_id, file in files.items())

"""Blocking checks, which run as a shard is written, and warnings about the data."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import polars as pl

from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.schema.runs import runs
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.table import Table

Check = Callable[[Shard, Table, pl.DataFrame], list[str]]
"""Returns the offending file ids. Its name and docstring are those that Dagster shows."""

Files = Mapping[tuple[str, str], FileMetadata]
"""By split and file id."""
Findings = dict[str, str]
"""Any detail of what was found, by `<split>/<file_id>`."""

_ROWS: dict[str, Callable[[FileMetadata], int]] = {
    "file": lambda _: 1,
    "graph": lambda file: int(not file.error),
    **{per: attrgetter(f"{per}s") for per in ("node", "edge", "config")},
}


@dataclass(frozen=True)
class WarningCheck:
    """A check that needs only the files' metadata, and sees all the splits at once."""

    name: str
    description: str
    phrase: str
    """Completes "so many files …"."""
    find: Callable[[Files], Findings]
    compares_with_train: bool = False

    def remark(self, splits: Container[str]) -> str:
        """Return what must be said beside a pass, in a collection that has these splits."""
        is_idle = self.compares_with_train and "train" not in splits
        return "Nothing was compared, since train is not built." * is_idle


def each_file(finding: Callable[[FileMetadata], str | bool | None]) -> Callable[[Files], Findings]:
    return lambda files: {
        "/".join(key): found if isinstance(found, str) else ""
        for key, file in files.items()
        if (found := finding(file))
    }


def per_row(shard: Shard, rows: pl.DataFrame, name: str) -> pl.Series:
    """Return a field of the metadata of each row's source file."""
    ids, lengths = runs(rows)
    values = [getattr(shard.files.get(each, FileMetadata(None, 0)), name) for each in ids]
    return pl.Series(np.repeat(np.array(values, np.int64), lengths))


def files_where(rows: pl.DataFrame, wrong: pl.Expr) -> list[str]:
    flags = rows.select(wrong.fill_null(True)).to_series()
    return rows["file_id"].filter(flags).unique().to_list() if flags.any() else []


def miscounted(
    shard: Shard, rows: pl.DataFrame, expected: Callable[[FileMetadata], int]
) -> list[str]:
    surplus = Counter({name: -expected(file) for name, file in shard.files.items()})
    for name, length in zip(*runs(rows), strict=True):
        surplus[name] += length
    return [name for name, count in surplus.items() if count]


def schema(shard: Shard, table: Table, rows: pl.DataFrame) -> list[str]:
    """The file has exactly the declared columns and types."""
    if shard.frames.get(table.name) is rows:  # Making a wide frame's schema takes far longer.
        same = (rows.columns, rows.dtypes) == (table.schema.names(), table.schema.dtypes())
    else:
        same = shard.scan(table.name).collect_schema() == table.schema
    return [] if same else list(shard.files) or [table.name]


def unique_keys(shard: Shard, table: Table, rows: pl.DataFrame) -> list[str]:
    """No two rows share a key."""
    if len(table.key) == 2:
        # If the rows are in order, no key needs hashing.
        (ids, lengths), rising = runs(rows), np.diff(rows[table.key[1]].to_numpy()) > 0
        rising[np.cumsum(lengths)[:-1] - 1] = True
        if rising.all() and ids.n_unique() == len(ids):
            return []
    keys = rows[list(table.key)]
    return keys.filter(keys.is_duplicated()).to_series().unique().to_list()


def row_counts(shard: Shard, table: Table, rows: pl.DataFrame) -> list[str]:
    """Each file has as many rows as its source calls for."""
    return miscounted(shard, rows, _ROWS[table.per])


def checks_of(table: Table) -> list[Check]:
    usual: list[Check] = [schema]
    # `choice` may not fit in memory, and `numbered_in_order` checks its keys.
    if table.key and table.name != "choice":
        usual.append(unique_keys)
    # A feature has a repeated edge only once, so it has fewer rows than the source has edges.
    if table.per in _ROWS and not (table.per == "edge" and table.is_feature):
        usual.append(row_counts)
    return [*usual, *table.checks]


def run_checks(shard: Shard, table: Table, rows: pl.DataFrame) -> dict[str, list[str]]:
    """Return the offending ids under `table/check`, for each check that fails."""
    failures = {}
    for check in checks_of(table):
        if offenders := check(shard, table, rows):
            failures[f"{table.name}/{check.__name__}"] = sorted(offenders)
            if check is schema:
                break  # The other checks rely on the columns.
    return failures

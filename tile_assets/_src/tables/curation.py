"""A project's curation: which configs are kept, their weights, and which are in every draw."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, overload

import polars as pl

from tile_assets._src.kinds import KINDS
from tile_assets._src.tables.config import IMPLAUSIBLE_GAP
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.table import Table
from tile_assets._src.tables.user_features import checked_kinds, users_table, with_columns

Function = Callable[..., Any]


@overload
def curation(function: Function, /) -> Table: ...


@overload
def curation(
    *, kinds: Sequence[str] | None = None, version: int | str | None = None
) -> Callable[[Function], Table]: ...


def curation(
    function: Function | None = None,
    /,
    *,
    kinds: Sequence[str] | None = None,
    version: int | str | None = None,
) -> Any:
    """Make a function a project's curation, which decides what is learned from and scored.

    It is like a feature per config, except that its `config` has the runtimes. It returns
    `file_id`, `config_id`, and any of the booleans `keep` and `always` and the number `weight`.
    The test split is never curated.

    Args:
        function: The function, if the decorator is written without arguments.
        kinds: ["tile"] or ["layout"], if it is not for both.
        version: A label of your own. Changing it rebuilds the curation.
    """
    chosen = checked_kinds(kinds) or tuple(KINDS)

    def declare(function: Function) -> Table:
        table = users_table(function, "curation", "config", chosen, version)
        return with_columns(replace(table, summary=_counts), {})

    return declare if function is None else declare(function)


def _counts(_: Shard, rows: pl.DataFrame) -> dict[str, int]:
    return {"configs": len(rows), "dropped": len(rows) - int(rows["keep"].sum())}


@curation(version=1)
def drop_implausible(config: pl.LazyFrame) -> pl.DataFrame:
    """Drops the runtimes that the check `plausible_runtimes` flags.

    That check finds gaps in a file's sorted runtimes. Of the groups between the gaps, the one with
    the most configs is kept. If two have equally many, the slower is kept.
    """
    rows = config.lazy().select("file_id", "config_id", runtime="config_runtime")
    runtime = pl.col("runtime")
    follows_gap = (runtime / IMPLAUSIBLE_GAP > runtime.shift().over("file_id")).fill_null(False)
    rows = rows.sort("file_id", "runtime").with_columns(group=follows_gap.cum_sum())
    rows = rows.with_columns(size=pl.len().over("file_id", "group"))
    largest = pl.col("group").sort_by("size", "group").last().over("file_id")
    return rows.select("file_id", "config_id", keep=pl.col("group") == largest).collect()

"""`Batches`: the public loader of rows."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from inspect import signature
from typing import Any, Literal, Self, cast

from numpy.typing import DTypeLike

from tile_assets._src.loaders.agreement import Proposal
from tile_assets._src.loaders.cursor import Cursor
from tile_assets._src.loaders.loader import Loader, open_source
from tile_assets._src.loaders.ranks import Ranks
from tile_assets._src.loaders.rows.collate import Axes, Collator, Transforms
from tile_assets._src.loaders.rows.outputs import Columns, describe_outputs, name_outputs
from tile_assets._src.loaders.rows.row_source import Batching, RowSource, open_catalog
from tile_assets._src.loaders.rows.subset import TableFiles
from tile_assets._src.storage.uri import Location
from tile_assets._src.utils.arguments import check_choice, check_int
from tile_assets._src.utils.sizes import parse_size


class Batches(Loader):
    """Dicts of NumPy arrays from Parquet, in bounded memory, with equal steps on every rank.

    Args:
        path: A Parquet file, a folder or a glob, or a list of them.
        batch_size: The most rows in a batch, except for one that is a single larger group.
        columns: A list of names gives one array each, and None takes every column. A mapping
            names the outputs, and a list of names in it becomes one 2-D array.
        shuffle: Whether to shuffle, by `seed` and the epoch.
        seed: Must be the same on every rank.
        rank: This process's number. By default the process group's, or the launcher's.
        world_size: How many processes share the data. The same default.
        group_by: Rows with the same value in this column stay in one batch, which then carries
            `group_sizes`. They must be next to each other in the files.
        drop_last: Leave out a few rows each epoch, so that every batch is full.
        dtype: One type for all numeric outputs, or a mapping with one for each.
        shape: For an output, the shape to give each row.
        axes: For an output, the order to put each row's axes in, after `shape`.
        pad: The list outputs to pad to the batch's longest, or True for all. Each comes with
            `<output>_lengths`.
        pad_value: What to pad with. Beside a number, text and bytes get an empty value.
        transforms: For an output, a function of its array or a list of them.
        memory: The budget for held and decoded rows, in bytes or as in "500MB".
    """

    def __init__(
        self,
        path: Location | Sequence[Location],
        batch_size: int = 1024,
        columns: Columns | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        group_by: str | None = None,
        drop_last: bool = False,
        dtype: DTypeLike | Mapping[str, DTypeLike] | None = None,
        shape: Axes | None = None,
        axes: Axes | None = None,
        pad: bool | Collection[str] = False,
        pad_value: float | str | bytes = 0,
        transforms: Transforms | None = None,
        memory: int | str = "256MB",
    ) -> None:
        batch_size, seed = check_int("batch_size", batch_size, 1), check_int("seed", seed, 0)
        ranks, budget = Ranks(rank, world_size), parse_size(memory)
        batching = Batching(
            batch_size, seed if shuffle else None, group_by, bool(drop_last), budget
        )
        catalog, outputs = open_catalog(path, columns, dtype, batching)
        collator = Collator(
            describe_outputs(catalog, outputs, dtype, pad),
            dtype=dtype,
            shape=shape or {},
            axes=axes or {},
            pad_value=pad_value,
            transforms=transforms or {},
            grouped=group_by is not None,
        )
        table = path if isinstance(path, TableFiles) else None
        self._cursor = Cursor(RowSource(catalog, outputs, collator, batching, table), ranks)

    @classmethod
    def from_table(
        cls,
        table: str = "training",
        split: str | Sequence[str] = "train",
        *,
        collection: str = "tile_xla",
        out: Location | None = None,
        files: Iterable[str] | None = None,
        scale: Literal["standard", "minmax"] | Mapping[str, Any] | None = None,
        drop_constant: bool = False,
        fit_on: Iterable[str] | None = None,
        snapshot: int | str | None = None,
        **options: Any,
    ) -> Self:
        """Make batches of a built table. `training` gives its features as `x` and its label as `y`.

        `files` takes those ids, from whichever split has them. `scale` scales the features, and
        `drop_constant` leaves out those that never vary. Both are fitted on train, whatever the
        split. With `files` they are fitted on the ids in `fit_on`, which a side of a fold sets to
        the fold's `train`. `scale` may also be another loader's `scaling`, which then decides the
        features too. `snapshot` is a number or a tag. By default the batches open the latest, and
        stay on it. Other options are those of `Batches`.
        """
        # Not at the top: the schema imports Polars, which plain Parquet has no need of.
        from tile_assets._src.loaders.rows.from_table import table_arguments
        from tile_assets._src.read.output import open_snapshot
        from tile_assets._src.read.selection import file_ids, files_to_fit_on

        for name in options:
            check_choice("option", name, list(signature(cls).parameters)[1:])
        opened, ids = open_snapshot(out, snapshot), file_ids(files)
        fit_on = files_to_fit_on(files, fit_on, scale, drop_constant)
        stored, filled = table_arguments(
            opened, table, split, collection, ids, scale, drop_constant, fit_on, options
        )
        batches = cls(cast(Any, stored), **filled)
        if snapshot in (None, "latest"):
            options |= {"out": opened.root, "files": ids, "fit_on": fit_on}
            options |= {"collection": collection, "scale": scale, "drop_constant": drop_constant}
            make = partial(cls.from_table, table, split, **options)
            arguments = table, str(split), ids, str(options.get("batch_size"))
            batches._cursor.allow_other_snapshots(
                partial(open_source, make), partial(Proposal.of, opened, [collection], arguments)
            )
        return batches

    @property
    def columns(self) -> dict[str, str | list[str]]:
        """The column of each output, or its columns in order."""
        return name_outputs(cast(RowSource, self._cursor.current_source).columns)

    def __repr__(self) -> str:
        rows = cast(RowSource, self._cursor.source).data.rows
        steps = f"{len(self):,} steps on rank {self.rank} of {self.world_size}"
        return f"<Batches of {rows:,} rows: {steps}>"

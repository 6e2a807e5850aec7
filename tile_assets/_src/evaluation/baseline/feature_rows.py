"""The rows that the baseline takes: those of `training` or `examples`, with the built-in costs."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.build.given_features import GivenFeatures
from tile_assets._src.build.in_memory import GivenProgram
from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.kinds import kind_of
from tile_assets._src.parquet.polars_io import read_parquet, scan_parquet
from tile_assets._src.read.examples import example_batches, example_tables
from tile_assets._src.read.selection import StoredShard
from tile_assets._src.tables.costs import COSTS
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.training import config_rows, graph_rows, not_features

_KEYS = ["file_id", "config_id"]
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def matrix(rows: pl.DataFrame, features: Sequence[str]) -> NDArray[np.float32]:
    values = rows[list(features)].cast(pl.Float32).to_numpy(order="c", writable=True)
    return values.clip(-_FLOAT32_MAX, _FLOAT32_MAX, out=values)


def computed_versions(collection: str) -> dict[str, str]:
    """Return the version of the costs that are computed for an output which lacks them."""
    feature = COSTS[kind_of(collection).name].feature
    return {feature.name: feature.version}


def labelled_rows(shard: StoredShard, features: Sequence[str]) -> pl.DataFrame:
    """Read the labelled rows of `training`."""
    path = shard.file("training").verified()
    stored = scan_parquet(path).collect_schema()
    require_columns(shard, features, stored)
    others = not_features(stored.names())
    rows = read_parquet(path, [*others, *(name for name in features if name in stored)])
    rows = _chosen(shard, rows).drop_nulls("label")
    if rows.is_empty() or set(features) <= set(stored):
        return rows
    return _joined(rows, _costs(shard, rows["config_id"].to_numpy().astype(np.int64)))


def every_row(shard: StoredShard, features: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Read all rows of `examples`, in batches."""
    place = shard.snapshot, shard.collection, shard.split
    stored = example_tables(*place)["training"].schema
    require_columns(shard, features, stored)
    costs = None
    for rows in example_batches(*place, shard.name)([*_KEYS, *filter(stored.get, features)]):
        if (rows := _chosen(shard, rows)).is_empty():
            continue
        if costs is None and not set(features) <= set(stored):
            costs = _costs(shard, None)
        yield rows if costs is None else _joined(rows, costs)


def program_matrix(
    given: GivenFeatures, program: GivenProgram, features: Sequence[str]
) -> NDArray[np.float32]:
    """Return these columns of `examples`, for a program in memory."""
    tables = [*tables_of(program.kind).values(), *given.tables]
    shard = given.make_tables(program, [each.name for each in tables if each.joined])
    graph, configs = graph_rows(shard), pl.concat(config_rows(shard))
    of_graph, of_configs = set(graph.columns), set(configs.columns)
    if lacking := [name for name in features if name not in of_graph and name not in of_configs]:
        raise TileAssetsError(
            f"The model takes {format_list(lacking)}, which no table of {program.name} has. Pass "
            "the features that it was trained on as features=[...]."
        )
    # The graph's one row is broadcast, which is far quicker than a join.
    values = np.empty((len(configs), len(features)), np.float32)
    for rows, names in ((graph, of_graph), (configs, of_configs)):
        if places := [at for at, name in enumerate(features) if name in names]:
            values[:, places] = matrix(rows, [features[at] for at in places])
    return values


def require_columns(shard: StoredShard, features: Sequence[str], stored: Iterable[str]) -> None:
    known = {*stored, *COSTS[kind_of(shard.collection).name].columns}
    if lacking := [name for name in features if name not in known]:
        raise TileAssetsError(
            f"The model takes {format_list(lacking)}, which {shard.collection} {shard.split} "
            "lacks. Name a collection of the kind that it was trained on, and build that with "
            "the same features."
        )


def _chosen(shard: StoredShard, rows: pl.DataFrame) -> pl.DataFrame:
    return rows if shard.only is None else rows.filter(pl.col("file_id").is_in(list(shard.only)))


def _costs(shard: StoredShard, config_ids: NDArray[np.int64] | None) -> pl.DataFrame:
    """Compute the costs of at least these configs, for an output that was built without them."""
    kind, path = kind_of(shard.collection), shard.file("config").verified()
    node, edge = (read_parquet(shard.file(table).verified()) for table in ("node", "edge"))
    configs = scan_parquet(path)
    if kind.streams and config_ids is not None:
        configs = configs.filter(pl.col("config_id").is_in(config_ids.tolist()))
    others = [scan_parquet(shard.file(name).verified()) for name in kind.config_tables[1:]]
    costs: pl.DataFrame = COSTS[kind.name].feature(node, edge, configs, *others)
    return costs


def _joined(rows: pl.DataFrame, costs: pl.DataFrame) -> pl.DataFrame:
    """Add the costs, in place of any that an earlier version of the feature has stored."""
    others = rows.drop([name for name in costs.columns[len(_KEYS) :] if name in rows])
    return others.join(costs, _KEYS, "left", maintain_order="left")

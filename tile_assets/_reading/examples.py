"""One shard's configs with their labels and features, for `training` and for `examples`."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import polars as pl

from tile_assets._features.arrays import configurable, feature_matrix, layout_array
from tile_assets._features.examples import join_aggregates, labels
from tile_assets._features.identity import layout_config_groups, layout_digests, tile_config_groups
from tile_assets._features.layout_summary import NODE_COLUMNS, summarise_layouts
from tile_assets._features.sampling import draw, fastest_of_each
from tile_assets._schema.collections import Kind
from tile_assets._schema.graph import Ints
from tile_assets._schema.names import CONFIG_FEATURES
from tile_assets._schema.settings import Settings
from tile_assets._schema.tables import AGGREGATES
from tile_assets._store.parquet import read_part, read_rows

Parts = Mapping[str, Path]
"""One shard's file in each table."""

EVERY_CONFIG = Settings(max_configs=0)


def graph_columns(parts: Parts) -> pl.DataFrame:
    return join_aggregates([read_part(parts[table]) for table in AGGREGATES])


def config_columns(kind: Kind, parts: Parts, settings: Settings) -> Iterator[pl.DataFrame]:
    """The keys, label and own features of the configs that the settings choose, in batches."""
    return (_tile if kind == "tile" else _layout)(parts, settings)


def _tile(parts: Parts, settings: Settings) -> Iterator[pl.DataFrame]:
    config = read_part(parts["config"])
    chosen, start = [], 0
    for count, file_id in config["file_id"].rle().struct.unnest().iter_rows():
        candidates = np.arange(count)
        if settings.dedupe:
            rows = config.slice(start, count)
            groups = tile_config_groups(feature_matrix(rows, CONFIG_FEATURES))
            candidates = fastest_of_each(groups, labels("tile", rows).to_numpy())
        chosen.append(start + draw(candidates, settings.max_configs, settings.seed, file_id))
        start += count
    if chosen:
        config = config[np.concatenate(chosen)]
        yield config["file_id", "config_id"].hstack(
            [labels("tile", config), *config[list(CONFIG_FEATURES)]]
        )


def _layout(parts: Parts, settings: Settings) -> Iterator[pl.DataFrame]:
    config = read_part(parts["config"], ("file_id", "config_id", "config_runtime"))
    if config.is_empty():
        return
    config = config["file_id", "config_id"].hstack([labels("layout", config)])
    nodes = configurable(
        read_part(parts["node"], (*NODE_COLUMNS, "is_configurable", "layout_index"))
    )
    candidates: Ints = np.arange(len(config))
    if settings.dedupe:
        digests = b"".join(
            layout_digests(layout_array(rows["layouts"], len(nodes)))
            for rows in read_rows(parts["config"])
        )
        candidates = fastest_of_each(layout_config_groups(digests), config["label"].to_numpy())
    chosen = draw(candidates, settings.max_configs, settings.seed, config["file_id"][0])
    for rows in read_rows(parts["config"], chosen):
        summary = summarise_layouts(nodes, layout_array(rows["layouts"], len(nodes)))
        yield config[rows["config_id"]].hstack(summary)

"""Features of every kind. Each value can be worked out from an npz file alone."""

import polars as pl

from tile_assets import feature


@feature(per="node")
def of_nodes(node):
    rows = node.select(
        "file_id", "node_id", thrice=3 * pl.col("node_id"), first=pl.col("shape_dimensions_0")
    )
    return rows.reverse()


@feature(per="edge")
def of_edges(edge):
    ends = edge.select("file_id", "from", "to").unique().sort("to", "file_id", "from")
    return ends.with_columns(ends=1000 * pl.col("from") + pl.col("to"))


@feature(per="choice")
def of_choices(choice, of_nodes):
    rows = choice.join(of_nodes, ["file_id", "node_id"]).reverse()
    minor = pl.col("output_layout_0").cast(pl.Int32)
    return rows.select(
        "file_id",
        "node_id",
        "choice_id",
        mixed=100 * pl.col("thrice") + minor,
        fixed=minor >= 0,
        sometimes=pl.when(minor > 2).then(minor),
    )


@feature(per="graph")
def of_graphs(of_nodes):
    return of_nodes.group_by("file_id").agg(largest=pl.col("thrice").max())


@feature(per="config")
def of_configs(config):
    return config.select("file_id", "config_id", half=pl.col("config_id") / 2)


TILE_FEATURES = [of_nodes, of_edges, of_graphs, of_configs]
FEATURES = [*TILE_FEATURES, of_choices]

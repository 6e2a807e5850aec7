"""Rows of the base tables as the npz's arrays again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._schema.collections import Kind
from tile_assets._schema.names import CONFIG_FEATURES, LAYOUT_SLOTS, NODE_FEATURES, OPCODES

_OPCODE = pl.Enum(OPCODES)


def opcode_ids(names: pl.Series) -> NDArray[np.uint8]:
    return names.cast(_OPCODE).to_physical().to_numpy().astype(np.uint8)


def feature_matrix(rows: pl.DataFrame, names: Sequence[str]) -> NDArray[np.float32]:
    return rows[list(names)].to_numpy(order="c", writable=True)


def layout_array(layouts: pl.Series, nodes: int) -> NDArray[np.int8]:
    """The `layouts` column of one file, with the shape of `node_config_feat`."""
    flat = np.frombuffer(b"".join(layouts.to_list()), np.int8)
    return flat.reshape(len(layouts), nodes, len(LAYOUT_SLOTS))


def configurable(node: pl.DataFrame) -> pl.DataFrame:
    """One file's configurable nodes, in the order that its layouts list them."""
    return node.filter("is_configurable").sort("layout_index")


def arrays_from_rows(
    kind: Kind, *, file: pl.DataFrame, node: pl.DataFrame, edge: pl.DataFrame, config: pl.DataFrame
) -> dict[str, NDArray[Any]]:
    """One file's arrays, with the types that the official files use."""
    arrays: dict[str, NDArray[Any]] = {
        "node_feat": feature_matrix(node, NODE_FEATURES),
        "node_opcode": opcode_ids(node["node_opcode"]),
        "edge_index": edge["from", "to"].to_numpy(order="c").astype(np.int64),
        "config_runtime": config["config_runtime"].to_numpy(writable=True),
    }
    if kind == "tile":
        normalizers = config["config_runtime_normalizers"].to_numpy(writable=True)
        return arrays | {
            "config_feat": feature_matrix(config, CONFIG_FEATURES),
            "config_runtime_normalizers": normalizers,
        }
    ids = configurable(node)["node_id"].to_numpy().astype(np.int64)
    return arrays | {
        "node_config_feat": layout_array(config["layouts"], len(ids)).astype(np.float32),
        "node_config_ids": ids,
        "node_splits": np.array([file["node_splits"].item().to_list()], np.int64),
    }

"""A record for each graph: the arrays of its npz file, with the configs that `training` sampled."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tile_assets._errors import TileAssetsError
from tile_assets._features.arrays import arrays_from_rows
from tile_assets._schema.collections import Kind
from tile_assets._schema.names import CONFIG_FEATURES, LAYOUT_SLOTS, NODE_FEATURES
from tile_assets._sizes import format_size
from tile_assets._store.parquet import read_part, read_rows, scan_parts
from tile_assets._tfrecord.description import KEPT, NULLS, Feature
from tile_assets._tfrecord.example import MAX_BYTES
from tile_assets._tfrecord.framing import frame
from tile_assets._tfrecord.records import Encoder, with_side_keys

TABLES = ("file", "node", "edge", "config", "training")

_BASE_MEMORY = 200 * 10**6
_COPIES = 3


def features(kind: Kind) -> dict[str, Feature]:
    """Declared, not observed, so that all splits agree on which dimensions vary."""
    described = {
        "file_id": Feature("string", ()),
        "node_feat": Feature("float32", (None, len(NODE_FEATURES)), NODE_FEATURES),
        "node_opcode": Feature("int64", (None,)),
        "edge_index": Feature("int64", (None, 2)),
        "config_id": Feature("int64", (None,)),
        "config_runtime": Feature("int64", (None,)),
        "label": Feature("float64", (None,), note=f"{NULLS} {KEPT}"),
    }
    if kind == "tile":
        described |= {
            "config_feat": Feature("float32", (None, len(CONFIG_FEATURES)), CONFIG_FEATURES),
            "config_runtime_normalizers": Feature("int64", (None,)),
        }
    else:
        described |= {
            "node_config_feat": Feature("float32", (None, None, len(LAYOUT_SLOTS)), LAYOUT_SLOTS),
            "node_config_ids": Feature("int64", (None,)),
            "node_splits": Feature("int64", (1, None)),
        }
    return with_side_keys(described)


def measure(kind: Kind, files: dict[str, Path]) -> tuple[int, int]:
    """The records in these files, and the memory that encoding them takes."""
    graphs, size = _good_files(files), 0
    if kind == "layout" and len(graphs):
        nodes = int(read_part(files["node"], ["is_configurable"]).to_series().sum())
        configs = len(read_part(files["training"], ["config_id"]))
        per_config = nodes * len(LAYOUT_SLOTS) * np.float32().itemsize
        if (size := per_config * configs) > MAX_BYTES:
            raise TileAssetsError(
                f"The {configs:,} sampled configs of {graphs['file_id'][0]} take "
                f"{format_size(size)}, and an Example holds at most 2 GiB. Build with "
                f"--max-configs below {MAX_BYTES // per_config:,}, or export with --records rows."
            )
    return len(graphs), _BASE_MEMORY + _COPIES * size


def frames(kind: Kind, files: dict[str, Path], start: int, stop: int) -> Iterator[Any]:
    wanted = _good_files(files)[start:stop]
    is_wanted = pl.col("file_id").is_in(wanted["file_id"].to_list())
    nodes, edges = (scan_parts([files[t]]).filter(is_wanted).collect() for t in ("node", "edge"))
    groups = [_by_file(rows) for rows in (nodes, edges, _sampled_configs(files, is_wanted))]
    for file in wanted.iter_slices(1):
        file_id = file["file_id"].item()
        node, edge, config = (group[file_id] for group in groups)
        record = arrays_from_rows(kind, file=file, node=node, edge=edge, config=config) | {
            "file_id": file_id,
            "config_id": config["config_id"].to_numpy(),
            "label": config["label"].to_numpy(),
        }
        yield from frame(Encoder(keep_float64=True).encode(record, f"the graph {file_id}"))


def _good_files(files: dict[str, Path]) -> pl.DataFrame:
    return read_part(files["file"]).filter(pl.col("error").is_null())


def _sampled_configs(files: dict[str, Path], is_wanted: pl.Expr) -> pl.DataFrame:
    """Rows of `config` with their labels. The layouts of the others are never all in memory."""
    key = ["file_id", "config_id"]
    sample = read_part(files["training"], [*key, "label"]).filter(is_wanted)
    positions = read_part(files["config"], key).with_row_index("row")
    chosen = positions.join(sample, on=key, maintain_order="left")
    rows = read_rows(files["config"], chosen["row"].to_numpy().astype(np.int64))
    none = scan_parts([files["config"]]).clear().collect()
    return pl.concat([none, *rows]).with_columns(chosen["label"])


def _by_file(table: pl.DataFrame) -> dict[str, pl.DataFrame]:
    groups, start = defaultdict[str, pl.DataFrame](table.clear), 0
    for length, file_id in table["file_id"].rle().struct.unnest().iter_rows():
        groups[file_id] = table.slice(start, length)
        start += length
    return groups

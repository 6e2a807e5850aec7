"""A record for each graph: the arrays of its npz file, with the configs that `training` sampled."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tile_assets._src.errors import Option, TileAssetsError
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.kinds.layout_rows import read_choices
from tile_assets._src.parquet.arrow_io import read_arrow
from tile_assets._src.parquet.polars_io import read_parquet, read_rows, scan_parquet
from tile_assets._src.read.arrays import npz_arrays
from tile_assets._src.read.feature_arrays import FeatureMatrices, extra_columns, names_by_per
from tile_assets._src.read.shard_arrays import graph_records
from tile_assets._src.schema.runs import runs
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.table import Table
from tile_assets._src.tables.training import not_features
from tile_assets._src.tfrecord.description import KEPT, NULLS, ROUNDED, Feature
from tile_assets._src.tfrecord.example import MAX_BYTES
from tile_assets._src.tfrecord.framing import frame
from tile_assets._src.tfrecord.records import Encoder, with_side_keys
from tile_assets._src.tfrecord.row_records import as_float32
from tile_assets._src.utils.numbers import offsets

_BASE_MEMORY = 200 * 10**6
_COPIES = 3


def tables(extras: Sequence[Table]) -> tuple[str, ...]:
    """Return the tables that decide the records. `choice` is read too, and follows `file`."""
    return ("file", "node", "edge", "config", "training", *(each.name for each in _own(extras)))


def _own(extras: Sequence[Table]) -> list[Table]:
    """Return the features that get an array of their own. The others come through `training`."""
    return [each for each in extras if each.per in ("node", "edge", "choice")]


def features(kind: Kind, extras: Sequence[Table], columns: Sequence[str]) -> dict[str, Feature]:
    """The declared features. They are not inferred, so all splits agree on which sizes vary."""
    arrays = {name: Feature(a.dtype, a.shape, a.names) for name, a in kind.arrays.items()}
    described = {
        "file_id": Feature("string", ()),
        **{name: arrays.pop(name) for name in ("node_feat", "node_opcode", "edge_index")},
        "config_id": Feature("int64", (None,)),
        "config_runtime": arrays.pop("config_runtime"),
        "label": Feature("float64", (None,), note=f"{NULLS} {KEPT}"),
        **arrays,
    }
    if "weight" in not_features(columns):
        described["weight"] = Feature("float32", (None,))
    if names := _users_columns(kind, columns):
        described["features"] = Feature(
            "float32", (None, len(names)), tuple(names), f"{ROUNDED} {NULLS}"
        )
    for array, names in extra_columns(_own(extras)).items():
        shape = (None, None) if array == "choice_extra" else (None,)
        described[array] = Feature(
            "float32", (*shape, len(names)), tuple(names), f"{ROUNDED} {NULLS}"
        )
    return with_side_keys(described)


def _users_columns(kind: Kind, columns: Sequence[str]) -> list[str]:
    built_in = {*tables_of(kind)["training"].schema, *not_features(columns)}
    return [name for name in columns if name not in built_in]


def measure(kind: Kind, extras: Sequence[Table], files: dict[str, Path]) -> tuple[int, int]:
    """Return the number of records in these files, and the memory needed to encode them."""
    graphs, size = _good_files(files), 0
    if kind.streams and (configs := len(read_parquet(files["training"], ["config_id"]))):
        nodes = read_parquet(files["node"], ["is_configurable"])["is_configurable"].sum()
        width = len(kind.config_names) + len(extra_columns(extras).get("choice_extra", ()))
        per_config = int(nodes) * width * np.float32().itemsize
        if (size := per_config * configs) > MAX_BYTES:
            raise TileAssetsError(
                f"The {configs:,} sampled configs of {graphs['file_id'][0]} take "
                f"{size:,} bytes, and an Example holds at most {MAX_BYTES:,} (2 GiB). Build with ",
                Option("max_configs"),
                f" below {MAX_BYTES // per_config:,}, or export with ",
                Option("records", "rows"),
                ".",
            )
    return len(graphs), _BASE_MEMORY + _COPIES * size


def frames(
    kind: Kind, extras: Sequence[Table], files: dict[str, Path], start: int, stop: int
) -> Iterator[Any]:
    wanted = _good_files(files)[start:stop]
    is_wanted = pl.col("file_id").is_in(wanted["file_id"].to_list())
    nodes, edges = (scan_parquet(files[t]).filter(is_wanted).collect() for t in ("node", "edge"))
    columns = scan_parquet(files["training"]).collect_schema().names()
    names, others = _users_columns(kind, columns), not_features(columns)
    sample = read_parquet(files["training"], [*others, *names]).filter(is_wanted)
    graphs = dict(graph_records(nodes.to_arrow(), edges.to_arrow()))
    configs, samples = _by_file(_sampled_configs(files, sample)), _by_file(sample)
    matrices = FeatureMatrices(names_by_per(_own(extras)), lambda name: read_arrow(files[name]))
    choices = cache(lambda: read_choices(files["choice"]))
    for file in wanted.iter_rows(named=True):
        file_id = file["file_id"]
        config, sampled = configs[file_id], samples[file_id]
        measured = {name: config[name].to_numpy() for name in kind.measurements}
        values = kind.config_matrix(config.to_arrow(), choices)
        runtimes = measured["config_runtime"]
        arrays = npz_arrays(kind, file, graphs[file_id], values, runtimes, kind.divisors(measured))
        record = arrays | {
            "file_id": file_id,
            "config_id": config["config_id"].to_numpy(),
            "label": sampled["label"].to_numpy(),
        }
        if "weight" in others:
            record["weight"] = sampled["weight"].to_numpy()
        if names:
            record["features"] = as_float32(sampled[names])
        record |= matrices.of_file(file_id, graphs[file_id])
        if "choice_extra" in record:
            rows = choices().codes_of(config["choices"].to_arrow()) + choices().starts
            record["choice_extra"] = record["choice_extra"][rows]
        yield from frame(Encoder(keep_float64=True).encode(record, f"the graph {file_id}"))


def _good_files(files: dict[str, Path]) -> pl.DataFrame:
    return read_parquet(files["file"]).filter(pl.col("error").is_null())


def _sampled_configs(files: dict[str, Path], sample: pl.DataFrame) -> pl.DataFrame:
    """Return the sampled rows of `config`, without holding all layouts in memory."""
    key = ["file_id", "config_id"]
    positions = read_parquet(files["config"], key).with_row_index("row")
    chosen = positions.join(sample, on=key, how="semi", maintain_order="left")
    rows = read_rows(files["config"], chosen["row"].to_numpy().astype(np.int64))
    none = scan_parquet(files["config"]).clear().collect()
    return pl.concat([none, *rows])


def _by_file(table: pl.DataFrame) -> dict[str, pl.DataFrame]:
    ids, lengths = runs(table)
    slices = map(table.slice, offsets(lengths).tolist(), lengths.tolist())
    return defaultdict(table.clear, zip(ids, slices, strict=True))

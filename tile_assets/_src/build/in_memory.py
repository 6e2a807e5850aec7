"""The tables of one program in memory. They come from the same functions as in a build."""

import io
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from tile_assets._src.build.source_reader import read_npz
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import KINDS
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.schema.choices import Choices
from tile_assets._src.schema.names import PROGRAM_ARRAY
from tile_assets._src.schema.settings import Settings
from tile_assets._src.sources.hlo.module import file_id_of
from tile_assets._src.sources.npz import BadFileError
from tile_assets._src.tables.costs import with_built_in
from tile_assets._src.tables.feature_calls import call_feature
from tile_assets._src.tables.inputs import Graphs, Shard
from tile_assets._src.tables.registry import (
    check_names,
    in_build_order,
    require_features,
    tables_of,
)
from tile_assets._src.tables.table import Table, with_inputs
from tile_assets._src.tables.user_features import with_columns

if TYPE_CHECKING:
    import pyarrow as pa


class GivenProgram(NamedTuple):
    name: str
    """What errors call it."""
    file_id: str
    arrays: Mapping[str, Any]
    kind: Kind


def as_program(module: object, position: int = 0) -> GivenProgram:
    """Take an `hlo.Module`, or the arrays of an npz file."""
    name, arrays = getattr(module, "name", f"module_{position}"), getattr(module, "arrays", module)
    if not isinstance(arrays, Mapping):
        raise TileAssetsError(
            f"{reprlib.repr(module)} is not a module. Pass an hlo.Module, or a dict of the arrays "
            "of an npz file."
        )
    kinds = [kind for kind in KINDS.values() if _has_rows(arrays.get(kind.config_array))]
    if not kinds:
        raise TileAssetsError(
            f"{name} has no configs: it has no rows of config_feat or node_config_feat. Add some, "
            "as with_tiles and with_layouts of hlo.Module do."
        )
    if len(kinds) > 1:
        raise TileAssetsError(
            f"{name} has both config_feat and node_config_feat. Remove one, so that it is either "
            "for tile or for layout."
        )
    try:
        arrays = arrays if isinstance(arrays, dict) else dict(arrays)  # An open npz file is lazy.
        file_id = file_id_of(str(getattr(module, "name", "module")), arrays, kinds[0].name)
    except ValueError as error:
        raise _unusable(name, kinds[0], error) from None
    return GivenProgram(str(name), file_id, arrays, kinds[0])


def _unusable(name: str, kind: Kind, error: Exception) -> TileAssetsError:
    return TileAssetsError(
        f"{name} cannot be used: {error}. Give it the arrays of an official {kind.name} file. "
        "Only the runtimes may be left out."
    )


def _has_rows(array: object) -> bool:
    return np.iterable(array) and bool(len(array))  # type: ignore[arg-type]


def checked_features(
    features: Sequence[Any], program: GivenProgram, built_in: Iterable[str]
) -> list[Table]:
    """Validate features, add the built-in ones that are named, and return all in build order."""
    for each in features:
        if isinstance(each, Table) and each.is_feature and program.kind.name not in each.kinds:
            raise TileAssetsError(
                f"{each.title} is for {each.kinds[0]} collections, and {program.name} has "
                f"{program.kind.name} configs. Leave it out of features."
            )
    require_features(features)
    check_names(features)
    return in_build_order(program.kind, with_built_in(features, built_in))


def make_tables(program: GivenProgram, features: Sequence[Table], wanted: Iterable[str]) -> Shard:
    """Make the wanted tables and their inputs. `features` must be in build order."""
    tables = tables_of(program.kind) | {each.name: each for each in features}
    shard = Shard(program.kind, tables, Settings(max_configs=0), split="", stored={})
    _read(program, shard)
    needed = with_inputs(tables, wanted)
    if not any("file" in each.inputs for each in features):
        del needed["file"]
    for name, table in needed.items():
        if table.is_feature:
            rows = shard.frames[name] = call_feature(shard, table, even_without_rows=True)
            tables[name] = with_columns(table, rows.drop(table.key).schema)
        elif name not in shard.frames:
            shard.frames[name] = shard.make(table)
    return shard


def _read(program: GivenProgram, shard: Shard) -> None:
    def sink(streamed: Mapping[str, Iterator["pa.Table"]], choices: Choices) -> None:
        shard.known_choices = choices
        for name, batches in streamed.items():
            empty = shard.tables[name].schema.to_frame()
            shard.frames[name] = pl.concat([empty, *map(pl.DataFrame, batches)], rechunk=True)

    # As an npz archive, so that it is validated and converted exactly as a file is.
    content, kind = io.BytesIO(), program.kind
    try:
        np.savez(
            content,
            **{
                key: program.arrays[key]
                for key in (*kind.arrays, PROGRAM_ARRAY)
                if key in program.arrays
            },
        )
        metadata, graph = read_npz(program.file_id, content, kind, False, sink)
    except BadFileError as error:
        raise _unusable(program.name, kind, error) from None
    shard.files, shard.graphs = {program.file_id: metadata}, Graphs(kind, {program.file_id: graph})

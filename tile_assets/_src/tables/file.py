import re
from collections import defaultdict

import polars as pl

from tile_assets._src.kinds.kind import Kind
from tile_assets._src.schema.columns import FILE_ID, INT64, STRING, Column
from tile_assets._src.tables.checks import Files, Findings, WarningCheck, each_file
from tile_assets._src.tables.inputs import Graphs, Shard
from tile_assets._src.tables.table import table

_HASHED_NAME = re.compile(r"[0-9a-fA-F]{32}")
_COLUMNS = (
    FILE_ID,
    Column(
        "program",
        STRING,
        "The model that the graph came from. Null for hashed names, unless the file names it.",
    ),
    Column("content_hash", STRING, "`<algorithm>:<hex>` of the file. Null if unreadable."),
    Column("bytes", INT64, "The file's size."),
    Column("error", STRING, "Why the file was skipped. Null when it is good."),
)


def program_of(file_id: str, kind: Kind) -> str | None:
    return None if _HASHED_NAME.fullmatch(file_id) else kind.program_of(file_id)


def _leaks(files: Files) -> Findings:
    holders: dict[str, dict[str, str]] = defaultdict(dict)
    for (split, file_id), metadata in files.items():
        if not metadata.error:
            holders[metadata.graph_hash].setdefault(split, file_id)
    return {
        f"{split}/{file_id}": f"the same graph as {'/'.join(twin)}"
        for (split, file_id), metadata in files.items()
        for twin in holders[metadata.graph_hash].items()
        if twin[0] != split
    }


NO_SKIPPED_FILES = WarningCheck(
    "no_skipped_files", "No bad file was left out.", "left out as bad", each_file(lambda f: f.error)
)
SPLIT_IN_SOURCE = WarningCheck(
    "split_in_source",
    "The source still has files for each built split.",
    "in a split that the source has lost",
    lambda _: {},  # Only those who have listed the source can tell.
)
PRUNING_NOTE = "Pruning also removes any feature or curation that no project or flag names."
LOST_SPLIT = (
    "is built, but the source has no files for it. Its rows stay. Restore the files, or remove "
    f"the rows with `tile-assets build --prune`. {PRUNING_NOTE}"
)
_NO_LEAKAGE = WarningCheck(
    "no_leakage", "No graph occurs in two splits.", "whose graph is also in another split", _leaks
)


@table(
    per="file",
    columns=lambda kind, _: (*_COLUMNS, *kind.file_columns),
    version=1,
    warnings=[NO_SKIPPED_FILES, SPLIT_IN_SOURCE, _NO_LEAKAGE],
    summary=lambda shard, _: shard.files,
)
def file(shard: Shard, graphs: Graphs) -> pl.DataFrame:
    """One row for each source file."""
    named = {file_id: graph.program for file_id, graph in graphs.by_id.items()}
    rows = [
        {
            "file_id": file_id,
            "program": named.get(file_id) or program_of(file_id, shard.kind),
            "content_hash": metadata.hash,
            "bytes": metadata.size,
            "error": metadata.error,
            **({} if metadata.error else shard.kind.file_values(graphs.by_id[file_id])),
        }
        for file_id, metadata in shard.files.items()
        if metadata.error or file_id in graphs.by_id
    ]
    return pl.from_dicts(rows, shard.tables["file"].schema)

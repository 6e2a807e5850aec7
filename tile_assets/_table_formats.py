"""Folders in which a table format's log, and not the listing, says which files are live."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from tile_assets._errors import TileAssetsError

_THEIR_READER = "Write its rows out as plain Parquet with its own reader, or name the live files"
_LOGS = {
    "_delta_log/*.json": (
        "a Delta Lake table with checkpoints, deletion vectors or other such features",
        "If it has no deletion vectors, pass deltalake.DeltaTable(path).file_uris(). Otherwise "
        "write its rows out as plain Parquet",
    ),
    "metadata/*.metadata.json*": (
        "an Iceberg table",
        "If it has no delete files, pass [task.file.file_path for task in "
        "table.scan().plan_files()] from PyIceberg. Otherwise write its rows out as plain Parquet",
    ),
    ".hoodie/hoodie.properties": ("a Hudi table", _THEIR_READER),
    "snapshot/snapshot-[0-9]*": ("a Paimon table", _THEIR_READER),
    "_spark_metadata/[0-9]*": (
        "the output of a Spark stream",
        "Pass spark.read.parquet(path).inputFiles()",
    ),
    "ducklake-*.parquet": ("a DuckLake table", _THEIR_READER),
}


def live_files(files: Sequence[Path]) -> Iterator[Path]:
    """Of files that a search has found. The log may lie in any folder above them."""
    logs = {folder: _live_in(folder) for folder in {each for f in files for each in f.parents}}
    for file in files:
        if all((live := logs[folder]) is None or file in live for folder in file.parents):
            yield file


def _live_in(folder: Path) -> set[Path] | None:
    for pattern, (what, way_out) in _LOGS.items():
        if any(folder.glob(pattern)):
            if pattern.startswith("_delta_log") and (live := _replayed(folder)) is not None:
                return live
            raise TileAssetsError(
                f"{folder} is {what}, so some of its files or rows may have been deleted. "
                f"{way_out}."
            )
    return None


def _replayed(folder: Path) -> set[Path] | None:
    """A Delta table's files, if its whole log is there and asks nothing else of a reader."""
    log, live = folder / "_delta_log", set[str]()
    commits = sorted(path for path in log.iterdir() if re.fullmatch(r"\d{20}\.json", path.name))
    if [int(path.stem) for path in commits] != list(range(len(commits))):
        return None
    try:
        for commit in commits:
            actions = [json.loads(line) for line in commit.read_bytes().splitlines() if line]
            if any(
                each["protocol"]["minReaderVersion"] > 1 for each in actions if "protocol" in each
            ):
                return None
            live -= {each["remove"]["path"] for each in actions if "remove" in each}
            live |= {each["add"]["path"] for each in actions if "add" in each}
    except (ValueError, KeyError, TypeError):
        return None
    paths = {folder / unquote(name) for name in live}
    return paths if all(path.is_relative_to(folder) and path.exists() for path in paths) else None

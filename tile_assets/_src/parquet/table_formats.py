"""Folders in which a table format's log, and not the listing, says which files are live."""

import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.uri import StoragePath, is_within

_REWRITE = "write its rows out as plain Parquet with its own reader"
_LOGS = {
    ("_delta_log", r"\d{20}\..*"): (
        "a Delta Lake table whose log is cut short or uses features such as deletion vectors",
        "With no deletion vectors or column mapping, pass deltalake.DeltaTable(path).file_uris(), "
        f"which leaves out partition columns. Otherwise {_REWRITE}",
    ),
    ("metadata", r"(v\d+|\d{5}-[-\w]+)(\.gz)?\.metadata\.json(\.gz)?"): (
        "an Iceberg table",
        "With no delete files, pass [task.file.file_path for task in table.scan().plan_files()] "
        f"from PyIceberg. Otherwise {_REWRITE}",
    ),
    (".hoodie", r"hoodie\.properties"): ("a Hudi table", f"Name the live files, or {_REWRITE}"),
    ("snapshot", r"snapshot-\d+"): ("a Paimon table", f"Name the live files, or {_REWRITE}"),
    ("_spark_metadata", r"\d+(\.compact)?"): (
        "the output of a Spark stream",
        "Pass spark.read.parquet(path).inputFiles()",
    ),
}
_HARMLESS = {"timestampNtz", "vacuumProtocolCheck", "deletionVectors"}
"""Of Delta's reader features. The last is, as long as no live file has one."""


def live_files(files: Sequence[StoragePath]) -> list[StoragePath]:
    """Keep the files that a table's log lists as live. The log may be in any folder above them."""
    folders = {file.parent: file.parent.resolve() for file in files}
    above = {each for folder in folders.values() for each in (folder, *folder.parents)}
    logs = {folder: live for folder in above if (live := _live_in(folder)) is not None}
    found = []
    for file in files:
        if file.name.startswith("ducklake-"):
            raise _refusal(file.parent, "a DuckLake table", f"Name the live files, or {_REWRITE}")
        real = folders[file.parent] / file.name
        if all(real in live for folder, live in logs.items() if is_within(real, folder)):
            found.append(file)
    if files and not found:
        raise TileAssetsError(
            f"{files[0].parent} is within the Delta Lake table {min(logs)}, whose log lists none "
            "of its files as live. To read them anyway, pass a list of the files."
        )
    return found


def _live_in(folder: StoragePath) -> set[StoragePath] | None:
    for (log, pattern), (what, way_out) in _LOGS.items():
        if any(re.fullmatch(pattern, path.name) for path in (folder / log).glob("*")):
            if log == "_delta_log" and (live := _replayed(folder)) is not None:
                return live
            raise _refusal(folder, what, way_out)
    return None


def _refusal(folder: StoragePath, what: str, way_out: str) -> TileAssetsError:
    return TileAssetsError(
        f"{folder} is {what}, so some of its files or rows may have been deleted. {way_out}."
    )


def _replayed(folder: StoragePath) -> set[StoragePath] | None:
    """Return a Delta table's files, if its whole log is there and needs no other reader feature."""
    commits: list[StoragePath] = sorted(
        (folder / "_delta_log").glob("[0-9]" * 20 + ".json"), key=str
    )
    live: dict[str, Any] = {}
    if [int(path.stem) for path in commits] != list(range(len(commits) or 1)):
        return None
    try:
        for commit in commits:
            actions = [json.loads(line) for line in commit.read_bytes().splitlines() if line]
            for protocol in (each["protocol"] for each in actions if "protocol" in each):
                features = set(protocol.get("readerFeatures") or ())
                if protocol["minReaderVersion"] not in (1, 3) or features - _HARMLESS:
                    return None
            for removed in (each["remove"] for each in actions if "remove" in each):
                live.pop(removed["path"], None)
            live |= {each["add"]["path"]: each["add"] for each in actions if "add" in each}
    except (ValueError, KeyError, TypeError):
        return None
    paths = {folder / unquote(name) for name in live}
    is_plain = not any(each.get("deletionVector") for each in live.values())
    return paths if is_plain and all(is_within(p, folder) and p.exists() for p in paths) else None

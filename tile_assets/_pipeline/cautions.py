"""The warning checks. They are about the data, not the tables, and need only the manifest."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_

from tile_assets._pipeline.convert import IMPLAUSIBLE_GAP
from tile_assets._schema.collections import SPLITS
from tile_assets._schema.names import OPCODES
from tile_assets._store.manifest import FileRecord
from tile_assets._store.output import Output

Files = Mapping[tuple[str, str], FileRecord]
"""By split and file id."""
Findings = dict[str, str]
"""What was found, by `<split>/<file_id>`."""


def published_files(output: Output, collection: str) -> dict[tuple[str, str], FileRecord]:
    return {
        (split, file_id): file
        for split in SPLITS
        for record in output.records(collection, split, "file").values()
        if record
        for file_id, file in record.files.items()
    }


def _each(finding: Callable[[FileRecord], str | bool | None]) -> Callable[[Files], Findings]:
    def find(files: Files) -> Findings:
        return {
            "/".join(key): found if isinstance(found, str) else ""
            for key, file in files.items()
            if (found := finding(file))
        }

    return find


def _leaks(files: Files) -> Findings:
    holders: dict[str, dict[str, str]] = defaultdict(dict)
    for (split, file_id), file in files.items():
        if not file.error:
            holders[file.graph_hash].setdefault(split, file_id)
    return {
        f"{split}/{file_id}": f"the same graph as {'/'.join(twin)}"
        for (split, file_id), file in files.items()
        for twin in holders[file.graph_hash].items()
        if twin[0] != split
    }


def _unseen_opcodes(files: Files) -> Findings:
    seen = reduce(or_, (file.opcodes for (split, _), file in files.items() if split == "train"), 0)

    def unseen(file: FileRecord) -> str | None:
        new = file.opcodes & ~seen
        return (
            ", ".join(name for bit, name in enumerate(OPCODES) if new >> bit & 1) if new else None
        )

    return _each(unseen)(files) if seen else {}


@dataclass(frozen=True)
class Caution:
    table: str
    name: str
    description: str
    warning: str
    """Completes "so many files …"."""
    find: Callable[[Files], Findings]


CAUTIONS = (
    Caution(
        "file",
        "no_skipped_files",
        "No bad file was left out.",
        "skipped as bad",
        _each(lambda file: file.error),
    ),
    Caution(
        "file",
        "no_leakage",
        "No graph occurs in two splits.",
        "whose graph is also in another split",
        _leaks,
    ),
    Caution(
        "node",
        "opcodes_seen_in_train",
        "Valid and test use only opcodes that train has.",
        "with opcodes that train lacks",
        _unseen_opcodes,
    ),
    Caution(
        "config",
        "plausible_runtimes",
        f"Among a file's sorted runtimes, none is over {IMPLAUSIBLE_GAP} times the one before.",
        "with implausible runtimes",
        _each(lambda file: file.implausible),
    ),
    Caution(
        "computation",
        "conventional_graphs",
        "Each graph divides into computations with one root each, called from one entry.",
        "whose roots do not divide the graph into computations",
        _each(lambda file: file.unconventional),
    ),
)

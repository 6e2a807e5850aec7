"""The result of building one collection."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from tile_assets._src.build.planner import Reasons
from tile_assets._src.errors import Option, TileAssetsError, format_list, plural
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.table import Tables


@dataclass
class Outcome:
    """What a build did to one collection. Files are named `<split>/<file_id>`."""

    snapshot: Snapshot
    tables: Tables = field(default_factory=dict)
    """The tables that the build selected."""
    committed: bool = False
    changed: set[tuple[str, str]] = field(default_factory=set)
    """The splits and tables that were rebuilt, or whose rows changed."""
    reasons: dict[str, dict[str, Reasons]] = field(default_factory=dict)
    """By split and table."""
    rebuilt: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """How many shards were made, by split and table."""
    bad: dict[str, FileMetadata] = field(default_factory=dict)
    """The bad files that were not skipped."""
    stopped: bool = False
    """Whether bad files kept the later tables from being built."""
    failures: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The offending files for each `table/check` that failed."""

    def require_checks(self, collection: str) -> None:
        if self.failures:
            raise TileAssetsError(
                "".join(
                    f"The check {collection}/{check} failed for {format_list(files)}. "
                    for check, files in self.failures.items()
                )
                + "No table was changed. This is a fault in tile-assets, not in the files. Try ",
                Option("force", True),
                ", and report it if it persists.",
            )

    def require_success(self, collection: str) -> None:
        self.require_checks(collection)
        if self.stopped:
            raise bad_files_error(collection, self.bad)


def bad_files_error(collection: str, bad: Mapping[str, FileMetadata]) -> TileAssetsError:
    them = "it" if len(bad) == 1 else "them"
    return TileAssetsError(
        f"{collection} has {plural(len(bad), 'bad file')}:\n"
        + "".join(f"  {key}.npz: {file.error}.\n" for key, file in bad.items())
        + f"Replace or remove {them}, or use ",
        Option("on_bad_file", "skip"),
        f" to build without {them}.",
    )

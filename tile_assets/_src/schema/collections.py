"""Collections and splits. A collection's name tells its kind and its folders."""

import re
from dataclasses import dataclass

from tile_assets._src.errors import TileAssetsError, suggest

SPLITS = ("train", "valid", "test")
TILE_XLA = "tile_xla"
OFFICIAL = (
    TILE_XLA,
    *("layout_xla_default", "layout_xla_random", "layout_nlp_default", "layout_nlp_random"),
)
FOLDERS_BELOW = {"tile": 1, "layout": 2}
"""For each kind, how many folders lie between its own and the splits."""

# A name that ends in `_files` would be that of another collection's Dagster group.
_NAME = re.compile(rf"({'|'.join(FOLDERS_BELOW)})_[a-z0-9_]+(?<!_files)")


@dataclass(frozen=True)
class Collection:
    name: str

    def __post_init__(self) -> None:
        if not is_collection(self.name):
            raise TileAssetsError(
                f"There is no collection {self.name!r}.{suggest(str(self.name), OFFICIAL)} Use "
                f"{', '.join(OFFICIAL)}, or for your own files tile_<name> or layout_<a>_<b>, in "
                "lower-case letters, digits and underscores, and not ending in _files."
            )

    @property
    def kind(self) -> str:
        return self.name.partition("_")[0]

    @property
    def folders(self) -> tuple[str, ...]:
        """The path from the dataset's root to the split folders."""
        return tuple(self.name.split("_", FOLDERS_BELOW[self.kind]))

    @property
    def submission_prefix(self) -> str:
        return ":".join(self.folders) + ":"


def is_collection(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def in_order(*names: str) -> list[str]:
    """Sort collections without repeats: the official ones first, and then the others by name."""
    return [name for name in OFFICIAL if name in names] + sorted(set(names) - set(OFFICIAL))

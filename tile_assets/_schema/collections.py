"""The collections of TpuGraphs, as descriptions that the one pipeline reads."""

from dataclasses import dataclass
from typing import Literal

from tile_assets._errors import TileAssetsError

SPLITS = ("train", "valid", "test")

Kind = Literal["tile", "layout"]


@dataclass(frozen=True)
class Collection:
    kind: Kind
    folders: tuple[str, ...]
    """The path from the dataset's root to the split folders."""

    @property
    def name(self) -> str:
        return "_".join(self.folders)

    @property
    def submission_prefix(self) -> str:
        return ":".join(self.folders) + ":"


TILE = Collection("tile", ("tile", "xla"))
COLLECTIONS = {
    collection.name: collection
    for collection in (
        TILE,
        Collection("layout", ("layout", "xla", "default")),
        Collection("layout", ("layout", "xla", "random")),
        Collection("layout", ("layout", "nlp", "default")),
        Collection("layout", ("layout", "nlp", "random")),
    )
}


def collection_named(name: str) -> Collection:
    if name not in COLLECTIONS:
        raise TileAssetsError(f"There is no collection {name!r}. Use {', '.join(COLLECTIONS)}.")
    return COLLECTIONS[name]


def splits_named(split: str | None) -> tuple[str, ...]:
    """The one split named, or all of them for None."""
    if split is None:
        return SPLITS
    if split not in SPLITS:
        raise TileAssetsError(f"There is no split {split!r}. Use {', '.join(SPLITS)}.")
    return (split,)

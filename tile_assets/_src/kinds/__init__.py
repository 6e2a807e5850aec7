"""What differs between tile and layout collections, in one class for each."""

from tile_assets._src.kinds.kind import Kind
from tile_assets._src.kinds.layout import Layout
from tile_assets._src.kinds.tile import Tile
from tile_assets._src.schema.collections import Collection
from tile_assets._src.schema.graph import Graph
from tile_assets._src.sources.npz import BadFileError, NpzFile
from tile_assets._src.sources.validation import read_structure

KINDS: dict[str, Kind] = {kind.name: kind for kind in (Tile(), Layout())}


def kind_of(collection: str) -> Kind:
    return KINDS[Collection(collection).kind]


def kind_in(archive: NpzFile) -> Kind | None:
    return next((kind for kind in KINDS.values() if kind.config_array in archive), None)


def read_graph(archive: NpzFile, kind: Kind, *, measured: bool = True) -> Graph:
    """Read and validate a file. With `measured` off, as for a test split, it may lack runtimes."""
    needed = [key for key in kind.arrays if measured or key not in kind.measurements]
    if missing := [key for key in needed if key not in archive]:
        if (actual := kind_in(archive)) and actual != kind:
            raise BadFileError(f"it is a {actual.name} file in a {kind.name} folder")
        raise BadFileError(f"it has no {' and no '.join(missing)}")
    return kind.read(archive, read_structure(archive))

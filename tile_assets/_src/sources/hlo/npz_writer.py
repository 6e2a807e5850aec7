"""Putting a module's arrays into a source, under a name that no other content has."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.schema.collections import Collection
from tile_assets._src.sources.discovery import Source, sample_listing
from tile_assets._src.sources.npz import holds, npz_bytes
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.utils.numbers import Array, Arrays

_GRAPH = ("node_feat", "node_opcode", "edge_index")
_CONFIGS = {
    "tile": ("config_feat", "config_runtime", "config_runtime_normalizers"),
    "layout": ("node_config_feat", "config_runtime", "node_config_ids", "node_splits"),
}
_FILE_ID = re.compile(r"(?!.{201}|.*\.npz$)\w[\w-]*+(\.[\w-]++)*+", re.ASCII | re.IGNORECASE)
OFFICIAL = {*_GRAPH, *_CONFIGS["tile"], *_CONFIGS["layout"]}


def split_folder(source: StoragePath, collection: str, split: str) -> StoragePath:
    """Return the folder where a build will look: beside the collection's other files, if any."""
    found = Source(source, collection, (collection,))
    if found.synthetic_id or sample_listing(source):
        raise TileAssetsError(
            f"{source} is a synthetic sample, so real programs cannot be added to it. Use another "
            "folder."
        )
    folders = Collection(collection).folders
    parent = found.folders.get(collection)
    if parent is None or (parent == source and parent.parts[-len(folders) :] != folders):
        parent = source / "/".join(folders)
    return parent / split


def save(
    name: str,
    program_id: str | None,
    is_unique: bool,
    arrays: Arrays,
    folder: StoragePath,
    kind: str,
) -> tuple[StoragePath, bool]:
    """Save arrays, and return the file and whether it is new.

    A `name` that is not unique gets a hash.

    `program_id` tells apart programs whose arrays are equal.
    """
    arrays = arrays_to_save(name, arrays, kind)
    paths = [folder / f"{each}.npz" for each in file_ids(name, program_id, is_unique, arrays)]
    # A file whose name covers its arrays alone stands for the first program that matches it.
    unclaimed = folder / f"{file_ids(name, None, is_unique, arrays)[-1]}.npz"
    is_stored = any(holds(path, arrays) for path in paths)
    if program_id and not is_stored and holds(unclaimed, arrays):
        claim = folder / f".{unclaimed.stem}.program"
        if claim.create(program_id.encode(), folder) or claim.read_text() == program_id:
            return unclaimed, False
    for path in sorted(paths, key=lambda path: not holds(path, arrays)):
        if not path.exists() and path.create(npz_bytes(arrays), folder):
            return path, True
        if holds(path, arrays):
            return path, False
    raise TileAssetsError(f"{path} is there already, with other content. Move it away.")


def save_as(
    file_id: object, arrays: Arrays, folder: StoragePath, *, overwrite: bool
) -> StoragePath:
    """Save arrays under an id of the user's."""
    if not (isinstance(file_id, str) and _FILE_ID.fullmatch(file_id)):
        raise TileAssetsError(
            f"file_id is {file_id!r}. Use up to 200 ASCII letters, digits, '_', '-' and single "
            "dots between those, with no folder and without .npz."
        )
    path, content = folder / f"{file_id}.npz", npz_bytes(arrays)
    if path.create(content, folder) or holds(path, arrays, only=True):
        return path
    if not overwrite:
        raise TileAssetsError(
            f"{path} is there already, with other content. Choose another file_id, or pass "
            "overwrite=True to replace it."
        )
    with path.atomic_write() as draft:
        draft.write_bytes(content)
    return path


def program_array(program: object) -> Array:
    if not (isinstance(program, str) and 0 < len(program) <= 200 and program.isprintable()):
        raise TileAssetsError(f"program is {program!r}. Pass a name of up to 200 characters.")
    return np.frombuffer(program.encode(), np.uint8)


def arrays_to_save(name: str, arrays: Arrays, kind: str) -> Arrays:
    """Like `saved_arrays`, for a module that must have this kind's configs."""
    if not arrays.keys() >= set(_CONFIGS[kind]):
        other = next(each for each in _CONFIGS if each != kind)
        raise TileAssetsError(
            f"{name} has {other} configs. Choose a collection that starts with {other}_."
        )
    return saved_arrays(name, arrays, kind)


def saved_arrays(name: str, arrays: Mapping[str, Any], kind: str) -> Arrays:
    """Return the official arrays of one kind, followed by those that the user has added."""
    official = (key for key in (*_GRAPH, *_CONFIGS[kind]) if key in arrays)
    return {key: np.asarray(arrays[key]) for key in official} | _extras(name, arrays)


def file_ids(name: str, program_id: str | None, is_unique: bool, arrays: Arrays) -> list[str]:
    """Return the ids that a module can have, with the preferred one first."""
    stem = re.sub(r"\.{2,}", ".", re.sub(r"[^\w.-]", "_", name, flags=re.A)).strip(".")[-120:]
    start = (stem.rpartition("_")[0] if is_unique else stem).lstrip(".") or "module"
    return [*[stem] * is_unique, f"{start}_{_hash(arrays, program_id)}"]


def _extras(name: str, arrays: Mapping[str, Any]) -> Arrays:
    """Return the arrays that the user has added, in the order of their keys."""
    extras = {}
    for key in sorted(arrays.keys() - OFFICIAL, key=str):
        try:
            extras[key] = np.asarray(arrays[key])
        except ValueError:  # Lists of different lengths.
            extras[key] = np.empty(0, object)
        if not isinstance(key, str) or extras[key].dtype.hasobject:
            raise TileAssetsError(
                f"The array {key!r} of {name} cannot be saved in an npz file. Give it a string as "
                "its key, and numbers or text of a regular shape as its values."
            )
    return extras


def _hash(arrays: Arrays, program_id: str | None) -> str:
    hasher = hashlib.sha256()
    for key, array in arrays.items():
        label = "" if key in OFFICIAL else f"{key!r}{array.dtype}"
        hasher.update(f"{label}{array.shape!r}".encode() + array.tobytes())
    hasher.update((program_id or "").encode())
    return hasher.hexdigest()[:16]

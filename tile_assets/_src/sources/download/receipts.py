"""The small JSON files that let a later run pick up from this one."""

import json
from typing import Any

import google_crc32c

from tile_assets._src.storage.local_path import LocalPath

_VERSION = 1


def save_note(path: LocalPath, **fields: object) -> None:
    with path.atomic_write() as draft:
        draft.write_text(json.dumps({"version": _VERSION, **fields}))


def load_note(path: LocalPath) -> dict[str, Any]:
    """Load a receipt. It is empty if missing or damaged, which only costs a new download."""
    try:
        note = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return note if isinstance(note, dict) and note.pop("version", None) == _VERSION else {}


def crc32c(path: LocalPath) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = google_crc32c.extend(checksum, block)
    return checksum

"""The small JSON files that let a later run pick up from this one."""

import json
from pathlib import Path
from typing import Any

import google_crc32c

from tile_assets._src.storage.files import atomic_write

_VERSION = 1


def save_note(path: Path, **fields: object) -> None:
    with atomic_write(path) as draft:
        draft.write_text(json.dumps({"version": _VERSION, **fields}))


def load_note(path: Path) -> dict[str, Any]:
    """Empty if the note is missing or unusable, which only costs a new download."""
    try:
        note = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return note if isinstance(note, dict) and note.pop("version", None) == _VERSION else {}


def crc32c(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = google_crc32c.extend(checksum, block)
    return checksum

"""Download receipts of format 1, which have sizes and no checksums."""

import zipfile
import zlib
from pathlib import Path

from tile_assets._src.sources.download.archives import Archive
from tile_assets._src.sources.download.receipts import crc32c, load_note, save_note
from tile_assets._src.storage.local_path import LocalPath


def add_checksums(archive: Archive, target: LocalPath) -> None:
    """Record a checksum for each file that passes its own CRCs. The others are fetched again."""
    receipt, folder = archive.receipt_in(target), archive.folder_in(target)
    note = load_note(receipt)
    if "sizes" in note and "crc32c" not in note:
        sound = [name for name in note["sizes"] if _is_sound_zip(folder / name)]
        save_note(receipt, **note, crc32c={name: crc32c(folder / name) for name in sound})


def _is_sound_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError):
        return False

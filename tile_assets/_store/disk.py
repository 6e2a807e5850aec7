"""The few steps that change what readers see. Each is atomic."""

import ctypes
import errno
import json
import os
import shutil
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, target)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def duplicate(source: Path, target: Path) -> None:
    """A second name for a file, which costs nothing where the file system has hard links."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def exchange(staged: Path, live: Path) -> None:
    """Put a folder in the place of another, which takes its place in turn."""
    if not live.exists():
        move(staged, live)
    elif not _swapped(staged, live):
        # NFS cannot swap. The folder is then absent for an instant, but never mixed.
        aside = staged.with_name(f"{staged.name}.{uuid.uuid4().hex}")
        move(live, aside)
        move(staged, live)
        move(aside, staged)


def _swapped(first: Path, second: Path) -> bool:
    libc, paths = ctypes.CDLL(None, use_errno=True), (os.fsencode(first), os.fsencode(second))
    if sys.platform == "darwin":
        failed = libc.renamex_np(*paths, _RENAME_EXCHANGE)
    elif hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code), str(second))
    return not failed


def write_json(path: Path, value: object) -> None:
    """The caller holds a lock, so the draft's name can be fixed, and never piles up."""
    draft = path.with_suffix(".draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(json.dumps(value, separators=(",", ":")))
    move(draft, path)


def read_json(path: Path) -> Any:
    """None if the file is absent or damaged: what a manifest forgets is merely built again."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None

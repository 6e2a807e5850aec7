"""Telling whether a file has changed: cheaply by its signature, and surely by its hash."""

import hashlib
import io
import json
import os
import time
from typing import BinaryIO, cast


def signature(stat: os.stat_result) -> str:
    """Equal signatures mean equal content. No copy can restore a change time or an inode."""
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{stat.st_ino}"


def settled_signature(stat: os.stat_result) -> str | None:
    """The signature, unless another write could still land in the same tick of the file's clock."""
    tick = 2 * 10**9 if stat.st_ctime_ns % 10**9 == 0 else 2 * 10**7
    return signature(stat) if abs(time.time_ns() - stat.st_ctime_ns) > tick else None


def content_hash(file: BinaryIO) -> str:
    return "sha256:" + hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()


def digest(*values: object) -> str:
    """A short, stable name for some JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]

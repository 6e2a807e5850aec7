"""Content hashes and short digests."""

import hashlib
import io
import json
from typing import IO, cast


def content_hash(file: IO[bytes]) -> str:
    return "sha256:" + hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()


def bytes_hash(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def digest(*values: object) -> str:
    """Return a short, stable name for some JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]

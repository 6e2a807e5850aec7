"""A lock among machines, made of objects in a bucket.

A process writes a claim, and then lists all claims. It holds the lock if no other claim is live.
Listings are consistent, so of two processes that claim at once, at least one sees the other.
"""

import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.utils.machine import has_died, this_process

if TYPE_CHECKING:
    from tile_assets._src.storage.bucket_path import BucketPath

_EXPIRY_SECONDS = 300.0
"""A claim ends this long after its last renewal, by the bucket's clock."""
_PAUSE_SECONDS = 5.0


@contextmanager
def bucket_lock(folder: "BucketPath") -> Iterator[None]:
    claim, done = folder / uuid.uuid4().hex, threading.Event()

    def renew() -> None:
        while not done.wait(_EXPIRY_SECONDS / 10):
            with suppress(OSError, TileAssetsError):  # The next renewal may succeed.
                claim.write_text(this_process())

    renewing = threading.Thread(target=renew, daemon=True)
    try:
        while not _try_to_claim(claim):
            # The pause is random, so that two processes do not keep meeting.
            time.sleep(random.SystemRandom().uniform(0, _PAUSE_SECONDS))
        renewing.start()
        yield
    finally:
        done.set()
        if renewing.is_alive():
            renewing.join()
        with suppress(OSError, TileAssetsError):  # If it cannot be deleted, it expires.
            claim.unlink()


def _try_to_claim(claim: "BucketPath") -> bool:
    claim.write_text(this_process())
    others = claim.parent.files()
    now = others.pop(claim).modified
    for other, status in others.items():
        with suppress(FileNotFoundError):
            if now - status.modified < _EXPIRY_SECONDS and not has_died(other.read_text()):
                claim.unlink()
                return False
        other.unlink()
    return True

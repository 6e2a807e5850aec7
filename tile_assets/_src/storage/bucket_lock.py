"""A lock among machines, made of objects in a bucket.

A process writes a claim, and then lists all claims. It holds the lock if no other claim is live.
Listings are consistent, so of two processes that claim at once, at least one sees the other.
"""

import logging
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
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
def bucket_lock(folder: "BucketPath") -> Iterator[Callable[[], bool]]:
    """Hold the lock, and give a function that says whether it is still held."""
    claim, done = _wait_for_claim(folder), threading.Event()
    renewed_at, interval = time.time(), _EXPIRY_SECONDS / 10

    def renew() -> bool:
        """A claim that has expired and was removed must not come back."""
        nonlocal renewed_at
        is_held = claim.is_file()
        # Not at every check, since a bucket may limit how often one object is written. `abs` is
        # for a clock that is set back.
        if is_held and abs(time.time() - renewed_at) >= interval:
            claim.write_text(this_process())
            renewed_at = time.time()
        return is_held

    def keep_renewing() -> None:
        while not done.wait(interval):
            with suppress(OSError, TileAssetsError):  # The next renewal may succeed.
                renew()

    (renewing := threading.Thread(target=keep_renewing, daemon=True)).start()
    try:
        yield renew
    finally:
        done.set()
        renewing.join()
        _withdraw(claim)


def _withdraw(claim: "BucketPath") -> None:
    with suppress(OSError, TileAssetsError):  # If it cannot be deleted, it expires.
        claim.unlink()


def _wait_for_claim(folder: "BucketPath") -> "BucketPath":
    is_announced = False
    while True:
        claim = folder / uuid.uuid4().hex
        try:
            claim.write_text(this_process())
            if not (rival := _live_rival(claim)):
                return claim
        except BaseException:
            _withdraw(claim)
            raise
        claim.unlink()
        if not is_announced:
            is_announced = True
            logging.getLogger("tile_assets").warning(
                f"tile-assets: waiting for the process {rival}, which holds {folder}. If it was "
                f"killed, this takes up to {_EXPIRY_SECONDS:.0f} s."
            )
        # The pause is random, so that two processes do not keep meeting.
        time.sleep(random.SystemRandom().uniform(0, _PAUSE_SECONDS))


def _live_rival(claim: "BucketPath") -> str | None:
    """Return a process that has another live claim. Claims that have ended are removed."""
    others = claim.parent.files()
    now = others.pop(claim).modified
    for other, status in others.items():
        with suppress(FileNotFoundError):
            process = other.read_text()
            if now - status.modified < _EXPIRY_SECONDS and not has_died(process):
                return process
            other.unlink()
    return None

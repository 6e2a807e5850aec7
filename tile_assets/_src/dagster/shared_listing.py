"""One look at a bucket for all the sensors, ever more rarely while nothing changes.

Listings are billed. Sensors of one code location run in one process, and share this state.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.dagster.automation import Look
from tile_assets._src.errors import TileAssetsError

_FRESH_SECONDS = 15
"""A listing serves the other sensors for this long. Each of them ticks every 10 s."""
_QUICK_LOOKS, _FIRST_WAIT, _LONGEST_WAIT = 6, 20, 300


@dataclass
class SharedListing:
    lock: threading.Lock = field(default_factory=threading.Lock)
    _look: Look | TileAssetsError | None = None
    _opened_at: float = 0
    _last_run: object = None
    _users: set[str] = field(default_factory=set)
    """The sensors that have had the present listing."""
    _idle_looks: int = 0

    def look_for(
        self, sensor: str, last_run: object, open_pipeline: Callable[[], Pipeline]
    ) -> Look | None:
        """Return a recent look that this sensor has not had, or None if the next is not yet due.

        An error, such as a source with no files, is shared and kept in the same way.
        """
        if last_run != self._last_run:
            self.note_change()
        age = time.time() - self._opened_at
        if self._look and sensor not in self._users and age < _FRESH_SECONDS:
            self._users.add(sensor)
            return _unless_failed(self._look)
        if self._look and sensor in self._users and age < self.wait:
            _unless_failed(self._look)
            return None
        pipeline = open_pipeline()
        try:
            look: Look | TileAssetsError = Look(pipeline)
        except TileAssetsError as error:
            look = error
        if pipeline.source.root.is_remote or pipeline.store.root.is_remote:
            self._look, self._opened_at, self._last_run = look, time.time(), last_run
            self._users, self._idle_looks = {sensor}, self._idle_looks + 1
        return _unless_failed(look)

    @property
    def wait(self) -> int:
        """The seconds from one look to the next."""
        doublings = min(self._idle_looks - _QUICK_LOOKS, 10)
        return min(_FIRST_WAIT << doublings, _LONGEST_WAIT) if doublings >= 0 else 0

    def note_change(self) -> None:
        self._look, self._idle_looks = None, 0


def _unless_failed(look: Look | TileAssetsError) -> Look:
    if isinstance(look, TileAssetsError):
        raise look.with_traceback(None)
    return look

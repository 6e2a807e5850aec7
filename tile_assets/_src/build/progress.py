"""Where a build reports its notes and its progress."""

import sys
from typing import Never, Protocol

from tqdm import tqdm

from tile_assets._src.errors import printable


class Reporter(Protocol):
    def note(self, message: str) -> None: ...

    def progress(self, label: str, done: int, total: int) -> None: ...


class SilentReporter:
    def note(self, message: str) -> None:
        pass

    def progress(self, label: str, done: int, total: int) -> None:
        pass


class TerminalReporter:
    """Prints each note once to standard error, and shows a progress bar."""

    def __init__(self) -> None:
        self._printed: set[str] = set()
        self._bar: tqdm[Never] | None = None

    def note(self, message: str) -> None:
        if message not in self._printed:
            self._printed.add(message)
            tqdm.write(printable(message), file=sys.stderr)

    def progress(self, label: str, done: int, total: int) -> None:
        if done == 0 or self._bar is None:
            self.close()
            # None hides the bar outside a terminal. A notebook is no terminal, but can show one.
            is_hidden = False if "ipykernel" in sys.modules else None
            self._bar = tqdm(desc=label, total=total, unit="shard", leave=False, disable=is_hidden)
        self._bar.update(done - self._bar.n)
        if done == total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

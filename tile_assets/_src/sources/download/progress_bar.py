"""Show a transfer: a bar on a terminal, and a line for each quarter in a log."""

import sys
from typing import Any

from tqdm import tqdm

from tile_assets._src.utils.sizes import format_size


class Display:
    def __init__(self, name: str) -> None:
        self._name = name
        self._bar: tqdm[Any] | None = None
        self._quarter: int | None = None

    def advance(self, done: int, total: int | None) -> None:
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(
                    desc=self._name,
                    total=total,
                    initial=done,
                    unit="B",
                    unit_scale=True,
                    leave=False,
                )
            self._bar.update(done - self._bar.n)
        elif (quarter := 4 * done // total if total else 0) != self._quarter:
            self._quarter = quarter
            self.echo(f"{format_size(done)} of {format_size(total) if total else 'unknown size'}")

    def echo(self, message: str) -> None:
        self.close()  # The next bar may have another start and total.
        print(f"{self._name}: {message}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

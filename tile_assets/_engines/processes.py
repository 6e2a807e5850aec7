"""Worker processes, kept from one map to the next.

`multiprocessing` will not do: forking after Polars has run hangs, and spawning imports the main
module again, which for a Dagster step takes seconds. These also end by themselves when their
parent is killed, because their input closes.
"""

import atexit
import errno
import gc
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import IO, Any, cast

OVERHEAD = 70 * 10**6
"""The bytes that an idle worker takes."""

# There is a worker for each core.
_ONE_THREAD = {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class _Worker:
    def __init__(self, preload: str) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )

    def call(self, function: Callable[[Any], Any], task: object) -> tuple[bool, Any]:
        requests, replies = (
            cast(IO[bytes], end) for end in (self.process.stdin, self.process.stdout)
        )
        try:
            requests.write(pickle.dumps((function, task)))
            requests.flush()
            succeeded, value = pickle.load(replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            self.stop()
            raise OSError(
                errno.ECHILD,
                f"A worker process died with status {self.process.returncode}. "
                "If memory ran out, lower --workers or --memory",
            ) from None
        return succeeded, value

    def stop(self) -> None:
        self.process.kill()
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            with suppress(OSError):
                pipe.close()
        self.process.wait()


class _Pool:
    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._lock = threading.Lock()
        atexit.register(self.close)

    @property
    def is_warm(self) -> bool:
        return bool(self._idle)

    def warm(self, count: int, preload: str) -> None:
        """Start workers now, so that they do their imports while the caller does its own."""
        with self._lock:
            self._idle += [_Worker(preload) for _ in range(count - len(self._idle))]

    def call(self, function: Callable[[Any], Any], task: object) -> Any:
        with self._lock:
            worker = self._idle.pop() if self._idle else _Worker(__name__)
        succeeded, value = worker.call(function, task)
        with self._lock:
            self._idle.append(worker)
        if not succeeded:
            raise value
        return value

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().stop()


POOL = _Pool()


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    while True:
        function, task = pickle.load(requests)
        try:
            reply = pickle.dumps((True, function(task)))
        except Exception as error:
            error.add_note(f"In a worker process:\n{traceback.format_exc()}")
            reply = pickle.dumps((False, error))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A stray print must not land among the replies.
    import_module(sys.argv[1])
    gc.freeze()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        _serve(sys.stdin.buffer, channel)
    os._exit(0)

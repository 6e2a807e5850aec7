"""Map over shards on a Spark cluster that shares our file system."""

import os
import queue
import shutil
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import Any
from weakref import WeakKeyDictionary

from tile_assets._src.engines import executors
from tile_assets._src.engines.local_engine import POLL_SECONDS, Result, Task
from tile_assets._src.errors import Option, TileAssetsError, import_extra
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.utils.machine import default_variable

_LIBRARIES = ("google-crc32c", "isal", "numpy", "polars", "pyarrow", "xxhash")
_TASKS_PER_JOB = 256
_TIMEOUT_SETTING, _TIMEOUT = "spark.tileAssets.executorWaitSeconds", "120"
_VERIFIED: WeakKeyDictionary[Any, set[tuple[object, bool]]] = WeakKeyDictionary()
"""The folders that each context's executors were seen to reach, and whether to write."""


@contextmanager
def spark_session(master: str | None, conf: Sequence[str]) -> Iterator[Any]:
    """Give the active session, or else a new one that ends with the block."""
    settings = {}
    for setting in conf:
        key, equals, value = setting.partition("=")
        if not key or not equals:
            raise TileAssetsError(
                Option("spark_conf"), f" has {setting!r}, which is not a setting. Write KEY=VALUE."
            )
        settings[key] = value
    import_extra("pyspark", "spark")
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(os.path.join(home, "bin", "java") if home else "java"):
        raise TileAssetsError(
            f"Spark needs Java 17 or newer, and {'JAVA_HOME' if home else 'PATH'} has none. "
            "Install it, for example with `apt-get install default-jre-headless`."
        )
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    borrowed = SparkContext._active_spark_context is not None
    defaults = {"spark.ui.showConsoleProgress": "false", "spark.log.level": "ERROR"}
    builder = SparkSession.builder.appName("tile-assets")
    builder = builder.config(map=({} if borrowed else defaults) | settings)
    try:
        # Left alone, Spark would run whichever python3 the executor has on its PATH.
        python = settings.get("spark.pyspark.python", sys.executable)
        with default_variable("PYSPARK_PYTHON", python):
            session = (builder.master(master) if master else builder).getOrCreate()
    except Exception as error:  # Py4J and PySpark share no base class.
        raise TileAssetsError(
            f"Spark did not start: {_summarize(error)} Check the master's URL, the Spark settings "
            "and Java's version."
        ) from error
    try:
        yield session
    finally:
        if not borrowed:
            session.stop()


class SparkEngine:
    """The driver plans and publishes. Executors read and write, and say what they wrote."""

    def __init__(self, session: Any) -> None:
        self._context = session.sparkContext

    def prepare(
        self,
        readable: Sequence[StoragePath],
        writable: Sequence[StoragePath],
        code: Sequence[Any] = (),
    ) -> None:
        for module in executors.users_modules(code):
            import_extra("pyspark.cloudpickle", "spark").register_pickle_by_value(module)
        wanted = {(path, False) for path in readable} | {(path, True) for path in writable}
        if self._context in _VERIFIED and wanted <= _VERIFIED[self._context]:
            return
        archive = executors.package_archive()
        if not any(name.endswith(archive.name) for name in self._context.listFiles):
            self._context.addPyFile(str(archive))
        with ExitStack() as stack:
            # A fresh file proves that a folder is the same one, and not one of the same name.
            tokens = [stack.enter_context(_token(folder)) for folder in writable]
            probe = executors.make_probe(list(map(str, readable)), tokens, _LIBRARIES)
            slots = max(2, self._context.defaultParallelism)
            reports = self._collect_with_timeout(
                self._context.parallelize(range(slots), slots).map(probe)
            )
        problems = {problem: None for report in reports for problem in _problems(report)}
        if problems:
            raise TileAssetsError("\n".join(problems))
        _VERIFIED.setdefault(self._context, set()).update(wanted)

    def start_processes(self) -> None:
        """Do nothing, since executors are always processes."""

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        memory: Callable[[Task], int] | None = None,
    ) -> Iterator[tuple[Task, Result]]:
        """Run the tasks as several jobs, two at a time, so that results arrive early."""
        if not tasks:
            return
        self.prepare([], [])
        size = min(_TASKS_PER_JOB, max(2 * self._context.defaultParallelism, len(tasks) // 10))
        waiting = [tasks[at : at + size] for at in range(0, len(tasks), size)][::-1]
        finished: queue.Queue[tuple[Sequence[Task], Any]] = queue.Queue()
        group, running = uuid.uuid4().hex, 0
        try:
            while waiting or running:
                while waiting and running < 2:
                    batch, running = waiting.pop(), running + 1
                    job = self._context.parallelize(batch, len(batch))
                    self._start(job.map(executors.guarded(function)), group, batch, finished)
                try:
                    batch, results = finished.get(timeout=POLL_SECONDS)
                except queue.Empty:
                    continue
                running -= 1
                for task, result in zip(batch, _checked(results), strict=True):
                    if isinstance(result, TileAssetsError | OSError):
                        raise result
                    yield task, result
        finally:
            if running:
                self._context.cancelJobGroup(group)

    def _start(self, job: Any, group: str, label: object, finished: "queue.Queue[Any]") -> None:
        def collect() -> None:
            try:
                self._context.setJobGroup(group, "tile-assets", interruptOnCancel=True)
                finished.put((label, job.collect()))
            except Exception as error:
                finished.put((label, error))

        threading.Thread(target=collect, daemon=True).start()

    def _collect_with_timeout(self, job: Any) -> list[Any]:
        """Collect a job with a timeout. Spark itself would wait forever for a full cluster."""
        finished: queue.Queue[Any] = queue.Queue()
        group = uuid.uuid4().hex
        timeout = float(self._context.getConf().get(_TIMEOUT_SETTING, _TIMEOUT))
        self._start(job, group, None, finished)
        try:
            return _checked(finished.get(timeout=timeout)[1])
        except queue.Empty:
            self._context.cancelJobGroup(group)
            raise TileAssetsError(
                f"No executor of {self._context.master} answered in {timeout:g} s. Check that it "
                "has free cores and memory, or wait longer with the Spark setting "
                f"{_TIMEOUT_SETTING}."
            ) from None


@contextmanager
def _token(folder: StoragePath) -> Iterator[str]:
    folder.make_folder()
    token = folder / f".probe-{uuid.uuid4().hex}"
    token.write_bytes(b"")
    try:
        yield str(token)
    finally:
        token.unlink()


def _problems(report: dict[str, Any]) -> Iterator[str]:
    executor = f"The Spark executor on {report['host']} ({report['python']})"
    for name, version in report["libraries"].items():
        if version != (ours := metadata.version(name)):
            has = f"has {name} {version}" if version else f"lacks {name}"
            yield f"{executor} {has}, but the driver has {ours}. Install {name}=={ours} there."
    if report["package"] != (ours := executors.package_identity()):
        yield (
            f"{executor} imports tile-assets {report['package']}, but the driver has {ours}. "
            "Install the same there, or uninstall it so that the driver's copy is used."
        )
    for path, need in report["paths"].items():
        way_out = "Mount it there, at the same path as on the driver"
        if "://" in str(path):
            way_out = "Give it the driver's credentials, in its environment"
        yield f"{executor} cannot {need} {path}. {way_out}."


def _checked(results: list[Any] | Exception) -> list[Any]:
    if isinstance(results, Exception):
        raise TileAssetsError(
            f"A Spark job failed: {_summarize(results)} The executors' logs have more. "
            "Finished work is kept, so run the command again once the cause is fixed."
        ) from results
    return results


def _summarize(error: Exception) -> str:
    """Return the lines that say what happened, without the stack traces."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line[0].isspace()]
    telling = [line.lstrip(": ") for line in lines if "Error" in line or "Exception" in line]
    return " ".join(list(dict.fromkeys(telling or lines))[:3])[:800].rstrip(".") + "."

"""What goes to Spark's executors: this package, users' features, a probe and the tasks' wrapper."""

import atexit
import hashlib
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from types import ModuleType
from typing import Any

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.utils.user_code import source_file, user_modules
from tile_assets._src.version import __version__


def _files(folder: Traversable, prefix: str = "tile_assets") -> Iterator[tuple[str, bytes]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _files(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith((".py", ".csv")):
            yield f"{prefix}/{entry.name}", entry.read_bytes()


@cache
def _contents() -> dict[str, bytes]:
    return dict(_files(resources.files("tile_assets")))


def package_identity() -> str:
    """Return the version, and a digest that tells apart two checkouts of one version."""
    return f"{__version__}+{hashlib.sha256(repr(_contents()).encode()).hexdigest()[:8]}"


@cache
def package_archive() -> Path:
    folder = tempfile.mkdtemp(prefix="tile-assets-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, f"tile_assets-{package_identity().replace('+', '-')}.zip")
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in _contents().items():
            # With no time stamp, since Spark refuses two different files of one name.
            archive.writestr(zipfile.ZipInfo(name), content)
    return path


def users_modules(functions: Sequence[Any]) -> list[ModuleType]:
    """Return the modules that define these functions, and their neighbours, unless installed."""
    tops = (sys.modules.get(function.__module__.partition(".")[0]) for function in functions)
    folders = {Path(file).parent for file in map(source_file, tops) if file}
    if any(function.__module__ == "__main__" for function in functions):
        folders.add(Path.cwd())  # A notebook has no file.
    return [
        module
        for file, module in user_modules().items()
        if module.__name__ != "__main__"
        and module.__name__ in sys.modules
        and any(map(file.is_relative_to, folders))
    ]


def make_probe(
    readable: Sequence[str], tokens: Sequence[str], libraries: Sequence[str]
) -> Callable[[int], dict[str, Any]]:
    """Make the function that inspects an executor.

    Spark sends a closure by value, so it runs even where our imports fail.
    """

    def probe(_: int) -> dict[str, Any]:
        import os
        import socket
        import sys
        from importlib import import_module, metadata

        versions: dict[str, str | None] = {}
        for name in libraries:
            try:
                versions[name] = metadata.version(name)
            except metadata.PackageNotFoundError:
                versions[name] = None
        try:
            package = import_module("tile_assets._src.engines.executors").package_identity()
        except Exception as error:
            package = f"of an unknown version ({error})"

        def can(path: str, mode: int) -> bool:
            if "://" not in path:
                return os.access(path, mode) and (
                    mode != os.F_OK or os.access(os.path.dirname(path), os.W_OK)
                )
            try:
                return bool(
                    import_module("tile_assets._src.storage.uri").resolve_uri(path).exists()
                )
            except Exception:  # It lacks the credentials, the route or obstore.
                return False

        paths = {path: "read" for path in readable if not can(path, os.R_OK | os.X_OK)}
        paths |= {os.path.dirname(token): "write to" for token in tokens if not can(token, os.F_OK)}
        where = {"host": socket.gethostname(), "python": sys.executable}
        return {**where, "libraries": versions, "package": package, "paths": paths}

    return probe


def guarded(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a function to return our errors as values, for the driver to raise."""

    def run(task: Any) -> Any:
        from pyspark import TaskContext

        try:
            return function(task)
        except TileAssetsError as error:
            return error
        except OSError as error:
            if TaskContext.get().attemptNumber() == 0:
                raise  # Spark tries again, perhaps on a healthier executor.
            return error

    return run

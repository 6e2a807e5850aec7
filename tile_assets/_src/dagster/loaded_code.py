"""Noticing that a project has been edited since this process loaded it."""

import ast
from contextlib import suppress
from pathlib import Path

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.options import Options, read_variables
from tile_assets._src.read.output import open_store
from tile_assets._src.utils.user_code import user_modules


class LoadedCode:
    """The user's source files, and the stored versions of features, when definitions were made."""

    def __init__(self, options: Options) -> None:
        self._sources = {path: _read(path) for path in user_modules()}
        self._versions: set[str] = set()
        with suppress(TileAssetsError, OSError):  # If it cannot be opened, each run says why.
            latest = open_store(read_variables(options, ["out"]).out).latest()
            self._versions = {f["version"] for each in latest.features.values() for f in each}

    def require_current(self, pipeline: Pipeline) -> None:
        """Raise if this process would build with code or values that are out of date."""
        edited = [path for path, source in self._sources.items() if _is_edited(path, source)]
        if edited:
            raise _outdated(f"{format_list(edited, 3)} has changed since Dagster loaded it")
        # A value that a module reads as it is imported changes with no edit of the code.
        versions = pipeline.versions
        for feature in versions.declared:
            for version in set(versions.stored_versions(feature.name)) - self._versions:
                if versions.is_built_with_other_code(feature, version):
                    raise _outdated(
                        f"The feature {feature.name} has been built with other code or values "
                        "than Dagster has loaded"
                    )


def _outdated(cause: str) -> TileAssetsError:
    return TileAssetsError(
        f"{cause}, so automation has stopped. Reload the code location, on the Deployment page."
    )


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes()
    return None


def _is_edited(path: Path, loaded: bytes | None) -> bool:
    """Whether a file has changed in more than comments and formatting."""
    source = _read(path)
    if source is None or loaded is None or source == loaded:
        return source != loaded
    try:
        return ast.dump(ast.parse(source)) != ast.dump(ast.parse(loaded))
    except (SyntaxError, ValueError):
        return True

"""Telling the user's own Python files from those of libraries."""

import site
import sys
import sysconfig
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType

_THIS_PACKAGE = Path(__file__).resolve().parents[2]


@cache
def is_user_file(name: str) -> bool:
    """Whether code with this file name is the user's. A notebook's cells count."""
    if name.startswith("<"):
        return not name.startswith("<frozen")
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    path = Path(name).resolve()
    is_library = any(path.is_relative_to(Path(folder).resolve()) for folder in folders)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not (is_library or is_installed or path.is_relative_to(_THIS_PACKAGE))


def source_file(module: object) -> str | None:
    """Return a module's Python file. It never makes a lazy module load itself."""
    name = getattr(module, "__dict__", {}).get("__file__")
    return name if isinstance(name, str) and name.endswith(".py") else None


def user_modules() -> dict[Path, ModuleType]:
    """Return the user's modules that are loaded, by file."""
    files = {source_file(module): module for module in list(sys.modules.values())}
    return {Path(name): module for name, module in files.items() if name and is_user_file(name)}


def describe_error(error: BaseException) -> str:
    """Return an error's type, the last place in the user's code that it passed, and its summary."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [at for at in frames if is_user_file(at.filename)] or frames
    where = "".join(f" in {at.name} ({at.filename}, line {at.lineno})" for at in own[-1:])
    summary = str(error).strip().split("\n\n")[0].rstrip(".")
    return f"{type(error).__name__}{where}: {summary}"

"""The errors that users are meant to read, and help with wording them."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class TileAssetsError(Exception):
    """A problem that the user can fix. The message names the thing, the cause and the way out."""


class DamagedError(TileAssetsError):
    """A stored file is missing or altered, as opposed to out of reach."""


def name_some(names: Iterable[object], limit: int = 10) -> str:
    """Join names for a message, and count those past the limit."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Control characters, which a file's name may hold, become visible rather than obeyed."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that an optional extra provides."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise TileAssetsError(
            f"This needs {error.name}, which is not installed. "
            f"In a checkout of tile-assets, run: pip install '.[{extra}]'"
        ) from None

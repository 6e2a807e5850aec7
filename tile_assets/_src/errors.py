"""The errors that users are meant to read, and help with wording them."""

import difflib
import errno
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType

_PERMANENT_ERRNOS = (
    *(errno.EACCES, errno.EDQUOT, errno.EEXIST, errno.EFBIG, errno.EISDIR, errno.ENOSPC),
    *(errno.ENOTDIR, errno.EPERM, errno.EROFS),
)
_FLAG_NAMES = {"collections": "collection", "splits": "split"}


@dataclass(frozen=True)
class Option:
    """An option that a message mentions. Each front end spells it in its own way."""

    name: str
    value: str | int | None = None

    def __str__(self) -> str:
        """Spell it as a Python keyword argument."""
        return f"{self.name}=" if self.value is None else f"{self.name}={self.value!r}"

    def as_flag(self) -> str:
        """Spell it as a flag of the command."""
        flag = "--" + _FLAG_NAMES.get(self.name, self.name).replace("_", "-")
        return flag if isinstance(self.value, bool | None) else f"{flag} {self.value}"


class TileAssetsError(Exception):
    """A problem that the user can fix. The message names the thing, the cause and the way out."""

    def __str__(self) -> str:
        return "".join(map(str, self.args))


def render_message(error: TileAssetsError, spell: Callable[[Option], str]) -> str:
    """Return an error's message. Its arguments are pieces of text, and the options among them."""
    return "".join(spell(part) if isinstance(part, Option) else str(part) for part in error.args)


class DamagedError(TileAssetsError):
    """A stored file is missing or altered, as opposed to out of reach."""


def format_list(names: Iterable[object], limit: int = 10) -> str:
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
            f"This needs {error.name}, which is not installed. Run `pip install {error.name}`, "
            f"or in a checkout of tile-assets `pip install '.[{extra}]'`."
        ) from None


def is_transient(error: OSError) -> bool:
    """Whether the same work may succeed when it is tried again."""
    return error.errno not in _PERMANENT_ERRNOS

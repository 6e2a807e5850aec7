"""Checks of what users pass to public functions."""

import numbers
from collections.abc import Iterable
from typing import Any

from tile_assets._src.errors import TileAssetsError, suggest


def check_int(name: str, value: object, least: int | None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least is None or number >= least:
            return number
    bound = "" if least is None else f" of at least {least}"
    raise TileAssetsError(f"{name} is {value!r}. Pass a whole number{bound}.")


def check_choice(what: str, value: object, known: Iterable[str]) -> str:
    names = list(known)
    if isinstance(value, str) and value in names:
        return value
    raise TileAssetsError(
        f"There is no {what} {value!r}.{suggest(str(value), names)} Use {', '.join(names)}."
    )


def as_tuple(value: object) -> tuple[Any, ...]:
    """Return a list as a tuple, and a single value as a tuple of one."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(value)
    return () if value is None else (value,)


def optional_count(name: str, value: object) -> int | None:
    """Return None, or a whole number of at least 1."""
    return None if value is None else check_int(name, value, 1)

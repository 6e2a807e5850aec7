"""Byte counts as people write and read them."""

import re

from tile_assets._src.errors import TileAssetsError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Return the bytes in `500MB`, `1.5 GiB`, `2g` or a plain number."""
    match = _SIZE.fullmatch(str(size))
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if count := int(float(number) * (1024 if binary else 1000) ** power):
            return count
    raise TileAssetsError(f"{size!r} is not a size. Write a positive one, such as 500MB or 2GiB.")


def format_size(count: float) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 1000**power:
            return f"{count / 1000**power:.1f} {unit}"
    return f"{count:.0f} B"


def format_sizes(first: float, second: float) -> tuple[str, str]:
    """Format two sizes for a comparison, in full if they would otherwise look the same."""
    if format_size(first) == format_size(second):
        return f"{first:,.0f} bytes", f"{second:,.0f} bytes"
    return format_size(first), format_size(second)

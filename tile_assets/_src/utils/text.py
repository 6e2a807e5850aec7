"""Bytes as text, however an editor, a shell or a spreadsheet saved them."""

import math

from charset_normalizer import from_bytes

# Lower is likelier. The library's own ranking is made for prose, and misreads tables of numbers.
_ENCODINGS = {"utf_8": 0, "utf_16": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}


def decode_text(content: bytes) -> str:
    """Return the text, or an empty one if no encoding fits."""
    matches = from_bytes(content, cp_isolation=list(_ENCODINGS), threshold=math.inf)
    # UTF-16 without a byte order mark is also valid UTF-8, with NUL in every second place.
    ranked = sorted(matches, key=lambda each: ("\0" in str(each)[:8], _ENCODINGS[each.encoding]))
    return str(ranked[0]) if ranked else ""

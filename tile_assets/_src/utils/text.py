"""Bytes as text, however an editor, a shell or a spreadsheet saved them."""

from charset_normalizer import from_bytes

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


def decode_text(content: bytes) -> str:
    """Return the text, or an empty one if the bytes are not text."""
    # Tables of numbers look like noise to the library, so its limit on noise is raised.
    return str(from_bytes(content, cp_isolation=_ENCODINGS, threshold=0.9).best() or "")

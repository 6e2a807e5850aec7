"""Bytes as text, however an editor, a shell or a spreadsheet saved them."""

from bs4 import UnicodeDammit
from requests.utils import guess_json_utf


def decode_text(content: bytes) -> str:
    utf = guess_json_utf(content) or "utf-8"  # type: ignore[no-untyped-call]
    text = content and UnicodeDammit(content, user_encodings=[utf, "cp1252", "latin-1"])
    return (text and text.unicode_markup) or ""

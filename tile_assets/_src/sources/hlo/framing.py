"""Finding the modules in a text: alone, among a dump's other sections, or in a log.

Every pattern here takes time in proportion to the text.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tile_assets._src.sources.hlo.hlo_text import STRING

_COMMENT = r"//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
_GAP = rf"(?:\s|{_COMMENT})*+"
_FIRST_INSTRUCTION = rf"\{{{_GAP}(?:ROOT\s++)?%?[\w.-]++\s*+=\s*+[a-z(]"
_COMPUTATION = re.compile(
    rf"{_GAP}(?:ENTRY\s|%?[\w.-]++\s*+(?:\((?>[^\n]*?->)(?>[^\n]*?\s(?=\{{)))?{_FIRST_INSTRUCTION})"
)
_NEXT_COMPUTATION = re.compile(
    rf"{_GAP}(?:ENTRY\s|%[\w.-]|[\w.-]++\s*+(?:\([^\n]*?->|{_FIRST_INSTRUCTION}|\{{\s*+\Z))"
)
"""After one computation, less is needed to recognize the next, which may be cut short."""
_BODY = re.compile(rf"{_GAP}FileNames\n|{_COMPUTATION.pattern}")
_HEADER = re.compile(r"(^[ \t]*+)?\bHloModule[ \t]", re.M)
_HEADER_LINE = re.compile(r"^[ \t]*+HloModule\s", re.M)
_WITH_ATTRIBUTES = re.compile(r"[\w.%-]++, \w++=")
_LOOKAHEAD = 20_000
_TOKEN = re.compile(rf"{STRING}|{_COMMENT}|[{{}}]")
_ATTRIBUTES = re.compile(r"(?:,[^\n]*+)?")
_LOG_PREFIX = re.compile(r"^[^\n={}%]{0,200}?\s([\w./+-]{1,200}+:\d++)\] ?", re.M)
"""It ends in the file and the line that wrote the log, in glog's format and in TensorFlow's."""


class ModuleText(NamedTuple):
    text: str
    first_line: int


def module_texts(text: str) -> Iterator[ModuleText]:
    """Yield each module. One that is cut short runs to the next module, or to the end."""
    text, line, counted = _without_log_prefixes(text), 1, 0
    for start, end in _spans(text):
        line, counted = line + text.count("\n", counted, start), start
        yield ModuleText(text[start:end], line)


def _without_log_prefixes(text: str) -> str:
    """Strip the prefixes of the log lines that hold a module, and empty other log lines in it."""
    if not _LOG_PREFIX.search(text):
        return text
    lines, writer = text.split("\n"), None
    for at, line in enumerate(lines):
        if prefix := _LOG_PREFIX.match(line):
            message = line[prefix.end() :]
            writer = prefix[1] if _HEADER.search(message) else writer
            lines[at] = message if prefix[1] == writer else ""
    return "\n".join(lines)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    end = limit = 0
    if _COMPUTATION.match(text):  # It has no header.
        limit = _next_header_line(text, 0)
        yield 0, (end := _end_of_module(text, 0, limit))
    while header := _HEADER.search(text, end):
        limit = limit if limit > header.end() else _next_header_line(text, header.end())
        line_end = text.find("\n", header.end(), limit)
        end = limit if line_end < 0 else line_end
        # In the middle of a line, the word may be only part of a message.
        has_attributes = _WITH_ATTRIBUTES.match(text, header.end(), end)
        is_followed = _BODY.match(text, end, min(limit, end + _LOOKAHEAD))
        if header[1] is not None or has_attributes or is_followed:
            yield header.start(), (end := _end_of_module(text, header.end(), limit))


def _next_header_line(text: str, start: int) -> int:
    found = _HEADER_LINE.search(text, start)
    return found.start() if found else len(text)


def _end_of_module(text: str, start: int, limit: int) -> int:
    """Return the end of the first computation that no other follows."""
    depth = opened = 0
    for token in _TOKEN.finditer(text, start, limit):
        if token[0] == "{":
            depth, opened = depth + 1, opened if depth else token.start()
        elif token[0] == "}" and (depth := depth - 1) == 0:
            # Other braces at this level hold a layout, an attribute or a stack frame.
            if text[opened - 1] in "=]" or text.find("(", opened, token.end()) < 0:
                continue
            attributes = _ATTRIBUTES.match(text, token.end(), limit)
            assert attributes
            if not _NEXT_COMPUTATION.match(text, attributes.end(), limit):
                return attributes.end()
    return limit

"""Finding the modules in a text: alone, among a dump's other sections, or in a log.

Every pattern here takes time in proportion to the text.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tile_assets._src.sources.hlo.hlo_text import STRING

_COMMENT = r"//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
_GAP = re.compile(rf"(?:\s|{_COMMENT})*+")
_NAME = r"%?[\w.-]++"
_SIGNATURE = rf"\(\s*+(?:\)\s*+->|{_NAME}\s*+:\s*+[a-z(])"
_FIRST_INSTRUCTION = rf"\{{(?:\s|//[^\n]*+|/\*[^*\n]*+\*/)*+(?:ROOT\s++)?{_NAME}\s*+=\s*+[a-z(]"
_COMPUTATION = re.compile(rf"ENTRY\s|{_NAME}\s*+(?:{_SIGNATURE}|{_FIRST_INSTRUCTION})")
"""The start of a computation."""
_HEADERS = (
    # At the start of a line, unless more words follow the name.
    rf"^[ \t]*+HloModule(?!\S)(?![ \t]++{_NAME}[ \t]++(?!{_COMPUTATION.pattern})\w)",
    # Within a line, with attributes. In a JSON string, the line breaks are escaped.
    rf"\bHloModule {_NAME}, \w++=(?![^\n\\]{{0,5000}}+\\n)",
    # Within a line, with a body after it.
    rf"\bHloModule {_NAME}[ \t]*+(?=\n\s*+(?:FileNames\n|{_COMPUTATION.pattern}))",
)
_HEADER = "|".join(_HEADERS)
_BETWEEN_MODULES = re.compile(rf"^[ \t]*+(?:{_COMMENT})|(?P<header>{_HEADER})", re.M)
_IN_A_MODULE = re.compile(
    rf"{STRING}|{_COMMENT}|[{{}}]|(?<![\w.%-])ENTRY\s|(?P<header>{_HEADER})", re.M
)
_ATTRIBUTES = re.compile(r"(?:\s*+,\s*+\w++=[^\n]*+)?")
_LOG_PREFIX = re.compile(
    r"^(?>[^\n={}%]{0,100}?\d:\d\d:\d)[^\n={}%]{0,60}?\s([\w./+-]{1,200}+:\d++)\] ?", re.M
)
"""The time, and then the file and line that wrote the log, as in glog and in TensorFlow."""
_LOGGED_HEADER = re.compile(rf"{_HEADER}|\bHloModule {_NAME}\s*+$")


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
    lines, writers = text.split("\n"), set()
    for at, line in enumerate(lines):
        if prefix := _LOG_PREFIX.match(line):
            message = line[prefix.end() :]
            if _LOGGED_HEADER.search(message):
                writers.add(prefix[1])
            lines[at] = message if prefix[1] in writers else ""
    return "\n".join(lines)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    at = 0
    if _COMPUTATION.match(text, _after(_GAP, text, 0)):  # It has no header.
        end, at = _end_of_module(text, 0)
        yield 0, end
    while found := _BETWEEN_MODULES.search(text, at):
        at = found.end()
        if found["header"]:
            end, at = _end_of_module(text, at)
            yield found.start(), end


def _end_of_module(text: str, start: int) -> tuple[int, int]:
    """Return where a module ends, and where to look for the next one.

    It ends with its ENTRY computation, or with those that directly follow that. Up to there, all
    text belongs to it, so that the parser sees any damage. Without ENTRY, it runs to the next one.
    """
    depth, opened, has_entry = 0, 0, False
    for token in _IN_A_MODULE.finditer(text, start):
        if token["header"]:
            return token.start(), token.start()
        if token[0] == "{":
            depth, opened = depth + 1, opened if depth else token.start()
        elif token[0].startswith("ENTRY"):
            has_entry = True
        elif token[0] == "}" and (depth := depth - 1) == 0 and has_entry:
            # Other braces at this level hold a layout or an attribute.
            if text[opened - 1] in "=]" or text.find("(", opened, token.end()) < 0:
                continue
            end = _after(_ATTRIBUTES, text, token.end())
            if not _COMPUTATION.match(text, following := _after(_GAP, text, end)):
                # A header must keep the start of its line.
                return end, max(end, text.rfind("\n", end, following))
    return len(text), len(text)


def _after(optional: re.Pattern[str], text: str, at: int) -> int:
    found = optional.match(text, at)
    return found.end() if found else at

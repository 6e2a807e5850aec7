"""HLO text to a module, by XLA's own parser, in a process of its own since it can abort."""

import atexit
import re
from concurrent.futures import BrokenExecutor
from functools import cache
from importlib.util import find_spec
from typing import Any

from tile_assets._errors import import_extra

STAND_IN = "tile_assets/"
"""Starts the target of a custom call that stands in for an opcode which this parser lacks."""

_MOST_REPAIRS = 50
_PLACE = re.compile(r"was parsing (\d+):\d+: error: (.*)")
_OPCODE = r'^[^"]*?=[^"]*?\s(?:{})\('
_VALUE = r'(?:"(?:[^"\\]|\\.)*"|\{(?:[^{}]|\{[^{}]*\})*\}|[^\s,}]+)'


def parse(text: str) -> bytes:
    """A serialized module. The error's message is the cause alone."""
    if not find_spec("jaxlib"):
        import_extra("jaxlib", "hlo")
    try:
        module, fault = _worker().submit(_parse, text).result()
    except BrokenExecutor:
        _worker.cache_clear()
        raise ValueError("XLA's parser crashed on it") from None
    if fault:
        raise ValueError(fault)
    return bytes(module)


@cache
def _worker() -> Any:
    from loky import ProcessPoolExecutor  # Which neither forks nor imports the main module again.

    worker = ProcessPoolExecutor(1, timeout=10)
    atexit.register(worker.shutdown)
    return worker


def _parse(text: str) -> tuple[bytes, str]:
    parser, lines = import_extra("jaxlib.xla_client", "hlo").hlo, text.split("\n")
    for _ in range(_MOST_REPAIRS):
        try:
            module = parser.hlo_module_from_text("\n".join(lines))
            return module.as_serialized_hlo_module_proto(), ""
        except RuntimeError as error:
            if not (found := _PLACE.search(str(error))):
                return b"", str(error)[:300]
        fault = f"at line {found[1]}, {found[2].partition('. Allowed')[0][:200]}"
        line = lines[min(int(found[1]), len(lines)) - 1]
        if lines == (lines := _modernised(lines, line, found[2])):
            break
    return b"", fault


def _modernised(lines: list[str], line: str, complaint: str) -> list[str]:
    """Without what other versions of XLA write and this one refuses. No feature is among it."""
    if unknown := re.search(r"Unknown opcode: ([\w-]+)", complaint):
        return [_stood_in(each, unknown[1], r"\(", "(") for each in lines]
    if "literal" in complaint and re.match(_OPCODE.format("constant"), line):
        return [_stood_in(each, "constant", r"\(.*?\)(?=, [\w-]+=|\s*$)", "()") for each in lines]
    if unexpected := re.search(r'unexpected attribute "([\w-]+)"', complaint):
        # Only beside the same opcode, since another may need an attribute of that name.
        alike = re.search(rf'"{STAND_IN}[\w-]+"', line) or re.search(
            r" [a-z][\w-]*\(|HloModule", line
        )
        mark = "metadata={" if "op_name" in complaint else alike[0] if alike else line
        attribute = re.compile(rf"(?:,\s*|(?<=[{{\s])){unexpected[1]}={_VALUE}")
        return [attribute.sub("", each) if mark in each else each for each in lines]
    return lines


def _stood_in(line: str, opcode: str, operands: str, new_operands: str) -> str:
    if not re.match(_OPCODE.format(opcode), line):
        return line
    line = re.sub(rf"(?<=\s){opcode}{operands}", f"custom-call{new_operands}", line, count=1)
    return f'{line.replace(", calls=", ", to_apply=")}, custom_call_target="{STAND_IN}{opcode}"'

"""HLO text to a module, by XLA's own parser, in a process of its own since it can abort."""

import atexit
import re
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from functools import cache
from importlib.util import find_spec
from typing import Any

from tile_assets._src.errors import import_extra

STAND_IN = "tile_assets/"
"""Starts the target of a custom call that stands in for an opcode which this parser lacks."""

_MOST_REPAIRS = 50
_PLACE = re.compile(r"was parsing (\d+):(\d+): error: (.*)")
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_MARK = re.compile(rf"{_STRING}|[][(){{}},\s]")
_NEEDED = re.compile(
    r"dimensions|window|dim_labels|slice|padding|dynamic_slice_sizes|\w+_group_count|is_stable"
    r"|body|condition|select|scatter|to_apply|calls|\w+_computations?"
)
"""The attributes that are features, or that name a callee."""


def parse(text: str) -> tuple[bytes, list[str]]:
    """Return a serialized module, and the attributes left out. An error states only the cause."""
    if not find_spec("jaxlib"):
        import_extra("jaxlib", "hlo")
    try:
        module, left_out, fault = _worker().submit(_parse, text).result()
    except BrokenExecutor:
        _worker.cache_clear()
        raise ValueError("XLA's parser crashed on it") from None
    if fault:
        raise ValueError(fault)
    return bytes(module), left_out


@cache
def _worker() -> Any:
    from loky import ProcessPoolExecutor  # It neither forks nor imports the main module.

    worker = ProcessPoolExecutor(1, timeout=10)
    atexit.register(worker.shutdown)
    return worker


def _parse(text: str) -> tuple[bytes, list[str], str]:
    parser, left_out = import_extra("jaxlib.xla_client", "hlo").hlo, list[str]()
    # The parser would fill each elided constant, which may be gigabytes.
    text = _stood_in(text, r"constant(?=\(\{\.\.\.\}\))")
    for _ in range(_MOST_REPAIRS):
        try:
            return parser.hlo_module_from_text(text).as_serialized_hlo_module_proto(), left_out, ""
        except RuntimeError as error:
            if not (found := _PLACE.search(str(error))):
                return b"", [], str(error)[:300]
        fault = f"at line {found[1]}, {found[3].partition('. Allowed')[0][:200]}"
        if (kind := re.search(r"Unknown opcode: (\w+)", fault)) and f"{kind[1]}[" in text:
            return b"", [], f"at line {found[1]}, this jaxlib has no element type {kind[1]}"
        at = sum(len(line) + 1 for line in text.split("\n")[: int(found[1]) - 1]) + int(found[2])
        if text == (text := _modernised(text, at, found[3], left_out)):
            break
    return b"", [], fault


def _modernised(text: str, at: int, complaint: str, left_out: list[str]) -> str:
    """Remove what other XLA versions write and this one rejects, if no feature depends on it."""
    if unknown := re.search(r"Unknown (?:async wrapped )?opcode: ([\w-]+)", complaint):
        return _stood_in(text, f"{unknown[1]}(?:-start|-update|-done)?")
    owner = _owner(text, at)
    if "literal" in complaint and owner == "constant":
        return _stood_in(text, "constant")
    if not (unexpected := re.search(r'unexpected attribute "([\w-]+)"', complaint)):
        return text
    name, is_stand_in = unexpected[1], owner.startswith(STAND_IN)
    if "op_name" in complaint:  # Then it is in the metadata, which has no commas.
        return _replaced(text, rf"(?:(?<=\{{)|(?<![,\s])\s+){name}=", lambda *_: "")
    is_call = is_stand_in and name == "calls"
    if _NEEDED.fullmatch(name) and not is_call:
        return text
    left_out += [name] * (owner != "HloModule" and not is_stand_in)

    def attribute(found: re.Match[str], value: str) -> str:
        if _owner(text, found.start()) != owner:  # Another opcode may need one of that name.
            return found[0] + value
        return f", to_apply={value}" * is_call

    return _replaced(text, rf",\s*{name}=", attribute)


def _owner(text: str, at: int) -> str:
    """Return the opcode of the instruction at this position in the text."""
    before = text[max(text.rfind(" = ", 0, at), 0) : at + 1]
    found = re.search(rf"{STAND_IN}[\w-]+", before) or re.search(
        r"(?<=\s)[a-z][\w-]*(?=\()|HloModule", before
    )
    return found[0] if found else ""


def _stood_in(text: str, opcode: str) -> str:
    def call(found: re.Match[str], operands: str) -> str:
        operands = "()" if found[0] == "constant" else operands
        return f'custom-call{operands}, custom_call_target="{STAND_IN}{found[0]}"'

    return _replaced(text, rf"(?<=\s){opcode}(?=\()", call)


def _replaced(text: str, start: str, new: Callable[[re.Match[str], str], str]) -> str:
    """Replace each `start` outside a string, with the value after it.

    Line numbers stay the same.
    """
    pieces, done = [], 0
    for found in re.finditer(f"{_STRING}|({start})", text):
        if found[1] and found.start() >= done:
            end = _end_of_value(text, found.end())
            piece = new(found, text[found.end() : end])
            lost = text.count("\n", found.start(), end) - piece.count("\n")
            pieces += [text[done : found.start()], piece, "\n" * lost]
            done = end
    return "".join([*pieces, text[done:]])


def _end_of_value(text: str, start: int) -> int:
    depth = 0
    for found in _MARK.finditer(text, start):
        if depth == 0 and found[0][0] not in '"([{':
            return found.start()
        depth += (found[0][0] in "([{") - (found[0][0] in ")]}")
    return len(text)

"""HLO text to a module, by XLA's own parser, in a process of its own since it can abort."""

import atexit
import os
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
_SECONDS, _SECONDS_A_BYTE = 60, 2e-6
"""The parser's time limit for one module."""
_PLACE = re.compile(r"was parsing (\d+):(\d+): error: (.*)")
STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_MARK = re.compile(rf"{STRING}|[][(){{}},\s]")
_NEEDED = re.compile(
    r"dimensions|window|dim_labels|slice|padding|dynamic_slice_sizes|\w+_group_count"
    r"|body|condition|select|scatter|to_apply|calls|\w+_computations?"
)
"""The attributes that are features, or that name a callee. So is `is_stable` of a sort."""
_DETAILED_LAYOUT = re.compile(r"(\]\{[\d,]*+):([^{}\n]*+)\}")
LAYOUT_DETAILS = "of a layout"
"""Takes the place of an attribute's name, for a layout's tiling and other details."""
LeftOut = list[tuple[str, str]]
"""The name and the value of each attribute that was removed."""


def parse(text: str, first_line: int = 1) -> tuple[bytes, LeftOut]:
    """Return a serialized module, and the attributes left out. An error states only the cause."""
    if not find_spec("jaxlib"):
        import_extra("jaxlib", "hlo")
    limit = _SECONDS + _SECONDS_A_BYTE * len(text)
    try:
        module, left_out, fault = _worker().submit(_parse, text, first_line).result(limit)
    except BrokenExecutor:
        _worker.cache_clear()
        raise ValueError("XLA's parser crashed on it") from None
    except TimeoutError:
        _worker().shutdown(kill_workers=True)
        _worker.cache_clear()
        raise ValueError(f"XLA's parser was stopped after {limit:.0f} s") from None
    if fault:
        raise ValueError(fault)
    return bytes(module), left_out


@cache
def _worker() -> Any:
    from loky import ProcessPoolExecutor  # It neither forks nor imports the main module.

    worker = ProcessPoolExecutor(1, timeout=10, initializer=_discard_logs)
    atexit.register(worker.shutdown)
    return worker


def _discard_logs() -> None:
    """XLA writes its warnings straight to standard error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _parse(text: str, first_line: int) -> tuple[bytes, LeftOut, str]:
    client, left_out = import_extra("jaxlib.xla_client", "hlo"), LeftOut()
    parser = client.hlo if hasattr(client, "hlo") else client._xla  # Its place in older jaxlib.
    # The parser would fill each elided constant, which may be gigabytes.
    text = _stood_in(text, r"constant(?=\(\{\.\.\.\}\))")
    for _ in range(_MOST_REPAIRS):
        try:
            return parser.hlo_module_from_text(text).as_serialized_hlo_module_proto(), left_out, ""
        except RuntimeError as error:
            if not (complaints := _PLACE.findall(str(error))):
                return b"", [], str(error)[:300]
        line, column, complaint = complaints[0]
        place = f"at line {first_line + int(line) - 1}"
        fault = f"{place}, {complaint.partition('. Allowed')[0][:200]}"
        if (kind := re.search(r"Unknown opcode: (\w+)", fault)) and f"{kind[1]}[" in text:
            return b"", [], f"{place}, this jaxlib has no element type {kind[1]}"
        at = sum(len(each) + 1 for each in text.split("\n")[: int(line) - 1]) + int(column)
        if text == (text := _repaired(text, at, complaint, complaints[-1][2], left_out)):
            break
    return b"", [], fault


def _repaired(text: str, at: int, complaint: str, outermost: str, left_out: LeftOut) -> str:
    """Remove what other XLA versions write and this one rejects, if no feature depends on it.

    `complaint` is the parser's first message, and `outermost` its last, which names the context.
    """
    if unknown := re.search(r"Unknown (?:async wrapped )?opcode: ([\w-]+)", complaint):
        return _stood_in(text, f"{unknown[1]}(?:-start|-update|-done)?")
    owner = _owner(text, at)
    if "literal" in complaint and owner == "constant":
        return _stood_in(text, "constant")
    if "expects layout to end" in complaint:
        left_out += [(LAYOUT_DETAILS, each) for _, each in _DETAILED_LAYOUT.findall(text)]
        return _DETAILED_LAYOUT.sub(r"\1}", text)
    if unexpected := re.search(r'unexpected attribute "([\w-]+)"', complaint):
        if "op_name" in complaint:  # Then it is in the metadata, which has no commas.
            return _replaced(text, rf"(?:(?<=\{{)|(?<![,\s])\s++){unexpected[1]}=", lambda *_: "")
        if outermost == complaint:
            return _without_attribute(text, unexpected[1], owner, left_out)
    if rejected := re.search(r"error parsing attribute ([\w-]+)", outermost):
        return _without_attribute(text, rejected[1], owner, left_out)
    lacking = re.search(r"attribute ([\w-]+) is expected but not seen", complaint)
    # The opcode needs the attribute whose value was rejected.
    if lacking and lacking[1] in dict(left_out):
        return _stood_in(text, re.escape(owner))
    # Some values are checked after the instruction has been read. Then the complaint names the
    # value, but not its attribute.
    value = re.escape(complaint.rpartition(" ")[2])
    if "Invalid" in complaint and (named := re.search(rf",\s*+([\w-]++)={value}\b", text)):
        return _without_attribute(text, named[1], _owner(text, named.start()), left_out)
    return text


def _without_attribute(text: str, name: str, owner: str, left_out: LeftOut) -> str:
    """Remove an attribute from every instruction of the opcode `owner`, unless it is needed."""
    is_call = owner.startswith(STAND_IN) and name == "calls"
    if (_NEEDED.fullmatch(name) and not is_call) or (name, owner) == ("is_stable", "sort"):
        return text

    def attribute(found: re.Match[str], value: str) -> str:
        if _owner(text, found.start()) != owner:  # Another opcode may need one of that name.
            return found[0] + value
        if owner != "HloModule" and not owner.startswith(STAND_IN):
            left_out.append((name, value))
        return f", to_apply={value}" * is_call

    return _replaced(text, rf",\s*+{name}=", attribute)


def _owner(text: str, at: int) -> str:
    """Return the opcode of the instruction at this position in the text."""
    before = text[max(text.rfind(" = ", 0, at), 0) : at + 1]
    found = re.search(rf"{STAND_IN}[\w-]+", before) or re.search(
        r"(?<=\s)[a-z][\w-]*+(?=\()|HloModule", before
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
    for found in re.finditer(f"{STRING}|({start})", text):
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

"""What a function's compiled code does and names, whatever the layout of its source.

Compiled code is used because a notebook has no source file, and because a file may have been
edited since it was imported.
"""

import dis
import re
from bisect import bisect_left
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from tile_assets._src.utils.arguments import as_tuple

_LAYOUT_ONLY = ("NOP", "EXTENDED_ARG")


class Import(NamedTuple):
    module: str
    names: tuple[str, ...]
    level: int


def operations(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield each operation with its argument. Line numbers and the docstring play no part."""
    instructions = _instructions(code)
    offsets = [each.offset for each in instructions]
    yield "parameters", (code.co_varnames, code.co_argcount, code.co_kwonlyargcount)
    for each in instructions:
        if each.opcode in dis.hasconst:
            yield each.opname, code.co_consts[each.arg or 0]
        elif each.opcode in dis.hasjrel:
            yield each.opname, bisect_left(offsets, each.argval)
        elif each.opcode in dis.haslocal and (steps := re.findall("LOAD|STORE", each.opname)):
            # From Python 3.13, two of these become one instruction if they are on one line.
            yield from zip(steps, as_tuple(each.argval), strict=True)
        else:
            yield each.opname, each.argval if each.opcode in dis.hasname else each.arg


def global_names(code: CodeType) -> list[str]:
    """Return the global variables that the code reads."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    found = (
        op.argval for each in _nested(code) for op in _instructions(each) if op.opname in loads
    )
    return list(dict.fromkeys(found))


def attribute_names(code: CodeType) -> list[str]:
    """Return the names that the code may look up in a module, with a dot or with `getattr`."""
    found = (name for each in _nested(code) for name in (*each.co_names, *each.co_consts))
    return list(dict.fromkeys(name for name in found if isinstance(name, str)))


def imports(code: CodeType) -> Iterator[Import]:
    for each in _nested(code):
        instructions = _instructions(each)
        for index, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                level, names = instructions[index - 2].argval, instructions[index - 1].argval
                yield Import(instruction.argval, names or (), level)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _LAYOUT_ONLY]


def _nested(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)

"""Your own XLA programs, with the dataset's features. HLO text needs the `hlo` extra."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Iterator
from typing import Any

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.sources.hlo.formats import programs_of
from tile_assets._src.sources.hlo.module import Module
from tile_assets._src.sources.hlo.protos import programs_in
from tile_assets._src.storage.uri import Location, resolve_local

__all__ = ["Module", "from_jax", "read"]


def read(path: Location) -> Iterator[Module]:
    """Yield the name and the arrays of each module in a file, whose kind is told by its content.

    It may be HLO text, also within a log or a dump's other sections. Or it may be a serialized
    `HloModuleProto`, `HloProto`, `HloSnapshot`, `HloUnoptimizedSnapshot`, `TuningData` or
    `ModuleTuningData`. The last two bring their configs and runtimes.
    """
    programs, warned = programs_of(resolve_local(path)), set[str]()
    return (Module._of(program, path, warned) for program in programs)


def from_jax(program: Any) -> Module:
    """The name and the arrays of what `jax.jit(f).lower(...)` returns, or of its compiled form."""
    if hasattr(program, "runtime_executable"):
        module = program.runtime_executable().hlo_modules()[0]
    elif hasattr(program, "compiler_ir"):
        module = program.compiler_ir("hlo")
    else:
        raise TileAssetsError(
            f"from_jax got a {type(program).__name__}. Pass jax.jit(f).lower(*arguments), or that "
            "with .compile()."
        )
    (found,) = programs_in(module.as_serialized_hlo_module_proto())
    return Module._of(found, "JAX's program", set())

"""`Module`: one program's arrays, and what a user can do with them."""

from __future__ import annotations  # So that `help` shows them as they are written.

import copy
import reprlib
import warnings
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError, format_list, plural, suggest
from tile_assets._src.schema.collections import SPLITS, Collection
from tile_assets._src.schema.names import CONFIGURABLE, NODE_FEATURES, PROGRAM_ARRAY
from tile_assets._src.sources.hlo import npz_writer
from tile_assets._src.sources.hlo.candidates import (
    BOUNDS,
    Tensors,
    Tile,
    layout_arrays,
    measured_arrays,
    tile_arrays,
)
from tile_assets._src.sources.hlo.hlo_text import LAYOUT_DETAILS
from tile_assets._src.sources.hlo.instructions import Nodes, nodes_of, program_id
from tile_assets._src.sources.hlo.protos import Program
from tile_assets._src.storage.uri import Location, StoragePath, resolve_uri
from tile_assets._src.utils.arguments import check_choice
from tile_assets._src.utils.numbers import Arrays, Ints

_NUMBER = NODE_FEATURES.index("parameter_number")
Runtimes = Sequence[float] | Sequence[Sequence[float]]


class _ProgramArrays(dict[str, Any]):
    """They carry what tells their program from another with equal arrays, into any `Module`."""

    program_id: str | None = None
    name_with_fingerprint: str | None = None


class _Pair(NamedTuple):
    name: str
    arrays: Arrays


class Module(_Pair):
    """An XLA program, as the pair of its `name` and the `arrays` of an npz file.

    One with no configs has the empty arrays of both tile and layout files.
    """

    @cached_property
    def _nodes(self) -> Nodes:
        raise TileAssetsError(f"{self.name} has only arrays. Get it from hlo.read or from_jax.")

    @classmethod
    def _of(cls, program: Program | TileAssetsError, where: object, warned: set[str]) -> Self:
        if isinstance(program, TileAssetsError):
            raise program
        name = program.module.name + f"_{program.fingerprint:x}" * bool(program.fingerprint)
        try:
            nodes = nodes_of(program.module)
            configs = measured_arrays(program, len(nodes.names))
        except (KeyError, TileAssetsError) as error:
            cause = "it refers to a node that it lacks" if isinstance(error, KeyError) else error
            raise TileAssetsError(
                f"{name} in {where} is unusable: {cause}. Write or measure it again. "
                "`tile-assets import` takes a file's other modules without it."
            ) from None
        for each in (each for each in _doubts(name, program, nodes) if each not in warned):
            warned.add(each)
            warnings.warn(each, stacklevel=3)
        ids = [node for node, opcode in enumerate(nodes.opcodes) if opcode in CONFIGURABLE]
        if not configs:
            none = np.zeros(0, np.int64)
            configs = tile_arrays([], none) | layout_arrays(ids, [], none)
        ids = list(map(int, configs.get("node_config_ids", ids)))
        module = cls._with(
            name, nodes._replace(configurable=ids, program_id=program_id(program)), configs
        )
        if program.fingerprint:
            cast(_ProgramArrays, module.arrays).name_with_fingerprint = name
        return module

    @classmethod
    def _with(cls, name: str, nodes: Nodes, configs: Arrays) -> Self:
        arrays = _ProgramArrays(nodes.arrays | configs)
        arrays.program_id = nodes.program_id
        if "node_config_feat" not in arrays:
            del arrays["node_splits"]
        module = cls(name, arrays)
        module._nodes = nodes
        return module

    def __repr__(self) -> str:
        nodes, configs = (len(self.arrays[key]) for key in ("node_opcode", "config_runtime"))
        return f"<Module {self.name}: {plural(nodes, 'node')}, {plural(configs, 'config')}>"

    @property
    def node_names(self) -> list[str]:
        """The instructions' names, by node id."""
        return list(self._nodes.names)

    @property
    def parameters(self) -> list[int]:
        """The node ids of the program's parameters, in their order.

        JAX leaves out an argument that is not used, unless `jit` has `keep_unused=True`.
        """
        first, numbers = max(self._nodes.computations), self.arrays["node_feat"][:, _NUMBER]
        opcodes = enumerate(self._nodes.opcodes[first:], first)
        return sorted((node for node, op in opcodes if op == "parameter"), key=numbers.__getitem__)

    def with_tiles(self, tiles: Sequence[Tile], runtimes: Runtimes | None = None) -> Self:
        """Return a copy whose configs are these tile sizes.

        Args:
            tiles: Each has any of `output_bounds`, `input_bounds` and `kernel_bounds`, as lists.
            runtimes: For each, its nanoseconds, or a list of several measurements, which become
                as many identical configs in a row. Put the compiler's default first: labels are
                relative to its median.
        """
        checked = [
            {
                check_choice("bound", name, BOUNDS): _integers(name, sizes, 0)
                for name, sizes in tile.items()
            }
            for tile in _mappings("tiles", tiles, '{"output_bounds": [8, 128]}')
        ]
        positions, times = _measurements(runtimes, len(checked))
        first = np.argsort(times[positions == 0], kind="stable").tolist() or [0]
        arrays = tile_arrays([checked[at] for at in positions], times, first[len(first) // 2])
        return self._with_configs(arrays)

    def with_layouts(
        self, layouts: Sequence[Mapping[int | str, Tensors]], runtimes: Runtimes | None = None
    ) -> Self:
        """Return a copy whose configs are these layouts.

        Args:
            layouts: Each maps nodes, by id or name, to up to three lists: the dimensions of the
                output, the input and the kernel, from minor to major. An empty list, or a node
                that is left out, leaves the choice to the compiler.
            runtimes: As for `with_tiles`.
        """
        checked = [
            dict(self._laid_out(node, tensors) for node, tensors in layout.items())
            for layout in _mappings("layouts", layouts, '{"dot.1": [[1, 0], [0, 1], []]}')
        ]
        ids = sorted({*self._nodes.configurable, *(node for layout in checked for node in layout)})
        rows = [[layout.get(node, ()) for node in ids] for layout in checked]
        positions, times = _measurements(runtimes, len(rows))
        return self._with_configs(layout_arrays(ids, [rows[at] for at in positions], times))

    def _laid_out(self, node: object, given: Any) -> tuple[int, Tensors]:
        """Return a node's id, and its layouts if they fit its tensors."""
        found, layouts = self._node(node), _tensors(node, given)
        ranks, name = self._nodes.ranks[found], self._nodes.names[found]
        for at, (role, dims) in enumerate(
            zip(("output", "input", "kernel"), layouts, strict=False)
        ):
            count = sum(each >= 0 for each in dims)
            if count and count != (ranks[at] if at < len(ranks) else 0):
                fact = f"has the rank {ranks[at]}" if at < len(ranks) else "does not exist"
                raise TileAssetsError(
                    f"The layout {dims} does not fit {name}, whose {role} {fact}. List each of "
                    "the tensor's dimensions once, or give [] to leave it to the compiler."
                )
        return found, layouts

    def _with_configs(self, configs: Arrays) -> Self:
        extras = {
            key: array for key, array in self.arrays.items() if key not in npz_writer.OFFICIAL
        }
        return self._with(self.name, self._nodes, configs | extras)

    def save(
        self,
        source: Location,
        collection: str,
        split: str,
        *,
        file_id: str | None = None,
        program: str | None = None,
        overwrite: bool = False,
    ) -> StoragePath:
        """Write it into a source as `tile-assets import` does. The file's stem is its file id.

        Arrays that you have added to `arrays` are saved too.

        Args:
            source: The folder of npz files.
            collection: Such as tile_mine or layout_my_own.
            split: "train", "valid" or "test".
            file_id: By default the module's name and a hash of its content.
            program: What `folds` and `by_program` group it by. By default that follows from the id.
            overwrite: Whether to replace a different file that has this `file_id`.
        """
        place = (
            resolve_uri(source),
            Collection(collection).name,
            check_choice("split", split, SPLITS),
        )
        folder, module = npz_writer.split_folder(*place), self
        if program is not None:
            module = type(self)(self.name, copy.copy(self.arrays))
            module.arrays[PROGRAM_ARRAY] = npz_writer.program_array(program)
        if file_id is None:
            return module._save(folder, collection)[0]
        arrays = npz_writer.arrays_to_save(self.name, module.arrays, Collection(collection).kind)
        return npz_writer.save_as(file_id, arrays, folder, overwrite=overwrite)

    def _save(self, folder: StoragePath, collection: str) -> tuple[StoragePath, bool]:
        kind, identity = Collection(collection).kind, _identity(self.name, self.arrays)
        return npz_writer.save(self.name, *identity, self.arrays, folder, kind)

    def _node(self, node: object) -> int:
        names = self._nodes.names
        if isinstance(node, int | np.integer) and 0 <= node < len(names):
            return int(node)
        if (name := str(node).removeprefix("%")) in names and isinstance(node, str):
            return names.index(name)
        usual = (n for n, op in zip(names, self._nodes.opcodes, strict=True) if op in CONFIGURABLE)
        raise TileAssetsError(
            f"{self.name} has no node {node!r}.{suggest(name, names)} Its convolutions, dots and "
            f"reshapes are: {format_list(usual) or 'none'}."
        )


def _identity(name: str, arrays: Mapping[str, Any]) -> tuple[str | None, bool]:
    """Return the program's id if it is known, and whether the name alone tells it from others."""
    known = arrays if isinstance(arrays, _ProgramArrays) else _ProgramArrays()
    return known.program_id, name == known.name_with_fingerprint


def file_id_of(name: str, arrays: Mapping[str, Any], kind: str) -> str:
    """Return the id that `save` gives a module."""
    saved = npz_writer.saved_arrays(name, arrays, kind)
    return npz_writer.file_ids(name, *_identity(name, arrays), saved)[0]


def _doubts(name: str, program: Program, nodes: Nodes) -> Iterator[str]:
    yield from (f"TpuGraphs has no {each}, so it counts as unknown." for each in nodes.unknown)
    for each in dict(program.left_out):
        what = (
            "what follows the colon in a layout"
            if each == LAYOUT_DETAILS
            else f"the attribute {each}"
        )
        yield f"XLA's parser rejects {what}, so it is left out. No feature reads it."
    if program.runs and all(run.error for run in program.runs):
        yield f"Every run of {name} failed, so it has no configs."


def _mappings(argument: str, given: Any, example: str) -> list[Mapping[Any, Any]]:
    listed: list[Any] = (
        list(given) if np.iterable(given) and not isinstance(given, Mapping) else [None]
    )
    if not all(isinstance(each, Mapping) for each in listed):
        raise TileAssetsError(
            f"{argument} is {reprlib.repr(given)}. Pass a list such as [{example}]."
        )
    return listed


def _integers(what: str, given: Any, least: int, most: int = 2**62) -> list[int]:
    values: list[Any] = list(given) if np.iterable(given) else [None]
    if not all(
        isinstance(n, int | float | np.integer | np.floating) and least <= n <= most and n % 1 == 0
        for n in values
    ):
        bounds = f"from {least} to {most}" if most < 2**62 else f"of at least {least}"
        raise TileAssetsError(
            f"{what} is {reprlib.repr(given)}. Pass a list of whole numbers {bounds}."
        )
    return [int(n) for n in values]


def _tensors(node: object, given: Any) -> Tensors:
    if not np.iterable(given) or len(given := list(given)) > 3 or not all(map(np.iterable, given)):
        raise TileAssetsError(
            f"{node} has {reprlib.repr(given)}. Give it a list of up to three lists, for the "
            "output, the input and the kernel, such as [[0, 1]]."
        )
    layouts = [_integers(f"A layout of {node}", dims, -1, 127) for dims in given]
    for dims in layouts:
        named = [n for n in dims if n >= 0]
        if dims[: len(named)] != named or sorted(named) != list(range(len(named))):
            raise TileAssetsError(
                f"A layout of {node} is {dims}. List each dimension once, counting from 0."
            )
    return layouts


def _measurements(given: Any, configs: int) -> tuple[Ints, Ints]:
    """Return each measurement's config, and its whole nanoseconds. With none, they are 0."""
    if given is None:
        return np.arange(configs), np.zeros(configs, np.int64)
    try:
        by_config = [np.array(each, ndmin=1) for each in given]
    except (TypeError, ValueError):
        by_config = [np.zeros(0)]
    if isinstance(given, Mapping | Set | bytes) or not all(map(_are_runtimes, by_config)):
        raise TileAssetsError(
            f"runtimes is {reprlib.repr(given)}. Give each config a positive number of "
            "nanoseconds, or a list of several."
        )
    if len(by_config) != configs:
        raise TileAssetsError(
            f"There are {plural(configs, 'config')} and {plural(len(by_config), 'runtime')}. "
            "Give one for each, or a list for each, or None."
        )
    values = np.concatenate([np.zeros(0), *by_config])
    if len(tiny := values[np.rint(values) < 1]):
        raise TileAssetsError(
            f"runtimes has {tiny[0]:g}, which is less than one nanosecond. Runtimes are in "
            "nanoseconds, so multiply seconds by 1e9."
        )
    return np.repeat(np.arange(configs), [*map(len, by_config)]), np.rint(values).astype(np.int64)


def _are_runtimes(values: NDArray[Any]) -> bool:
    is_numbers = values.ndim == 1 and values.size > 0 and values.dtype.kind in "iuf"
    return is_numbers and bool(((values >= 0) & (values < 2**62)).all())

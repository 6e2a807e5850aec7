"""A feature's fingerprint: a digest of each function, value and data file that it can reach.

The user's own code is followed, through modules, classes and closures. A library's code is known
only by its name.
"""

import copyreg
import hashlib
import importlib
import importlib.util
import inspect
import json
import os
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from functools import cached_property
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import polars as pl

from tile_assets._src.build import bytecode
from tile_assets._src.snapshots.stored_file import hash_of
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.tables.table import Table
from tile_assets._src.tables.user_models import UserModel
from tile_assets._src.utils.hashing import digest
from tile_assets._src.utils.user_code import is_user_file, source_file

Fingerprint = Mapping[str, str | None]
"""A digest for each thing, by the name that the user knows. None stands for any value."""

OWN_CODE, FILE = "its code", "the file "
_LARGE_COLUMNS = {name: f"its use of {name}" for name in ("layouts", "choices")}
"""A fingerprint has these entries for the columns that the feature's code or values name."""

_PLAIN = (Number, type(None), type(...), np.generic, np.dtype, range, pl.DataType)
_CONTAINERS = (list, tuple, dict, set, frozenset, str, Number, Enum)
_WRAPPED = ("__wrapped__", "pyfunc", "py_func", "fget", "__func__", "__self__")
"""The attributes in which wrappers keep a function, and bound methods their object."""
_DIFFERENT_IN_EACH_PROCESS = (os.environ, getattr(np.random.rand, "__self__", None))
"""The environment, and NumPy's global generator, which every SciPy distribution holds."""
_FILE_NAME = re.compile(r"[^\n\0]{1,500}\.(?!pyc?$|ipynb$)[A-Za-z]\w{0,9}")
_PICKLE_START = re.compile(rb"\x80[\x04\x05]\x95")


def fingerprint_of(feature: Table | UserModel) -> dict[str, str]:
    assert feature.function
    return _Walk(feature.function).fingerprint(feature)


def with_unused_columns(feature: Table, fingerprint: Fingerprint) -> Table:
    """Note which of the large columns of a layout's `config` the feature does not name."""
    unused = (column for column, entry in _LARGE_COLUMNS.items() if entry not in fingerprint)
    return replace(feature, unused_columns=tuple(unused))


def changed_names(old: Fingerprint, new: Fingerprint) -> list[str]:
    return [name for name in {**new, **old} if old.get(name, "") not in (None, new.get(name))]


class _Walk:
    """Visits all that one function can reach."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._namespace = inspect.unwrap(function).__globals__
        self._home = os.path.dirname(os.path.abspath(self._namespace.get("__file__") or "cell"))
        self._found: dict[str, list[str]] = defaultdict(list)
        self._digests: dict[int, tuple[object, str]] = {}
        """By id. It holds each value too, so that its id is not used again."""
        self._texts: set[str] = set()
        self._folders = {os.getcwd(), self._home}

    def fingerprint(self, feature: Table | UserModel) -> dict[str, str]:
        self._digest(self._function)
        own = self._found.pop(inspect.unwrap(self._function).__qualname__, [])
        found = {OWN_CODE: digest(*feature.declaration, own)}
        found |= {name: digest(digests) for name, digests in self._found.items()}
        for column, entry in _LARGE_COLUMNS.items():
            if any(column in text for text in self._texts):
                found[entry] = "yes"
        return found | dict(sorted(self._data_files()))

    def _add(self, name: str, value: Any) -> None:
        """Record a named value. Each attribute of a user's object is recorded by itself."""
        if self._is_users_object(value) and id(value) not in self._digests:
            self._digests[id(value)] = value, name
            self._digest(type(value))
            for attribute, each in vars(value).items():
                self._add(f"{name}.{attribute}", each)
            value = type(value)
        self._found[name].append(self._digest(value))

    def _digest(self, value: Any) -> str:
        if isinstance(value, str | PurePath):
            self._texts.add(str(value))
            # So that a project can be moved, or checked out on another machine.
            return repr(self._relative(str(value)))
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "itself"
            self._digests[id(value)] = value, self._digest_once(value)
        return self._digests[id(value)][1]

    def _digest_once(self, value: Any) -> str:
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if type(value) in (set, frozenset):
            return digest(sorted(map(self._digest, value)))
        if isinstance(value, FunctionType) and self._owns(value.__code__.co_filename):
            return self._add_function(value)
        if isinstance(value, type) and self._owns_module(value.__module__):
            return self._add_class(value)
        try:
            parts = [self._digest(part) for part in self._parts(value)]
        except Exception:  # It cannot be inspected, like a lock or a connection.
            parts = []
        return digest(type(value).__name__, parts)

    def _parts(self, value: Any) -> Iterator[Any]:
        """Yield what a value consists of."""
        if type(value) in (list, tuple):
            yield from value
        elif type(value) in (dict, MappingProxyType):
            yield from (each for item in value.items() for each in item)
        elif isinstance(value, CodeType):
            yield from (each for operation in bytecode.operations(value) for each in operation)
        elif isinstance(value, ModuleType | type):
            yield value.__name__
        elif isinstance(value, Table | UserModel):
            yield value.version, value.function
        elif isinstance(value, pl.Expr | pl.Series | pl.DataFrame | pl.LazyFrame):
            yield from _polars_parts(value)
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            yield value.dtype, value.shape, value.tobytes()
        elif _is_tensor(value):
            yield value.detach().cpu().double().numpy()
        elif isinstance(value, cached_property):
            yield value.func
        elif not any(value is each for each in _DIFFERENT_IN_EACH_PROCESS):
            yield from self._object_parts(value)

    def _object_parts(self, value: Any) -> Iterator[Any]:
        wrapped = [getattr(value, name) for name in _WRAPPED if name in dir(value)]
        if isinstance(value, FunctionType):  # A library's, which may wrap one of the user's.
            yield value.__qualname__, getattr(value, "registry", None), wrapped
            kinds = (FunctionType, str, *_PLAIN)
            yield [each for each in _closure(value).values() if isinstance(each, kinds)]
        elif wrapped and not self._is_users_object(value):
            yield getattr(value, "__name__", None), wrapped
        else:  # What pickle would save of it.
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
            for part in [reduced] if isinstance(reduced, str) else reduced:
                yield list(part) if isinstance(part, Iterator) else part

    def _add_function(self, function: FunctionType) -> str:
        name, code = function.__qualname__, function.__code__
        self._folders.add(os.path.dirname(os.path.abspath(code.co_filename)))
        self._found[name].append(self._digest(code))
        reference = f"{name} {len(self._found[name])}"

        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        own = defaults | (function.__kwdefaults__ or {}) | _closure(function) | vars(function)
        shared = function.__globals__
        values = {f"{key} in {name}": value for key, value in own.items()}
        values |= {key: shared[key] for key in bytecode.global_names(code) if key in shared}
        for unstable in ("__name__", "__file__"):  # They depend on how the module was started.
            values.pop(unstable, None)
        for key, value in values.items():
            self._add(key, value)

        attributes, visited = bytecode.attribute_names(code), set[ModuleType]()
        for value in (*values.values(), *self._imported(function)):
            self._add_attributes(value, attributes, visited)
        return reference

    def _add_attributes(self, module: object, names: list[str], visited: set[ModuleType]) -> None:
        if not isinstance(module, ModuleType) or module in visited:
            return
        visited.add(module)
        if self._owns_module(module.__name__):
            for name in names:
                if name in vars(module) and not name.startswith("__"):
                    self._add(name, vars(module)[name])
                    self._add_attributes(vars(module)[name], names, visited)

    def _imported(self, function: FunctionType) -> Iterator[ModuleType]:
        """Yield the user's modules that a function imports when it runs."""
        for name, names, level in bytecode.imports(function.__code__):
            # If this fails, the feature reports that itself, or does without the module.
            with suppress(Exception):
                if level or self._owns_module(name.partition(".")[0]):
                    yield importlib.__import__(name, function.__globals__, None, names, level)

    def _add_class(self, kind: type) -> str:
        self._found[kind.__qualname__].append(self._digest(kind.__bases__))
        for name, value in list(vars(kind).items()):
            # Python and libraries keep their own notes in the other special names.
            if not name.startswith("__") or isinstance(value, FunctionType):
                self._add(f"{kind.__qualname__}.{name}", value)
        return kind.__qualname__

    def _is_users_object(self, value: object) -> bool:
        if isinstance(value, (type, *_CONTAINERS)) or not self._owns_module(type(value).__module__):
            return False
        return hasattr(value, "__dict__")

    def _owns(self, file: str) -> bool:
        """Whether a file is the user's. The feature's own package is, even if it is installed."""
        top = sys.modules.get(str(self._namespace.get("__name__")).partition(".")[0])
        package = [folder + os.sep for folder in getattr(top, "__path__", ())]
        is_in_package = file.startswith(tuple(package)) or file == source_file(top)
        return is_in_package or is_user_file(file)

    def _owns_module(self, name: str) -> bool:
        if name in ("__main__", self._namespace.get("__name__")):
            return True
        if name in sys.builtin_module_names:
            return False
        module, spec = sys.modules.get(name), None
        if file := source_file(module):
            return self._owns(file)
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(name)
        if not spec:
            return False
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations
        return any(self._owns(str(place)) for place in places or ())

    def _relative(self, text: str) -> str:
        is_inside = text == self._home or text.startswith(self._home + os.sep)
        return "." + text.removeprefix(self._home) if is_inside else text

    def _data_files(self) -> Iterator[tuple[str, str]]:
        """Yield the hash of each file that a text names, alone or in a folder that one names."""
        names = [text for text in self._texts if _FILE_NAME.fullmatch(text)]
        if not names:
            return
        folders = self._folders | {
            os.path.join(start, text)
            for start in self._folders
            for text in self._texts
            if text and os.path.isdir(os.path.join(start, text))
        }
        for name in names:
            paths = (Path(folder, os.path.expanduser(name)) for folder in folders)
            readable = [path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)]
            if hashes := {str(hash_of(LocalPath(path))) for path in readable}:
                yield FILE + self._relative(name), digest(sorted(hashes))


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def _is_tensor(value: object) -> bool:
    """Whether it is PyTorch's, which pickles a tensor together with its address in memory."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _polars_parts(value: pl.Expr | pl.Series | pl.DataFrame | pl.LazyFrame) -> Iterator[Any]:
    if isinstance(value, pl.Expr):
        yield json.loads(value.meta.serialize(format="json"), object_hook=_normalized_node)
    elif isinstance(value, pl.LazyFrame):
        plan = value.explain(optimized=False)
        yield re.split(r"[][]", plan)  # A scan names its file in brackets.
        yield None if " SCAN " in plan else value.collect()
    else:
        frame = pl.DataFrame(value)
        yield str(frame.schema), frame.hash_rows().to_numpy()


def _normalized_node(node: dict[str, Any]) -> dict[str, Any]:
    """Remove what does not affect values from a node of a serialized expression."""
    for key in node.keys() & {"function", "Map"}:
        content = bytes(node[key]) if isinstance(node[key], list) else b""
        if start := _PICKLE_START.search(content):  # A function's pickle has line numbers.
            node[key] = pickle.loads(content[start.start() :])
    with suppress(KeyError, TypeError):
        if "IsIn" in node["function"]["Boolean"]:  # Its values may have come from a set.
            literal = node["input"][1]["Literal"]["Scalar"]
            literal["List"] = pl.read_ipc_stream(bytes(literal["List"])).to_series().sort()
    return node

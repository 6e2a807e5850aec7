"""A file's columns as users know them: structs by field, and vectors and tensors as lists."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tile_assets._src.loaders.rows.casting import valid, view
from tile_assets._src.loaders.rows.lists import is_list, plain, plain_type

_VECTOR = ["type", "size", "indices", "values"]


@dataclass(frozen=True)
class Field:
    type: pa.DataType
    leaves: tuple[int, ...]
    """Its numbers among the file's Parquet columns. A Spark vector has four."""
    path: tuple[str, ...]
    """Its column's name, and those of the structs' fields on the way to it."""
    is_stored_so: bool = True
    fault: str = ""
    """Why it cannot be read."""

    def take(self, batch: pa.RecordBatch) -> pa.Array:
        array = batch.column(self.path[0])
        return array if self.is_stored_so else _converted(array, self.path[1:])


def fields_of(schema: pa.Schema) -> dict[str, Field]:
    found: dict[str, Field] = {}
    numbers, uses = count(), Counter(schema.names)
    for column in schema:
        for field in _fields(column.type, (column.name,), numbers):
            name = ".".join(field.path)
            twin = found.get(name)
            if uses[column.name] > 1 or (twin and len(twin.path) > 1 < len(field.path)):
                found[name] = replace(field, fault="shares its name with another")
            elif not twin or len(field.path) == 1:  # A dot may also be part of a plain name.
                found[name] = field
    return found


def _fields(stored: pa.DataType, path: tuple[str, ...], numbers: Iterator[int]) -> Iterator[Field]:
    inner = plain_type(stored)
    if isinstance(stored, pa.FixedShapeTensorType):
        nested = stored.value_type
        for size in reversed(_logical(stored, stored.shape)):
            nested = pa.list_(nested, size)
        yield Field(nested, (next(numbers),), path, False)
    elif isinstance(stored, pa.Bool8Type):
        yield Field(pa.bool_(), (next(numbers),), path, False)
    elif not inner.num_fields:
        yield Field(stored, (next(numbers),), path, len(path) == 1)
    elif _is_vector(inner):
        yield Field(pa.large_list(pa.float64()), tuple(next(numbers) for _ in _VECTOR), path, False)
    elif pa.types.is_struct(stored):
        for child in inner:
            yield from _fields(child.type, (*path, child.name), numbers)
    elif is_list(inner) and not pa.types.is_map(inner):
        for field in _fields(inner.value_type, path, numbers):
            yield replace(field, type=stored if field.is_stored_so else pa.large_list(field.type))
    else:
        children = (inner.field(index).type for index in range(inner.num_fields))
        leaves = [n for child in children for f in _fields(child, path, numbers) for n in f.leaves]
        yield Field(stored, tuple(leaves), path, fault=f"is {stored}")


def _is_vector(stored: pa.DataType) -> bool:
    return bool(
        pa.types.is_struct(stored) and stored.names == _VECTOR and stored[0].type == pa.int8()
    )


def _logical(tensor: pa.FixedShapeTensorType, physical: list[int]) -> list[int]:
    return [physical[axis] for axis in tensor.permutation or range(len(physical))]


def _converted(array: pa.Array, path: tuple[str, ...]) -> pa.Array:
    if isinstance(array.type, pa.FixedShapeTensorType):
        return _tensors(array)
    if isinstance(array.type, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    if is_list((array := plain(array)).type):
        lengths = np.where(valid(array), view(pc.list_value_length(array)), 0)
        return _lists(lengths, _converted(array.flatten(), path), array)
    if path:
        return _converted(pc.struct_field(array, [path[0]]), path[1:])
    return _dense(array) if _is_vector(array.type) else array


def _lists(lengths: np.ndarray, values: pa.Array, like: pa.Array) -> pa.Array:
    """Make a list array that is null where `like` is."""
    offsets = pa.array(np.r_[0, np.cumsum(lengths, dtype=np.int64)])
    return pa.LargeListArray.from_arrays(offsets, values, mask=like.is_null())


def _tensors(array: pa.ExtensionArray) -> pa.Array:
    tensor, values = array.type, array.storage.flatten()
    size, shape = math.prod(tensor.shape), _logical(tensor, tensor.shape)
    if tensor.permutation:
        order = np.arange(size).reshape(tensor.shape).transpose(tensor.permutation).ravel()
        values = values.take((np.arange(0, len(values), size or 1)[:, None] + order).ravel())
    for axis in range(len(shape) - 1, 0, -1):
        values = pa.FixedSizeListArray.from_arrays(values, shape[axis])
    return _lists(valid(array) * (shape[0] if shape else 1), values, array)


def _dense(vectors: pa.StructArray) -> pa.Array:
    """Convert Spark ML vectors to dense lists. Type 0 is sparse, with a size and indices."""
    kind, size, indices, values = vectors.flatten()
    counts = np.where(valid(values), view(pc.list_value_length(values)), 0)
    is_sparse = valid(kind) & (view(kind) == 0)
    lengths = np.where(is_sparse, view(size) * valid(size), counts)
    starts, sparse = np.cumsum(lengths) - lengths, np.repeat(is_sparse, counts)
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    listed = view(indices.filter(pa.array(is_sparse)).flatten())
    if len(listed) == sparse.sum():
        places[sparse] = listed
    if len(listed) != sparse.sum() or ((places < 0) | (places >= np.repeat(lengths, counts))).any():
        raise pa.ArrowInvalid("the indices of a sparse vector do not fit its size or its values")
    dense = np.zeros(lengths.sum())
    dense[np.repeat(starts, counts) + places] = view(values.flatten())
    return _lists(lengths, pa.array(dense), vectors)

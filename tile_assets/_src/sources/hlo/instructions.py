"""A module's instructions as the dataset's nodes and edges."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from tile_assets._src.schema.names import ELEMENT_TYPES, NODE_FEATURES, OPCODE_IDS, TYPE_PREFIX
from tile_assets._src.sources.hlo.hlo_text import STAND_IN
from tile_assets._src.sources.hlo.protos import Program
from tile_assets._src.utils.numbers import Arrays

PRIMITIVE_TYPES = (
    *("invalid_type", "pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f16", "f32"),
    *("f64", "tuple", "opaque_type", "c64", "bf16", "token", "c128", "f8e5m2", "f8e4m3fn", "s4"),
    *("u4", "f8e4m3b11fnuz", "f8e5m2fnuz", "f8e4m3fnuz", "s2", "u2", "f8e4m3", "f8e3m4", "s1"),
    *("u1", "f4e2m1fn", "f8e8m0fnu", "buffer", "f6e3m2fn", "f6e2m3fn"),
)
"""By XLA's numbers."""

_AT = {name: index for index, name in enumerate(NODE_FEATURES)}
_EMPTY_ROW = [int(name.endswith("_product")) for name in NODE_FEATURES]
_SLOTS = {
    name[:-2]: (index, sum(f"{name[:-2]}_{n}" in _AT for n in range(6)), f"{name[:-2]}_sum" in _AT)
    for name, index in _AT.items()
    if name.endswith("_0")
}
"""For each list: its first column, how many values it keeps, and whether totals follow."""
_WINDOW = ("size", "stride", "padding_low", "padding_high", "window_dilation", "base_dilation")
_CONVOLUTION = (
    *("input_batch", "input_feature", "kernel_input_feature", "kernel_output_feature"),
    *("output_batch", "output_feature"),
)
_MAJOR = ("cluster", "while", "cond")
# Newer ids have their computation's id in the upper half, and operands may leave that out.
_LOCAL = 0xFFFFFFFF
_ANNOTATIONS = (7, 37, 82)
"""An instruction's fields that change no result: metadata, control predecessors, original value."""


class Nodes(NamedTuple):
    arrays: Arrays
    names: list[str]
    opcodes: list[str]
    computations: dict[int, str]
    """Each one's name, by its first node."""
    unknown: list[str]
    """The opcodes and element types that the dataset lacks."""
    ranks: list[tuple[int, ...]]
    """For each node, the rank of its output and those of its first two operands."""
    configurable: Sequence[int] = ()
    program_id: str | None = None


def listed(values: Sequence[int], kept: int) -> list[int]:
    """Return the first values, padded with 0, and the sum and the product of all."""
    totals = (max(min(total, 2**63 - 1), -(2**63)) for total in (sum(values), math.prod(values)))
    return [*values[:kept], *[0] * (kept - len(values)), *totals]


def nodes_of(module: Any) -> Nodes:
    """Convert a module to nodes. Raises KeyError for an operand or a callee that it lacks."""
    count = sum(len(each.instructions) for each in module.computations)
    features = np.empty((count, len(NODE_FEATURES)), np.float32)
    nodes = Nodes({}, [], [], {}, [], [])
    edges, calls, roots, splits, unknown = [], [], {}, [0], dict[str, None]()
    # The tables take the last computation that nothing calls for the entry.
    entry = module.entry_computation_name
    for computation in sorted(module.computations, key=lambda each: each.name == entry):
        start, instructions = len(nodes.names), list(computation.instructions)
        places = {each.id & _LOCAL: start + at for at, each in enumerate(instructions)}
        nodes.computations[start] = computation.name
        root = roots[computation.id] = places[computation.root_id & _LOCAL]
        for node, instruction in enumerate(instructions, start):
            opcode, row = _row(instruction, unknown)
            features[node] = np.array(row, np.int64)
            nodes.names.append(instruction.name)
            nodes.opcodes.append(opcode)
            operands = [places[operand & _LOCAL] for operand in instruction.operand_ids]
            tensors = (instructions[each - start] for each in (node, *operands[:2]))
            nodes.ranks.append(tuple(len(each.shape.dimensions) for each in tensors))
            edges += [(node, operand) for operand in operands]
            calls += [(node, callee) for callee in instruction.called_computation_ids]
        features[root, _AT["is_root"]] = 1
        if any(word in computation.name for word in _MAJOR):
            splits.append(len(nodes.names))
    edges += [(node, roots[callee]) for node, callee in calls]
    nodes.arrays.update(
        node_feat=features,
        node_opcode=np.array([OPCODE_IDS.get(name, 0) for name in nodes.opcodes], np.uint8),
        edge_index=np.array(sorted(set(edges)), np.int64).reshape(-1, 2),
        node_splits=np.array([sorted({*splits, count})], np.int64),
    )
    nodes.unknown.extend(unknown)
    return nodes


def _row(instruction: Any, unknown: dict[str, None]) -> tuple[str, list[int]]:
    def put(name: str, values: Sequence[int]) -> None:
        if values:
            start, kept, has_totals = _SLOTS[name]
            width = kept + 2 * has_totals
            row[start : start + width] = listed(values, kept)[:width]

    row, shape, opcode = _EMPTY_ROW.copy(), instruction.shape, instruction.opcode
    if (target := instruction.custom_call_target.decode(errors="replace")).startswith(STAND_IN):
        opcode = target.removeprefix(STAND_IN)
    else:
        for name in ("parameter_number", "feature_group_count", "batch_group_count", "is_stable"):
            row[_AT[name]] = getattr(instruction, name)
    if opcode not in OPCODE_IDS:
        unknown[f"opcode {opcode}"] = None
    number = shape.element_type
    element = PRIMITIVE_TYPES[number] if 0 <= number < len(PRIMITIVE_TYPES) else f"number {number}"
    if element not in ELEMENT_TYPES:
        unknown[f"element type {element}"], element = None, ELEMENT_TYPES[0]
    row[_AT[TYPE_PREFIX + element]] = 1
    row[_AT["shape_tuple_shapes_size"]] = len(shape.tuple_shapes)
    put("shape_dimensions", [max(size, 0) for size in shape.dimensions])  # Below 0 is unbounded.
    put("layout_minor_to_major", shape.layout.minor_to_major)
    put("dimensions", instruction.dimensions)
    put("dynamic_slice_sizes", instruction.dynamic_slice_sizes)
    if window := instruction.window.dimensions:
        for name in _WINDOW:
            put(f"window_{name}", [getattr(each, name) for each in window])
        put("window_window_reversal", reversals := [each.window_reversal for each in window])
        row[_AT["window_window_reversal_true_count"]] = sum(reversals)
        row[_AT["window_window_reversal_false_count"]] = len(window) - sum(reversals)
    if instruction.HasField("convolution_dimension_numbers"):
        numbers = instruction.convolution_dimension_numbers
        for name in _CONVOLUTION:
            row[_AT[f"convolution_dim_numbers_{name}_dim"]] = getattr(numbers, f"{name}_dimension")
        put("convolution_dim_numbers_input_spatial_dims", numbers.input_spatial_dimensions)
        put("convolution_dim_numbers_kernel_spatial_dims", numbers.kernel_spatial_dimensions)
    for name in ("start", "stride", "limit") if (slices := instruction.slice_dimensions) else ():
        put(f"slice_dims_{name}", [getattr(each, name) for each in slices])
    if padding := instruction.padding_config.dimensions:
        for name in ("edge_padding_low", "edge_padding_high"):
            put(f"padding_config_{name}", [getattr(each, name) for each in padding])
    return opcode, row


def program_id(program: Program) -> str:
    """Return a digest of what a program computes, including the attributes that no feature reads.

    Names, ids and source locations are left out, so each dump of one program has the same.
    """
    left_out = "".join(value for _, value in program.left_out)
    hasher = hashlib.sha256(f"{program.fingerprint}{left_out}".encode())
    computations = program.module.computations
    callees = {computation.id: index for index, computation in enumerate(computations)}
    for computation in computations:
        nodes = {each.id & _LOCAL: index for index, each in enumerate(computation.instructions)}
        for instruction in computation.instructions:
            known = type(instruction)()
            known.CopyFrom(instruction)
            known.DiscardUnknownFields()
            for name in ("name", "id", "operand_ids", "called_computation_ids"):
                known.ClearField(name)
            attributes = (
                known.SerializeToString(),
                [nodes.get(operand & _LOCAL) for operand in instruction.operand_ids],
                [callees[callee] for callee in instruction.called_computation_ids],
                [field for field in _unread(instruction) if field[0] not in _ANNOTATIONS],
                _unread(instruction.shape),
                _unread(instruction.shape.layout),
                _unread(instruction.convolution_dimension_numbers),
                [_unread(each) for each in instruction.padding_config.dimensions],
            )
            hasher.update(repr(attributes).encode())
    return hasher.hexdigest()[:32]


def _unread(message: Any) -> list[tuple[int, str]]:
    """Return the undeclared fields that are not empty. XLA versions differ in the empty ones."""
    fields = UnknownFieldSet(message)
    return sorted((field.field_number, repr(field.data)) for field in fields if field.data)

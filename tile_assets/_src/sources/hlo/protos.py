"""The fields that are read of XLA's messages, and of the dataset's containers around them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tile_assets._src.utils.protobuf import declare

MESSAGES = declare(
    {
        "HloModuleProto": "1 name string, 2 entry_computation_name string,"
        "3 computations HloComputationProto*, 4 host_program_shape ProgramShapeProto",
        "HloComputationProto": "1 name string, 2 instructions HloInstructionProto*,"
        "4 program_shape ProgramShapeProto, 5 id int64, 6 root_id int64",
        "ProgramShapeProto": "1 parameters ShapeProto*, 2 result ShapeProto",
        "HloInstructionProto": "1 name string, 2 opcode string, 3 shape ShapeProto,"
        "9 parameter_number int64, 14 dimensions int64*, 15 window Window,"
        "16 convolution_dimension_numbers ConvolutionDimensionNumbers,"
        "17 slice_dimensions SliceDimensions*, 20 dynamic_slice_sizes int64*,"
        "21 padding_config PaddingConfig, 28 custom_call_target bytes, 35 id int64,"
        "36 operand_ids int64*, 38 called_computation_ids int64*, 50 feature_group_count int64,"
        "58 batch_group_count int64, 60 is_stable bool",
        "ShapeProto": "2 element_type int32, 3 dimensions int64*, 4 tuple_shapes bytes*,"
        "5 layout LayoutProto",
        "LayoutProto": "1 minor_to_major int64*",
        "Window": "1 dimensions WindowDimension*",
        "WindowDimension": "1 size int64, 2 stride int64, 3 padding_low int64,"
        "4 padding_high int64, 5 window_dilation int64, 6 base_dilation int64,"
        "7 window_reversal bool",
        "ConvolutionDimensionNumbers": "3 kernel_input_feature_dimension int64,"
        "4 kernel_output_feature_dimension int64, 6 kernel_spatial_dimensions int64*,"
        "7 input_batch_dimension int64, 8 input_feature_dimension int64,"
        "9 output_batch_dimension int64, 10 output_feature_dimension int64,"
        "11 input_spatial_dimensions int64*",
        "SliceDimensions": "1 start int64, 2 limit int64, 3 stride int64",
        "PaddingConfig": "1 dimensions PaddingConfigDimension*",
        "PaddingConfigDimension": "1 edge_padding_low int64, 2 edge_padding_high int64",
        "ExecutionProfile": "4 compute_time_ns int64",
        "TuningData": "1 modules ModuleTuningData*",
        # These two also parse other messages, whose field 1 holds the same thing. An HloProto or
        # an HloUnoptimizedSnapshot is read as ModuleTuningData, and an HloSnapshot as TuningData.
        # Field 3 is left as bytes, because in an HloProto it holds buffers and not runs.
        "ModuleTuningData": "1 module HloModuleProto, 2 fingerprint uint64, 3 runs bytes*,"
        "4 config_index_to_node uint64*",
        "ConfigProfile": "1 op_config OpConfig, 2 module_config ModuleConfig, 3 error bool,"
        "4 profile ExecutionProfile, 5 is_default bool",
        "OpConfig": "1 tile_size_config TileSizeConfig",
        "TileSizeConfig": "1 kernel_bounds int64*, 2 output_bounds int64*, 3 input_bounds int64*",
        "ModuleConfig": "1 layout_config LayoutConfig",
        "LayoutConfig": "1 nodes NodeLayouts*",
        "NodeLayouts": "1 tensors TensorLayout*",
        "TensorLayout": "1 dims int32*",
    }
)


class Program(NamedTuple):
    module: Any
    fingerprint: int = 0
    runs: tuple[Any, ...] = ()
    configured: tuple[int, ...] = ()
    """The nodes that a layout config's entries are for."""
    left_out: tuple[tuple[str, str], ...] = ()
    """The name and the value of each attribute of its text that the parser rejects."""


def programs_in(content: bytes) -> list[Program]:
    """Return the programs in a message, if any. The wire format names no type, so each is tried."""
    for kind in ("HloModuleProto", "ModuleTuningData", "TuningData"):
        with suppress(DecodeError):
            found = list(_unwrapped(kind, MESSAGES[kind].FromString(content)))
            if found and all(_is_whole(each.module) for each in found):
                return found
    return []


def is_message(content: bytes) -> bool:
    """Whether it is a whole message, of whatever type."""
    with suppress(DecodeError):
        return Empty.FromString(content) is not None
    return False


def _unwrapped(kind: str, message: Any) -> Iterator[Program]:
    if kind == "HloModuleProto":
        yield Program(message)
        return
    for each in message.modules if kind == "TuningData" else [message]:
        runs: tuple[Any, ...] = ()
        with suppress(*[DecodeError] * (len(each.runs) == 1)):
            runs = tuple(map(MESSAGES["ConfigProfile"].FromString, each.runs))
        if len(runs) == 1 and len(UnknownFieldSet(runs[0])):
            runs = ()  # It is a buffer assignment.
        yield Program(each.module, each.fingerprint, runs, tuple(each.config_index_to_node))


def _is_whole(module: Any) -> bool:
    computations = module.computations
    return module.entry_computation_name in [each.name for each in computations] and all(
        each.instructions and each.instructions[0].opcode for each in computations
    )

"""From a serialized `tf.train.Example` to flat arrays, by way of the protobuf library."""

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tile_assets._tfrecord.example import Flat

_MESSAGES = """
name: "example.proto" syntax: "proto3"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Features"
  field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "object" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "float32" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "int64" number: 3 type_name: "Ints" oneof_index: 0 } }
message_type { name: "Bytes" field { name: "v" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Floats" field { name: "v" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Ints" field { name: "v" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_MESSAGES, descriptor_pb2.FileDescriptorProto()))
_EXAMPLE = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))


def decode(data: bytes) -> dict[str, Flat]:
    """Raises ValueError if the data is not an Example. A list of no type comes as floats."""
    try:
        example = _EXAMPLE.FromString(data)
    except DecodeError:
        raise ValueError("it is not in protobuf's wire format") from None
    for field in UnknownFieldSet(example):
        raise ValueError(f"it has a field {field.field_number}")
    lists = {}
    for entry in example.features.entries:
        dtype = entry.feature.WhichOneof("kind") or "float32"
        values = getattr(entry.feature, dtype).v
        lists[entry.key] = np.array(list(values) if dtype == "object" else values, dtype)
    return lists

"""From a serialized `tf.train.Example` or `SequenceExample` to arrays."""

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tile_assets._tfrecord.example import Flat

_MESSAGES = """
name: "example.proto" syntax: "proto3"
message_type { name: "Example"
  field { name: "features" number: 1 type_name: "Features" }
  field { name: "feature_lists" number: 2 type_name: "FeatureLists" } }
message_type { name: "FeatureLists"
  field { name: "entries" number: 1 type_name: "ListEntry" label: LABEL_REPEATED } }
message_type { name: "ListEntry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "steps" number: 2 type_name: "Steps" } }
message_type { name: "Steps"
  field { name: "v" number: 1 type_name: "Feature" label: LABEL_REPEATED } }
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
    """Raises ValueError if the data is neither. A list of no type comes as floats."""
    try:
        example = _EXAMPLE.FromString(data)
    except DecodeError:
        raise ValueError("it is not in protobuf's wire format") from None
    for message in (example, example.features, example.feature_lists):
        for field in UnknownFieldSet(message):
            raise ValueError(f"it has a field {field.field_number} of another kind")
    found = {entry.key: _values(entry.feature) for entry in example.features.entries}
    context = set(found) if example.HasField("feature_lists") else ()
    for entry in example.feature_lists.entries:
        steps = [_values(feature) for feature in entry.steps.v]
        key = f"feature_lists/{entry.key}" if entry.key in context else entry.key
        is_regular = len({(step.shape, step.dtype) for step in steps}) == 1
        found[key] = np.stack(steps) if is_regular else np.fromiter(steps, object, len(steps))
    return found


def _values(feature: Any) -> Flat:
    dtype = feature.WhichOneof("kind") or "float32"
    values = getattr(feature, dtype).v
    return np.array(list(values) if dtype == "object" else values, dtype)

"""From a serialized `tf.train.Example` or `SequenceExample` to arrays."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tile_assets._src.tfrecord.example import Flat
from tile_assets._src.utils.protobuf import declare

_EXAMPLE = declare(
    {
        "Example": "1 features Features, 2 feature_lists FeatureLists",
        "Features": "1 entries Entry*",
        "Entry": "1 key string, 2 feature Feature",
        "FeatureLists": "1 entries ListEntry*",
        "ListEntry": "1 key string, 2 steps Steps",
        "Steps": "1 v Feature*",
        "Feature": "1 object Bytes?, 2 float32 Floats?, 3 int64 Ints?",
        "Bytes": "1 v bytes*",
        "Floats": "1 v float*",
        "Ints": "1 v int64*",
    }
)["Example"]


def decode(data: bytes) -> dict[str, Flat]:
    """Decode an Example or a SequenceExample, or raise ValueError. An untyped list gives floats."""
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

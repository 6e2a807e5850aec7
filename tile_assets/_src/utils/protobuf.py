"""Protobuf messages from a few lines each, with no compiler and no generated code."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def declare(messages: Mapping[str, str]) -> dict[str, Any]:
    """Declare message types. Fields are `number name type`, separated by commas.

    A type that ends in `*` is repeated, and those that end in `?` are the message's one-of, `kind`.
    """
    file = descriptor_pb2.FileDescriptorProto(name="messages.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        if "?" in fields:
            message.oneof_decl.add(name="kind")
        for number, field_name, marked in map(str.split, fields.split(",")):
            field, kind = (
                message.field.add(name=field_name, number=int(number)),
                marked.rstrip("*?"),
            )
            if kind in messages:
                field.type_name = kind
            else:
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
            if marked.endswith("*"):
                field.label = _Field.LABEL_REPEATED
            elif marked.endswith("?"):
                field.oneof_index = 0
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in messages}

"""What the readers of Caffe, BigDL and ONNX share of protobuf, with no generated code."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

# For each message, each field's number and type. A star before the type marks a repeated field.
Schema = Mapping[str, Mapping[str, tuple[int, str]]]


def message_classes(schema: Schema) -> dict[str, Any]:
    """The classes live in a pool of their own, so they cannot clash with an imported caffe_pb2."""
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto", syntax="proto2")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for key, (number, kind) in fields.items():
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            entry = message.field.add(name=key, number=number, label=label)
            if (kind := kind.lstrip("*")) in schema:
                entry.type, entry.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                entry.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in schema}


def varint(content: bytes | memoryview, position: int) -> tuple[int, int]:
    """The number at `position`, and where it ends."""
    value = 0
    for index, byte in enumerate(content[position : position + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    raise DecodeError(f"the number at byte {position} is cut short")

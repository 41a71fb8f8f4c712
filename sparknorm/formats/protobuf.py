"""What the readers of Caffe, BigDL and ONNX share of protobuf, with no generated code."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

# For each message, each field's number and type. A star before the type marks a repeated field.
Schema = Mapping[str, Mapping[str, tuple[int, str]]]


def message_classes(schema: Schema) -> dict[str, Any]:
    """A class for each message, in a pool of its own that cannot clash with a caffe_pb2."""
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto", syntax="proto2")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for key, (number, kind) in fields.items():
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            entry = message.field.add(name=key, number=number, label=label)
            kind = kind.lstrip("*")
            if kind in schema:
                entry.type, entry.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                entry.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return dict(message_factory.GetMessages([file]))


def field_at(content: bytes | memoryview, position: int) -> tuple[int | None, int, int]:
    """The number of the field at `position`, and where its payload starts and ends.

    The number is None for a scalar field. In a truncated file the end may lie beyond `content`.
    """
    tag, start = _varint(content, position)
    number, wire_type = divmod(tag, 8)
    if number == 0 or wire_type not in (0, 1, 2, 5):
        raise DecodeError(f"there is no protobuf field at byte {position}")
    if wire_type in (1, 5):
        return None, start, start + (8 if wire_type == 1 else 4)
    value, end = _varint(content, start)
    return (number, end, end + value) if wire_type == 2 else (None, start, end)


def _varint(content: bytes | memoryview, position: int) -> tuple[int, int]:
    """The number at `position`, and where it ends."""
    value = 0
    for index, byte in enumerate(content[position : position + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    raise DecodeError(f"the number at byte {position} is cut short")

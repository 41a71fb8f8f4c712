"""The fields of BigDL's protobuf messages that we read. The runtime skips all others."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bool": _Field.TYPE_BOOL,
    "double": _Field.TYPE_DOUBLE,
    "float": _Field.TYPE_FLOAT,
    "int32": _Field.TYPE_INT32,
    "int64": _Field.TYPE_INT64,
    "string": _Field.TYPE_STRING,
}

# Each field's number and type; a list marks a repeated one. On the wire a map is a list of
# entries, and an enum is an int32.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Module": {
        "name": (1, "string"),
        "members": (2, ["Module"]),
        "weight": (3, "Tensor"),
        "bias": (4, "Tensor"),
        "sources": (5, ["string"]),
        "type": (7, "string"),
        "entries": (8, ["Entry"]),
        "is_training": (10, "bool"),
        "name_suffix": (11, "string"),
        "parameters": (16, ["Tensor"]),
    },
    "Entry": {"key": (1, "string"), "value": (2, "Value")},
    "Value": {
        "int32": (3, "int32"),
        "int64": (4, "int64"),
        "float": (5, "float"),
        "double": (6, "double"),
        "string": (7, "string"),
        "bool": (8, "bool"),
        "tensor": (10, "Tensor"),
        "table": (14, "Table"),
        "array": (15, "Array"),
        "data_format": (16, "int32"),
    },
    "Table": {"entries": (2, ["Entry"])},
    "Array": {"integers": (3, ["int32"]), "strings": (7, ["string"])},
    "Tensor": {
        "shape": (2, ["int32"]),
        "strides": (3, ["int32"]),
        "offset": (4, "int32"),
        "storage": (8, "Storage"),
    },
    "Storage": {"floats": (2, ["float"]), "doubles": (3, ["double"]), "id": (9, "int32")},
}


@cache
def module_message() -> Any:
    """The class of a file's one message, in a pool of its own."""
    file = descriptor_pb2.FileDescriptorProto(name="bigdl.proto", package="bigdl")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            kind = declared if isinstance(declared, str) else declared[0]
            message.field.add(
                name=name,
                number=number,
                label=_Field.LABEL_OPTIONAL if kind == declared else _Field.LABEL_REPEATED,
                type=_SCALARS.get(kind, _Field.TYPE_MESSAGE),
                type_name=None if kind in _SCALARS else f".bigdl.{kind}",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("bigdl.Module"))


def attributes(message: Any) -> dict[str, Any]:
    """The entries of a module or a table as Python values, with None for Scala's null."""
    return {entry.key: _value(entry.value) for entry in message.entries}


def _value(message: Any) -> Any:
    for field, value in message.ListFields():
        if field.name == "array":
            return [*value.integers, *value.strings]
        return attributes(value) if field.name == "table" else value
    return None

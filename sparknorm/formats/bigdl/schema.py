"""The fields of BigDL's protobuf messages that we read. The runtime skips all others."""

from functools import cache
from typing import Any

from sparknorm.formats.protobuf import message_classes

# On the wire a map is a list of entries, and an enum is an int32.
_SCHEMA = {
    "Module": {
        "name": (1, "string"),
        "members": (2, "*Module"),
        "weight": (3, "Tensor"),
        "bias": (4, "Tensor"),
        "sources": (5, "*string"),
        "type": (7, "string"),
        "entries": (8, "*Entry"),
        "is_training": (10, "bool"),
        "name_suffix": (11, "string"),
        "parameters": (16, "*Tensor"),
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
    "Table": {"entries": (2, "*Entry")},
    "Array": {"integers": (3, "*int32"), "strings": (7, "*string")},
    "Tensor": {
        "shape": (2, "*int32"),
        "strides": (3, "*int32"),
        "offset": (4, "int32"),
        "storage": (8, "Storage"),
    },
    "Storage": {"floats": (2, "*float"), "doubles": (3, "*double"), "id": (9, "int32")},
}


@cache
def module_message() -> Any:
    """The class of a file's one message."""
    return message_classes(_SCHEMA)["Module"]


def attributes(message: Any) -> dict[str, Any]:
    """The entries of a module or a table as Python values, with None for Scala's null."""
    return {entry.key: _value(entry.value) for entry in message.entries}


def _value(message: Any) -> Any:
    for field, value in message.ListFields():
        if field.name == "array":
            return [*value.integers, *value.strings]
        return attributes(value) if field.name == "table" else value
    return None

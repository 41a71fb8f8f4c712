"""A module as text for people, and as JSON for programs."""

from __future__ import annotations

from typing import Any

from sparknorm.core import tree
from sparknorm.core.fields import ARRAYS, arrays_of, config_of, fields_of
from sparknorm.core.layer import Layer
from sparknorm.core.records import encode

_MOST_NAMES_SHOWN = 10


def describe(module: Layer, source: str) -> dict[str, Any]:
    """The account of one layer, which reads `source`, with those of its children."""
    account: dict[str, Any] = {"type": type(module).__name__, "name": module.name, "input": source}
    account |= encode(_shown_config(module))
    if arrays := arrays_of(module, *ARRAYS):
        account["arrays"] = {name: list(array.shape) for name, array in arrays.items()}
    members = zip(tree.children_of(module), module.sources_of_children(source), strict=False)
    if layers := [describe(member, fed_by) for (_, member), fed_by in members]:
        account["layers"] = layers
    return account | module.further_description()


def text_of(module: Layer) -> str:
    """The class with its children, and with the config that differs from the defaults."""
    fields = fields_of(type(module))
    parts = [repr(member) for _, member in tree.children_of(module)]
    nested = bool(parts)
    for name, value in _shown_config(module).items():
        if name == "class_names" and len(value) > _MOST_NAMES_SHOWN:
            parts.append(f"{name}=<{len(value)} names>")
        elif fields[name].required or value != fields[name].starting_value:
            parts.append(f"{name}={value!r}")
    if not nested:
        return f"{type(module).__name__}({', '.join(parts)})"
    body = "".join(f"\n{part}," for part in parts).replace("\n", "\n    ")
    return f"{type(module).__name__}({body}\n)"


def _shown_config(module: Layer) -> dict[str, Any]:
    values = config_of(module)
    common = {key: values.pop(key) for key in ("multipliers", "name")}
    return values | {key: value for key, value in common.items() if value}

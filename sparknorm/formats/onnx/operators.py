"""The table of supported operators.

A converter takes the trace and the node's inputs, and gives its first output. An attribute is
passed to the parameter of the same name, in lower case.
"""

import inspect
from collections.abc import Callable, Collection, Container, Mapping
from typing import Any, NamedTuple, TypeVar

from sparknorm.formats.onnx.values import Value

Converter = TypeVar("Converter", bound=Callable[..., Value])


class Operator(NamedTuple):
    convert: Callable[..., Value]
    parameters: Collection[str]
    allowed: Mapping[str, Container[Any]]

    def supports(self, attribute: str, value: object) -> bool:
        if attribute in self.allowed:
            return value in self.allowed[attribute]
        return attribute in self.parameters


OPERATORS: dict[str, Operator] = {}


def operator(name: str, **allowed: Container[Any]) -> Callable[[Converter], Converter]:
    """Register a converter. `allowed` limits attributes, which then need no parameter."""

    def register(convert: Converter) -> Converter:
        OPERATORS[name] = Operator(convert, inspect.signature(convert).parameters, allowed)
        return convert

    return register

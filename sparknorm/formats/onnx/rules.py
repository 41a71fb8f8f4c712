"""The tables of the rules that read each ONNX operator, and that write each class of layer."""

import inspect
from collections.abc import Callable, Collection, Container, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from sparknorm.core.layer import Layer
from sparknorm.formats.onnx.values import Operand

Rule: TypeAlias = Callable[..., str | list[str]]
R = TypeVar("R", bound=Rule)

Converter = TypeVar("Converter", bound=Callable[..., Operand])


class Operator(NamedTuple):
    convert: Callable[..., Operand]
    parameters: Collection[str]
    allowed: Mapping[str, Container[Any]]

    def supports(self, attribute: str, value: object) -> bool:
        if attribute in self.allowed:
            return value in self.allowed[attribute]
        return attribute in self.parameters


OPERATORS: dict[str, Operator] = {}
_RULES: dict[type[Layer], Rule] = {}


def reads(operator: str, /, **allowed: Container[Any]) -> Callable[[Converter], Converter]:
    """Register the decorated function as the way to import an operator.

    It gets a `Trace` and the node's inputs, of which a constant is an array. An attribute goes to
    the parameter of its name in lower case, and one that has no parameter is refused. It returns
    the node's first output, as a rule `trace.add(layer, *inputs)`.

    Args:
        operator: Such as "Softplus", or with a domain "com.example.Swish".
        allowed: The values that an attribute may have. It then needs no parameter.
    """

    def register(convert: Converter) -> Converter:
        OPERATORS[operator] = Operator(convert, inspect.signature(convert).parameters, allowed)
        return convert

    return register


def writes(*kinds: type[Layer]) -> Callable[[R], R]:
    """Register the decorated function as the way to export layers of these classes.

    It gets a `Builder`, the layer, and a `Wire` for each input. It returns the name of the value
    that holds the output, or a list of names.
    """

    def register(rule: R) -> R:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def rule_of(layer: Layer) -> Rule | None:
    """A subclass has its parent's rule, unless it has maths of its own."""
    for kind in type(layer).__mro__:
        if kind in _RULES:
            return _RULES[kind]
        if "apply" in vars(kind):
            break
    return None

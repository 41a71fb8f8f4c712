"""The table of the functions that write each class of layer as ONNX nodes."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from sparknorm.core.module import Module

Rule: TypeAlias = Callable[..., str | list[str]]
R = TypeVar("R", bound=Rule)

_RULES: dict[type[Module], Rule] = {}


def writes(*kinds: type[Module]) -> Callable[[R], R]:
    """Register the decorated function as the way to export layers of these classes.

    It gets a `Builder`, the layer, and a `Wire` for each input. It returns the name of the value
    that holds the output, or a list of names.
    """

    def register(rule: R) -> R:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def rule_of(layer: Module) -> Rule | None:
    """A subclass has its parent's rule, unless it has maths of its own."""
    for kind in type(layer).__mro__:
        if kind in _RULES:
            return _RULES[kind]
        if "apply" in vars(kind):
            break
    return None

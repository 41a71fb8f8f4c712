"""The one declaration of a module's fields, from which all of its plumbing is derived."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from sparknorm.arrays import Shape
from sparknorm.core.checks import Check, flag, json_value


class Kind(Enum):
    CONFIG = "config"
    MODE = "mode"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CHILD = "child"
    CHILDREN = "children"
    TRANSIENT = "transient"


@dataclass(frozen=True)
class Field:
    kind: Kind
    default: Any = None
    check: Check = json_value
    shape: Callable[[Any], Shape | None] | None = None
    required: bool = False


def config(check: Check = json_value, default: object = ...) -> Any:
    """A hyperparameter: saved, compared and hashed.

    One added after a release needs a `default`, which older files then get.
    """
    return Field(Kind.CONFIG, None if default is ... else default, check, required=default is ...)


def parameter(shape: Callable[[Any], Shape | None] | None = None) -> Any:
    """A learned array, with its gradient in `grad_<name>`.

    `shape(module)` gives the shape that it must have, or None where it must be absent.
    """
    return Field(Kind.PARAMETER, shape=shape)


def buffer(shape: Callable[[Any], Shape | None] | None = None) -> Any:
    """A float64 array that is saved and compared but not learned."""
    return Field(Kind.BUFFER, shape=shape)


def child() -> Any:
    """A module within this one. Run it with `ctx.call`."""
    return Field(Kind.CHILD)


def children() -> Any:
    """A tuple of modules within this one."""
    return Field(Kind.CHILDREN, ())


def transient() -> Any:
    """A cache: never saved, cloned or compared, and None again after `clear_state`."""
    return Field(Kind.TRANSIENT)


def mode(default: bool) -> Any:
    """A switch that is saved and cloned but not compared."""
    return Field(Kind.MODE, default, flag)


def fields_of(cls: type) -> dict[str, Field]:
    """Every field of a class, those of its bases first.

    Found on first use, since cloudpickle creates a notebook's class before it fills it in.
    """
    found: dict[str, Field] | None = vars(cls).get("_declared_fields")
    if found is None:
        found = {
            name: value
            for base in reversed(cls.__mro__)
            for name, value in vars(base).items()
            if isinstance(value, Field)
        }
        setattr(cls, "_declared_fields", found)  # noqa: B010
    return found

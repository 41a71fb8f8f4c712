"""The constructor that follows from a module's fields, and the first values of its arrays."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sparknorm.arrays import as_float
from sparknorm.core import checks
from sparknorm.core.class_names import is_built_in
from sparknorm.core.fields import (
    Converted,
    Field,
    Kind,
    declared_fields,
    expected_shape,
    fields_of,
    open_sizes,
)
from sparknorm.core.initializers import Constant, as_initializer
from sparknorm.core.random import generator
from sparknorm.core.signature import TensorType
from sparknorm.errors import ConfigError, ShapeError

_Parameter = inspect.Parameter


def is_generated(constructor: object) -> bool:
    return getattr(constructor, "from_fields", False)


def constructor_for(cls: Any) -> Callable[..., None]:
    """An `__init__` with an argument for each field, in the order of their declarations."""
    signature, field_names = _signature(cls)

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:  # noqa: N807
        # Users' classes may set their fields themselves, in a subclass's `__init__` or afterwards.
        is_base = not is_built_in(cls) and not is_generated(type(self).__init__)
        try:
            arguments = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            if args or kwargs.keys() - {"name"} or not (is_base or _is_unannotated(signature)):
                raise TypeError(f"{cls.__name__}: {error}") from None
            self.name = kwargs.get("name")
            return
        given = {field_names[key]: value for key, value in arguments.items() if key != "self"}
        # The name comes first, as errors about the other arguments show it.
        for name in sorted(given, key=lambda name: name != "name"):
            setattr(self, name, given[name])
        cls.__post_init__(self)
        if not is_base:
            cls.validate(self)
        _fill_arrays(self, declared_fields(cls), given, generator())

    vars(__init__).update(__signature__=signature, from_fields=True)
    __init__.__qualname__ = f"{cls.__qualname__}.__init__"
    return __init__


def _signature(cls: type) -> tuple[inspect.Signature, dict[str, str]]:
    """The signature, and the field behind each of its arguments."""
    annotations: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        annotations |= inspect.get_annotations(base)
    positional: list[_Parameter] = []
    keywords: list[_Parameter] = []
    field_names = {}
    for name, field in declared_fields(cls).items():
        if not field.init:
            continue
        annotation = annotations.get(name, _Parameter.empty)
        if typing.get_origin(annotation) is Converted:
            annotation = typing.get_args(annotation)[1]
        after_a_default = bool(positional) and positional[-1].default is not _Parameter.empty
        by_keyword = field.kw_only or (field.required and after_a_default)
        field_names[field.alias or name] = name
        (keywords if by_keyword else positional).append(
            _Parameter(
                field.alias or name,
                _Parameter.KEYWORD_ONLY if by_keyword else _Parameter.POSITIONAL_OR_KEYWORD,
                default=_Parameter.empty if field.required else field.default,
                annotation=annotation,
            )
        )
    keywords.sort(key=lambda parameter: parameter.name == "name")
    own = _Parameter("self", _Parameter.POSITIONAL_OR_KEYWORD)
    return inspect.Signature([own, *positional, *keywords], return_annotation=None), field_names


def _is_unannotated(signature: inspect.Signature) -> bool:
    required = (p for p in signature.parameters.values() if p.default is p.empty)
    return all(p.annotation is p.empty for p in required)


def take_sizes(module: Any, x: TensorType, rng: np.random.Generator) -> None:
    """Set a module's open sizes from the type of its input, and draw its arrays."""
    fields = fields_of(type(module))
    for name in open_sizes(module):
        measure = fields[name].measure
        assert measure is not None
        if not (length := measure(module, x)):
            raise ShapeError(f"{module.label}: rows of {x} do not tell {name}, so give it")
        setattr(module, name, length)
    module.validate()
    _fill_arrays(module, fields, {}, rng)


def _fill_arrays(
    module: Any, fields: Mapping[str, Field], given: Mapping[str, Any], rng: np.random.Generator
) -> None:
    """Fill the arrays that have an `initial`, or with open sizes give them placeholders.

    A placeholder lets `astype`, `freeze` and `set_multipliers` work before the sizes are known.
    """
    waiting = open_sizes(module)
    for name, field in fields.items():
        if field.initial is None or (shape := expected_shape(module, field)) is None:
            continue
        choice = given.get(f"{name}_init", vars(module).get(f"{name}_init"))
        rule = checks.checked(module.label, f"{name}_init", as_initializer, choice)
        if choice is not None and rule is None:
            if waiting:
                raise ConfigError(f"{module.label}: an array as {name}_init needs {waiting[0]}")
            values = as_float(choice)
        elif waiting:
            values = np.zeros(shape)
        else:
            chosen = rule or (field.initial(module) if callable(field.initial) else field.initial)
            values = (Constant(chosen) if isinstance(chosen, int | float) else chosen).draw(
                shape, rng
            )
        setattr(module, name, values if field.kind is Kind.BUFFER else values.astype(np.float32))
    for name, field in () if waiting else fields.items():
        if field.cleared_when_drawn:
            setattr(module, name, None)

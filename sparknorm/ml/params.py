"""Declaring a stage's params once: the check, default, getter and setter follow."""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from pyspark.ml.param import Param, Params

from sparknorm.core import checks
from sparknorm.core.records import Record, encode
from sparknorm.errors import ConfigError
from sparknorm.models.options import READING_OPTIONS, misspelt
from sparknorm.optim.fitting.settings import Option, param_name
from sparknorm.spark.internals import unowned_params
from sparknorm.spark.scoring.routes import ROUTE

C = TypeVar("C", bound=type)

_PARAMS_HEADING = "\n\nParams:\n"
NAME = checks.optional(checks.text)
NAMES = checks.optional(checks.sequence(checks.text))


class _Param(Param[Any]):
    check: checks.Check
    default: object


def param(name: str, check: checks.Check, doc: str, default: object = None) -> Param[Any]:
    """Declare a param on a stage's class, whose values must pass `check`.

    A value is kept in its JSON form, also an optimizer or another record, because Spark writes
    grids and defaults as JSON.
    """
    declared = _Param(unowned_params(), name, doc)
    declared.check, declared.default = check, default
    return declared


def _converted(stage: str, name: str, check: checks.Check, value: Any) -> Any:
    if value is not None:
        value = checks.checked(stage, name, check, value)
    return encode(value) if isinstance(value, Record | tuple) else value


class KeywordParams(Params):
    """The base of our stages. It takes every param as a keyword, and adds its getter and setter."""

    def __init__(self, **params: Any) -> None:
        super().__init__()
        # Each stage has its own copies of the params, so their errors can name its class.
        own = [p for p in self.params if isinstance(p, _Param)]
        for p in own:
            p.typeConverter = functools.partial(_converted, type(self).__name__, p.name, p.check)
        self._setDefault(**{p.name: p.default for p in own if p.default is not None})
        self.setParams(**params)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, value in list(vars(cls).items()):
            if isinstance(value, Param):
                _add_accessors(cls, name)
        _show_params(cls)

    def setParams(self, **params: Any) -> Self:
        """Set several params. None clears one."""
        for name, value in params.items():
            if not self.hasParam(name):
                hint = misspelt(name, [p.name for p in self.params])
                raise ConfigError(f"{type(self).__name__}: unknown param {name!r}; {hint}")
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._set(**{name: value})
        return self

    def _value(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None

    def _stated(self) -> dict[str, Any]:
        """The values of the params that are set, by name."""
        return {p.name: self.getOrDefault(p) for p in self.params if self.isSet(p)}

    def _one_of(self, single: str, several: str) -> Any:
        if self.isSet(single) and self.isSet(several):
            raise ConfigError(f"{type(self).__name__}: set {single} or {several}, not both")
        value = self._value(several if self.isSet(several) else single)
        if value is None:
            raise ConfigError(f"{type(self).__name__}: set {single} or {several}")
        return value


def params_for(options: Mapping[str, Option]) -> dict[str, Param[Any]]:
    """A param in camel case for each of these options."""
    return {
        param_name(name): param(
            param_name(name),
            option.check,
            option.doc,
            None if option.default is dataclasses.MISSING else option.default,
        )
        for name, option in options.items()
    }


def with_params(declared: Mapping[str, Param[Any]]) -> Callable[[C], C]:
    """A class decorator that adds these params, except those that the class already has."""

    def add(cls: C) -> C:
        for name in [name for name in declared if not hasattr(cls, name)]:
            setattr(cls, name, declared[name])
            _add_accessors(cls, name)
        _show_params(cls)
        return cls

    return add


def _show_params(cls: Any) -> None:
    """List the params in the signature and the docstring, where editors and `help` look."""
    found = dict(inspect.getmembers(cls, lambda member: isinstance(member, _Param)))
    shown = {name: (p.default, p.doc) for name, p in found.items()}
    if hasattr(cls, "setModule"):
        shown = {"module": shown.pop("module", (None, "the net that transforms rows")), **shown}
    lines = [
        textwrap.fill(f"{name}: {doc}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, (_, doc) in shown.items()
    ]
    own = inspect.cleandoc(cls.__doc__ or "").partition(_PARAMS_HEADING)[0]
    cls.__doc__ = own + _PARAMS_HEADING + "\n".join(lines)

    written = cls.__init__
    if list(inspect.signature(inspect.unwrap(written)).parameters) != ["self", "params"]:
        return  # A user's subclass with arguments of its own.
    is_own = "__init__" in vars(cls)

    @functools.wraps(written)
    def __init__(self: Any, **params: Any) -> None:  # noqa: N807
        (written if is_own else super(cls, type(self)).__init__)(self, **params)

    kinds = inspect.Parameter
    keywords = [kinds(name, kinds.KEYWORD_ONLY, default=both[0]) for name, both in shown.items()]
    signature = inspect.Signature([kinds("self", kinds.POSITIONAL_OR_KEYWORD), *keywords])
    vars(__init__)["__signature__"] = signature
    cls.__init__ = __init__


def _add_accessors(cls: type, name: str) -> None:
    suffix = name[0].upper() + name[1:]
    accessors = {
        f"get{suffix}": lambda self: self._value(name),
        f"set{suffix}": lambda self, value: self.setParams(**{name: value}),
    }
    for accessor, function in accessors.items():
        if accessor not in vars(cls):
            setattr(cls, accessor, function)


@with_params(params_for(READING_OPTIONS))
class TensorParams(KeywordParams):
    """The params of every stage that runs a net on each row."""

    route = param(
        "route", ROUTE, "how rows reach the module: auto, sql, parquet, arrow or pandas", "auto"
    )

"""Checks that turn an argument into its one canonical form, or say what it should have been.

Constructors, model files and job files all go through them.
"""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar

import numpy as np

from sparknorm.errors import ConfigError

T = TypeVar("T")
Check: TypeAlias = Callable[[Any], Any]


class ExpectedError(Exception):
    """Raised by a check, with words that complete "must be"."""


def checked(owner: str, name: str, check: Check, value: object) -> Any:
    try:
        return check(value)
    except ExpectedError as expected:
        raise ConfigError(f"{owner}: {name} must be {expected}, got {value!r:.80}") from None


def integer(minimum: int | None = None) -> Check:
    def check(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise ExpectedError("an integer")
        if minimum is not None and int(value) < minimum:
            raise ExpectedError(f"at least {minimum}")
        if not -(2**63) <= int(value) < 2**63:
            raise ExpectedError("within 64 bits")
        return int(value)

    return check


def number(
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: bool = False,
    below: bool = False,
    finite: bool = True,
) -> Check:
    """A float from `low` to `high`; `above` and `below` leave the ends out."""

    def check(value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
            raise ExpectedError("a number")
        result = float(value)
        if finite and math.isinf(result):
            raise ExpectedError("finite")
        if result < low or (above and result == low):
            raise ExpectedError(f"{'above' if above else 'at least'} {low:g}")
        if result > high or (below and result == high):
            raise ExpectedError(f"{'below' if below else 'at most'} {high:g}")
        return result

    return check


def flag(value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ExpectedError("true or false")
    return bool(value)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ExpectedError("a string")
    return value


def class_name(value: object) -> object:
    """What a label column can hold: text, a whole number or a boolean."""
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | int):
        raise ExpectedError("made of strings, integers or booleans")
    return value


def one_of(*choices: str) -> Check:
    def check(value: object) -> object:
        if not isinstance(value, str) or value not in choices:
            raise ExpectedError("one of " + ", ".join(map(repr, choices)))
        return value

    return check


def optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def sequence(check: Check, length: int | None = None) -> Check:
    def check_all(value: object) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple) or length not in (None, len(value)):
            raise ExpectedError("a list" if length is None else f"a list of {length}")
        return tuple(check(item) for item in value)

    return check_all


def pair(check: Check) -> Check:
    """(height, width), where one value stands for both."""
    both = sequence(check, 2)
    return lambda value: both(value if isinstance(value, list | tuple) else (value, value))


row_shape = optional(sequence(integer(1)))


def mapping(check: Check) -> Check:
    def check_all(value: object) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise ExpectedError("a table")
        return {text(key): check(item) for key, item in value.items()}

    return check_all


def json_value(value: object) -> object:
    """Anything that a model file can hold. Lists become tuples, so they compare after a load."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list | tuple):
        return sequence(json_value)(value)
    if isinstance(value, Mapping):
        return mapping(json_value)(value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise ExpectedError("made of numbers, strings, lists and dicts")


def suggestion(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    by_folded = {name.casefold(): name for name in known}
    if nearest := difflib.get_close_matches(str(word).casefold(), by_folded, n=1):
        return f"did you mean {by_folded[nearest[0]]!r}?"
    names = list(by_folded.values())
    return "choose from " + ", ".join(names[:30]) + (", ..." if names[30:] else "")


def call_with_options(function: Callable[..., T], options: Mapping[str, Any], owner: str) -> T:
    """Call with keywords that a user typed, naming any that is misspelt or missing."""
    parameters = inspect.signature(function).parameters
    for key in options:
        if key not in parameters:
            raise ConfigError(f"{owner}: unknown key {key!r}; {suggestion(key, parameters)}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in options:
            raise ConfigError(f"{owner}: {name} is missing")
    return function(**options)

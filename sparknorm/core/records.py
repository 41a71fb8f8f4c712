"""Small immutable settings (initializers, criteria, optimizers, schedules) that travel as JSON."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

from sparknorm.core import checks
from sparknorm.core.class_names import is_built_in, type_name, variant_of
from sparknorm.errors import ConfigError

R = TypeVar("R")

_FLOAT_TAG = "$float"


def setting(check: checks.Check, default: object = dataclasses.MISSING) -> Any:
    """A field of a `Record`, with the check that its values must pass."""
    return dataclasses.field(default=default, metadata={"check": check})


@dataclasses.dataclass(frozen=True)
class Record:
    """Subclasses are frozen dataclasses. Their JSON is `{"type": class name, field: value}`."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check = field.metadata.get("check", checks.json_value)
            value = checks.checked(
                type(self).__name__, field.name, check, getattr(self, field.name)
            )
            object.__setattr__(self, field.name, value)

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {"type": self._json_name(), **encode(values)}

    @classmethod
    def _json_name(cls) -> str:
        """The class's name, which for a user's class with a namesake says which one it is."""
        if is_built_in(cls):
            return cls.__name__
        family: type[Record] = next(base for base in cls.__mro__ if Record in base.__bases__)
        namesakes = [
            k for k in _descendants(family) if k.__name__.casefold() == cls.__name__.casefold()
        ]
        if len(namesakes) <= 1:
            return cls.__name__
        if [kind for kind in namesakes if _full_name(kind) == _full_name(cls)][-1] is not cls:
            raise ConfigError(
                f"the class {type_name(cls)} was defined again after this object was made from it; "
                "make the object again, or give each class its own name"
            )
        return _full_name(cls)

    @classmethod
    def parse(cls, value: object) -> Self:
        """Take an instance, its JSON, or just a class name. Serves as a check, too."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str):
            value = {"type": value}
        if not isinstance(value, Mapping) or "type" not in value:
            raise checks.ExpectedError(f"a {cls.__name__}, or a table with its type")
        options = decode(dict(value))
        name = str(options.pop("type"))
        kinds = [kind for kind in _descendants(cls) if not kind.__name__.startswith("_")] or [cls]
        # The later entries win: a bare name means ours, or else the user's newest class.
        known = {kind.__name__: kind for kind in sorted(kinds, key=is_built_in)}
        found = {key.casefold(): kind for key, kind in known.items()}.get(name.casefold())
        found = found or {_full_name(kind): kind for kind in kinds}.get(name)
        if found is None:
            raise ConfigError(f"unknown {cls.__name__} {name!r}; {checks.suggestion(name, known)}")
        return checks.call_with_options(found, options, found.__name__)


def _descendants(cls: type[R]) -> Iterator[type[R]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _descendants(subclass)


def _full_name(cls: type) -> str:
    return type_name(cls) + (f"({variant})" if (variant := variant_of(cls)) else "")


def encode(value: Any) -> Any:
    """A checked value as strict JSON, which has no infinity."""
    if isinstance(value, Record):
        return value.to_json()
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT_TAG: repr(value)}
    return value


def decode(value: Any) -> Any:
    """Bring infinities back. The field's check rebuilds tuples and records."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if isinstance(value, dict):
        if value.keys() == {_FLOAT_TAG}:
            return float(value[_FLOAT_TAG])
        return {key: decode(item) for key, item in value.items()}
    return value

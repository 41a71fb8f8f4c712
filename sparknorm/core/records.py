"""Small immutable settings (initializers, criteria, optimizers, schedules) that travel as JSON."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

from sparknorm.core import checks
from sparknorm.errors import ConfigError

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
        return {"type": type(self).__name__, **encode(values)}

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
        kinds = [kind for kind in cls._kinds() if not kind.__name__.startswith("_")]
        known = {kind.__name__: kind for kind in kinds or [cls]}
        for known_name, kind in known.items():
            if known_name.casefold() == name.casefold():
                return checks.call_with_options(kind, options, known_name)
        raise ConfigError(f"unknown {cls.__name__} {name!r}; {checks.suggestion(name, known)}")

    @classmethod
    def _kinds(cls) -> Iterator[type[Self]]:
        for subclass in cls.__subclasses__():
            yield subclass
            yield from subclass._kinds()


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

"""Caffe's rules for initial weights."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.random import generator
from sparknorm.core.records import Record, setting
from sparknorm.errors import ConfigError
from sparknorm.formats.caffe.message import Message, Word, enum, integer, number
from sparknorm.nn import init

_TYPES = [
    "constant",
    "uniform",
    "gaussian",
    "xavier",
    "msra",
    "positive_unitball",
    "bilinear",
    "sequence",
]
_FANS = {"FAN_IN": "in", "FAN_OUT": "out", "AVERAGE": "average"}


@dataclass(frozen=True)
class FillerParameter(Record):
    """A filler, with Caffe's fields and defaults. MyCaffe's "sequence" rises from `value` by 0.01.

    A gaussian with `sparse` = n keeps about n weights of each input, and zeroes the others.
    """

    type: str = setting(checks.one_of(*_TYPES), "constant")
    value: float = setting(checks.number(), 0.0)
    min: float = setting(checks.number(), 0.0)
    max: float = setting(checks.number(), 1.0)
    mean: float = setting(checks.number(), 0.0)
    std: float = setting(checks.number(0), 1.0)
    sparse: int = setting(checks.integer(-1), -1)
    variance_norm: str = setting(checks.one_of(*_FANS), "FAN_IN")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sparse >= 0 and self.type != "gaussian":
            raise ConfigError(f"FillerParameter: a {self.type} filler cannot be sparse")

    def fill(self, shape: Shape) -> Array:
        """Float32 values, drawn from the generator that `sparknorm.seed` restarts."""
        return self._draw(shape, generator()).astype(np.float32)

    def _draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        if (initializer := self.to_initializer()) is not None:
            return initializer.draw(shape, rng)
        if self.type == "gaussian":
            kept = rng.random(shape) < self.sparse / shape[0]
            return np.where(kept, rng.normal(self.mean, self.std, shape), 0)
        if self.type == "sequence":
            return self.value + 0.01 * np.arange(math.prod(shape)).reshape(shape)
        if self.type == "positive_unitball":
            values = 1 - rng.random(shape)
            return np.asarray(values / values.sum(tuple(range(1, len(shape))), keepdims=True))
        if len(shape) != 4 or shape[2] != shape[3]:
            raise ConfigError(f"a bilinear filler needs square 2-D kernels, got shape {shape}")
        tent = 1 - np.abs(np.arange(shape[3]) - (shape[3] - 1) / 2) / math.ceil(shape[3] / 2)
        return np.broadcast_to(np.outer(tent, tent), shape)

    def to_initializer(self) -> init.Initializer | None:
        """The equal initializer, where there is one."""
        return {
            "constant": init.Constant(self.value),
            "uniform": init.Uniform(self.min, self.max),
            "gaussian": init.Gaussian(self.mean, self.std) if self.sparse < 0 else None,
            "xavier": init.Xavier(_FANS[self.variance_norm]),
            "msra": init.Kaiming(_FANS[self.variance_norm]),
        }.get(self.type)

    @classmethod
    def from_initializer(cls, initializer: init.Initializer) -> Self:
        """The filler that draws as `initializer` does."""
        match initializer:
            case init.Constant(value):
                return cls(value=value)
            case init.Uniform(low, high):
                return cls("uniform", min=low, max=high)
            case init.Gaussian(mean, std):
                return cls("gaussian", mean=mean, std=std)
            case init.Xavier(fan) | init.Kaiming(fan):
                kind = "xavier" if isinstance(initializer, init.Xavier) else "msra"
                return cls(kind, variance_norm={ours: name for name, ours in _FANS.items()}[fan])
        raise ConfigError(f"Caffe has no filler like {initializer}")

    def prototxt_fields(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as a prototxt spells them."""
        changed = changed_fields(self)
        if "variance_norm" in changed:
            changed["variance_norm"] = Word(self.variance_norm)
        return {"type": self.type} | changed


def changed_fields(record: Record) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default}


def read_filler(owner: Message, name: str, default: float = 0.0) -> FillerParameter:
    """The filler block `name`, or the constant `default` without one."""
    block = owner.child(name)
    if name not in owner:
        return FillerParameter(value=default)
    kinds = dict.fromkeys(("value", "min", "max", "mean", "std"), number)
    readers = {"type": str, "sparse": integer, "variance_norm": enum(*_FANS), **kinds}
    values: dict[str, Any] = {key: block.get(key, kind, None) for key, kind in readers.items()}
    try:
        return FillerParameter(**{key: value for key, value in values.items() if key in block})
    except ConfigError as error:
        raise block.error(str(error)) from None

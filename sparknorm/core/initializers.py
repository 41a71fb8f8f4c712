"""The rules that draw a parameter's first values."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.records import Record, setting

_FANS = checks.one_of("in", "out", "average")


@dataclass(frozen=True)
class Initializer(Record):
    """Fills an array of shape (outputs, inputs, *kernel)."""

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must implement draw(shape, rng)")


@dataclass(frozen=True)
class Constant(Initializer):
    """Every entry is `value`."""

    value: float = setting(checks.number(), 0.0)

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        return np.full(shape, self.value)


@dataclass(frozen=True)
class Uniform(Initializer):
    """Uniform from `low` to `high`."""

    low: float = setting(checks.number(), 0.0)
    high: float = setting(checks.number(), 1.0)

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        return self.low + (self.high - self.low) * rng.random(shape)


@dataclass(frozen=True)
class Gaussian(Initializer):
    """Normal with the given mean and standard deviation."""

    mean: float = setting(checks.number(), 0.0)
    std: float = setting(checks.number(0), 1.0)

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        return rng.normal(self.mean, self.std, shape)


@dataclass(frozen=True)
class Xavier(Initializer):
    """Uniform with variance 1 / fan, where `fan` is "in", "out" or their "average"."""

    fan: str = setting(_FANS, "average")

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        bound = math.sqrt(3 / _fan(shape, self.fan))
        return rng.uniform(-bound, bound, shape)


@dataclass(frozen=True)
class Kaiming(Initializer):
    """Normal with variance 2 / fan, for layers before a ReLU. Caffe calls it msra."""

    fan: str = setting(_FANS, "in")

    def draw(self, shape: Shape, rng: np.random.Generator) -> Array:
        return rng.normal(0, math.sqrt(2 / _fan(shape, self.fan)), shape)


def _fan(shape: Shape, which: str) -> float:
    fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
    return {"in": fan_in, "out": fan_out, "average": (fan_in + fan_out) / 2}[which]


def as_initializer(value: Any) -> Initializer | None:
    """The check of a `weight_init`. An array of values is no rule, so it gives None."""
    if isinstance(value, Initializer | dict | str):
        return Initializer.parse(value)
    return Constant(value) if value is not None and np.ndim(value) == 0 else None


def fan_in_uniform(fan_in: int) -> Initializer:
    """The default of BigDL and PyTorch for linear and convolution layers."""
    bound = 1 / math.sqrt(fan_in)  # Unlike a power, a root rounds alike on every system.
    return Uniform(-bound, bound)

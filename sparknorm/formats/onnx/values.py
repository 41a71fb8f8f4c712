"""What an ONNX value is while a graph is read, and what an operator's converter works with.

The graph is traced with two *probes*: two choices of size for each free axis. Shape arithmetic is
then plain NumPy, done once for each probe, and a size that differs between them is a free one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array, Shape
from sparknorm.errors import FormatError
from sparknorm.formats.guards import Budget

PROBES = (0, 1)
MAX_ROW_VALUES = 2**31


@dataclass(eq=False)
class Tensor:
    """A batch of rows that depends on the input: `layer` applied to `sources`, or an input."""

    shapes: tuple[Shape, ...]
    layer: nn.Module | None = None
    sources: tuple[Tensor, ...] = ()
    name: str = ""
    readers: int = 0

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    @property
    def row(self) -> tuple[int | None, ...]:
        """The shape of one row, with None for a free size."""
        return tuple(a if a == b else None for a, b in zip(*self.shapes, strict=True))[1:]

    def axis(self, axis: int) -> int:
        """The axis counted from the front. Work along the first would depend on the partitions."""
        if not -self.rank <= axis < self.rank:
            raise FormatError(f"a tensor with {self.rank} axes has no axis {axis}")
        if axis % self.rank == 0:
            raise FormatError("it works along the batch axis, which would mix rows")
        return int(axis % self.rank)


@dataclass(frozen=True, eq=False)
class Sizes:
    """Numbers computed from a free size, for each probe."""

    arrays: tuple[Array, ...]


@dataclass(frozen=True)
class Magnitude:
    """max((sum(|source|^p) + eps)^exponent, floor) over `axes`, with max|source| for p = inf.

    No layer computes it: dividing `source` by it gives one normalizing layer.
    """

    source: Tensor
    axes: Shape
    p: float
    exponent: float = 1.0
    eps: float = 0.0
    floor: float = 0.0

    @property
    def is_norm(self) -> bool:
        return math.isclose(self.exponent * (1 if self.p == math.inf else self.p), 1, rel_tol=1e-6)


# Arrays are constants.
Value: TypeAlias = Tensor | Sizes | Magnitude | Array


class Trace:
    """The layers found so far, in order."""

    def __init__(self, opset: int, budget: Budget) -> None:
        self.opset = opset
        self.budget = budget
        self.tensors: list[Tensor] = []

    def add(self, layer: nn.Module, *sources: Value) -> Tensor:
        tensors = tuple(map(tensor, sources))
        self.budget.spend(sum(array.size for array in layer.parameters().values()))
        rows: dict[tuple[Shape, ...], Shape] = {}
        shapes = []
        for probe in PROBES:
            given = tuple(source.shapes[probe][1:] for source in tensors)
            if given not in rows:
                empty = tuple(np.empty((0, *row), np.float32) for row in given)
                rows[given] = layer.predict(empty if layer.takes_several else empty[0]).shape[1:]
            if math.prod(rows[given]) > MAX_ROW_VALUES:
                raise FormatError(f"rows of shape {rows[given]} are over the limit of 2^31 values")
            shapes.append((tensors[0].shapes[probe][0], *rows[given]))
        self.tensors.append(Tensor(tuple(shapes), layer, tensors))
        return self.tensors[-1]

    def fold(self, function: Callable[..., Any], *values: Value) -> Array | Sizes:
        """Compute with constants and sizes now. A function that enlarges them must pay first."""
        varies = any(isinstance(value, Sizes) for value in values)
        results = []
        for probe in PROBES if varies else PROBES[:1]:
            results.append(np.asarray(function(*(probed(value, probe) for value in values))))
            self.budget.spend(results[-1].size)
        return sizes(results)


def sizes(arrays: Sequence[Array]) -> Array | Sizes:
    return (
        Sizes(tuple(arrays))
        if arrays[1:] and not np.array_equal(arrays[0], arrays[1])
        else arrays[0]
    )


def is_known(*values: Value) -> bool:
    """Whether these can be folded, without any input."""
    return all(isinstance(value, np.ndarray | Sizes) for value in values)


def probed(value: Value, probe: int) -> Array:
    return value.arrays[probe] if isinstance(value, Sizes) else constant(value)


def tensor(value: Value | None) -> Tensor:
    if isinstance(value, Magnitude):
        raise FormatError("a norm or sum is supported only as the divisor of its own input")
    if not isinstance(value, Tensor):
        raise FormatError("its data must be computed from the model's input, not be a constant")
    return value


def constant(value: object) -> Array:
    if not isinstance(value, np.ndarray):
        raise FormatError("its weights and settings must be constants")
    return value


def scalar(value: Value | float) -> float:
    """A number as it was probably typed: 1e-05 for the float32 9.99999974e-06."""
    if isinstance(value, int | float):
        return float(value)
    if constant(value).size != 1:
        raise FormatError(f"it supports one number here, not shape {constant(value).shape}")
    number = constant(value).flat[0]
    return float(str(number) if isinstance(number, np.float32) else number)


def integers(value: Value | Sequence[int]) -> Shape:
    """An attribute or a constant input: operators moved from one to the other over the opsets."""
    array = np.array(value) if isinstance(value, Sequence) else constant(value)
    if array.size > 64:
        raise FormatError(f"a list of {array.size} axes or sizes is too long")
    return tuple(int(item) for item in array.flat)

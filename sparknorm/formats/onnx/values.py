"""What an ONNX value is while a graph is read, and what an operator's converter works with.

The graph is traced with two *probes*: two choices of size for each free axis. Shape arithmetic is
then plain NumPy, done once for each probe.

Two probes can agree by chance, as they do on `H % 2`. So each size also has an *origin*, which
says whether it is fixed, is the size of one particular free axis, or was computed from such sizes.
Only a fixed size may become a layer's setting.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sparknorm import nn
from sparknorm.arrays import Array, Shape
from sparknorm.core.signature import FLOAT, TensorType
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import in_form_for, output_types
from sparknorm.errors import FormatError
from sparknorm.formats.guards import Budget
from sparknorm.internal import internal
from sparknorm.nn.layers.sliding import Sliding

PROBES = (0, 1)
MAX_ROW_VALUES = 2**31

# The origins of sizes. A PRODUCT was made by multiplying only, and COMPUTED stands for any other
# arithmetic. Each free axis other than the batch gets a number of its own above these.
COMPUTED, PRODUCT, FIXED, BATCH = -2, -1, 0, 1


@dataclass(eq=False)
class Tensor:
    """A batch of rows that depends on the input: `layer` applied to `sources`, or an input.

    Attributes:
        operator: Set in place of `layer` where no layer computes the tensor. It may still turn out
            to be a step within one, as Erf is in GELU. If not, `problem` says why it is refused.
        mean_of: The tensor and the axes of which this is the mean, with those axes kept.
        truncated: Whether these integers were cast from floats, which no layer really does.
    """

    shapes: tuple[Shape, ...]
    origins: Shape
    layer: nn.Module | None = None
    sources: tuple[Tensor, ...] = ()
    name: str = ""
    readers: int = 0
    kind: str = FLOAT
    operator: str = ""
    problem: str = ""
    mean_of: tuple[Tensor, Shape] | None = None
    truncated: bool = False

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    @property
    def row(self) -> tuple[int | None, ...]:
        """The shape of one row, with None for a free size."""
        axes = zip(self.shapes[0], self.origins, strict=True)
        return tuple(size if origin == FIXED else None for size, origin in axes)[1:]

    def axis(self, axis: int) -> int:
        """The axis counted from the front. Work along the first would depend on the partitions."""
        if not -self.rank <= axis < self.rank:
            raise FormatError(f"a tensor with {self.rank} axes has no axis {axis}")
        if axis % self.rank == 0:
            raise FormatError("it works along the batch axis, which would mix rows")
        return int(axis % self.rank)


@dataclass(frozen=True, eq=False)
class ProbedSizes:
    """An array, for each probe, in which at least one number depends on a free size."""

    arrays: tuple[Array, ...]
    origins: Array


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
Operand: TypeAlias = Tensor | ProbedSizes | Magnitude | Array


class Trace:
    """The layers found so far, in order. A reading rule calls `add`, and may ask for `opset`."""

    def __init__(self, opset: int, budget: Budget) -> None:
        self.opset = opset
        self.budget = budget
        self.tensors: list[Tensor] = []
        self._unused_origins = itertools.count(BATCH + 1)

    @internal
    def origins(self, shapes: Sequence[Shape], sources: Sequence[Tensor] = ()) -> Shape:
        """The origin of each axis. One that a layer only kept or moved has that of its source."""

        def origin(axis: int, probed_sizes: Shape) -> int:
            if len(set(probed_sizes)) == 1:
                return FIXED
            if axis == 0:
                return BATCH
            for source in sources:
                theirs = list(zip(*source.shapes, strict=True))
                for place in (axis, *range(1, source.rank)):
                    if theirs[place : place + 1] == [probed_sizes]:
                        return source.origins[place]
            return next(self._unused_origins)

        return tuple(origin(*each) for each in enumerate(zip(*shapes, strict=True)))

    def add(self, layer: nn.Module, *sources: Operand) -> Tensor:
        """Record that `layer` is applied to `sources`, and give its output."""
        tensors = tuple(map(tensor, sources))
        self.budget.spend(sum(array.size for array in layer.parameters().values()))
        if len(tensors) != 1 and not layer.takes_several:
            raise FormatError(f"{layer.label} cannot take {len(tensors)} inputs")
        graph, shapes = trace(layer, in_form_for(layer, tensors)), []
        for probe in PROBES:
            types = (TensorType(source.kind, source.shapes[probe][1:]) for source in tensors)
            result = output_types(graph, in_form_for(layer, types))
            if not isinstance(result, TensorType) or result.first_axis:
                raise FormatError(f"{layer.label} must give one tensor, with the rows first")
            row = result.batch_shape[1:]
            if math.prod(row) > MAX_ROW_VALUES:
                raise FormatError(f"rows of shape {row} are over the limit of 2^31 values")
            shapes.append((tensors[0].shapes[probe][0], *row))
        if isinstance(layer, Sliding):
            # A long stride can shrink both probes to one size, though the axis is still free.
            for axis in (2, 3):
                if tensors[0].origins[axis] != FIXED and shapes[0][axis] == shapes[1][axis]:
                    shapes[1] = (*shapes[1][:axis], shapes[1][axis] + 1, *shapes[1][axis + 1 :])
        y = Tensor(tuple(shapes), self.origins(shapes, tensors), layer, tensors, kind=result.kind)
        y.truncated = y.kind != FLOAT and any(source.truncated for source in tensors)
        self.tensors.append(y)
        return y

    @internal
    def add_step(self, operator: str, problem: str, x: Tensor, shrunk: Shape = ()) -> Tensor:
        """Record what no layer computes alone. It has the shape of `x`, with 1 on `shrunk`."""
        shapes = tuple(
            tuple(1 if axis in shrunk else size for axis, size in enumerate(shape))
            for shape in x.shapes
        )
        y = Tensor(shapes, self.origins(shapes, [x]), None, (x,), kind=x.kind)
        y.operator, y.problem = operator, problem
        self.tensors.append(y)
        return y

    @internal
    def fold(self, function: Callable[..., ArrayLike], *values: Operand) -> Array | ProbedSizes:
        """Compute an element-wise function of constants and sizes now."""

        def within_budget(*arrays: Array) -> ArrayLike:
            self.budget.spend(np.broadcast(*arrays).size if arrays[1:] else 0)
            return function(*arrays)

        results = self._for_each_probe(within_budget, values)
        if not results[1:]:
            return results[0]
        operands = np.stack(np.broadcast_arrays(*map(origins_of, values)))
        is_product = (operands != COMPUTED).all(axis=0) & (function is np.multiply)
        origins = np.where(is_product, PRODUCT, COMPUTED)
        return sizes(results, np.where((operands == FIXED).all(axis=0), FIXED, origins))

    @internal
    def rearrange(
        self, function: Callable[..., ArrayLike], *values: Operand
    ) -> Array | ProbedSizes:
        """Pick, move or repeat constants and sizes now. Each number keeps its origin."""
        results = self._for_each_probe(function, values)
        if not results[1:]:
            return results[0]
        return sizes(results, np.asarray(function(*map(origins_of, values))))

    def _for_each_probe(
        self, function: Callable[..., ArrayLike], values: Sequence[Operand]
    ) -> list[Array]:
        """The results for each probe. A function that enlarges arrays must spend for it first."""
        varies = any(isinstance(value, ProbedSizes) for value in values)
        results = []
        for probe in PROBES if varies else PROBES[:1]:
            results.append(np.asarray(function(*(probed(value, probe) for value in values))))
            self.budget.spend(results[-1].size)
        return results


def sizes(arrays: Sequence[Array], origins: Array) -> Array | ProbedSizes:
    """The arrays of the probes as one value, which is a constant if every number is fixed."""
    return arrays[0] if (origins == FIXED).all() else ProbedSizes(tuple(arrays), origins)


def origins_of(value: Operand) -> Array:
    if isinstance(value, ProbedSizes):
        return value.origins
    return np.broadcast_to(FIXED, constant(value).shape)


def is_known(*values: Operand) -> bool:
    """Whether these are all constants or sizes, so that no rows are needed to compute with them."""
    return all(isinstance(value, np.ndarray | ProbedSizes) for value in values)


def probed(value: Operand, probe: int) -> Array:
    return value.arrays[probe] if isinstance(value, ProbedSizes) else constant(value)


def tensor(value: Operand | None) -> Tensor:
    if isinstance(value, Magnitude):
        raise FormatError("a norm or sum is supported only as the divisor of its own input")
    if not isinstance(value, Tensor):
        raise FormatError("its data must be computed from the model's input, not be a constant")
    return value


def constant(value: object) -> Array:
    if isinstance(value, ProbedSizes):
        raise FormatError(
            "a setting is computed from a free size; export the model with that size fixed"
        )
    if not isinstance(value, np.ndarray):
        raise FormatError("its weights and settings must be constants")
    return value


def scalar(value: Operand | float) -> float:
    """A number as it was probably typed: 1e-05 for the float32 9.99999974e-06."""
    if isinstance(value, int | float):
        return float(value)
    if constant(value).size != 1:
        raise FormatError(f"it supports one number here, not shape {constant(value).shape}")
    number = constant(value).flat[0]
    return float(str(number) if isinstance(number, np.float32) else number)


def integers(value: Operand | Sequence[int]) -> Shape:
    """The numbers in an attribute or a constant input. Which of the two depends on the opset."""
    array = np.array(value) if isinstance(value, Sequence) else constant(value)
    if array.size > 64:
        raise FormatError(f"a list of {array.size} axes or sizes is too long")
    return tuple(int(item) for item in array.flat)

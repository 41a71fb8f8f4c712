"""Layers that take a tuple of tensors and give one."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import config
from sparknorm.core.module import Module
from sparknorm.errors import ShapeError
from sparknorm.nn.shapes import checked_axis

Tensors = tuple[Array, ...]


class _Join(Module):
    @property
    def takes_several(self) -> bool:
        return True

    def _tensors(self, x: Tensors) -> Tensors:
        """The inputs in their common float type."""
        if not isinstance(x, tuple) or not x:
            raise ShapeError(f"{self.label}: expected a tuple of tensors")
        dtype = np.result_type(*x)
        return tuple(part.astype(dtype, copy=False) for part in x)

    def _broadcastable(self, x: Tensors) -> Tensors:
        """Sizes of 1 stretch, but the numbers of axes must agree, so that rows stay rows."""
        x = self._tensors(x)
        shapes = [part.shape for part in x]
        ranks_agree = len({len(shape) for shape in shapes}) == 1
        if not ranks_agree or any(len(set(sizes) - {1}) > 1 for sizes in zip(*shapes, strict=True)):
            raise ShapeError(f"{self.label}: the shapes {shapes} do not match")
        return x


class Add(_Join):
    """The sum of the inputs, each times its coefficient if there are any."""

    coefficients: tuple[float, ...] | None = config(
        checks.optional(checks.sequence(checks.number())), None
    )

    def __init__(
        self, coefficients: Sequence[float] | None = None, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.coefficients = coefficients  # type: ignore[assignment]

    def apply(self, x: Tensors, ctx: Context) -> tuple[Array, Pullback]:
        terms = self._broadcastable(x)
        factors = self.coefficients or (1.0,) * len(terms)
        if len(factors) != len(terms):
            raise ShapeError(f"{self.label}: {len(factors)} coefficients for {len(terms)} inputs")

        def scaled(parts: Sequence[Array]) -> list[Array]:
            return [part if c == 1 else part * c for part, c in zip(parts, factors, strict=True)]

        return reduce(np.add, scaled(terms)), lambda g: _gradients(scaled([g] * len(x)), x)


class Multiply(_Join):
    """The product of the inputs."""

    def apply(self, x: Tensors, ctx: Context) -> tuple[Array, Pullback]:
        terms = self._broadcastable(x)

        def pullback(g: Array) -> Tensors:
            others = [terms[:i] + terms[i + 1 :] for i in range(len(terms))]
            return _gradients([reduce(np.multiply, rest, g) for rest in others], x)

        return reduce(np.multiply, terms), pullback


class Maximum(_Join):
    """The largest of the inputs. The first maximum gets the gradient."""

    def apply(self, x: Tensors, ctx: Context) -> tuple[Array, Pullback]:
        terms = self._broadcastable(x)

        def pullback(g: Array) -> Tensors:
            winner = np.argmax(np.broadcast_arrays(*terms), axis=0)
            return _gradients([g * (winner == i) for i in range(len(terms))], x)

        return reduce(np.maximum, terms), pullback


class Concat(_Join):
    """The inputs end to end along `axis`."""

    axis: int = config(checks.integer(), 1)

    def __init__(self, axis: int = 1, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.axis = axis

    def apply(self, x: Tensors, ctx: Context) -> tuple[Array, Pullback]:
        parts = self._tensors(x)
        shapes = [part.shape for part in parts]
        axis = checked_axis(self, self.axis, shapes[0])
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise ShapeError(f"{self.label}: the shapes {shapes} differ outside axis {axis}")
        edges = np.cumsum([shape[axis] for shape in shapes[:-1]], dtype=int)
        return np.concatenate(parts, axis), lambda g: _gradients(np.split(g, edges, axis), x)


def _gradients(parts: Sequence[Array], x: Tensors) -> Tensors:
    pairs = zip(parts, x, strict=True)
    return tuple(_unbroadcast(g, like.shape).astype(like.dtype, copy=False) for g, like in pairs)


def _unbroadcast(g: Array, shape: Shape) -> Array:
    stretched = tuple(axis for axis, size in enumerate(shape) if size != g.shape[axis])
    return np.asarray(g.sum(stretched, keepdims=True)) if stretched else g

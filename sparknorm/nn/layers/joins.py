"""Layers that take a tuple of tensors and give one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import Converted, config
from sparknorm.core.module import Module
from sparknorm.core.signature import Meaning, TensorType
from sparknorm.errors import ShapeError
from sparknorm.nn.layers.shapes import checked_axis
from sparknorm.nn.layers.sums import sum_over
from sparknorm.plan import Addition, Instructions

Tensors = tuple[Array, ...]


class _Join(Module):
    takes_several = True

    def _tensors(self, x: Tensors) -> Tensors:
        """The inputs in their common float type."""
        if not isinstance(x, tuple) or not x:
            raise ShapeError(f"{self.label}: expected a tuple of tensors")
        dtype = np.result_type(*x)
        return tuple(part.astype(dtype, copy=False) for part in x)

    def output_type(self, x: tuple[TensorType, ...]) -> TensorType:
        if not isinstance(x, tuple) or not x:
            raise ShapeError(f"{self.label}: expected a tuple of tensors")
        joined = x[0].reshaped(self._output_shape([part.batch_shape for part in x]))
        if len({part.kind for part in x}) > 1:
            raise ShapeError(f"{self.label}: its inputs hold different kinds of values: {x}")
        counts = [part.id_count for part in x if part.id_count is not None]
        return replace(joined, id_count=max(counts) if len(counts) == len(x) else None)

    def _broadcastable(self, x: Tensors) -> Tensors:
        x = self._tensors(x)
        self._output_shape([part.shape for part in x])
        return x

    def _output_shape(self, shapes: list[Shape]) -> Shape:
        """The broadcast shape. The numbers of axes must agree, so that rows stay rows."""
        ranks_agree = len({len(shape) for shape in shapes}) == 1
        if not ranks_agree or any(len(set(sizes) - {1}) > 1 for sizes in zip(*shapes, strict=True)):
            raise ShapeError(f"{self.label}: the shapes {shapes} do not match")
        return tuple(max(set(sizes) - {1}, default=1) for sizes in zip(*shapes, strict=True))


class Add(_Join):
    """The sum of the inputs, each times its coefficient if there are any."""

    coefficients: Converted[tuple[float, ...] | None, Sequence[float] | None] = config(
        checks.optional(checks.sequence(checks.number())), default=None
    )

    def apply(self, x: Tensors, ctx: Context) -> tuple[Array, Pullback]:
        terms = self._broadcastable(x)
        factors = self.coefficients or (1.0,) * len(terms)

        def scaled(parts: Sequence[Array]) -> list[Array]:
            return [part if c == 1 else part * c for part, c in zip(parts, factors, strict=True)]

        return reduce(np.add, scaled(terms)), lambda g: _gradients(scaled([g] * len(x)), x)

    def inference_instructions(self) -> Instructions:
        (run,) = super().inference_instructions()
        return [run if self.coefficients else Addition(run)]

    def output_meaning(self, given: Meaning) -> Meaning:
        shares = self.coefficients or ()
        averages = math.isclose(sum(shares), 1, rel_tol=1e-6) and min(shares) >= 0
        if given is Meaning.PROBABILITIES and averages:
            return given
        # A sum of log-probabilities is a valid score, though no longer normalized.
        return (
            Meaning.SCORES if given is Meaning.LOG_PROBABILITIES else super().output_meaning(given)
        )

    def _output_shape(self, shapes: list[Shape]) -> Shape:
        if self.coefficients and len(self.coefficients) != len(shapes):
            raise ShapeError(
                f"{self.label}: {len(self.coefficients)} coefficients for {len(shapes)} inputs"
            )
        return super()._output_shape(shapes)


class Multiply(_Join):
    """The product of the inputs."""

    def apply(self, x: Tensors, ctx: Context) -> tuple[Array, Pullback]:
        terms = self._broadcastable(x)

        def pullback(g: Array) -> Tensors:
            others = [terms[:i] + terms[i + 1 :] for i in range(len(terms))]
            return _gradients([reduce(np.multiply, rest, g) for rest in others], x)

        return reduce(np.multiply, terms), pullback

    def output_meaning(self, given: Meaning) -> Meaning:
        return given if given is Meaning.PROBABILITIES else super().output_meaning(given)


class Maximum(_Join):
    """The largest of the inputs. The first maximum gets the gradient."""

    def apply(self, x: Tensors, ctx: Context) -> tuple[Array, Pullback]:
        terms = self._broadcastable(x)

        def pullback(g: Array) -> Tensors:
            winner = np.argmax(np.broadcast_arrays(*terms), axis=0)
            return _gradients([g * (winner == i) for i in range(len(terms))], x)

        return reduce(np.maximum, terms), pullback

    def output_meaning(self, given: Meaning) -> Meaning:
        return given


class Concat(_Join):
    """The inputs end to end along `axis`."""

    moves_values = True

    axis: int = config(checks.integer(), default=1)

    def apply(self, x: Tensors, ctx: Context) -> tuple[Array, Pullback]:
        parts = self._tensors(x)
        shapes = [part.shape for part in parts]
        axis = self.axis % len(self._output_shape(shapes))
        edges = np.cumsum([shape[axis] for shape in shapes[:-1]], dtype=int)
        return np.concatenate(parts, axis), lambda g: _gradients(np.split(g, edges, axis), x)

    def _output_shape(self, shapes: list[Shape]) -> Shape:
        first = shapes[0]
        axis = checked_axis(self, self.axis, first)
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise ShapeError(f"{self.label}: the shapes {shapes} differ outside axis {axis}")
        return (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])


def _gradients(parts: Sequence[Array], x: Tensors) -> Tensors:
    pairs = zip(parts, x, strict=True)
    return tuple(_unbroadcast(g, like.shape).astype(like.dtype, copy=False) for g, like in pairs)


def _unbroadcast(g: Array, shape: Shape) -> Array:
    stretched = tuple(axis for axis, size in enumerate(shape) if size != g.shape[axis])
    return sum_over(g, stretched)

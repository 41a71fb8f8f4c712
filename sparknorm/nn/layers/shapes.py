"""Layers that move values without changing them."""

import math
from collections.abc import Sequence

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import Converted, config
from sparknorm.core.module import Module
from sparknorm.core.signature import TensorType
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.plan import Instructions


def checked_axis(module: Module, axis: int, shape: Shape) -> int:
    """The axis counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(f"{module.label}: shape {shape} has no axis {axis}")
    return axis % len(shape)


class Identity(Module):
    """y = x."""

    keeps_shape = works_value_by_value = moves_values = True

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return x, lambda g: g

    def inference_instructions(self) -> Instructions:
        return []


class _Reshaping(Module):
    moves_values = True

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return x.reshape(self._output_shape(x.shape)), lambda g: g.reshape(x.shape)

    def output_type(self, x: TensorType) -> TensorType:
        return x.reshaped(self._output_shape(x.batch_shape))

    def _output_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError


class Flatten(_Reshaping):
    """Merge the axes from `start_axis` to `end_axis` into one."""

    start_axis: int = config(checks.integer(), default=1)
    end_axis: int = config(checks.integer(), default=-1)

    def _output_shape(self, shape: Shape) -> Shape:
        start = checked_axis(self, self.start_axis, shape)
        stop = checked_axis(self, self.end_axis, shape) + 1
        if start >= stop:
            raise ShapeError(f"{self.label}: start_axis is after end_axis in shape {shape}")
        return (*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


class Reshape(_Reshaping):
    """Give each row the shape `shape`, in which -1 takes what is left and 0 keeps an input size."""

    shape: Converted[Shape, Sequence[int]] = config(checks.sequence(checks.integer(-1)))

    def validate(self) -> None:
        if self.shape.count(-1) > 1:
            raise ConfigError(f"{self.label}: only one size may be -1, got {self.shape}")

    def _output_shape(self, shape: Shape) -> Shape:
        row = shape[1:]
        sizes = [
            row[i] if length == 0 and i < len(row) else length
            for i, length in enumerate(self.shape)
        ]
        if -1 in sizes:
            sizes[sizes.index(-1)] = math.prod(row) // max(-math.prod(sizes), 1)
        if math.prod(sizes) != math.prod(row):
            raise ShapeError(f"{self.label}: rows of shape {row} do not fit {self.shape}")
        return (shape[0], *sizes)


class Permute(Module):
    """Reorder the axes, the batch axis included. Those left out of `order` follow it."""

    moves_values = True

    order: Converted[Shape, Sequence[int]] = config(checks.sequence(checks.integer(0)))

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        order = self._full_order(x.shape)
        return x.transpose(order), lambda g: g.transpose(np.argsort(order))

    def output_type(self, x: TensorType) -> TensorType:
        shape = x.batch_shape
        return x.reshaped(tuple(shape[axis] for axis in self._full_order(shape)))

    def _full_order(self, shape: Shape) -> Shape:
        order = (*self.order, *(axis for axis in range(len(shape)) if axis not in self.order))
        if len(order) != len(shape):
            raise ShapeError(f"{self.label}: order {self.order} does not fit shape {shape}")
        return order

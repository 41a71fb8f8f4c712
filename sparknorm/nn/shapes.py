"""Layers that move values without changing them."""

import math
from collections.abc import Sequence

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import config
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.plan import PlanBuilder, Slot


def checked_axis(module: Module, axis: int, shape: Shape) -> int:
    """The axis counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(f"{module.label}: shape {shape} has no axis {axis}")
    return axis % len(shape)


class Identity(Module):
    """y = x."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return x, lambda g: g

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        return x


class Flatten(Module):
    """Merge the axes from `start_axis` to `end_axis` into one."""

    start_axis: int = config(checks.integer(), 1)
    end_axis: int = config(checks.integer(), -1)

    def __init__(self, start_axis: int = 1, end_axis: int = -1, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.start_axis = start_axis
        self.end_axis = end_axis

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        start = checked_axis(self, self.start_axis, x.shape)
        stop = checked_axis(self, self.end_axis, x.shape) + 1
        if start >= stop:
            raise ShapeError(f"{self.label}: start_axis is after end_axis in shape {x.shape}")
        y = x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])
        return y, lambda g: g.reshape(x.shape)


class Reshape(Module):
    """Give each row the shape `shape`, in which -1 takes what is left and 0 keeps an input size."""

    shape: Shape = config(checks.sequence(checks.integer(-1)))

    def __init__(self, shape: Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.shape = shape  # type: ignore[assignment]
        self.validate()

    def validate(self) -> None:
        if self.shape.count(-1) > 1:
            raise ConfigError(f"{self.label}: only one size may be -1, got {self.shape}")

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        row = x.shape[1:]
        sizes = [
            row[i] if size == 0 and i < len(row) else size for i, size in enumerate(self.shape)
        ]
        if -1 in sizes:
            sizes[sizes.index(-1)] = math.prod(row) // max(-math.prod(sizes), 1)
        if math.prod(sizes) != math.prod(row):
            raise ShapeError(f"{self.label}: rows of shape {row} do not fit {self.shape}")
        return x.reshape(len(x), *sizes), lambda g: g.reshape(x.shape)


class Permute(Module):
    """Reorder the axes, the batch axis included. Those left out of `order` follow it."""

    order: Shape = config(checks.sequence(checks.integer(0)))

    def __init__(self, order: Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.order = order  # type: ignore[assignment]

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        order = (*self.order, *(axis for axis in range(x.ndim) if axis not in self.order))
        if len(order) != x.ndim:
            raise ShapeError(f"{self.label}: order {self.order} does not fit shape {x.shape}")
        return x.transpose(order), lambda g: g.transpose(np.argsort(order))

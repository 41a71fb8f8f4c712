"""Layers that take parts of each row."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, arrays_in
from sparknorm.core.fields import Converted, config
from sparknorm.core.module import Module
from sparknorm.core.signature import TensorType
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.nn.layers.shapes import checked_axis


def _sections(value: object) -> object:
    if isinstance(value, list | tuple):
        return checks.sequence(checks.integer(1))(value)
    return checks.integer(2)(value)


def _offsets(value: object) -> object:
    return checks.sequence(checks.integer(0))(
        tuple(value) if isinstance(value, Sequence) else (value,)
    )


def _row_axis(module: Module, axis: int, shape: Shape) -> int:
    if (found := checked_axis(module, axis, shape)) == 0:
        raise ShapeError(f"{module.label}: axis {axis} of shape {shape} is the batch axis")
    return found


class Slice(Module):
    """Cut the input along `axis` and give a tuple of the parts.

    As in `numpy.split`, `sections` is a number of equal parts, or the rising places of the cuts.
    """

    moves_values = True

    sections: Converted[int | Shape, int | Sequence[int]] = config(_sections)
    axis: int = config(checks.integer(), default=1)

    def validate(self) -> None:
        cuts = self.sections
        if isinstance(cuts, tuple) and (not cuts or any(a >= b for a, b in pairwise(cuts))):
            raise ConfigError(f"{self.label}: it needs one or more rising cuts, got {cuts}")

    @property
    def output_count(self) -> int:
        return self.sections if isinstance(self.sections, int) else len(self.sections) + 1

    def apply(self, x: Array, ctx: Context) -> tuple[tuple[Array, ...], Pullback]:
        axis, edges = self._edges(x.shape)
        return tuple(np.split(x, edges[1:-1], axis)), lambda g: np.concatenate(g, axis)

    def output_type(self, x: TensorType) -> tuple[TensorType, ...]:
        shape = x.batch_shape
        axis, edges = self._edges(shape)
        return tuple(
            x.reshaped((*shape[:axis], stop - start, *shape[axis + 1 :]))
            for start, stop in pairwise(edges)
        )

    def _edges(self, shape: Shape) -> tuple[int, list[int]]:
        """The axis, and the places on it where the parts begin and end."""
        axis, cuts = _row_axis(self, self.axis, shape), self.sections
        length = shape[axis]
        if length % cuts if isinstance(cuts, int) else cuts[-1] >= length:
            how = f"into {cuts} equal parts" if isinstance(cuts, int) else f"at {cuts}"
            raise ShapeError(f"{self.label}: axis {axis} of shape {shape} cannot be cut {how}")
        if isinstance(cuts, int):
            return axis, [length // cuts * part for part in range(cuts + 1)]
        return axis, [0, *cuts, length]


class Crop(Module):
    """Cut the first input to the sizes of the second, on `axis` and all axes after it.

    `offset` is where the cut starts: one number for all those axes, or one for each.
    """

    moves_values = takes_several = True

    axis: int = config(checks.integer(), default=2)
    offset: Converted[Shape, int | Sequence[int]] = config(_offsets, default=0)

    def apply(self, x: tuple[Array, Array], ctx: Context) -> tuple[Array, Pullback]:
        kept = self._kept([part.shape for part in arrays_in(x)])
        source, reference = x

        def pullback(g: Array) -> tuple[Array, Array]:
            dx = np.zeros_like(source)
            dx[kept] = g
            return dx, np.zeros_like(reference)

        return source[kept], pullback

    def output_type(self, x: tuple[TensorType, TensorType]) -> TensorType:
        kept = self._kept([part.batch_shape for part in arrays_in(x)])
        return x[0].reshaped(tuple(cut.stop - cut.start for cut in kept))

    def _kept(self, shapes: list[Shape]) -> tuple[slice, ...]:
        if len(shapes) != 2 or len(shapes[0]) != len(shapes[1]):
            raise ShapeError(f"{self.label}: expected two tensors with the same number of axes")
        source, reference = shapes
        axis = _row_axis(self, self.axis, source)
        sizes = reference[axis:]
        starts = self.offset * len(sizes) if len(self.offset) == 1 else self.offset
        if len(starts) != len(sizes) or (np.add(starts, sizes) > source[axis:]).any():
            raise ShapeError(
                f"{self.label}: sizes {sizes} at offset {self.offset} do not fit shape {source}"
            )
        spans = zip((0,) * axis + starts, source[:axis] + sizes, strict=True)
        return tuple(slice(start, start + length) for start, length in spans)

"""Layers that take parts of each row."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import config
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.nn.shapes import checked_axis


def _sections(value: object) -> object:
    if isinstance(value, list | tuple):
        return checks.sequence(checks.integer(1))(value)
    return checks.integer(2)(value)


def _row_axis(module: Module, axis: int, shape: Shape) -> int:
    if (found := checked_axis(module, axis, shape)) == 0:
        raise ShapeError(f"{module.label}: axis {axis} of shape {shape} is the batch axis")
    return found


class Slice(Module):
    """Cut the input along `axis` and give a tuple of the parts.

    As in `numpy.split`, `sections` is a number of equal parts, or the rising places of the cuts.
    """

    sections: int | Shape = config(_sections)
    axis: int = config(checks.integer(), 1)

    def __init__(
        self, sections: int | Sequence[int], axis: int = 1, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.sections = sections  # type: ignore[assignment]
        self.axis = axis
        self.validate()

    def validate(self) -> None:
        cuts = self.sections
        if isinstance(cuts, tuple) and (not cuts or any(a >= b for a, b in pairwise(cuts))):
            raise ConfigError(f"{self.label}: it needs one or more rising cuts, got {cuts}")

    def apply(self, x: Array, ctx: Context) -> tuple[tuple[Array, ...], Pullback]:
        axis, cuts = _row_axis(self, self.axis, x.shape), self.sections
        size = x.shape[axis]
        if size % cuts if isinstance(cuts, int) else cuts[-1] >= size:
            how = f"into {cuts} equal parts" if isinstance(cuts, int) else f"at {cuts}"
            raise ShapeError(f"{self.label}: axis {axis} of shape {x.shape} cannot be cut {how}")
        return tuple(np.split(x, cuts, axis)), lambda g: np.concatenate(g, axis)


class Crop(Module):
    """Cut the first input to the sizes of the second, on `axis` and all axes after it.

    `offset` is where the cut starts: one number for all those axes, or one for each.
    """

    axis: int = config(checks.integer(), 2)
    offset: Shape = config(checks.sequence(checks.integer(0)), (0,))

    def __init__(
        self, axis: int = 2, offset: int | Sequence[int] = 0, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.axis = axis
        self.offset = tuple(offset) if isinstance(offset, Sequence) else (offset,)

    @property
    def takes_several(self) -> bool:
        return True

    def apply(self, x: tuple[Array, Array], ctx: Context) -> tuple[Array, Pullback]:
        if not isinstance(x, tuple) or len(x) != 2 or x[0].ndim != x[1].ndim:
            raise ShapeError(f"{self.label}: expected two tensors with the same number of axes")
        source, reference = x
        axis = _row_axis(self, self.axis, source.shape)
        sizes = reference.shape[axis:]
        starts = self.offset * len(sizes) if len(self.offset) == 1 else self.offset
        if len(starts) != len(sizes) or (np.add(starts, sizes) > source.shape[axis:]).any():
            raise ShapeError(
                f"{self.label}: sizes {sizes} at offset {self.offset} do not fit "
                f"shape {source.shape}"
            )
        cuts = tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))
        kept = (slice(None),) * axis + cuts

        def pullback(g: Array) -> tuple[Array, Array]:
            dx = np.zeros_like(source)
            dx[kept] = g
            return dx, np.zeros_like(reference)

        return source[kept], pullback

"""The default boxes of an SSD detector."""

import math
from collections.abc import Sequence

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, arrays_in
from sparknorm.core.fields import Converted, config
from sparknorm.core.module import Module
from sparknorm.core.signature import TensorType
from sparknorm.errors import ConfigError, ShapeError

_POSITIVE = checks.number(0, above=True)


class PriorBox(Module):
    """Boxes centred on each pixel of a feature map, from the shapes of (features, image).

    The output is (N, 2, 4 * boxes), the same for every row: first each box's (xmin, ymin, xmax,
    ymax) as fractions of the image, then its four variances. Each of `min_sizes` gives a square,
    then a square of side sqrt(min * max) if there are `max_sizes`, then a box for each aspect
    ratio. Sizes are whole pixels, as in SSD.

    Args:
        flip: Follow each aspect ratio with its inverse.
        clip: Cut the boxes to the image.
        variances: One value, or one for each coordinate.
        step: Image pixels from one centre to the next; by default the ratio of the two sizes.
        offset: Where a centre lies within its step.
        image_size: (height, width) to use instead of the second input's.
    """

    takes_several = True

    min_sizes: Converted[Shape, Sequence[int]] = config(checks.sequence(checks.integer(1)))
    max_sizes: Converted[Shape, Sequence[int]] = config(
        checks.sequence(checks.integer(1)), default=()
    )
    aspect_ratios: Converted[tuple[float, ...], Sequence[float]] = config(
        checks.sequence(_POSITIVE), default=()
    )
    flip: bool = config(checks.flag, default=True, kw_only=True)
    clip: bool = config(checks.flag, default=False, kw_only=True)
    variances: Converted[tuple[float, ...], Sequence[float]] = config(
        checks.sequence(_POSITIVE), default=(0.1,), kw_only=True
    )
    step: Converted[tuple[float, float] | None, float | Sequence[float] | None] = config(
        checks.optional(checks.pair(_POSITIVE)), default=None, kw_only=True
    )
    offset: float = config(checks.number(), default=0.5, kw_only=True)
    image_size: Converted[Shape | None, int | Sequence[int] | None] = config(
        checks.optional(checks.pair(checks.integer(1))), default=None, kw_only=True
    )

    def validate(self) -> None:
        if not self.min_sizes or len(self.max_sizes) not in (0, len(self.min_sizes)):
            raise ConfigError(f"{self.label}: it needs min_sizes, and no max_sizes or as many")
        if len(self.variances) not in (1, 4):
            raise ConfigError(f"{self.label}: give 1 or 4 variances, got {len(self.variances)}")

    def apply(self, x: tuple[Array, Array], ctx: Context) -> tuple[Array, Pullback]:
        count = self._box_count([part.shape for part in arrays_in(x)])
        features, image = x
        y = np.empty((len(features), 2, count, 4), features.dtype)
        if y.size:
            y[:, 0] = self._corners(features.shape[2:], self.image_size or image.shape[2:])
            y[:, 1] = self.variances
        return y.reshape(len(y), 2, 4 * count), lambda g: tuple(map(np.zeros_like, x))

    def output_type(self, x: tuple[TensorType, TensorType]) -> TensorType:
        shapes = [part.batch_shape for part in arrays_in(x)]
        return x[0].reshaped((shapes[0][0], 2, 4 * self._box_count(shapes)))

    def _box_count(self, shapes: list[Shape]) -> int:
        if [len(shape) for shape in shapes] != [4, 4]:
            raise ShapeError(f"{self.label}: expected (features, image), each (N, C, H, W)")
        per_pixel = len(self.min_sizes) * (1 + len(self._ratios())) + len(self.max_sizes)
        return per_pixel * math.prod(shapes[0][2:])

    def _ratios(self) -> list[float]:
        """The distinct aspect ratios other than 1."""
        found = {1.0: 1.0}
        for ratio in self.aspect_ratios:
            for value in (ratio, 1 / ratio) if self.flip else (ratio,):
                found.setdefault(round(value, 6), value)
        return list(found.values())[1:]

    def _corners(self, grid: Shape, image: Shape) -> Array:
        roots = np.sqrt(self._ratios())
        sizes: list[tuple[float, float]] = []
        for index, side in enumerate(self.min_sizes):
            sizes.append((side, side))
            if self.max_sizes:
                larger = math.sqrt(side * self.max_sizes[index])
                sizes.append((larger, larger))
            sizes += zip(side * roots, side / roots, strict=True)
        step = self.step or np.divide(image, grid)
        # Shapes are (height, width), but boxes give x first.
        centres = ((np.indices(grid).reshape(2, -1).T + self.offset) * step)[:, None, ::-1]
        half = np.array(sizes) / 2
        corners = np.concatenate([centres - half, centres + half], axis=2).reshape(-1, 4)
        corners /= np.tile(image[::-1], 2)
        return corners.clip(0, 1) if self.clip else corners

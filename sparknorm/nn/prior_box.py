"""The default boxes of an SSD detector."""

import math
from collections.abc import Sequence

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import config
from sparknorm.core.module import Module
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

    min_sizes: Shape = config(checks.sequence(checks.integer(1)))
    max_sizes: Shape = config(checks.sequence(checks.integer(1)), ())
    aspect_ratios: tuple[float, ...] = config(checks.sequence(_POSITIVE), ())
    flip: bool = config(checks.flag, True)
    clip: bool = config(checks.flag, False)
    variances: tuple[float, ...] = config(checks.sequence(_POSITIVE), (0.1,))
    step: tuple[float, float] | None = config(checks.optional(checks.pair(_POSITIVE)), None)
    offset: float = config(checks.number(), 0.5)
    image_size: Shape | None = config(checks.optional(checks.pair(checks.integer(1))), None)

    def __init__(
        self,
        min_sizes: Sequence[int],
        max_sizes: Sequence[int] = (),
        aspect_ratios: Sequence[float] = (),
        *,
        flip: bool = True,
        clip: bool = False,
        variances: Sequence[float] = (0.1,),
        step: float | Sequence[float] | None = None,
        offset: float = 0.5,
        image_size: int | Sequence[int] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.min_sizes = min_sizes  # type: ignore[assignment]
        self.max_sizes = max_sizes  # type: ignore[assignment]
        self.aspect_ratios = aspect_ratios  # type: ignore[assignment]
        self.flip = flip
        self.clip = clip
        self.variances = variances  # type: ignore[assignment]
        self.step = step  # type: ignore[assignment]
        self.offset = offset
        self.image_size = image_size  # type: ignore[assignment]
        self.validate()

    @property
    def takes_several(self) -> bool:
        return True

    def validate(self) -> None:
        if not self.min_sizes or len(self.max_sizes) not in (0, len(self.min_sizes)):
            raise ConfigError(f"{self.label}: it needs min_sizes, and no max_sizes or as many")
        if len(self.variances) not in (1, 4):
            raise ConfigError(f"{self.label}: give 1 or 4 variances, got {len(self.variances)}")

    def apply(self, x: tuple[Array, Array], ctx: Context) -> tuple[Array, Pullback]:
        if not isinstance(x, tuple) or [part.ndim for part in x] != [4, 4]:
            raise ShapeError(f"{self.label}: expected (features, image), each (N, C, H, W)")
        features, image = x
        per_pixel = len(self.min_sizes) * (1 + len(self._ratios())) + len(self.max_sizes)
        count = per_pixel * math.prod(features.shape[2:])
        y = np.empty((len(features), 2, count, 4), features.dtype)
        if y.size:
            y[:, 0] = self._corners(features.shape[2:], self.image_size or image.shape[2:])
            y[:, 1] = self.variances
        return y.reshape(len(y), 2, 4 * count), lambda g: tuple(map(np.zeros_like, x))

    def _ratios(self) -> list[float]:
        """Those other than 1, each once."""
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

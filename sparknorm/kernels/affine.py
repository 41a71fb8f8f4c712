"""The per-channel map that MulConstant, Scale, a bias and BatchNorm all come down to."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sparknorm.arrays import Array

# Beyond this a center would overflow float32 once it is subtracted and scaled.
_LARGEST_CENTER = 1e30


class Affine(NamedTuple):
    """y = (x - center) * scale + shift, then max(y, 0) with `relu`.

    Subtracting first is what keeps the digits when a mean dwarfs its deviation: x * a + b would
    cancel them.
    """

    center: Array
    scale: Array
    shift: Array
    relu: bool = False

    @classmethod
    def of(
        cls,
        center: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        shift: ArrayLike = 0.0,
        relu: bool = False,
    ) -> Affine:
        """Copy numbers or per-channel vectors as float64."""
        return cls(
            np.array(center, np.float64),
            np.array(scale, np.float64),
            np.array(shift, np.float64),
            relu,
        )

    def then(self, following: Affine) -> Affine:
        """One map that does this one, which has no ReLU, and then `following`."""
        gap = following.center - self.shift
        with np.errstate(all="ignore"):
            center = self.center + gap / self.scale
            movable = np.abs(center) < _LARGEST_CENTER
            return Affine(
                np.where(movable, center, self.center),
                self.scale * following.scale,
                np.where(movable, following.shift, following.shift - gap * following.scale),
                following.relu,
            )

    def rounded(self, channels: int, dtype: DTypeLike) -> Affine:
        """Vectors for the kernels. What rounding takes from the center moves into the shift."""
        center, scale, shift = (np.empty(channels, dtype) for _ in range(3))
        center[:] = self.center
        scale[:] = self.scale
        shift[:] = self.shift + (center - self.center) * self.scale
        return Affine(center, scale, shift, self.relu)


class Epilogue(NamedTuple):
    """What a product does to its outputs: the rounded `affine`, plus `addend`, and then a ReLU."""

    affine: Affine
    addend: Array | None = None
    relu: bool = False

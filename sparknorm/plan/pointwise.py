"""The instruction that does a run of constants, biases, batch norms, a ReLU and a Normalize."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.layout import ChannelLayout
from sparknorm.kernels.norms import Norm, channel_axis


class ChannelMap(NamedTuple):
    """A map of the channels on `axis`, or of every value alike where `axis` is None."""

    affine: Affine
    axis: int | None = None


class Pointwise:
    """Channel maps, then perhaps a norm. `checks` raise the layers' own shape errors."""

    def __init__(
        self,
        maps: Sequence[ChannelMap] = (),
        norm: Norm | None = None,
        checks: Sequence[Callable[[Shape], None]] = (),
    ) -> None:
        self.maps = tuple(maps)
        self.norm = norm
        self.checks = tuple(checks)
        self._prepared: tuple[object, list[tuple[Affine, int]]] = (None, [])

    def then(self, following: Pointwise) -> Pointwise | None:
        """One instruction that does this one and then `following`, unless this has a norm."""
        if self.norm is not None:
            return None
        maps = self.maps + following.maps
        return Pointwise(maps, following.norm, self.checks + following.checks)

    def folded(self, shape: Shape) -> list[tuple[Affine, int]]:
        """The fewest float64 maps, each with its axis, that do the same to such an input."""
        for check in self.checks:
            check(shape)
        merged: list[ChannelMap] = []
        for affine, axis in self.maps:
            axis = None if axis is None else axis % len(shape)
            if merged and not merged[-1].affine.relu:
                last = merged[-1]
                if axis is None or last.axis in (None, axis):
                    merged[-1] = ChannelMap(
                        last.affine.then(affine), last.axis if axis is None else axis
                    )
                    continue
            merged.append(ChannelMap(affine, axis))
        return [
            (affine, channel_axis(len(shape)) if axis is None else axis) for affine, axis in merged
        ]

    @property
    def is_relu(self) -> bool:
        if len(self.maps) != 1 or self.norm is not None or self.checks:
            return False
        center, scale, shift, relu = self.maps[0].affine
        return relu and self.maps[0].axis is None and bool(center == shift == 0 and scale == 1)

    def passes(self, shape: Shape, dtype: np.dtype[Any]) -> list[tuple[Affine, int]]:
        """The `folded` maps, rounded for the kernels. They are kept for the next such input."""
        key = (len(shape), shape[channel_axis(len(shape)) :], dtype)
        prepared_for, passes = self._prepared
        if prepared_for != key or any(len(affine.scale) != shape[axis] for affine, axis in passes):
            folded = self.folded(shape)
            passes = [(affine.rounded(shape[axis], dtype), axis) for affine, axis in folded]
            self._prepared = (key, passes)
        return passes

    def __call__(self, x: Array) -> Array:
        passes = self.passes(x.shape, x.dtype)
        fused = None
        if self.norm is not None and passes and passes[-1][1] == channel_axis(x.ndim):
            passes, fused = passes[:-1], passes[-1][0]
        for affine, axis in passes:
            layout = ChannelLayout.of(x, axis)
            x = layout.restore(kernels.active().affine(layout.view(x), affine))
        return x if self.norm is None else self.norm.apply(x, fused)

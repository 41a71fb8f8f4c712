"""Division by a p-norm, and its gradient, for any p and any axes."""

import math
from dataclasses import dataclass

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.layout import ChannelLayout


@dataclass(frozen=True, eq=False)
class Norm:
    """y = weight * x / (sum(|x|^p) + eps)^(1/p), or weight * x / (max|x| + eps) for p = inf.

    `weight` has one value, or one for each channel. Where the norm is 0, so is y.
    """

    p: float
    eps: float
    across_spatial: bool
    weight: Array

    def apply(self, x: Array, first: Affine | None = None) -> Array:
        """Normalize x, after the map `first` of its channels: in one pass, for p = 2 on rows."""
        if x.size == 0:
            return x.copy()
        layout = ChannelLayout.of(x, channel_axis(x.ndim))
        grouped = layout.view(x)
        channels = grouped.shape[1]
        if self.p == 2 and grouped.shape[2] == 1 and len(self._axes(x)) == 1:
            line = first or Affine.of().rounded(channels, x.dtype)
            weight = np.full(channels, self.weight, x.dtype)
            return layout.restore(kernels.active().affine_l2(grouped, line, self.eps, weight))
        if first is not None:
            x = layout.restore(kernels.active().affine(grouped, first))
        return np.asarray(x / self._norm(x) * self._broadcast_weight(x), x.dtype)

    def gradients(self, x: Array, g: Array) -> tuple[Array, Array]:
        """The gradients of x and of the weight."""
        if x.size == 0:
            return np.zeros_like(x), np.zeros_like(self.weight)
        axes, norm = self._axes(x), self._norm(x)
        unit = x / norm
        scaled = g * self._broadcast_weight(x)
        along_unit = (unit * scaled).sum(axis=axes, keepdims=True)
        dx = (scaled - self._norm_gradient(unit, axes) * along_unit) / norm
        others = tuple(axis for axis in range(x.ndim) if axis != channel_axis(x.ndim))
        by_weight = (g * unit).sum(axis=others if self.weight.size > 1 else None)
        return dx.astype(x.dtype, copy=False), by_weight.reshape(self.weight.shape)

    def _axes(self, x: Array) -> Shape:
        if self.across_spatial and x.ndim > 1:
            return tuple(range(1, x.ndim))
        return (channel_axis(x.ndim),)

    def _broadcast_weight(self, x: Array) -> Array:
        return self.weight.reshape(-1, *[1] * max(x.ndim - 2, 0))

    def _norm(self, x: Array) -> Array:
        """In float64, with 1 in place of 0."""
        magnitude = np.abs(x, dtype=np.float64)
        largest = magnitude.max(axis=self._axes(x), keepdims=True)
        if self.p == math.inf:
            norm = largest + self.eps
        else:
            # Taking the largest term out first keeps a high power from overflowing.
            floor = self.eps ** (1 / self.p)
            unit = np.maximum(largest, floor)
            unit[(unit == 0) | np.isinf(unit)] = 1
            total = ((magnitude / unit) ** self.p).sum(axis=self._axes(x), keepdims=True)
            norm = unit * (total + (floor / unit) ** self.p) ** (1 / self.p)
        return np.where(norm == 0, 1, norm)

    def _norm_gradient(self, unit: Array, axes: Shape) -> Array:
        if self.p == 2:
            return unit
        magnitude = np.abs(unit)
        if self.p == math.inf:
            largest = magnitude == magnitude.max(axis=axes, keepdims=True)
            ties = np.maximum(largest.sum(axis=axes, keepdims=True), 1)
            return np.asarray(np.sign(unit) * largest / ties)
        return np.asarray(np.sign(unit) * np.where(magnitude == 0, 1, magnitude) ** (self.p - 1))


def channel_axis(ndim: int) -> int:
    """Axis 1, except in a single unbatched vector."""
    return min(1, ndim - 1)

"""Division by a p-norm, and its gradient, for any p and any axes.

Every tensor is first brought to rows that each have one norm, with the channels last. So neither
its memory layout nor its other rows show in the bits.
"""

import math
from dataclasses import dataclass

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.shards import checked_edges


@dataclass(frozen=True, eq=False)
class Norm:
    """y = weight * x / (sum(|x|^p) + eps)^(1/p), or weight * x / (max|x| + eps) for p = inf.

    `weight` has one value, or one for each channel. Where the norm is 0, so is y. For p = 1, 2
    and inf, the engine's `unit_rows` states every rounding.
    """

    p: float
    eps: float
    across_spatial: bool
    weight: Array

    def apply(self, x: Array, first: Affine | None = None) -> Array:
        """Normalize x, after the map `first` of its channels. For p = 2 that is one pass."""
        if x.size == 0:
            return x.copy()
        engine, rows = kernels.active(), self._as_rows(x)
        width, channels = rows.shape[1], x.shape[channel_axis(x.ndim)]
        weight = self._weight_of_row(width).astype(x.dtype)
        if first is not None and (self.p != 2 or width != channels):
            rows, first = engine.affine(rows.reshape(-1, channels, 1), first), None
            rows = rows.reshape(-1, width)
        if self.p == 2:
            first = first or Affine.of().rounded(width, x.dtype)
            y = engine.affine_l2(rows[:, :, None], first, self.eps, weight)
        elif self.p in (1, math.inf):
            y = engine.unit_rows(rows, self.p, self.eps, weight)
        else:
            y = (rows / self._norm(rows) * weight).astype(x.dtype)
        return _from_rows(y, x.shape)

    def gradients(self, x: Array, g: Array, edges: Array | None = None) -> tuple[Array, Array]:
        """The gradients of x and of the weight. The second is summed over the shards in `edges`."""
        if x.size == 0:
            return np.zeros_like(x), np.zeros(self.weight.shape, x.dtype)
        engine, rows, g = kernels.active(), self._as_rows(x), self._as_rows(g)
        norm = self._norm(rows)
        unit, scaled = rows / norm, g * self._weight_of_row(rows.shape[1])
        dx = (scaled - self._norm_gradient(unit) * _row_sums(unit * scaled)) / norm
        batch = len(x) if x.ndim > 1 else 1
        by_row = engine.sum_along((g * unit).reshape(batch, -1, self.weight.size))
        by_weight = engine.sum_rows(by_row.astype(x.dtype), checked_edges(edges, batch))
        return _from_rows(dx.astype(x.dtype), x.shape), by_weight.reshape(self.weight.shape)

    def lengths(self, rows: Array) -> Array:
        """The float64 norms (rows, 1) of a matrix, with eps and without the weight."""
        magnitude = np.abs(rows, dtype=np.float64)
        largest = magnitude.max(axis=1, keepdims=True)
        if self.p == math.inf:
            return np.asarray(largest + self.eps)
        # Taking the largest term out first keeps a high power from overflowing.
        power = kernels.active().power
        floor = power(np.array([self.eps], np.float64), 1 / self.p)
        unit = np.maximum(largest, floor)
        unit[(unit == 0) | np.isinf(unit)] = 1
        total = _row_sums(power(magnitude / unit, self.p)) + power(floor / unit, self.p)
        return np.asarray(unit * power(total, 1 / self.p))

    def _as_rows(self, x: Array) -> Array:
        last = np.ascontiguousarray(np.moveaxis(x, 1, -1) if x.ndim > 2 else x)
        whole = self.across_spatial and x.ndim > 1
        return last.reshape(len(x), -1) if whole else last.reshape(-1, last.shape[-1])

    def _weight_of_row(self, width: int) -> Array:
        return np.full((width // self.weight.size, self.weight.size), self.weight).reshape(-1)

    def _norm(self, rows: Array) -> Array:
        """`lengths`, with 1 in place of 0."""
        lengths = self.lengths(rows)
        return np.where(lengths == 0, 1, lengths)

    def _norm_gradient(self, unit: Array) -> Array:
        if self.p == 2:
            return unit
        magnitude = np.abs(unit)
        if self.p == math.inf:
            largest = magnitude == magnitude.max(axis=1, keepdims=True)
            ties = np.maximum(largest.sum(axis=1, keepdims=True), 1)
            return np.asarray(np.sign(unit) * largest / ties)
        slope = kernels.active().power(np.where(magnitude == 0, 1, magnitude), self.p - 1)
        return np.asarray(np.sign(unit) * slope)


def channel_axis(ndim: int) -> int:
    """Axis 1, except in a single unbatched vector."""
    return min(1, ndim - 1)


def _row_sums(rows: Array) -> Array:
    return kernels.active().sum_along(rows[:, :, None])


def _from_rows(rows: Array, shape: Shape) -> Array:
    if len(shape) <= 2:
        return rows.reshape(shape)
    return np.moveaxis(rows.reshape(shape[0], *shape[2:], shape[1]), -1, 1)

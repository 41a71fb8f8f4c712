"""Views that bring any tensor to the few memory layouts that the kernels know.

Convolution and pooling keep the shape (N, C, H, W) but store channels last. The layers between
them read that order from the strides, so a whole net runs without one transposing copy.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparknorm.arrays import Array, Shape

CACHE_LINE = 64


@dataclass(frozen=True)
class ChannelLayout:
    """Maps tensors of one shape to contiguous (outer, channels, inner) arrays and back."""

    shape: Shape
    axis: int
    moved_last: bool

    @classmethod
    def of(cls, x: Array, axis: int) -> "ChannelLayout":
        axis %= x.ndim
        return cls(x.shape, axis, not x.flags.c_contiguous and x.strides[axis] == x.itemsize)

    def view(self, x: Array) -> Array:
        """x as (outer, channels, inner). A dense tensor in this layout is not copied."""
        before, after = self.shape[: self.axis], self.shape[self.axis + 1 :]
        outer, channels, inner = math.prod(before), self.shape[self.axis], math.prod(after)
        if self.moved_last:
            x, outer, inner = np.moveaxis(x, self.axis, -1), outer * inner, 1
        return np.ascontiguousarray(x).reshape(outer, channels, inner)

    def restore(self, y: Array) -> Array:
        if not self.moved_last:
            return y.reshape(self.shape)
        others = self.shape[: self.axis] + self.shape[self.axis + 1 :]
        return np.moveaxis(y.reshape(*others, self.shape[self.axis]), -1, self.axis)


def to_channels_last(images: Array) -> Array:
    """(N, C, H, W) as a contiguous (N, H, W, C)."""
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1))


def to_channels_first(images: Array) -> Array:
    """(N, H, W, C) as a view of shape (N, C, H, W)."""
    return images.transpose(0, 3, 1, 2)


def aligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An empty array whose vectors do not straddle cache lines."""
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + CACHE_LINE, np.uint8)
    start = -block.ctypes.data % CACHE_LINE
    return block[start : start + size].view(dtype).reshape(shape)

"""The NumPy kernels: short enough to check by eye, and the yardstick for the compiled ones.

Normalization kernels take contiguous (outer, channels, inner) arrays, image kernels contiguous
(N, H, W, C) ones. Callers have checked the shapes and given all floats one type.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.hashing import GOLDEN_GAMMA, mix
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.window import Window
from sparknorm.moments import Moments

_Region = tuple[slice, slice, slice]


class NumpyKernels:
    name = "numpy"
    # Faster ways than `patches` for the ungrouped convolutions that they say they suit.
    winograd: Any = None
    direct: Any = None

    def moments(self, x: Array) -> Moments:
        """Moments of each channel of a non-empty array."""
        center = x.mean(axis=(0, 2), dtype=np.float64)
        deviation = x - center[:, None]
        offset = deviation.mean(axis=(0, 2))
        deviation -= offset[:, None]
        m2 = np.einsum("ncs,ncs->c", deviation, deviation)
        return Moments(x.shape[0] * x.shape[2], center, offset, m2)

    def affine(self, x: Array, line: Affine) -> Array:
        y: Array = (x - line.center[:, None]) * line.scale[:, None] + line.shift[:, None]
        return np.maximum(y, 0) if line.relu else y

    def affine_sums(self, x: Array, g: Array, line: Affine) -> Array:
        """Float64 rows sum(g) and sum(g * (x - center)), where the ReLU lets g through."""
        g = self._passed(x, g, line).astype(np.float64)
        return np.stack([g.sum(axis=(0, 2)), (g * (x - line.center[:, None])).sum(axis=(0, 2))])

    def affine_gradient(self, x: Array, g: Array, line: Affine, slope: Array, base: Array) -> Array:
        """scale * g - (slope * (x - center) + base), with g masked as in `affine_sums`."""
        through_statistics = (x - line.center[:, None]) * slope[:, None] + base[:, None]
        return np.asarray(self._passed(x, g, line) * line.scale[:, None] - through_statistics)

    def _passed(self, x: Array, g: Array, line: Affine) -> Array:
        return np.where(self.affine(x, line) > 0, g, 0) if line.relu else g

    def affine_l2(self, x: Array, line: Affine, eps: float, weight: Array) -> Array:
        """`affine`, then weight * y / sqrt(sum(y²) + eps) over the channels. Inner is 1."""
        y = self.affine(x, line)
        norm = np.sqrt(np.square(y, dtype=np.float64).sum(axis=1, keepdims=True) + eps)
        return np.asarray(y / np.where(norm == 0, 1, norm) * weight[:, None], x.dtype)

    def relu_gradient(self, y: Array, g: Array) -> Array:
        """g where y > 0, for vectors."""
        return np.where(y > 0, g, 0)

    def dropout_mask(self, row_keys: Array, width: int, rate: float, kept: Array) -> Array:
        """(rows, width) of 0 or the scalar `kept`. Each row follows from its key alone."""
        draws = mix(row_keys[:, None] + np.arange(width, dtype=np.uint64) * GOLDEN_GAMMA)
        return np.where(draws >> np.uint64(32) >= int(rate * 2**32), kept, np.zeros_like(kept))

    def patches(self, x: Array, window: Window, first: int, out: Array) -> None:
        """Fill `out` (lines, out_w, kernel_h, kernel_w, C) with the windows of output lines.

        Lines are counted from `first`, through all images of the batch.
        """
        images, lines = _covering(first, len(out), window)
        x = x[images]
        whole = np.zeros((len(x), window.out_h, *out.shape[1:]), x.dtype)
        for i, j, source, target in _taps(x.shape, window):
            whole[(*target, i, j)] = x[source]
        out[...] = whole.reshape(-1, *out.shape[1:])[lines]

    def add_patches(self, patches: Array, window: Window, first: int, x: Array) -> None:
        """The transpose of `patches`: add each window back where it came from."""
        images, lines = _covering(first, len(patches), window)
        x = x[images]
        whole = np.zeros((len(x), window.out_h, *patches.shape[1:]), x.dtype)
        whole.reshape(-1, *patches.shape[1:])[lines] = patches
        for i, j, source, target in _taps(x.shape, window):
            x[source] += whole[(*target, i, j)]

    def depthwise(self, x: Array, weight: Array, window: Window) -> Array:
        """Convolve each channel with its own filter from `weight` (kernel_h, kernel_w, C)."""
        y = np.zeros((len(x), window.out_h, window.out_w, x.shape[3]), x.dtype)
        for i, j, source, target in _taps(x.shape, window):
            y[target] += x[source] * weight[i, j]
        return y

    def depthwise_transposed(self, g: Array, weight: Array, window: Window, shape: Shape) -> Array:
        dx = np.zeros(shape, g.dtype)
        for i, j, source, target in _taps(shape, window):
            dx[source] += g[target] * weight[i, j]
        return dx

    def depthwise_weight_gradient(self, x: Array, g: Array, window: Window) -> Array:
        gradient = np.zeros((window.kernel_h, window.kernel_w, x.shape[3]))
        for i, j, source, target in _taps(x.shape, window):
            gradient[i, j] = (x[source] * g[target]).sum(axis=(0, 1, 2), dtype=np.float64)
        return gradient

    def max_pool(self, x: Array, window: Window) -> Array:
        """The maximum of each window, or -inf for one that covers only padding."""
        y = np.full((len(x), window.out_h, window.out_w, x.shape[3]), -np.inf, x.dtype)
        for _, _, source, target in _taps(x.shape, window):
            y[target] = np.maximum(y[target], x[source])
        return y

    def max_pool_gradient(self, x: Array, y: Array, g: Array, window: Window) -> Array:
        """Hand each g to the first maximum of its window."""
        dx = np.zeros_like(x)
        left = g.copy()
        for _, _, source, target in _taps(x.shape, window):
            wins = x[source] == y[target]
            dx[source] += np.where(wins, left[target], 0)
            left[target] = np.where(wins, 0, left[target])
        return dx

    def sgd_step(
        self,
        weight: Array,
        gradient: Array,
        velocity: Array,
        *,
        gradient_scale: float,
        decay: float,
        momentum: float,
        nesterov: bool,
        inner_rate: float,
        outer_rate: float,
    ) -> None:
        """Caffe has the learning rate inside the velocity, PyTorch outside."""
        step = inner_rate * (gradient * gradient_scale + decay * weight)
        velocity[:] = momentum * velocity + step
        weight -= outer_rate * (step + momentum * velocity if nesterov else velocity)

    def adam_step(
        self,
        weight: Array,
        gradient: Array,
        mean: Array,
        square: Array,
        *,
        gradient_scale: float,
        decay: float,
        shrink: float,
        betas: tuple[float, float],
        rate: float,
        eps: float,
    ) -> None:
        """`rate` and `eps` already hold the bias corrections; `shrink` is AdamW's decay."""
        step = gradient * gradient_scale + decay * weight
        mean[:] = betas[0] * mean + (1 - betas[0]) * step
        square[:] = betas[1] * square + (1 - betas[1]) * step * step
        weight[:] = weight * shrink - rate * mean / (np.sqrt(square) + eps)


def _covering(first: int, count: int, window: Window) -> tuple[slice, slice]:
    """The images that hold some output lines, and those lines' place within them."""
    skipped = first % window.out_h
    images = slice(first // window.out_h, -(-(first + count) // window.out_h))
    return images, slice(skipped, skipped + count)


def _taps(shape: Shape, window: Window) -> Iterator[tuple[int, int, _Region, _Region]]:
    """For each position in the kernel, the input pixels it reads and the outputs they feed."""
    for i in range(window.kernel_h):
        rows = _overlap(i * window.dilation_h - window.top, window.stride_h, shape[1], window.out_h)
        for j in range(window.kernel_w):
            start = j * window.dilation_w - window.left
            columns = _overlap(start, window.stride_w, shape[2], window.out_w)
            if rows and columns:
                yield i, j, (slice(None), rows[0], columns[0]), (slice(None), rows[1], columns[1])


def _overlap(start: int, stride: int, size: int, outputs: int) -> tuple[slice, slice] | None:
    low = max(0, -(start // stride))
    high = min(outputs, (size - 1 - start) // stride + 1)
    if low >= high:
        return None
    return slice(start + low * stride, start + (high - 1) * stride + 1, stride), slice(low, high)

"""A matrix product that reads its left rows where they lie, for convolutions.

BLAS would need the patches copied into a matrix, and then packs both sides again on every call.
Here the filters are packed once, and six rows by two vectors of sums stay in registers.
"""

import math
from typing import Any

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.kernels.jit.compiler import inlined, kernel, read_only
from sparknorm.kernels.jit.lanes import VECTOR_BYTES, lanes_of, load, store, zeros
from sparknorm.kernels.threads import over_rows
from sparknorm.kernels.window import Window

# A panel is two vectors wide, so at most this many columns.
COLUMN_MULTIPLE = 32
# Rows that stay in the cache while every panel passes over them.
_ROW_BLOCK = 96


def aligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An empty array whose vectors do not straddle cache lines."""
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    return block[start : start + size].view(dtype).reshape(shape)


def packed(matrix: Array) -> Array:
    """(columns, depth) as (panel, depth, columns of a panel)."""
    columns, depth = matrix.shape
    width = 2 * VECTOR_BYTES // matrix.itemsize
    panels = aligned((columns // width, depth, width), matrix.dtype)
    panels[...] = matrix.reshape(-1, width, depth).swapaxes(1, 2)
    return panels


@inlined
def _added(sums: Any, value: Any, left: Any, right: Any) -> Any:
    return sums[0] + value * left, sums[1] + value * right


@kernel
def multiply(a: Array, starts: Array, runs: Array, panels: Array, out: Array, stride: int) -> None:
    """Row r is the equally long pieces of the vector `a` that begin at `starts[r] + runs`.

    Its product goes to the vector `out` at r * stride.
    """
    lanes, last = lanes_of(a), len(starts) - 1
    length = np.uintp(panels.shape[1] // len(runs))
    for block in range(0, len(starts), _ROW_BLOCK):
        for p in range(len(panels)):
            for row in range(block, min(block + _ROW_BLOCK, len(starts)), 6):
                # Rows past the end repeat the last one.
                r1, r2, r3 = min(row + 1, last), min(row + 2, last), min(row + 3, last)
                r4, r5 = min(row + 4, last), min(row + 5, last)
                a0, a1, a2 = np.uintp(starts[row]), np.uintp(starts[r1]), np.uintp(starts[r2])
                a3, a4, a5 = np.uintp(starts[r3]), np.uintp(starts[r4]), np.uintp(starts[r5])
                s0 = s1 = s2 = s3 = s4 = s5 = (zeros(a), zeros(a))
                at = np.uintp(p * panels.shape[1] * 2 * lanes)
                for run in range(len(runs)):
                    k = np.uintp(runs[run])
                    for _ in range(length):
                        left, right = load(panels, at), load(panels, at + np.uintp(lanes))
                        s0, s1 = (
                            _added(s0, a[a0 + k], left, right),
                            _added(s1, a[a1 + k], left, right),
                        )
                        s2, s3 = (
                            _added(s2, a[a2 + k], left, right),
                            _added(s3, a[a3 + k], left, right),
                        )
                        s4, s5 = (
                            _added(s4, a[a4 + k], left, right),
                            _added(s5, a[a5 + k], left, right),
                        )
                        at += np.uintp(2 * lanes)
                        k += np.uintp(1)
                column = 2 * lanes * p
                _put(out, row * stride + column, s0)
                _put(out, r1 * stride + column, s1)
                _put(out, r2 * stride + column, s2)
                _put(out, r3 * stride + column, s3)
                _put(out, r4 * stride + column, s4)
                _put(out, r5 * stride + column, s5)


@inlined
def _put(out: Array, at: int, sums: Any) -> None:
    store(out, np.uintp(at), sums[0])
    store(out, np.uintp(at + lanes_of(out)), sums[1])


class Direct:
    """Convolution of (N, H, W, C) images with filters (outputs, inputs, height, width)."""

    @staticmethod
    def suits(weight: Array, window: Window) -> bool:
        return len(weight) % COLUMN_MULTIPLE == 0 and window.dilation_h == window.dilation_w == 1

    def __init__(self, weight: Array) -> None:
        self._outputs = len(weight)
        self._panels = packed(weight.transpose(0, 2, 3, 1).reshape(len(weight), -1))

    def convolve(self, x: Array, window: Window) -> Array:
        x = read_only(_padded(x, window))
        _, height, width, channels = x.shape
        rows = np.arange(window.out_h)[:, None] * window.stride_h * width
        in_one_image = (rows + np.arange(window.out_w) * window.stride_w).reshape(-1)
        starts = (np.arange(len(x))[:, None] * height * width + in_one_image).reshape(-1) * channels
        runs = np.arange(window.kernel_h) * width * channels
        y = aligned((len(starts), self._outputs), x.dtype)

        def convolve(part: slice) -> None:
            multiply(
                x.reshape(-1), starts[part], runs, self._panels, y[part].reshape(-1), self._outputs
            )

        over_rows(len(y), y.nbytes * self._panels.shape[1] // 16, convolve)
        return y.reshape(len(x), window.out_h, window.out_w, self._outputs)


def _padded(x: Array, window: Window) -> Array:
    """With zeros wherever a window leaves the image, so that a kernel row is one piece."""
    count, height, width, channels = x.shape
    needed_h = max((window.out_h - 1) * window.stride_h + window.kernel_h, window.top + height)
    needed_w = max((window.out_w - 1) * window.stride_w + window.kernel_w, window.left + width)
    if (needed_h, needed_w) == (height, width):
        return x
    padded = np.zeros((count, needed_h, needed_w, channels), x.dtype)
    padded[:, window.top : window.top + height, window.left : window.left + width] = x
    return padded

"""3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3).

Each 6x6 tile of the input is interpolated at the points 0, ±A, ±B and infinity, multiplied by the
filters point by point (36 matrix products over the channels), and brought back to 4x4 outputs.
The textbook points ±1 and ±2 would round several times worse.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.kernels.affine import Epilogue
from sparknorm.kernels.jit.compiler import inlined, kernel, read_only
from sparknorm.kernels.jit.epilogue import Operands, finish, located, operands_of
from sparknorm.kernels.jit.product import (
    IN_PANELS,
    multiply_arrays,
    multiply_in_threads,
    packed_transposes,
    product_bytes,
    thread_scratch,
)
from sparknorm.kernels.jit.vector import (
    address,
    fma,
    load,
    load_or_zeros,
    local_memory,
    register_lanes,
    store,
)
from sparknorm.kernels.layout import aligned
from sparknorm.kernels.shards import checked_edges
from sparknorm.kernels.threads import over_rows
from sparknorm.kernels.window import Window

A, B = 0.625, 1.5
A2, B2, A3, B3 = A * A, B * B, A * A * A, B * B * B
_POINTS = 36
# A whole number of registers on every processor.
_CHANNEL_MULTIPLE = 32
# Tiles in one round of products: enough to pay for fetching the filters, few enough for cache.
_TILES_AT_ONCE = 96
# The same for the weight gradient, where changing it changes the bits.
_TILES_IN_GRADIENT = 96
# Keeps the rows of each matrix from falling on the same cache sets.
_ROW_GAP = 16


def _filter_transform() -> Array:
    points = (0, A, -A, B, -B)
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    along_one_axis = np.array([*rows, (0, 0, 1)])
    return np.kron(along_one_axis, along_one_axis)


_FILTER_TRANSFORM = _filter_transform()


@inlined
def _spread(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> Any:
    """Six inputs to six points."""
    even_a, odd_a = fma(-B2, d2, d4), A * fma(-B2, d1, d3)
    even_b, odd_b = fma(-A2, d2, d4), B * fma(-A2, d1, d3)
    first = fma(-A2, fma(-B2, d0, d2), even_a)
    last = fma(-A, odd_a, fma(-B2, d3, d5))
    return first, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, last


@inlined
def _gather(m0: Any, m1: Any, m2: Any, m3: Any, m4: Any, m5: Any) -> Any:
    """Six points to four outputs."""
    sum_a, odd_a, sum_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    second, third = fma(A, odd_a, B * odd_b), fma(A2, sum_a, B2 * sum_b)
    return m0 + sum_a + sum_b, second, third, fma(A3, odd_a, fma(B3, odd_b, m5))


@inlined
def _scatter(g0: Any, g1: Any, g2: Any, g3: Any) -> Any:
    """The transpose of `_gather`."""
    even_a, odd_a = fma(A2, g2, g0), fma(A3, g3, A * g1)
    even_b, odd_b = fma(B2, g2, g0), fma(B3, g3, B * g1)
    return g0, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g3


@inlined
def _load_six(memory: Any, at: int, step: int) -> Any:
    return (
        load(memory, at),
        load(memory, at + step),
        load(memory, at + 2 * step),
        load(memory, at + 3 * step),
        load(memory, at + 4 * step),
        load(memory, at + 5 * step),
    )


@inlined
def _store_all(memory: Any, at: int, step: int, values: Any) -> None:
    for i in range(len(values)):
        store(memory, at + i * step, values[i])


# In these three, `places` has the offset in an image of each position of each tile, or -1.


@kernel
def _from_inputs(x: Array, places: Array, first: int, points: Array) -> None:
    channels, lanes, half = x.shape[3], register_lanes(x), local_memory(x)
    for t in range(len(points)):
        n, tile = divmod(first + t, len(places))
        for c in range(0, channels, lanes):
            image = address(x, n * x.shape[1] * x.shape[2] * channels + c)
            for j in range(6):
                column = _spread(
                    load_or_zeros(image, places[tile, j]),
                    load_or_zeros(image, places[tile, j + 6]),
                    load_or_zeros(image, places[tile, j + 12]),
                    load_or_zeros(image, places[tile, j + 18]),
                    load_or_zeros(image, places[tile, j + 24]),
                    load_or_zeros(image, places[tile, j + 30]),
                )
                _store_all(half, j * lanes, 6 * lanes, column)
            target = address(points, t * points.shape[1] + c)
            for i in range(6):
                row = _spread(*_load_six(half, 6 * i * lanes, lanes))
                _store_all(target, 6 * i * channels, channels, row)


@kernel
def _to_outputs(points: Array, places: Array, first: int, y: Array, epilogue: Operands) -> None:
    channels, lanes, half = y.shape[3], register_lanes(y), local_memory(y)
    after = located(epilogue, 0)
    for t in range(len(points)):
        n, tile = divmod(first + t, len(places))
        start = n * y.shape[1] * y.shape[2] * channels
        for c in range(0, channels, lanes):
            source = address(points, t * points.shape[1] + c)
            for j in range(6):
                column = _gather(*_load_six(source, j * channels, 6 * channels))
                _store_all(half, j * lanes, 6 * lanes, column)
            image = address(y, start + c)
            for i in range(4):
                row = _gather(*_load_six(half, 6 * i * lanes, lanes))
                for j in range(4):
                    if places[tile, 4 * i + j] >= 0:
                        store(image, places[tile, 4 * i + j], row[j])
        for pixel in range(16):
            if places[tile, pixel] >= 0:
                finish(after, address(y, 0), (start + places[tile, pixel], 1, 0, channels), 0)


@kernel
def _from_gradients(g: Array, places: Array, first: int, points: Array) -> None:
    channels, lanes, half = g.shape[3], register_lanes(g), local_memory(g)
    for t in range(len(points)):
        n, tile = divmod(first + t, len(places))
        for c in range(0, channels, lanes):
            image = address(g, n * g.shape[1] * g.shape[2] * channels + c)
            for j in range(4):
                column = _scatter(
                    load_or_zeros(image, places[tile, j]),
                    load_or_zeros(image, places[tile, j + 4]),
                    load_or_zeros(image, places[tile, j + 8]),
                    load_or_zeros(image, places[tile, j + 12]),
                )
                _store_all(half, j * lanes, 4 * lanes, column)
            target = address(points, t * points.shape[1] + c)
            for i in range(6):
                at = 4 * i * lanes
                left, right = load(half, at), load(half, at + 3 * lanes)
                row = _scatter(left, load(half, at + lanes), load(half, at + 2 * lanes), right)
                _store_all(target, 6 * i * channels, channels, row)


@lru_cache(maxsize=128)
def _places(outputs: Shape, image: Shape, size: int, top: int = 0, left: int = 0) -> Array:
    """(tiles, size²) offsets into one (H, W, C) image, or -1 outside it."""
    rows = (np.arange(0, outputs[0], 4)[:, None] + np.arange(size) - top)[:, None, :, None]
    columns = (np.arange(0, outputs[1], 4)[:, None] + np.arange(size) - left)[None, :, None, :]
    inside = (rows >= 0) & (rows < image[0]) & (columns >= 0) & (columns < image[1])
    return np.where(inside, (rows * image[1] + columns) * image[2], -1).reshape(-1, size * size)


def _rounds(
    x: Array, y: Array, window: Window, tiles_at_once: int
) -> Iterator[tuple[int, Array, Array, Array]]:
    """Each round's first tile, its inputs at the points, room for its outputs, their places."""
    outputs = y.shape[1:3]
    inputs_at = _places(outputs, x.shape[1:], 6, window.top, window.left)
    outputs_at = _places(outputs, y.shape[1:], 4)
    tiles = len(x) * len(inputs_at)
    step = max(min(tiles, tiles_at_once), 1)
    before, after = (aligned((step, _POINTS * a.shape[3] + _ROW_GAP), x.dtype) for a in (x, y))
    for first in range(0, tiles, step):
        count = min(step, tiles - first)
        _from_inputs(read_only(x), inputs_at, first, before[:count])
        yield first, before[:count], after[:count], outputs_at


def _multiply_points(
    left: Array, right: Array, out: Array, steps: Any, sizes: tuple[int, int, int], depth: int
) -> None:
    factors = read_only(left.reshape(-1)), read_only(right.reshape(-1))
    whole, scratch = checked_edges(None, depth), thread_scratch(out.dtype)
    multiply_arrays(*factors, out.reshape(-1), np.array(steps), sizes, whole, scratch)


def _times(left: Array, right: Array) -> Array:
    """The product of a small matrix of constants and a wide one."""
    depth, columns = right.shape
    left, out = left.astype(right.dtype, order="C"), aligned((len(left), columns), right.dtype)
    return multiply_in_threads(left, (depth, 1), right, columns, checked_edges(None, depth), out)


def _point_gradients(gradients: Array, inputs: Array, out: Array) -> None:
    """out[point] = gradients.T @ inputs, over the tiles of one round."""
    _, rows, columns = out.shape
    steps = (rows, 1, gradients.shape[1]), (columns, inputs.shape[1], 0), (out[0].size, columns, 0)

    def fill(part: slice) -> None:
        left = gradients.reshape(-1)[part.start * rows :]
        right = inputs.reshape(-1)[part.start * columns :]
        sizes = part.stop - part.start, rows, columns
        _multiply_points(left, right, out[part], steps, sizes, len(inputs))

    over_rows(_POINTS, product_bytes(out, len(inputs)), fill)


class Winograd:
    """Convolution of (N, H, W, C) images with filters (outputs, inputs, 3, 3)."""

    @staticmethod
    def suits(weight: Array, window: Window) -> bool:
        """With few channels the transforms outweigh the saving, and on tiny images the padding.

        The choice shows in the bits, so it must not look at the batch or at the processor.
        """
        wide = all(channels % _CHANNEL_MULTIPLE == 0 for channels in weight.shape[:2])
        return wide and window[:6] == (3, 3, 1, 1, 1, 1) and min(window.out_h, window.out_w) >= 3

    def __init__(self, weight: Array) -> None:
        self._outputs = len(weight)
        # Packing the taps first leaves the transformed filters packed too.
        taps = weight.transpose(2, 3, 0, 1).reshape(9, *weight.shape[:2])
        self._panels = _times(_FILTER_TRANSFORM, packed_transposes(taps))

    def convolve(self, x: Array, window: Window, epilogue: Epilogue | None) -> Array:
        y = aligned((len(x), window.out_h, window.out_w, self._outputs), x.dtype)
        depth, columns, panels = x.shape[3], self._outputs, self._panels

        def convolve(part: slice) -> None:
            after = operands_of(epilogue, y, part)
            for first, inputs, outputs, places in _rounds(x[part], y[part], window, _TILES_AT_ONCE):
                steps = (
                    (depth, inputs.shape[1], 1),
                    (panels.shape[1], IN_PANELS, 0),
                    (columns, outputs.shape[1], 0),
                )
                sizes = _POINTS, len(inputs), columns
                _multiply_points(inputs, panels, outputs, steps, sizes, depth)
                _to_outputs(outputs, places, first, y[part], after)

        over_rows(len(x), y.nbytes * x.shape[3] // 8, convolve)
        return y

    @staticmethod
    def weight_gradient(x: Array, g: Array, window: Window) -> Array:
        """The gradient for one shard. Shards cannot share the last transform, which rounds."""
        shape = _POINTS, g.shape[3], x.shape[3]
        if not len(x):
            return np.zeros((*shape[1:], 3, 3), x.dtype)
        total, latest = aligned(shape, x.dtype), aligned(shape, x.dtype)
        for first, inputs, gradients, places in _rounds(x, g, window, _TILES_IN_GRADIENT):
            _from_gradients(read_only(g), places, first, gradients)
            _point_gradients(gradients, inputs, latest if first else total)
            if first:
                total += latest
        taps = _times(_FILTER_TRANSFORM.T, total.reshape(_POINTS, -1))
        return taps.reshape(3, 3, *shape[1:]).transpose(2, 3, 0, 1)

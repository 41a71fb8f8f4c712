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
from sparknorm.kernels.jit.compiler import inlined, kernel, read_only
from sparknorm.kernels.jit.direct import COLUMN_MULTIPLE, aligned, multiply, packed
from sparknorm.kernels.jit.lanes import lanes_of, load, store
from sparknorm.kernels.threads import over_rows
from sparknorm.kernels.window import Window

A, B = 0.625, 1.5
_POINTS = 36
# Tiles in one round of products: enough to pay for fetching the filters, few enough for cache.
_TILES_AT_ONCE = 96
# Keeps the rows of each matrix from falling on the same cache sets.
_ROW_GAP = 16


def _filter_transform() -> Array:
    points = (0, A, -A, B, -B)
    rows = [p ** np.arange(3.0) / math.prod(p - q for q in points if q != p) for p in points]
    along_one_axis = np.array([*rows, (0, 0, 1)])
    return np.kron(along_one_axis, along_one_axis)


_FILTER_TRANSFORM = _filter_transform()


@inlined
def _spread(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> Any:
    """Six inputs to six points."""
    even_a, odd_a = d4 - B * B * d2, A * (d3 - B * B * d1)
    even_b, odd_b = d4 - A * A * d2, B * (d3 - A * A * d1)
    first = even_a - A * A * (d2 - B * B * d0)
    last = (d5 - B * B * d3) - A * odd_a
    return first, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, last


@inlined
def _gather(m0: Any, m1: Any, m2: Any, m3: Any, m4: Any, m5: Any) -> Any:
    """Six points to four outputs."""
    sum_a, odd_a, sum_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    third = A * A * sum_a + B * B * sum_b
    return m0 + sum_a + sum_b, A * odd_a + B * odd_b, third, A**3 * odd_a + B**3 * odd_b + m5


@inlined
def _scatter(g0: Any, g1: Any, g2: Any, g3: Any) -> Any:
    """The transpose of `_gather`."""
    even_a, odd_a = g0 + A * A * g2, A * g1 + A**3 * g3
    even_b, odd_b = g0 + B * B * g2, B * g1 + B**3 * g3
    return g0, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g3


@inlined
def _load_four(array: Array, at: int, step: int) -> Any:
    return (
        load(array, at),
        load(array, at + step),
        load(array, at + 2 * step),
        load(array, at + 3 * step),
    )


@inlined
def _load_six(array: Array, at: int, step: int) -> Any:
    return _load_four(array, at, step) + (load(array, at + 4 * step), load(array, at + 5 * step))  # noqa: RUF005


@inlined
def _store_all(array: Array, at: int, step: int, values: Any) -> None:
    for i in range(len(values)):
        store(array, at + i * step, values[i])


@inlined
def _place(places: Array, tile: int, i: int, image: int, c: int) -> int:
    """`places` has the pixel under each position of each tile of one image, or -1."""
    offset: int = places[tile, i]
    return image + offset + c if offset >= 0 else -1


@kernel
def _from_inputs(x: Array, places: Array, first: int, points: Array) -> None:
    channels, lanes = x.shape[3], lanes_of(x)
    half = np.empty(_POINTS * lanes, x.dtype)
    for t in range(len(points)):
        n, tile = divmod(first + t, len(places))
        image = n * x.shape[1] * x.shape[2] * channels
        for c in range(0, channels, lanes):
            for j in range(6):
                column = _spread(
                    load(x, _place(places, tile, j, image, c)),
                    load(x, _place(places, tile, j + 6, image, c)),
                    load(x, _place(places, tile, j + 12, image, c)),
                    load(x, _place(places, tile, j + 18, image, c)),
                    load(x, _place(places, tile, j + 24, image, c)),
                    load(x, _place(places, tile, j + 30, image, c)),
                )
                _store_all(half, j * lanes, 6 * lanes, column)
            for i in range(6):
                row = _spread(*_load_six(half, 6 * i * lanes, lanes))
                _store_all(points, t * points.shape[1] + 6 * i * channels + c, channels, row)


@kernel
def _to_outputs(points: Array, places: Array, first: int, y: Array) -> None:
    channels, lanes = y.shape[3], lanes_of(y)
    half = np.empty(24 * lanes, y.dtype)
    for t in range(len(points)):
        n, tile = divmod(first + t, len(places))
        image = n * y.shape[1] * y.shape[2] * channels
        for c in range(0, channels, lanes):
            for j in range(6):
                column = _load_six(points, t * points.shape[1] + j * channels + c, 6 * channels)
                _store_all(half, j * lanes, 6 * lanes, _gather(*column))
            for i in range(4):
                row = _gather(*_load_six(half, 6 * i * lanes, lanes))
                for j in range(4):
                    store(y, _place(places, tile, 4 * i + j, image, c), row[j])


@kernel
def _from_gradients(g: Array, places: Array, first: int, points: Array) -> None:
    channels, lanes = g.shape[3], lanes_of(g)
    half = np.empty(24 * lanes, g.dtype)
    for t in range(len(points)):
        n, tile = divmod(first + t, len(places))
        image = n * g.shape[1] * g.shape[2] * channels
        for c in range(0, channels, lanes):
            for j in range(4):
                column = _scatter(
                    load(g, _place(places, tile, j, image, c)),
                    load(g, _place(places, tile, j + 4, image, c)),
                    load(g, _place(places, tile, j + 8, image, c)),
                    load(g, _place(places, tile, j + 12, image, c)),
                )
                _store_all(half, j * lanes, 4 * lanes, column)
            for i in range(6):
                row = _scatter(*_load_four(half, 4 * i * lanes, lanes))
                _store_all(points, t * points.shape[1] + 6 * i * channels + c, channels, row)


@kernel
def _multiply_points(inputs: Array, panels: Array, outputs: Array) -> None:
    _, count, channels, width = panels.shape
    starts, source, target = (
        np.arange(len(inputs)) * inputs.shape[1],
        inputs.reshape(-1),
        outputs.reshape(-1),
    )
    for point in range(_POINTS):
        runs = np.array([point * channels])
        multiply(
            source, starts, runs, panels[point], target[point * count * width :], outputs.shape[1]
        )


@lru_cache(maxsize=128)
def _places(outputs: Shape, image: Shape, size: int, top: int = 0, left: int = 0) -> Array:
    """(tiles, size²) offsets into one (H, W, C) image, or -1 outside it."""
    rows = (np.arange(0, outputs[0], 4)[:, None] + np.arange(size) - top)[:, None, :, None]
    columns = (np.arange(0, outputs[1], 4)[:, None] + np.arange(size) - left)[None, :, None, :]
    inside = (rows >= 0) & (rows < image[0]) & (columns >= 0) & (columns < image[1])
    return np.where(inside, (rows * image[1] + columns) * image[2], -1).reshape(-1, size * size)


def _rounds(x: Array, y: Array, window: Window) -> Iterator[tuple[int, Array, Array, Array]]:
    """Each round's first tile, its inputs at the points, room for its outputs, their places."""
    outputs = y.shape[1:3]
    inputs_at = _places(outputs, x.shape[1:], 6, window.top, window.left)
    outputs_at = _places(outputs, y.shape[1:], 4)
    tiles = len(x) * len(inputs_at)
    step = min(tiles, _TILES_AT_ONCE)
    before, after = (aligned((step, _POINTS * a.shape[3] + _ROW_GAP), x.dtype) for a in (x, y))
    for first in range(0, tiles, step):
        count = min(step, tiles - first)
        _from_inputs(read_only(x), inputs_at, first, before[:count])
        yield first, before[:count], after[:count], outputs_at


def _matrices(points: Array) -> Array:
    """A view of shape (points, tiles, channels)."""
    return points[:, :-_ROW_GAP].reshape(len(points), _POINTS, -1).transpose(1, 0, 2)


class Winograd:
    """Convolution of (N, H, W, C) images with filters (outputs, inputs, 3, 3)."""

    @staticmethod
    def suits(weight: Array, window: Window) -> bool:
        """With few channels the transforms outweigh the saving, and on tiny images the padding."""
        wide = all(channels % COLUMN_MULTIPLE == 0 for channels in weight.shape[:2])
        return wide and window[:6] == (3, 3, 1, 1, 1, 1) and min(window.out_h, window.out_w) >= 3

    def __init__(self, weight: Array) -> None:
        # Packing the taps first leaves the transformed filters packed too.
        panels = packed(weight.reshape(len(weight), -1))
        count, _, width = panels.shape
        taps = panels.reshape(count, -1, 9, width).transpose(2, 0, 1, 3).reshape(9, -1)
        transformed = aligned((_POINTS, taps.shape[1]), weight.dtype)
        np.matmul(_FILTER_TRANSFORM.astype(weight.dtype), taps, out=transformed)
        self._panels = transformed.reshape(_POINTS, count, -1, width)
        self._outputs = len(weight)

    def convolve(self, x: Array, window: Window) -> Array:
        y = aligned((len(x), window.out_h, window.out_w, self._outputs), x.dtype)

        def convolve(part: slice) -> None:
            for first, inputs, outputs, places in _rounds(x[part], y[part], window):
                _multiply_points(read_only(inputs), self._panels, outputs)
                _to_outputs(outputs, places, first, y[part])

        over_rows(len(x), y.nbytes * x.shape[3] // 8, convolve)
        return y

    @staticmethod
    def weight_gradient(x: Array, g: Array, window: Window) -> Array:
        total = np.zeros((_POINTS, g.shape[3], x.shape[3]), x.dtype)
        for first, inputs, outputs, places in _rounds(x, g, window):
            _from_gradients(read_only(g), places, first, outputs)
            total += _matrices(outputs).transpose(0, 2, 1) @ _matrices(inputs)
        taps = total.reshape(_POINTS, -1).T @ _FILTER_TRANSFORM.astype(x.dtype)
        return np.asarray(taps).reshape(*total.shape[1:], 3, 3)

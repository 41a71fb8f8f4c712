"""Convolution of (N, H, W, C) images as matrix products over cache-sized tiles of patches."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.kernels.window import Window

_TILE_BYTES = 1 << 20
# BLAS repacks the filters for every product, which only pays over this many patches.
_FEWEST_PATCHES = 384


class Filters:
    """Weights of shape (outputs, inputs / groups, kernel_h, kernel_w), ready to convolve with."""

    def __init__(self, weight: Array, groups: int) -> None:
        self._weight = weight
        self._groups = groups
        self._depthwise = groups > 1 and weight.shape[:2] == (groups, 1)
        self._prepared: dict[type, Any] = {}

    @cached_property
    def _matrices(self) -> Array:
        """(groups, outputs of a group, values of a patch)."""
        by_patch = np.ascontiguousarray(self._weight.transpose(0, 2, 3, 1))
        return by_patch.reshape(self._groups, len(by_patch) // self._groups, -1)

    @cached_property
    def _by_tap(self) -> Array:
        return self._weight[:, 0].transpose(1, 2, 0).copy()

    def _suits(self, algorithm: Any, x: Array, window: Window) -> bool:
        return bool(
            algorithm and len(x) and self._groups == 1 and algorithm.suits(self._weight, window)
        )

    def convolve(self, x: Array, window: Window) -> Array:
        for algorithm in (kernels.active().winograd, kernels.active().direct):
            if self._suits(algorithm, x, window):
                if algorithm not in self._prepared:
                    self._prepared[algorithm] = algorithm(self._weight)
                return np.asarray(self._prepared[algorithm].convolve(x, window))
        if self._depthwise:
            return kernels.active().depthwise(x, self._by_tap, window)
        parts = zip(self._by_group(x), self._matrices, strict=True)
        return _joined([_convolve(part, matrix, window) for part, matrix in parts])

    def transposed(self, g: Array, window: Window, shape: Shape) -> Array:
        """The gradient of `convolve` for an input of the given shape."""
        if self._suits(kernels.active().winograd, g, window):
            mirrored = Filters(self._weight.transpose(1, 0, 2, 3)[..., ::-1, ::-1], 1)
            full = Window(3, 3, 1, 1, 1, 1, 2 - window.top, 2 - window.left, shape[1], shape[2])
            return mirrored.convolve(g, full)
        if self._depthwise:
            return kernels.active().depthwise_transposed(g, self._by_tap, window, shape)
        shape = (*shape[:3], shape[3] // self._groups)
        parts = zip(self._by_group(g), self._matrices, strict=True)
        return _joined([_transposed(part, matrix, window, shape) for part, matrix in parts])

    def weight_gradient(self, x: Array, g: Array, window: Window) -> Array:
        if self._suits(winograd := kernels.active().winograd, x, window):
            return np.asarray(winograd.weight_gradient(x, g, window))
        if self._depthwise:
            by_tap = kernels.active().depthwise_weight_gradient(x, g, window)
            return by_tap.transpose(2, 0, 1)[:, None]
        outputs, inputs, height, width = self._weight.shape
        gradient = np.zeros(
            (self._groups, outputs // self._groups, height * width * inputs), x.dtype
        )
        for total, x_part, g_part in zip(
            gradient, self._by_group(x), self._by_group(g), strict=True
        ):
            by_pixel = g_part.reshape(-1, g_part.shape[3])
            for pixels, patches in _patch_tiles(x_part, window):
                total += by_pixel[pixels].T @ patches
        return gradient.reshape(outputs, height, width, inputs).transpose(0, 3, 1, 2)

    def _by_group(self, images: Array) -> list[Array]:
        if self._groups == 1:
            return [images]
        return [np.ascontiguousarray(part) for part in np.split(images, self._groups, axis=3)]


def _joined(groups: list[Array]) -> Array:
    return groups[0] if len(groups) == 1 else np.concatenate(groups, axis=3)


def _convolve(x: Array, matrix: Array, window: Window) -> Array:
    y = np.empty((len(x), window.out_h, window.out_w, len(matrix)), x.dtype)
    by_pixel = y.reshape(-1, len(matrix))
    for pixels, patches in _patch_tiles(x, window):
        np.matmul(patches, matrix.T, out=by_pixel[pixels])
    return y


def _transposed(g: Array, matrix: Array, window: Window, shape: Shape) -> Array:
    by_pixel = g.reshape(-1, len(matrix))
    if _is_pointwise(window, shape):
        return np.asarray(by_pixel @ matrix).reshape(shape)
    dx = np.zeros(shape, g.dtype)
    for first, pixels, tile in _tiles(dx, window):
        np.matmul(by_pixel[pixels], matrix, out=tile.reshape(-1, matrix.shape[1]))
        kernels.active().add_patches(tile, window, first, dx)
    return dx


def _patch_tiles(x: Array, window: Window) -> Iterator[tuple[slice, Array]]:
    """Ranges of output pixels, each with the matrix of its patches."""
    if _is_pointwise(window, x.shape):
        yield slice(None), x.reshape(-1, x.shape[3])
        return
    for first, pixels, tile in _tiles(x, window):
        kernels.active().patches(x, window, first, tile)
        yield pixels, tile.reshape(len(tile) * window.out_w, -1)


def _tiles(x: Array, window: Window) -> Iterator[tuple[int, slice, Array]]:
    """The first output line, the output pixels and the scratch space of each tile."""
    lines = len(x) * window.out_h
    line_shape = (window.out_w, window.kernel_h, window.kernel_w, x.shape[3])
    line_bytes = int(np.prod(line_shape)) * x.itemsize
    step = max(_TILE_BYTES // line_bytes, -(-_FEWEST_PATCHES // window.out_w))
    scratch = np.empty((min(step, lines), *line_shape), x.dtype)
    for first in range(0, lines, step):
        count = min(step, lines - first)
        yield first, slice(first * window.out_w, (first + count) * window.out_w), scratch[:count]


def _is_pointwise(window: Window, shape: Shape) -> bool:
    return window == Window(1, 1, 1, 1, 1, 1, 0, 0, shape[1], shape[2])

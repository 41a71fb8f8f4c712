"""Convolution of (N, H, W, C) images, and the choice of an algorithm for it.

The plain way is a matrix product over cache-sized tiles of patches. The choice follows from the
filters and the size of an image alone, so an image has the same bits in any batch.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.kernels.affine import Epilogue
from sparknorm.kernels.operands import checked
from sparknorm.kernels.shards import checked_edges, up_the_tree
from sparknorm.kernels.window import Window

_TILE_BYTES = 1 << 20
# Every product packs the filters again, which only pays over this many patches.
_FEWEST_PATCHES = 384


class Filters:
    """Weights of shape (outputs, inputs / groups, kernel_h, kernel_w), ready to convolve with."""

    def __init__(self, weight: Array, groups: int) -> None:
        self._weight = weight
        self._groups = groups
        self._depthwise = groups > 1 and weight.shape[:2] == (groups, 1)

    @cached_property
    def _matrices(self) -> Array:
        """(groups, outputs of a group, values of a patch)."""
        by_patch = np.ascontiguousarray(self._weight.transpose(0, 2, 3, 1))
        return by_patch.reshape(self._groups, len(by_patch) // self._groups, -1)

    @cached_property
    def _by_tap(self) -> Array:
        return self._weight[:, 0].transpose(1, 2, 0).copy()

    @cached_property
    def _winograd(self) -> Any:
        return kernels.active().winograd(self._weight)

    @cached_property
    def _direct(self) -> Any:
        return kernels.active().direct(self._weight, self._groups)

    def _suits_winograd(self, window: Window) -> bool:
        winograd = kernels.active().winograd
        return bool(winograd and self._groups == 1 and winograd.suits(self._weight, window))

    @property
    def takes_epilogue(self) -> bool:
        return bool(kernels.active().direct) and not self._depthwise

    def convolve(self, x: Array, window: Window, epilogue: Epilogue | None = None) -> Array:
        assert epilogue is None or self.takes_epilogue
        if self._depthwise:
            return kernels.active().depthwise(x, self._by_tap, window)
        if self._suits_winograd(window):
            return np.asarray(self._winograd.convolve(x, window, epilogue))
        if kernels.active().direct:
            return np.asarray(self._direct.convolve(x, window, epilogue))
        parts = zip(self._by_group(x), self._matrices, strict=True)
        return _joined([_convolve(part, matrix, window) for part, matrix in parts])

    def transposed(self, g: Array, window: Window, shape: Shape) -> Array:
        """The gradient of `convolve` for an input of the given shape."""
        if self._depthwise:
            return kernels.active().depthwise_transposed(g, self._by_tap, window, shape)
        # This window's padding may be negative, which only Winograd's tiles can take.
        full = Window(3, 3, 1, 1, 1, 1, 2 - window.top, 2 - window.left, shape[1], shape[2])
        if self._suits_winograd(window) and self._suits_winograd(full):
            mirrored = Filters(self._weight.transpose(1, 0, 2, 3)[..., ::-1, ::-1], 1)
            return mirrored.convolve(g, full)
        shape = (*shape[:3], shape[3] // self._groups)
        parts = zip(self._by_group(g), self._matrices, strict=True)
        return _joined([_transposed(part, matrix, window, shape) for part, matrix in parts])

    def weight_gradient(
        self, x: Array, g: Array, window: Window, edges: Array | None = None
    ) -> Array:
        """The gradient of the weight in the type of x, summed over the shards of the images."""
        edges, direct = checked_edges(edges, len(x)), kernels.active().direct
        g = checked("g", g, (len(x), window.out_h, window.out_w, len(self._weight)), x.dtype)
        if direct and not self._depthwise and not self._suits_winograd(window):
            return np.asarray(direct.weight_gradient(x, g, window, self._groups, edges))
        shards = (slice(*ends) for ends in pairwise(edges))
        gradients = (self._gradient_of_shard(x[rows], g[rows], window) for rows in shards)
        return up_the_tree(gradients, np.add)

    def _gradient_of_shard(self, x: Array, g: Array, window: Window) -> Array:
        if self._depthwise:
            by_tap = kernels.active().depthwise_weight_gradient(x, g, window)
            return by_tap.astype(x.dtype).transpose(2, 0, 1)[:, None]
        if self._suits_winograd(window):
            return np.asarray(kernels.active().winograd.weight_gradient(x, g, window))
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
    engine, by_pixel = kernels.active(), g.reshape(-1, len(matrix))
    if _is_pointwise(window, shape):
        return engine.linear_input_gradient(by_pixel, matrix).reshape(shape)
    dx = np.zeros(shape, g.dtype)
    for first, pixels, tile_shape in _tiles(dx, window):
        tile = engine.linear_input_gradient(by_pixel[pixels], matrix)
        engine.add_patches(tile.reshape(tile_shape), window, first, dx)
    return dx


def _patch_tiles(x: Array, window: Window) -> Iterator[tuple[slice, Array]]:
    """Ranges of output pixels, each with the matrix of its patches."""
    if _is_pointwise(window, x.shape):
        yield slice(None), x.reshape(-1, x.shape[3])
        return
    for first, pixels, tile_shape in _tiles(x, window):
        tile = np.empty(tile_shape, x.dtype)
        kernels.active().patches(x, window, first, tile)
        yield pixels, tile.reshape(len(tile) * window.out_w, -1)


def _tiles(x: Array, window: Window) -> Iterator[tuple[int, slice, Shape]]:
    """The first output line, the output pixels and the shape of the patches of each tile."""
    lines = len(x) * window.out_h
    line_shape = (window.out_w, window.kernel_h, window.kernel_w, x.shape[3])
    line_bytes = int(np.prod(line_shape)) * x.itemsize
    step = max(_TILE_BYTES // line_bytes, -(-_FEWEST_PATCHES // window.out_w))
    for first in range(0, lines, step):
        count = min(step, lines - first)
        pixels = slice(first * window.out_w, (first + count) * window.out_w)
        yield first, pixels, (count, *line_shape)


def _is_pointwise(window: Window, shape: Shape) -> bool:
    return window == Window(1, 1, 1, 1, 1, 1, 0, 0, shape[1], shape[2])

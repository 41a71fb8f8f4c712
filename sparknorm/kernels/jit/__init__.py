"""The Numba engine: it allocates, splits rows over threads, and calls the compiled loops."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.jit import elementwise, normalization, spatial
from sparknorm.kernels.jit.compiler import read_only
from sparknorm.kernels.jit.product import Direct
from sparknorm.kernels.jit.winograd import Winograd
from sparknorm.kernels.reference import NumpyKernels
from sparknorm.kernels.threads import BYTES_PER_THREAD, over_rows
from sparknorm.kernels.window import Window
from sparknorm.moments import Moments, merge_in_order

T = TypeVar("T")

_coverage = lru_cache(maxsize=128)(spatial.coverage)


class NumbaKernels(NumpyKernels):
    name = "numba"
    winograd = Winograd
    direct = Direct

    def moments(self, x: Array) -> Moments:
        loop = normalization.moments_rows if x.shape[2] == 1 else normalization.moments_planes

        def of_part(part: Array) -> Moments:
            return Moments(part.size // x.shape[1], *loop(part))

        return merge_in_order(_split(of_part, [_squeezed(x)]))

    def affine(self, x: Array, line: Affine) -> Array:
        loop = normalization.affine_rows if x.shape[2] == 1 else normalization.affine_planes
        y = np.empty_like(x)
        _split(loop, [_squeezed(x)], *line, out=_squeezed(y))
        return y

    def affine_sums(self, x: Array, g: Array, line: Affine) -> Array:
        loop = normalization.sums_rows if x.shape[2] == 1 else normalization.sums_planes
        first, *rest = _split(loop, [_squeezed(x), _squeezed(g)], *line)
        return sum(rest, start=first)

    def affine_gradient(self, x: Array, g: Array, line: Affine, slope: Array, base: Array) -> Array:
        loop = normalization.gradient_rows if x.shape[2] == 1 else normalization.gradient_planes
        dx = np.empty_like(x)
        _split(loop, [_squeezed(x), _squeezed(g)], *line, slope, base, out=_squeezed(dx))
        return dx

    def affine_l2(self, x: Array, line: Affine, eps: float, weight: Array) -> Array:
        y = np.empty_like(x)
        _split(normalization.affine_l2_rows, [_squeezed(x)], *line, eps, weight, out=_squeezed(y))
        return y

    def relu_gradient(self, y: Array, g: Array) -> Array:
        dx = np.empty_like(g)
        _split(elementwise.relu_gradient, [y, g], out=dx)
        return dx

    def dropout_mask(self, row_keys: Array, width: int, rate: float, kept: Array) -> Array:
        mask = np.empty((len(row_keys), width), kept.dtype)
        elementwise.dropout_mask(row_keys, np.uint64(rate * 2**32), kept[()], mask)
        return mask

    def patches(self, x: Array, window: Window, first: int, out: Array) -> None:
        spatial.patches(read_only(x), window, first, out)

    def add_patches(self, patches: Array, window: Window, first: int, x: Array) -> None:
        spatial.add_patches(patches, window, first, x)

    def depthwise(self, x: Array, weight: Array, window: Window) -> Array:
        y = np.zeros((len(x), window.out_h, window.out_w, x.shape[3]), x.dtype)
        table = _coverage(window, *x.shape[1:3])
        _split(spatial.depthwise, [_pixels(x)], _pixels(weight), *table, out=_pixels(y))
        return y

    def depthwise_transposed(self, g: Array, weight: Array, window: Window, shape: Shape) -> Array:
        dx = np.zeros(shape, g.dtype)
        table = _coverage(window, *shape[1:3])
        _split(spatial.depthwise_transposed, [_pixels(g)], _pixels(weight), *table, out=_pixels(dx))
        return dx

    def depthwise_weight_gradient(self, x: Array, g: Array, window: Window) -> Array:
        gradient = np.zeros((window.kernel_h, window.kernel_w, x.shape[3]))
        inputs = read_only(_pixels(x)), read_only(_pixels(g))
        spatial.depthwise_weight_gradient(
            *inputs, *_coverage(window, *x.shape[1:3]), _pixels(gradient)
        )
        return gradient

    def max_pool(self, x: Array, window: Window) -> Array:
        y = np.empty((len(x), window.out_h, window.out_w, x.shape[3]), x.dtype)
        _split(spatial.max_pool, [_pixels(x)], *_coverage(window, *x.shape[1:3]), out=_pixels(y))
        return y

    def max_pool_gradient(self, x: Array, y: Array, g: Array, window: Window) -> Array:
        dx = np.zeros_like(x)
        inputs = [_pixels(x), _pixels(y), _pixels(g)]
        _split(
            spatial.max_pool_gradient, inputs, *_coverage(window, *x.shape[1:3]), out=_pixels(dx)
        )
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
        rates = np.array([gradient_scale, decay, momentum, inner_rate, outer_rate], weight.dtype)
        elementwise.sgd_step(weight, gradient, velocity, rates, nesterov)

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
        first, second = betas
        rates = [gradient_scale, decay, shrink, first, 1 - first, second, 1 - second, rate, eps]
        elementwise.adam_step(weight, gradient, mean, square, np.array(rates, weight.dtype))


def _split(
    loop: Callable[..., T], inputs: list[Array], *shared: Any, out: Array | None = None
) -> list[T]:
    """Call `loop(*inputs, *shared, out)` on slices of the first axis of `inputs` and `out`."""
    inputs = [read_only(array) for array in inputs]
    if inputs[0].nbytes < 2 * BYTES_PER_THREAD:
        return [loop(*inputs, *shared) if out is None else loop(*inputs, *shared, out)]

    def on(rows: slice) -> T:
        written = () if out is None else (out[rows],)
        return loop(*(array[rows] for array in inputs), *shared, *written)

    return over_rows(len(inputs[0]), inputs[0].nbytes, on)


def _squeezed(x: Array) -> Array:
    return x.reshape(x.shape[:2]) if x.shape[2] == 1 else x


def _pixels(x: Array) -> Array:
    """Merge the height and width axes."""
    *batch, height, width, channels = x.shape
    return x.reshape(*batch, height * width, channels)

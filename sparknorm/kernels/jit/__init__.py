"""The Numba engine: it allocates, splits rows over threads, and calls the compiled loops."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sparknorm.arrays import Array, Shape, as_float
from sparknorm.errors import ShapeError
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.jit import (
    activations,
    batch_sums,
    draws,
    elementwise,
    embedding,
    normalization,
    row_sums,
    spatial,
)
from sparknorm.kernels.jit.compiler import read_only
from sparknorm.kernels.jit.direct import Direct
from sparknorm.kernels.jit.product import IN_PANELS, multiply_in_threads, packed_transposes
from sparknorm.kernels.jit.ramps import ramps
from sparknorm.kernels.jit.stacks import multiply_stacks
from sparknorm.kernels.jit.tree import stack_height
from sparknorm.kernels.jit.winograd import Winograd
from sparknorm.kernels.layout import aligned
from sparknorm.kernels.operands import (
    PackedWeights,
    check_stacks,
    checked,
    checked_bags,
    checked_out,
)
from sparknorm.kernels.reference import NumpyKernels
from sparknorm.kernels.shards import checked_edges, reduce_in_threads
from sparknorm.kernels.threads import BYTES_PER_THREAD, over_rows
from sparknorm.kernels.window import Window
from sparknorm.moments import Moments, merge_packed

_CORRECTLY_ROUNDED_POWERS: dict[float, Any] = {
    -1: np.reciprocal,
    0.5: np.sqrt,
    1: np.positive,
    2: np.square,
}

_coverage = lru_cache(maxsize=128)(spatial.coverage)


class NumbaKernels(NumpyKernels):
    name = "numba"
    winograd = Winograd
    direct = Direct

    def exp(self, x: Array) -> Array:
        return _of_each_value(activations.exp, [x])

    def log(self, x: Array) -> Array:
        return _of_each_value(activations.log, [x])

    def log1p(self, x: Array) -> Array:
        return _of_each_value(activations.log1p, [x])

    def tanh(self, x: Array) -> Array:
        return _of_each_value(activations.tanh, [x])

    def erf(self, x: Array) -> Array:
        return _of_each_value(activations.erf, [x])

    def power(self, x: Array, exponent: float) -> Array:
        if exponent in _CORRECTLY_ROUNDED_POWERS:
            with np.errstate(all="ignore"):
                return np.asarray(_CORRECTLY_ROUNDED_POWERS[exponent](x))
        return _of_each_value(activations.power, [x], float(exponent))

    def gelu(self, x: Array, approximate: bool = False) -> Array:
        loop = activations.approximate_gelu if approximate else activations.exact_gelu
        return _of_each_value(loop, [x])

    def gelu_gradient(self, x: Array, g: Array, approximate: bool = False) -> Array:
        if approximate:
            return _of_each_value(activations.approximate_gelu_gradient, [x, g])
        return _of_each_value(activations.exact_gelu_gradient, [x, g])

    def sum_along(self, x: Array) -> Array:
        sums = np.empty((len(x), x.shape[2]))
        _split(row_sums.sum_along, [np.ascontiguousarray(x)], out=sums)
        return sums

    def standardize(self, x: Array, eps: float, centered: bool) -> tuple[Array, Array]:
        x = read_only(np.ascontiguousarray(x))
        unit, inverse = np.empty(x.shape, x.dtype), np.empty(len(x))

        def fill(rows: slice) -> None:
            row_sums.standardize(x[rows], float(eps), bool(centered), inverse[rows], unit[rows])

        over_rows(len(x), x.nbytes, fill)
        return unit, inverse

    def standardize_gradient(
        self, unit: Array, g: Array, inverse_deviation: Array, centered: bool
    ) -> Array:
        dx = np.empty(unit.shape, unit.dtype)
        inverse = checked("inverse_deviation", inverse_deviation, (len(dx),), np.dtype(np.float64))
        inputs = [np.ascontiguousarray(unit), checked("g", g, dx.shape, dx.dtype), inverse]
        _split(row_sums.standardize_gradient, inputs, bool(centered), out=dx)
        return dx

    def embed(
        self, table: Array, ids: Array, offsets: Array | None = None, mean: bool = False
    ) -> Array:
        ids, offsets = checked_bags(ids, offsets, len(table))
        y = np.empty((len(offsets) - 1, table.shape[1]), table.dtype)
        embedding.embed(read_only(np.ascontiguousarray(table)), ids, offsets, bool(mean), y)
        return y

    def pack_weights(self, weight: Array) -> PackedWeights:
        return PackedWeights(packed_transposes(weight[None])[0], weight.shape)

    def linear(self, x: Array, packed: PackedWeights) -> Array:
        outputs, inputs = packed.shape
        x = checked("x", x, (len(x), inputs), packed.values.dtype)
        y, whole = np.empty((len(x), outputs), x.dtype), checked_edges(None, inputs)
        return multiply_in_threads(x, (inputs, 1), packed.values, IN_PANELS, whole, y)

    def sparse_linear(self, offsets: Array, places: Array, values: Array, weight: Array) -> Array:
        from sparknorm.kernels.jit.sparse import sparse_linear

        places, offsets = checked_bags(places, offsets, weight.shape[1])
        values = read_only(checked("values", values, places.shape, weight.dtype))
        y = np.empty((len(offsets) - 1, len(weight)), weight.dtype)
        sparse_linear(offsets, places, values, read_only(weight), y)
        return y

    def linear_input_gradient(self, g: Array, weight: Array) -> Array:
        outputs, inputs = weight.shape
        g = checked("g", g, (len(g), outputs), weight.dtype)
        dx, whole = np.empty((len(g), inputs), g.dtype), checked_edges(None, outputs)
        return multiply_in_threads(g, (outputs, 1), np.ascontiguousarray(weight), inputs, whole, dx)

    def ramps(self, codes: Array, places: Array, scales: Array, starts: Array, out: Array) -> None:
        checked_bags(places, None, codes.shape[1])
        checked_out(out, (len(codes), max(out.shape[1], len(places))), codes.dtype)
        both = [checked("ramps", x, places.shape, np.dtype(np.float32)) for x in (scales, starts)]
        _split(ramps, [np.ascontiguousarray(codes)], places, *both, out=out)

    def matmul(self, left: Array, right: Array, out: Array, edges: Array | None = None) -> None:
        check_stacks(left, right, out)
        multiply_stacks(left, right, out, edges)

    def linear_weight_gradient(
        self, g: Array, x: Array, edges: Array | None = None, out: Array | None = None
    ) -> Array:
        outputs, inputs = g.shape[1], x.shape[1]
        g, x = checked("g", g, (len(x), outputs), x.dtype), np.ascontiguousarray(x)
        out = checked_out(out, (outputs, inputs), x.dtype)
        return multiply_in_threads(g, (1, outputs), x, inputs, checked_edges(edges, len(x)), out)

    def embed_gradient(
        self,
        g: Array,
        ids: Array,
        offsets: Array | None,
        mean: bool,
        edges: Array | None,
        out: Array,
    ) -> Array:
        ids, offsets = checked_bags(ids, offsets, len(out))
        sizes, edges = np.diff(offsets), checked_edges(edges, len(g))
        g = read_only(checked("g", g, (len(sizes), out.shape[1]), out.dtype))
        order = np.argsort(ids, kind="stable")
        rows = np.repeat(np.arange(len(g)), sizes)[order]
        shards = np.searchsorted(edges, rows, side="right") - 1
        shares = 1 / np.maximum(sizes, 1) if mean else np.ones(len(g))
        stack = np.empty((len(edges).bit_length() + 1, g.shape[1]), g.dtype)
        checked_out(out, out.shape, g.dtype).fill(0)
        embedding.embed_gradient(g, ids[order], rows, shards, shares, stack, out)
        return out

    def sum_rows(self, x: Array, edges: Array | None = None) -> Array:
        x = np.ascontiguousarray(x)[:, :, None]
        return _across_rows(batch_sums.column_sums, [x], (), edges, (x.shape[1],), x.dtype, np.add)

    def moments(self, x: Array, edges: Array | None = None) -> Moments:
        inputs, entry = [np.ascontiguousarray(x)], (1 + 3 * x.shape[1],)
        root = _across_rows(batch_sums.moments, inputs, (), edges, entry, np.float64, merge_packed)
        return Moments.unpack(root)

    def affine_sums(self, x: Array, g: Array, affine: Affine, edges: Array | None = None) -> Array:
        inputs = [np.ascontiguousarray(x), checked("g", g, x.shape, x.dtype)]
        loop, entry = batch_sums.affine_sums, (2, x.shape[1])
        return _across_rows(loop, inputs, affine, edges, entry, np.float64, np.add)

    def affine(self, x: Array, affine: Affine) -> Array:
        loop = normalization.affine_rows if x.shape[2] == 1 else normalization.affine_planes
        y = np.empty_like(x)
        _split(loop, [_squeezed(x)], *affine, out=_squeezed(y))
        return y

    def affine_gradient(
        self, x: Array, g: Array, affine: Affine, slope: Array, base: Array
    ) -> Array:
        loop = normalization.gradient_rows if x.shape[2] == 1 else normalization.gradient_planes
        dx = np.empty_like(x)
        _split(loop, [_squeezed(x), _squeezed(g)], *affine, slope, base, out=_squeezed(dx))
        return dx

    def affine_l2(self, x: Array, affine: Affine, eps: float, weight: Array) -> Array:
        y = aligned(x.shape, x.dtype)
        _split(row_sums.affine_l2, [_squeezed(x)], *affine, float(eps), weight, out=_squeezed(y))
        return y

    def relu_gradient(self, y: Array, g: Array) -> Array:
        dx = np.empty_like(g)
        _split(elementwise.relu_gradient, [y, g], out=dx)
        return dx

    def dropout_mask(self, row_keys: Array, width: int, rate: float, kept: Array) -> Array:
        mask = np.empty((len(row_keys), width), kept.dtype)
        draws.dropout_mask(row_keys, np.uint64(rate * 2**32), kept[()], mask)
        return mask

    def derive_keys(self, keys: Array, *labels: int) -> Array:
        keys = np.ascontiguousarray(keys, np.uint64)
        for label in labels:
            draws.derive_keys(
                read_only(keys), np.uint64(label % 2**64), keys := np.empty_like(keys)
            )
        return keys

    def feistel(self, values: Array, bits: int, round_keys: Array) -> Array:
        draws.feistel(values, bits, round_keys, out := np.empty_like(values))
        return out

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


def _split(loop: Callable[..., None], inputs: list[Array], *shared: Any, out: Array) -> None:
    """Call `loop(*inputs, *shared, out)` on slices of the first axis of `inputs` and `out`."""
    inputs = [read_only(array) for array in inputs]
    if inputs[0].nbytes < 2 * BYTES_PER_THREAD:
        loop(*inputs, *shared, out)
        return

    def on(rows: slice) -> None:
        loop(*(array[rows] for array in inputs), *shared, out[rows])

    over_rows(len(inputs[0]), inputs[0].nbytes, on)


def _of_each_value(loop: Callable[..., None], inputs: list[Array], *shared: Any) -> Array:
    """Call `loop` on flat vectors. The result has the memory layout of the first input."""
    x = inputs[0]
    y = np.empty_like(x, as_float(x).dtype)
    axes = sorted(range(y.ndim), key=lambda axis: -y.strides[axis])
    flat = [np.asarray(array, y.dtype).transpose(axes).ravel() for array in inputs]
    if any(array.shape != x.shape for array in inputs):
        raise ShapeError(f"g must have the shape {x.shape}, got {inputs[-1].shape}")
    _split(loop, flat, *shared, out=y.transpose(axes).reshape(-1))
    return y


def _across_rows(
    loop: Callable[..., None],
    inputs: list[Array],
    shared: tuple[Any, ...],
    edges: Array | None,
    entry: Shape,
    dtype: DTypeLike,
    combine: Callable[[Array, Array], Array],
) -> Array:
    """Run a loop of `batch_sums` on (outer, channels, inner) arrays, and return the tree's root."""
    outer, _, inner = inputs[0].shape
    arrays = [read_only(_squeezed(array)) for array in inputs]

    def reduce(edges: Array) -> Array:
        stack = np.empty((stack_height(len(edges), outer * inner), *entry), dtype)
        loop(*arrays, *shared, edges, stack)
        return np.array(stack[0])

    edges = checked_edges(edges, outer) * inner
    return reduce_in_threads(edges, batch_sums.PIECE_ROWS, inputs[0].nbytes, reduce, combine)


def _squeezed(x: Array) -> Array:
    return x.reshape(x.shape[:2]) if x.shape[2] == 1 else x


def _pixels(x: Array) -> Array:
    """Merge the height and width axes."""
    *batch, height, width, channels = x.shape
    return x.reshape(*batch, height * width, channels)

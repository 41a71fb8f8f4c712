"""The NumPy kernels: short enough to check by eye, and the yardstick for the compiled ones.

Normalization kernels take contiguous (outer, channels, inner) arrays, image kernels contiguous
(N, H, W, C) ones. Callers have checked the shapes and given all floats one type.

The docstrings here hold for both engines. `edges` cut the first axis into shards, as
`kernels.shards` describes. Only the compiled engine promises the same bits for every such cut:
here NumPy and BLAS choose the order of each sum.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sparknorm.arrays import Array, Shape
from sparknorm.hashing import GOLDEN_GAMMA, derive_keys, mix
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.operands import (
    PackedWeights,
    check_stacks,
    checked,
    checked_bags,
    checked_out,
)
from sparknorm.kernels.shards import checked_edges
from sparknorm.kernels.window import Window
from sparknorm.moments import Moments

# Below this a sum of float64 squares may have lost terms to underflow.
SMALLEST_SAFE_SUM = 2.0**-900
RESCALE = 2.0**600

_Region = tuple[slice, slice, slice]


class NumpyKernels:
    name = "numpy"
    # The compiled engine convolves with these classes, and not with `patches`.
    winograd: Any = None
    direct: Any = None

    # Functions of each value of an array of any shape and layout. The result has the same type.

    def exp(self, x: Array) -> Array:
        """e to the power x. Like those below, it gives NaN and infinity without a warning."""
        return _quietly(np.exp, x)

    def log(self, x: Array) -> Array:
        """The natural logarithm."""
        return _quietly(np.log, x)

    def log1p(self, x: Array) -> Array:
        """log(1 + x), accurate near 0."""
        return _quietly(np.log1p, x)

    def tanh(self, x: Array) -> Array:
        """The hyperbolic tangent."""
        return _quietly(np.tanh, x)

    def erf(self, x: Array) -> Array:
        """The error function."""
        return _quietly(np.vectorize(math.erf, otypes=[x.dtype]), x)

    def power(self, x: Array, exponent: float) -> Array:
        """x to the power of one number."""
        return _quietly(np.power, x.astype(np.float64), exponent, dtype=x.dtype)

    def gelu(self, x: Array, approximate: bool = False) -> Array:
        """x times the normal distribution function of x, or its approximation by tanh."""
        return np.asarray(x * _gelu_gate(x, approximate)[0], x.dtype)

    def gelu_gradient(self, x: Array, g: Array, approximate: bool = False) -> Array:
        """g times the derivative of `gelu` at x."""
        gate, slope = _gelu_gate(x, approximate)
        return np.asarray(g * (gate + x * slope), x.dtype)

    # Work within a row, which never depends on the other rows.

    def sum_along(self, x: Array) -> Array:
        """The float64 sums (outer, inner) of (outer, n, inner) over its middle axis.

        The compiled engine adds term i to partial sum i mod 16, and then adds the upper half of
        the partial sums to the lower half until one is left.
        """
        return np.asarray(x.sum(axis=1, dtype=np.float64))

    def standardize(self, x: Array, eps: float, centered: bool) -> tuple[Array, Array]:
        """`unit` = (x - mean) * inverse_deviation for each row of (rows, n), and that factor.

        The factor is a float64 vector: 1 / sqrt(the biased variance + eps), or 0 in place of
        infinity. Unless `centered`, the mean is taken to be 0, which gives RMS normalization.
        """
        deviation = x.astype(np.float64)
        for _ in range(2 * centered):  # The second pass removes the rounding of the mean.
            deviation -= deviation.mean(axis=1, keepdims=True)
        spread = np.square(deviation).mean(axis=1) + eps
        inverse_deviation = 1 / np.sqrt(np.where(spread == 0, np.inf, spread))
        return (deviation * inverse_deviation[:, None]).astype(x.dtype), inverse_deviation

    def standardize_gradient(
        self, unit: Array, g: Array, inverse_deviation: Array, centered: bool
    ) -> Array:
        """The gradient of x, from the results of `standardize` and the gradient g of `unit`."""
        g = g.astype(np.float64)
        base = g.mean(axis=1, keepdims=True) if centered else 0
        through_statistics = base + unit * (g * unit).mean(axis=1, keepdims=True)
        return np.asarray((g - through_statistics) * inverse_deviation[:, None], unit.dtype)

    def embed(
        self, table: Array, ids: Array, offsets: Array | None = None, mean: bool = False
    ) -> Array:
        """Row r is the sum, or the mean, of table[ids[offsets[r]:offsets[r + 1]]].

        An empty bag gives zeros. Without `offsets`, row r is table[ids[r]].
        """
        ids, offsets = checked_bags(ids, offsets, len(table))
        sizes = np.diff(offsets)
        y = np.zeros((len(sizes), table.shape[1]))
        np.add.at(y, np.repeat(np.arange(len(sizes)), sizes), table[ids])
        return np.asarray(y / np.maximum(sizes, 1)[:, None] if mean else y, table.dtype)

    def pack_weights(self, weight: Array) -> PackedWeights:
        """A copy of (out, in) weights for `linear`. It serves this engine and process only."""
        return PackedWeights(weight.copy(), weight.shape)

    def linear(self, x: Array, packed: PackedWeights) -> Array:
        """x @ weight.T, for (rows, in)."""
        x = checked("x", x, (len(x), packed.shape[1]), packed.values.dtype)
        return np.asarray(x @ packed.values.T)

    def sparse_linear(self, offsets: Array, places: Array, values: Array, weight: Array) -> Array:
        """`linear` for sparse rows. Row r has the entries from offsets[r] to offsets[r + 1]."""
        places, offsets = checked_bags(places, offsets, weight.shape[1])
        y = np.zeros((len(offsets) - 1, len(weight)))
        rows = np.repeat(np.arange(len(y)), np.diff(offsets))
        np.add.at(y, rows, values[:, None] * weight.T[places])
        return y.astype(weight.dtype)

    def linear_input_gradient(self, g: Array, weight: Array) -> Array:
        """g @ weight, for (rows, out) and the weights as they are, not packed."""
        return np.asarray(checked("g", g, (len(g), len(weight)), weight.dtype) @ weight)

    def ramps(self, codes: Array, places: Array, scales: Array, starts: Array, out: Array) -> None:
        """Begin each row of `out` with codes[places] * scales - starts, clipped to 0 and 1."""
        out[:, : len(places)] = np.clip(codes.take(places, axis=1) * scales - starts, 0, 1)

    def matmul(self, left: Array, right: Array, out: Array, edges: Array | None = None) -> None:
        """out[n] = left[n] @ right[n], for views. The rows of `right` and `out` are contiguous.

        `edges` cut the inner axis, where that runs across the rows of a batch.
        """
        check_stacks(left, right, out)
        checked_edges(edges, left.shape[2])
        out[...] = left @ right

    # Sums across rows.

    def linear_weight_gradient(
        self, g: Array, x: Array, edges: Array | None = None, out: Array | None = None
    ) -> Array:
        """g.T @ x in the type of both. It overwrites and returns `out`, if one is given."""
        checked_edges(edges, len(x))
        out = checked_out(out, (g.shape[1], x.shape[1]), x.dtype)
        return np.asarray(np.matmul(checked("g", g, (len(x), len(out)), x.dtype).T, x, out=out))

    def embed_gradient(
        self,
        g: Array,
        ids: Array,
        offsets: Array | None,
        mean: bool,
        edges: Array | None,
        out: Array,
    ) -> Array:
        """Overwrite all of `out` with the gradient of the table of `embed`, and return it."""
        checked_edges(edges, len(g))
        ids, offsets = checked_bags(ids, offsets, len(out))
        sizes = np.diff(offsets)
        g = checked("g", g, (len(sizes), out.shape[1]), out.dtype)
        total = np.zeros(out.shape)
        shares = g / np.maximum(sizes, 1)[:, None] if mean else g
        np.add.at(total, ids, np.repeat(shares, sizes, axis=0))
        out[...] = total
        return out

    def sum_rows(self, x: Array, edges: Array | None = None) -> Array:
        """The sum of the rows of (rows, n), in the type of x: the gradient of a bias."""
        checked_edges(edges, len(x))
        return np.asarray(x.sum(axis=0, dtype=np.float64), x.dtype)

    def moments(self, x: Array, edges: Array | None = None) -> Moments:
        """Moments of each channel. Shards are combined by `Moments.merge`."""
        checked_edges(edges, len(x))
        if x.size == 0:
            return Moments.empty(x.shape[1])
        center = x.mean(axis=(0, 2), dtype=np.float64)
        deviation = x - center[:, None]
        offset = deviation.mean(axis=(0, 2))
        deviation -= offset[:, None]
        m2 = np.einsum("ncs,ncs->c", deviation, deviation)
        return Moments(x.shape[0] * x.shape[2], center, offset, m2)

    def affine_sums(self, x: Array, g: Array, affine: Affine, edges: Array | None = None) -> Array:
        """Float64 rows sum(g) and sum(g * (x - center)), where the ReLU lets g through."""
        checked_edges(edges, len(x))
        g = self._passed(x, g, affine).astype(np.float64)
        return np.stack([g.sum(axis=(0, 2)), (g * (x - affine.center[:, None])).sum(axis=(0, 2))])

    # The map of each channel, with vectors from `Affine.rounded`.

    def affine(self, x: Array, affine: Affine) -> Array:
        """(x - center) * scale + shift, with three roundings, and then the ReLU if there is one."""
        y: Array = (x - affine.center[:, None]) * affine.scale[:, None] + affine.shift[:, None]
        return np.maximum(y, 0) if affine.relu else y

    def affine_gradient(
        self, x: Array, g: Array, affine: Affine, slope: Array, base: Array
    ) -> Array:
        """scale * g - (slope * (x - center) + base), with g masked as in `affine_sums`."""
        through_statistics = (x - affine.center[:, None]) * slope[:, None] + base[:, None]
        return np.asarray(self._passed(x, g, affine) * affine.scale[:, None] - through_statistics)

    def _passed(self, x: Array, g: Array, affine: Affine) -> Array:
        return np.where(self.affine(x, affine) > 0, g, 0) if affine.relu else g

    def affine_l2(self, x: Array, affine: Affine, eps: float, weight: Array) -> Array:
        """`affine`, and then `unit_rows` with p = 2 over the channels. Inner is 1."""
        return self.unit_rows(self.affine(x, affine)[:, :, 0], 2, eps, weight)[:, :, None]

    def unit_rows(self, x: Array, p: float, eps: float, weight: Array) -> Array:
        """(x * (1 / length)) * weight in float64, rounded once, for each row of (rows, n).

        The length is sqrt(sum(x²) + eps), sum(|x|) + eps or max|x| + eps for p = 2, 1 or inf, with
        the sums of `sum_along`, and 1 in place of 0. Nothing is fused, so SQL can do the same.
        A float64 row whose sum leaves the safe range is first scaled by a power of two.
        """

        def totals(values: Array, eps: Array | float) -> Array:
            if p == math.inf:
                return np.asarray(np.abs(values).max(axis=1, keepdims=True) + eps)
            terms = values * values if p == 2 else np.abs(values)
            return np.asarray(self.sum_along(terms[:, :, None]) + eps)

        with np.errstate(over="ignore", invalid="ignore"):
            values = x.astype(np.float64)
            total = totals(values, eps)
            unsafe = (total < SMALLEST_SAFE_SUM) | (total == np.inf)
            if x.dtype == np.float64 and unsafe.any():
                rescale = np.where(unsafe, np.where(total < 1, RESCALE, 1 / RESCALE), 1)
                values *= rescale
                total = totals(values, eps * rescale * rescale if p == 2 else eps * rescale)
            length = np.sqrt(total) if p == 2 else total
            return np.asarray(values * (1 / np.where(length == 0, 1, length)) * weight, x.dtype)

    def relu_gradient(self, y: Array, g: Array) -> Array:
        """g where y > 0, for vectors."""
        return np.where(y > 0, g, 0)

    def dropout_mask(self, row_keys: Array, width: int, rate: float, kept: Array) -> Array:
        """(rows, width) of 0 or the scalar `kept`. Each row follows from its key alone."""
        draws = mix(row_keys[:, None] + np.arange(width, dtype=np.uint64) * GOLDEN_GAMMA)
        return np.where(draws >> np.uint64(32) >= int(rate * 2**32), kept, np.zeros_like(kept))

    def derive_keys(self, keys: Array, *labels: int) -> Array:
        """`hashing.derive_keys` of a vector."""
        return derive_keys(keys, *labels)

    def feistel(self, values: Array, bits: int, round_keys: Array) -> Array:
        """A bijection of the uint64 values below 2^bits, with a pair of keys for each round."""
        low_bits = np.uint64(bits // 2)
        low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << (bits + 1) // 2) - 1)
        high, low = values >> low_bits, values & low_mask
        for high_key, low_key in round_keys:
            high ^= mix(low + high_key) & high_mask
            low ^= mix(high + low_key) & low_mask
        return np.asarray(high << low_bits | low)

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
        """The gradient of `depthwise` for an input of the given shape."""
        dx = np.zeros(shape, g.dtype)
        for i, j, source, target in _taps(shape, window):
            dx[source] += g[target] * weight[i, j]
        return dx

    def depthwise_weight_gradient(self, x: Array, g: Array, window: Window) -> Array:
        """The float64 gradient of the weight of `depthwise`, for the images of one shard."""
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
        """One SGD update. Caffe's learning rate is `inner_rate`, and PyTorch's `outer_rate`."""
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
        """One Adam update. `rate` and `eps` hold the bias corrections, `shrink` AdamW's decay."""
        step = gradient * gradient_scale + decay * weight
        mean[:] = betas[0] * mean + (1 - betas[0]) * step
        square[:] = betas[1] * square + (1 - betas[1]) * step * step
        weight[:] = weight * shrink - rate * mean / (np.sqrt(square) + eps)


def _quietly(
    function: Callable[..., Array], x: Array, *others: float, dtype: DTypeLike | None = None
) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(function(x, *others), dtype)


def _gelu_gate(x: Array, approximate: bool) -> tuple[Array, Array]:
    """What GELU multiplies x by, and the derivative of that, in float64."""
    x = np.clip(x.astype(np.float64), -40, 40)
    if approximate:
        rate = math.sqrt(2 / math.pi)
        tanh = np.tanh(rate * (x + 0.044715 * x**3))
        return (1 + tanh) / 2, (1 - tanh * tanh) / 2 * rate * (1 + 3 * 0.044715 * x * x)
    gate = np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2)) / 2
    return gate, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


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

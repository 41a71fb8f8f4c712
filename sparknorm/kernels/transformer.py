"""Attention over packed tokens, and the other steps of an encoder block.

The tokens of all texts are the rows of one matrix, and text t has those from offsets[t] to
offsets[t + 1]. A row of `qkv` holds a token's query, key and value, each split among the heads.
`bias` is None, or (heads, 2 * reach + 1): what is added to the score of query i and key j lies in
column reach + i - j.

float32 has compiled loops of its own. The rest is written on the engine's general kernels.
"""

import math
from itertools import pairwise

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.errors import ShapeError
from sparknorm.kernels.layout import aligned
from sparknorm.kernels.operands import PackedWeights, checked, checked_out
from sparknorm.kernels.threads import over_rows


def is_compiled(x: Array) -> bool:
    return x.dtype == np.float32 and kernels.active().name == "numba"


def gelu(x: Array, *, overwrite: bool = False) -> Array:
    """GELU of a matrix. In float32 it is within 3e-7 times max(|x|, 1)."""
    if not is_compiled(x):
        return kernels.active().gelu(x)
    from sparknorm.kernels.jit import transformer

    y = x if overwrite and x.flags.c_contiguous else np.empty(x.shape, x.dtype)
    over_rows(len(x), 4 * x.nbytes, lambda rows: transformer.gelu(x[rows].ravel(), y[rows].ravel()))
    return y


def linear(x: Array, packed: PackedWeights, bias: Array) -> Array:
    """The bits of a `Linear`, in fewer passes. Only where `is_compiled`."""
    from sparknorm.kernels.jit import elementwise, product

    outputs, inputs = packed.shape
    x, y = (
        checked("x", x, (len(x), inputs), packed.values.dtype),
        aligned((len(x), outputs), x.dtype),
    )
    whole = np.array([0, inputs], np.int64)
    product.multiply_in_threads(x, (inputs, 1), packed.values, product.IN_PANELS, whole, y)
    elementwise.add_bias(y, checked("bias", bias, (outputs,), x.dtype))
    return y


def add_and_normalize(x: Array, eps: float, weight: Array, bias: Array, y: Array) -> Array:
    """Overwrite `y` with the bits of a `LayerNorm` of x + y. Only where `is_compiled`."""
    from sparknorm.kernels.jit import transformer

    x, y = np.ascontiguousarray(x), checked_out(y, x.shape, x.dtype)
    weight, bias = (checked("a weight", part, x.shape[1:], x.dtype) for part in (weight, bias))

    def fill(rows: slice) -> None:
        transformer.add_and_normalize(x[rows], float(eps), weight, bias, y[rows])

    over_rows(len(x), 4 * x.nbytes, fill)
    return y


def attend(qkv: Array, offsets: Array, heads: int, bias: Array | None) -> Array:
    """softmax(q k / sqrt(the size of a head) + bias) v, within each text and head."""
    width, longest = qkv.shape[1] // 3, int(np.diff(offsets).max(initial=0))
    if offsets[0] or offsets[-1] != len(qkv) or (np.diff(offsets) < 0).any():
        raise ShapeError(f"the offsets of the texts must rise from 0 to {len(qkv)}")
    if bias is not None and (len(bias) != heads or bias.shape[1] < 2 * longest - 1):
        raise ShapeError(f"a bias of {bias.shape} does not suit {heads} heads and {longest} tokens")
    out = aligned((len(qkv), width), qkv.dtype)
    if not is_compiled(qkv):
        for start, stop in pairwise(np.unique(offsets)):
            q, k, v = _by_head(qkv[start:stop], 3, heads)
            _by_head(out[start:stop], 1, heads)[0] = _products(_weights(q, k, bias), v)
        return out
    from sparknorm.kernels.jit import product, transformer

    table = (
        np.empty((heads, 0)) if bias is None else np.pad(bias, [(0, 0), (0, transformer.QUERIES)])
    )
    table, qkv = table.astype(qkv.dtype, order="C"), np.ascontiguousarray(qkv)

    def fill(texts: slice) -> None:
        work = aligned((1 + width // heads + longest, transformer.QUERIES), qkv.dtype)
        bounds, scratch = offsets[texts.start : texts.stop + 1], product.thread_scratch(qkv.dtype)
        transformer.attend(qkv, bounds, heads, table, work, scratch, out)

    over_rows(len(offsets) - 1, 4 * qkv.nbytes, fill)
    return out


def attend_gradient(
    qkv: Array, offsets: Array, heads: int, bias: Array | None, g: Array
) -> tuple[Array, Array | None]:
    """The gradient of `qkv`, and each text's gradient of `bias`.

    The weights are computed again, one text at a time, so the forward pass need not keep them.
    """
    gradient = np.empty(qkv.shape, qkv.dtype)
    of_bias = None if bias is None else np.zeros((len(offsets) - 1, *bias.shape))
    for text in np.flatnonzero(np.diff(offsets)):
        rows = slice(offsets[text], offsets[text + 1])
        (q, k, v), (of_out,) = _by_head(qkv[rows], 3, heads), _by_head(g[rows], 1, heads)
        weights = _weights(q, k, bias)
        of_weights = _products(of_out, v.swapaxes(1, 2))
        of_scores = weights * (of_weights - _sums(weights * of_weights))
        if of_bias is not None:
            columns = _distances(q.shape[1], of_bias.shape[2]).ravel()
            for total, scores in zip(of_bias[text], of_scores, strict=True):
                total[:] = np.bincount(columns, scores.ravel(), len(total))
        of_scores /= math.sqrt(q.shape[2])
        parts = _by_head(gradient[rows], 3, heads)
        parts[0] = _products(of_scores, k)
        parts[1] = _products(of_scores.swapaxes(1, 2), q)
        parts[2] = _products(weights.swapaxes(1, 2), of_out)
    return gradient, of_bias


def _by_head(rows: Array, parts: int, heads: int) -> Array:
    """A view of one text as (parts, heads, tokens, size)."""
    return rows.reshape(len(rows), parts, heads, -1).transpose(1, 2, 0, 3)


def _distances(length: int, columns: int) -> Array:
    return np.subtract.outer(np.arange(length), np.arange(length)) + columns // 2


def _weights(q: Array, k: Array, bias: Array | None) -> Array:
    scores = _products(q, k.swapaxes(1, 2)) / math.sqrt(q.shape[2])
    if bias is not None:
        scores += bias[:, _distances(q.shape[1], bias.shape[1])]
    powers = kernels.active().exp(scores - scores.max(axis=2, keepdims=True))
    return np.asarray(powers / _sums(powers))


def _sums(x: Array) -> Array:
    sums = kernels.active().sum_along(x.reshape(-1, x.shape[2], 1))
    return sums.reshape(*x.shape[:2], 1).astype(x.dtype)


def _products(left: Array, right: Array) -> Array:
    """The matrix product for each head."""
    if kernels.active().name != "numba":
        return np.asarray(left @ right)
    from sparknorm.kernels.jit import compiler, product

    (heads, rows, depth), columns = left.shape, right.shape[2]
    out = np.empty((heads, rows, columns), left.dtype)
    steps = product.steps_of(depth, 1, columns, columns)
    steps[:, 0] = rows * depth, depth * columns, rows * columns
    first, second = (
        compiler.read_only(x.astype(out.dtype, order="C").ravel()) for x in (left, right)
    )
    edges, scratch = np.array([0, depth], np.int64), product.thread_scratch(out.dtype)
    product.multiply_arrays(first, second, out.ravel(), steps, out.shape, edges, scratch)
    return out

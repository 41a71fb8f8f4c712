"""The loops of an encoder block. They stay in float32: the float64 of `functions` is too slow here.

The lanes of a register never meet here, so its width does not show in the bits.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, instruction, kernel
from sparknorm.kernels.jit.product import multiply
from sparknorm.kernels.jit.row_sums import standardize
from sparknorm.kernels.jit.tile import transpose_square
from sparknorm.kernels.jit.vector import (
    GROUP,
    Vector,
    address,
    emit_load,
    emit_store,
    fma,
    load,
    load_group,
    rectified,
    register_lanes,
    store,
    store_group,
)

# Attention takes this many queries at a time, so its memory grows with the length, not its square.
QUERIES = 64
_LOG2_E = 1.4426950408889634
# Adding this rounds a number to an integer, which is then in the last bits of the sum.
_ROUNDER = 1.5 * 2**23
# Smaller weights change no sum, and would make slow subnormal products.
_LEAST_EXPONENT = -60.0
# Minimax fits, highest power first: 2^r for |r| <= 1/2, and log2 P(X > a) for a normal X, a <= 6.
_EXP2_FIT = (0.00132647498, 0.0096715206, 0.0555073376, 0.24022242, 0.693146978, 1.0)
_TAIL_FIT = (
    6.11984314e-06, -3.24849824e-05, -0.000494682188, 0.00750822534,
    -0.0527846299, -0.459120326, -1.15111496, -0.999999822,
)  # fmt: skip
_TAIL_END = 6.0
# Rows that stay in the first cache between the passes of a norm.
_NORM_ROWS = 8


@instruction
def _larger(typing: Any, first: Any, second: Any) -> Any:
    """The larger in each lane, or `second` where either is NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return first(first, first), generate


@instruction
def _filled(typing: Any, like: Any, number: Any) -> Any:
    """A float32 vector like `like`, with a number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0].type(None)
        for lane in range(like.lanes):
            vector = builder.insert_element(vector, arguments[1], ir.IntType(32)(lane))
        return vector

    return like(like, types.float32), generate


@instruction
def _power_of_two(typing: Any, shifted: Any) -> Any:
    """2^k, from k + `_ROUNDER`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integers = ir.VectorType(ir.IntType(32), shifted.lanes)
        exponent = builder.shl(builder.bitcast(arguments[0], integers), integers(23))
        return builder.bitcast(builder.add(exponent, integers(127 << 23)), arguments[0].type)

    return shifted(shifted), generate


@inlined
def _horner(x: Any, coefficients: Any) -> Any:
    total = fma(x, coefficients[0], coefficients[1])
    for index in range(2, len(coefficients)):
        total = fma(total, x, coefficients[index])
    return total


@inlined
def _exp2(x: Any) -> Any:
    """2^x within two roundings, for x from -126 to 0."""
    shifted = x + _ROUNDER
    return _horner(x - (shifted - _ROUNDER), _EXP2_FIT) * _power_of_two(shifted)


@instruction
def _load_four(typing: Any, memory: Any, offset: Any) -> Any:
    """Four registers of values, whose chains of operations hide each other's waits."""
    kind = Vector(memory.dtype, 4 * Vector(memory.dtype).lanes)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_load(builder, builder.gep(arguments[0], [arguments[1]]), kind.lanes)

    return kind(memory, types.intp), generate


@instruction
def _store_four(typing: Any, memory: Any, offset: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_store(builder, builder.gep(arguments[0], [arguments[1]]), arguments[2])
        return context.get_dummy_value()

    return types.none(memory, types.intp, values), generate


@inlined
def _gelu(x: Any) -> Any:
    """max(x, 0) - |x| P(X > |x|)."""
    negative = _larger(_filled(x, -_TAIL_END), _larger(x, x * -1.0) * -1.0)
    return fma(negative, _exp2(_horner(negative * -1.0, _TAIL_FIT)), rectified(x))


@kernel
def gelu(x: Array, y: Array) -> None:
    """For flat vectors. `y` may be `x`."""
    size, step = len(x), 4 * register_lanes(x)
    for i in range(0, size - size % step, step):
        _store_four(address(y, 0), i, _gelu(_load_four(address(x, 0), i)))
    for i in range(size - size % step, size, GROUP):
        store_group(y, i, size - i, _gelu(load_group(x, i, size - i)))


@kernel
def add_and_normalize(x: Array, eps: float, weight: Array, bias: Array, y: Array) -> None:
    """y = LayerNorm(y + x), with that layer's roundings."""
    width, unused = y.shape[1], np.empty(_NORM_ROWS)
    for first in range(0, len(y), _NORM_ROWS):
        part = y[first : first + _NORM_ROWS]
        for i in range(0, part.size, GROUP):
            count = part.size - i
            total = load_group(part, i, count) + load_group(x, first * width + i, count)
            store_group(part, i, count, total)
        standardize(part, eps, True, unused, part)
        for row in range(len(part)):
            for j in range(0, width, GROUP):
                at, count = row * width + j, width - j
                scaled = load_group(part, at, count) * load_group(weight, j, count)
                store_group(part, at, count, scaled + load_group(bias, j, count))


@inlined
def _exponentiate(scores: Any, keys: int, columns: int, totals: Any) -> None:
    """2^(score - the largest) down each column of (keys, columns), and the columns' sums."""
    for column in range(0, columns, register_lanes(scores)):
        largest = load(scores, column)
        for key in range(1, keys):
            largest = _larger(load(scores, key * columns + column), largest)
        total, least = _filled(largest, 0.0), _filled(largest, _LEAST_EXPONENT)
        for key in range(keys):
            at = key * columns + column
            weight = _exp2(_larger(least, load(scores, at) - largest))
            store(scores, at, weight)
            total += weight
        store(totals, column, total)


@kernel
def attend(
    qkv: Array, offsets: Array, heads: int, bias: Array, work: Array, scratch: Array, out: Array
) -> None:
    """Fill the rows of `out` for the texts that `offsets` bound, as `kernels.attention` says.

    `bias` has no columns, or `QUERIES` spare ones after those of its distances. `work` has a row
    of `QUERIES` for each key of the longest text, for each value of a head, and one more.
    """
    step, width = qkv.shape[1], out.shape[1]
    size, lanes = width // heads, register_lanes(work)
    scale = np.float32(_LOG2_E / math.sqrt(size))
    one: Any = np.int64(1)  # For a literal, Numba would compile `multiply` again.
    in_squares = size - size % lanes
    totals, queries = address(work, 0), address(work, QUERIES)
    scores = address(work, (1 + size) * QUERIES)
    over_size, over_keys = np.array([0, size]), np.zeros(2, np.int64)
    spare = address(scratch, 0)
    for text in range(len(offsets) - 1):
        start, length = offsets[text], offsets[text + 1] - offsets[text]
        over_keys[1] = length
        for head in range(heads):
            own = address(qkv, start * step + head * size)
            for first in range(0, length, QUERIES):
                count = min(QUERIES, length - first)
                columns = -(-count // lanes) * lanes
                for i in range(0, columns, lanes):
                    # Spare lanes take the queries of other texts, or zeros after the last.
                    source, present = address(own, (first + i) * step), len(qkv) - start - first - i
                    done = in_squares if present >= lanes else 0
                    for k in range(0, done, lanes):
                        target = address(queries, k * columns + i)
                        transpose_square(address(source, k), step, target, columns)
                    for k in range(done, size):
                        for j in range(lanes):
                            value = source[j * step + k] if j < present else np.float32(0)
                            queries[k * columns + i + j] = value
                for at in range(0, size * columns, lanes):
                    store(queries, at, load(queries, at) * scale)
                # The scores are transposed, so that each query has a lane to itself.
                keys, edges = (address(own, width), step, one), address(over_size, 0)
                multiply(
                    keys, (queries, columns), (scores, columns), length, columns, edges, one, spare
                )
                level = head * bias.shape[1] + (bias.shape[1] - QUERIES) // 2 + first
                for key in range(length if bias.shape[1] else 0):
                    for i in range(0, columns, lanes):
                        at = key * columns + i
                        store(
                            scores, at, fma(load(bias, level + i - key), _LOG2_E, load(scores, at))
                        )
                _exponentiate(scores, length, columns, totals)
                mixed = address(out, (start + first) * width + head * size)
                values, edges = (address(own, 2 * width), step), address(over_keys, 0)
                multiply(
                    (scores, one, columns), values, (mixed, width), count, size, edges, one, spare
                )
                for i in range(count):
                    share = np.float32(1) / totals[i]
                    for k in range(0, size, GROUP):
                        total = load_group(mixed, i * width + k, size - k)
                        store_group(mixed, i * width + k, size - k, total * share)

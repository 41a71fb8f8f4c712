"""Exact sums of x and x² down the columns of a matrix. `summaries.exact` has the NumPy forms.

Scaled by its column's largest value, a value splits into pieces of 23 bits: two for a float32, and
three for a float64. The sums of those and of their products over a block of rows fit a float64, so
vector arithmetic finds them without rounding, and only the totals are added to the wide integers.
The rare value that is too small beside the largest to split so is added by itself.
"""

import math
from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel, read_only
from sparknorm.kernels.jit.vector import (
    GROUP,
    fma,
    from_bits,
    lane_sum,
    load_group,
    prefetch,
    rectified,
    store_group,
    where_positive,
    widened,
    zero_group,
)

_PIECE_BITS = 23
# A product of two pieces is at most 2 ** 44, so that many of them add up to at most 2 ** 53.
_BLOCK_ROWS = 512
# The processor does not foresee a walk down a column.
_ROWS_AHEAD = 16
# Adding one of these and taking it away again rounds to a multiple of 1, or of 2 ** -23.
_TO_WHOLE = 1.5 * 2.0**52
_TO_PIECE = _TO_WHOLE / 2**_PIECE_BITS
# Keeps the factor that scales a column within float64.
_LEAST_EXPONENT = -1000
_MASK = 2**32 - 1
# For each product of pieces: its row among the totals, by how many pieces it lies below the first,
# and how often it occurs in the square.
_PRODUCTS = (3, 0, 1), (4, 1, 2), (5, 2, 1), (6, 2, 2), (7, 3, 2), (8, 4, 1)


def survey(x: Array, edges: Array) -> tuple[Array, Array, Array, Array]:
    shape = len(edges) - 1, x.shape[1]
    lowest, highest = np.full(shape, np.inf, x.dtype), np.full(shape, -np.inf, x.dtype)
    count, least = np.zeros(shape, np.int32), np.full(x.shape[1], np.inf, x.dtype)
    _survey(read_only(x), edges, count, lowest, highest, least)
    low, high = (array.reshape(-1).astype(np.float64) for array in (lowest, highest))
    return count.reshape(-1), low, high, least


def add_exactly(
    x: Array,
    edges: Array,
    largest: Array,
    least: Array,
    sums_first: int,
    sums: Array,
    squares_first: int,
    squares: Array,
) -> None:
    exponents = np.maximum(np.frexp(largest)[1], _LEAST_EXPONENT).astype(np.int64)
    # Above its floor, a value has no bit below the last piece. 0 marks a cell that needs none.
    spare_bits = (2 if x.itemsize == 4 else 3) * _PIECE_BITS - 2 - np.finfo(x.dtype).nmant - 1
    floors, scales = np.ldexp(1.0, exponents - spare_bits), np.ldexp(1.0, 22 - exponents)
    floors[least > floors] = 0
    _add(read_only(x), edges, exponents, floors, scales, sums_first, sums, squares_first, squares)


@kernel
def _survey(
    x: Array, edges: Array, count: Array, lowest: Array, highest: Array, least: Array
) -> None:
    for run in range(len(edges) - 1):
        counted, low, high = count[run], lowest[run], highest[run]
        for n in range(edges[run], edges[run + 1]):
            row = x[n]
            for c in range(len(row)):
                value, magnitude = row[c], abs(row[c])
                counted[c] += value == value
                low[c] = value if value < low[c] else low[c]
                high[c] = value if value > high[c] else high[c]
                least[c] = magnitude if (magnitude > 0) & (magnitude < least[c]) else least[c]


@inlined
def _deposit(digits: Array, first: int, cell: int, term: int, exponent: int) -> None:
    """`WideNumbers.deposit` of one term. A term of 0 may lie outside the places that are kept."""
    if term:
        place, shift = np.uint64((exponent >> 5) - first), exponent & 31
        low, high, at = (term & _MASK) << shift, (term >> 32) << shift, np.uint64(cell)
        digits[place, at] += low & _MASK
        digits[place + np.uint64(1), at] += (low >> 32) + (high & _MASK)
        digits[place + np.uint64(2), at] += high >> 32


@inlined
def _sum_block(
    x: Array, start: int, stop: int, column: int, floor: Any, scale: Any, totals: Array
) -> None:
    """Fill the rows of `totals` for a group of columns. The last shows values near the floor."""
    width, has_floor = x.shape[1], lane_sum(floor) > 0
    a = b = c = aa = ab = bb = ac = bc = cc = small = zero_group(0.0)
    for n in range(start, stop):
        prefetch(x, (n + _ROWS_AHEAD) * width + column + GROUP - 1)
        value = widened(load_group(x, n * width + column, width - column))
        if has_floor:
            positive = rectified(value)
            magnitude = positive + (positive - value)
            small += where_positive(2 * floor - magnitude, magnitude)
            value = where_positive(magnitude - floor, value)
        scaled = value * scale
        first = (scaled + _TO_WHOLE) - _TO_WHOLE
        second = rest = scaled - first
        if x.itemsize == 8:
            second = (rest + _TO_PIECE) - _TO_PIECE
            third = rest - second
            c += third
            ac, bc, cc = fma(first, third, ac), fma(second, third, bc), fma(third, third, cc)
        a, b = a + first, b + second
        aa, ab, bb = fma(first, first, aa), fma(first, second, ab), fma(second, second, bb)
    for row, total in enumerate((a, b, c, aa, ab, bb, ac, bc, cc, small)):
        store_group(totals, row * GROUP, GROUP, total)


@inlined
def _whole(total: float, pieces_down: int) -> Any:
    return np.int64(total * from_bits((1023 + _PIECE_BITS * pieces_down) << 52))


@kernel
def _add(
    x: Array,
    edges: Array,
    exponents: Array,
    floors: Array,
    scales: Array,
    sums_first: int,
    sums: Array,
    squares_first: int,
    squares: Array,
) -> None:
    width, totals = x.shape[1], np.empty((10, GROUP))
    for run in range(len(edges) - 1):
        for start in range(edges[run], edges[run + 1], _BLOCK_ROWS):
            stop = min(start + _BLOCK_ROWS, edges[run + 1])
            for column in range(0, width, GROUP):
                base, left = run * width + column, width - column
                floor, scale = load_group(floors, base, left), load_group(scales, base, left)
                _sum_block(x, start, stop, column, floor, scale, totals)
                for lane in range(min(GROUP, left)):
                    cell, unit = base + lane, exponents[base + lane] - 22
                    for down in range(3):
                        term = _whole(totals[down, lane], down)
                        _deposit(sums, sums_first, cell, term, unit - _PIECE_BITS * down)
                    for row, down, times in _PRODUCTS:
                        term = _whole(totals[row, lane], down) * times
                        _deposit(squares, squares_first, cell, term, 2 * unit - _PIECE_BITS * down)
                    for n in range(start, stop if totals[9, lane] else start):
                        value = np.float64(x[n, column + lane])
                        if 0 < abs(value) <= floors[cell]:
                            _add_one(value, cell, sums_first, sums, squares_first, squares)


@inlined
def _add_one(
    value: float, cell: int, sums_first: int, sums: Array, squares_first: int, squares: Array
) -> None:
    fraction, exponent = math.frexp(value)
    whole, exponent = int(fraction * 2.0**53), exponent - 53
    _deposit(sums, sums_first, cell, whole, exponent)
    high, low = abs(whole) >> 26, abs(whole) & (2**26 - 1)
    for term, above in (high * high, 52), (high * low, 27), (low * low, 0):
        _deposit(squares, squares_first, cell, term, 2 * exponent + above)

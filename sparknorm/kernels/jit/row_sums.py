"""Reductions within a row, and the normalizations built on them.

Value i of a row goes to float64 partial sum i mod 16, and `lane_sum` adds those up. So the order
follows from the row's length alone.
"""

from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel
from sparknorm.kernels.jit.vector import (
    GROUP,
    LOCAL_VALUES,
    address,
    fma,
    keep_first,
    lane_sum,
    load_group,
    local_memory,
    prefetch,
    rectified,
    store_group,
    widened,
    zero_group,
)
from sparknorm.kernels.reference import RESCALE, SMALLEST_SAFE_SUM

# As many columns as have room for their partial sums in local memory.
_COLUMNS = LOCAL_VALUES // GROUP
_VALUES_AHEAD = 2048


@inlined
def _sum(row: Any, size: int) -> Any:
    total = zero_group(0.0)
    for i in range(0, size, GROUP):
        total += load_group(row, i, size - i)
    return lane_sum(total)


@inlined
def _sum_columns(values: Any, size: int, step: int, columns: int, partials: Any) -> None:
    """`_sum` of a few columns at once. The results are the first values of `partials`."""
    used = min(max(size, 1), GROUP)
    for lane in range(used):
        for j in range(0, columns, GROUP):
            store_group(partials, lane * _COLUMNS + j, GROUP, zero_group(0.0))
    for i in range(size):
        partial = address(partials, i % GROUP * _COLUMNS)
        for j in range(0, columns, GROUP):
            total = load_group(partial, j, GROUP) + load_group(values, i * step + j, columns - j)
            store_group(partial, j, GROUP, total)
    for half in (8, 4, 2, 1):
        for lane in range(min(half, used - half)):
            lower = address(partials, lane * _COLUMNS)
            for j in range(0, columns, GROUP):
                total = load_group(lower, j, GROUP) + load_group(lower, half * _COLUMNS + j, GROUP)
                store_group(lower, j, GROUP, total)


@kernel
def sum_along(x: Array, out: Array) -> None:
    """Sum (outer, n, inner) over n into the float64 `out` (outer, inner)."""
    outer, size, inner = x.shape
    partials = local_memory(out)
    for row in range(outer):
        if inner == 1:
            out[row, 0] = _sum(address(x, row * size), size)
            continue
        for first in range(0, inner, _COLUMNS):
            columns = min(_COLUMNS, inner - first)
            _sum_columns(address(x, row * size * inner + first), size, inner, columns, partials)
            for j in range(0, columns, GROUP):
                sums = load_group(partials, j, GROUP)
                store_group(out, row * inner + first + j, columns - j, sums)


@kernel
def standardize(
    x: Array, eps: float, centered: bool, inverse_deviation: Array, unit: Array
) -> None:
    """Fill `unit` and the float64 `inverse_deviation` for each row of (rows, n)."""
    rows, size = x.shape
    for n in range(rows):
        row = address(x, n * size)
        center = _sum(row, size) / size if centered else 0.0
        total = squares = zero_group(0.0)
        for i in range(0, size, GROUP):
            prefetch(row, i + _VALUES_AHEAD)
            deviation = widened(load_group(row, i, size - i)) - center
            if size - i < GROUP:
                deviation = keep_first(deviation, size - i)
            total += deviation
            squares = fma(deviation, deviation, squares)
        # What rounding took from the mean.
        offset = lane_sum(total) / size if centered else 0.0
        spread = (lane_sum(squares) / size - offset * offset) + eps
        inverse = 0.0 if spread <= 0 else 1 / np.sqrt(spread)
        inverse_deviation[n] = inverse
        for i in range(0, size, GROUP):
            deviation = (widened(load_group(row, i, size - i)) - center) - offset
            store_group(unit, n * size + i, size - i, deviation * inverse)


@kernel
def standardize_gradient(
    unit: Array, g: Array, inverse_deviation: Array, centered: bool, dx: Array
) -> None:
    """dx = (g - mean(g) - unit * mean(g * unit)) * inverse_deviation; mean(g) only if centered."""
    rows, size = unit.shape
    for n in range(rows):
        unit_row, g_row = address(unit, n * size), address(g, n * size)
        plain = weighted = zero_group(0.0)
        for i in range(0, size, GROUP):
            gradient = widened(load_group(g_row, i, size - i))
            plain += gradient
            weighted = fma(gradient, load_group(unit_row, i, size - i), weighted)
        base = lane_sum(plain) / size if centered else 0.0
        slope, inverse = lane_sum(weighted) / size, inverse_deviation[n]
        for i in range(0, size, GROUP):
            gradient = widened(load_group(g_row, i, size - i)) - base
            gradient = fma(-slope, load_group(unit_row, i, size - i), gradient)
            store_group(dx, n * size + i, size - i, gradient * inverse)


@inlined
def _mapped_with_squares(row: Any, size: int, affine: Any, out: Any) -> Any:
    """Write the affine map of a row to `out`, and return the sum of its squares."""
    center, scale, shift, relu = affine
    squares = zero_group(0.0)
    for i in range(0, size, GROUP):
        prefetch(row, i + _VALUES_AHEAD)
        count = size - i
        value = load_group(row, i, count) - load_group(center, i, count)
        value = value * load_group(scale, i, count) + load_group(shift, i, count)
        if relu:
            value = rectified(value)
        store_group(out, i, count, value)
        squares += widened(value) * widened(value)
    return lane_sum(squares)


@inlined
def _rescaled_total(row: Any, size: int, rescale: float, eps: float) -> Any:
    squares = zero_group(0.0)
    for i in range(0, size, GROUP):
        rescaled = widened(load_group(row, i, size - i)) * rescale
        store_group(row, i, size - i, rescaled)
        squares += rescaled * rescaled
    return lane_sum(squares) + eps * rescale * rescale


@kernel
def affine_l2(
    x: Array,
    center: Array,
    scale: Array,
    shift: Array,
    relu: bool,
    eps: float,
    weight: Array,
    y: Array,
) -> None:
    """The affine map and then the L2 norm of each row, with the roundings of `unit_rows`."""
    rows, size = x.shape
    affine = address(center, 0), address(scale, 0), address(shift, 0), relu
    is_weighted, factor = False, 1.0
    for value in weight:
        is_weighted |= value != 1
    # A row is scaled after the next one is mapped, which hides the wait for its square root.
    for n in range(rows + 1):
        previous_factor = factor
        if n < rows:
            out = address(y, n * size)
            total = _mapped_with_squares(address(x, n * size), size, affine, out) + eps
            if x.itemsize == 8 and (total < SMALLEST_SAFE_SUM or total == np.inf):
                total = _rescaled_total(out, size, RESCALE if total < 1 else 1 / RESCALE, eps)
            factor = 1.0 if total == 0 else 1 / np.sqrt(total)
        previous = address(y, (n - 1) * size)
        for i in range(0, size if n else 0, GROUP):
            prefetch(previous, i + _VALUES_AHEAD)
            unit = widened(load_group(previous, i, size - i)) * previous_factor
            if is_weighted:
                unit *= load_group(weight, i, size - i)
            store_group(previous, i, size - i, unit)

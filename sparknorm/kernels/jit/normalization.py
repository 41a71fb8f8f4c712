"""Loops for batch norm and Normalize.

`*_rows` take (rows, channels) and run along the channels; `*_planes` take
(outer, channels, inner) and run along the inner axis. Either way the hot loop is contiguous.
"""

from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel, reduction
from sparknorm.kernels.jit.lanes import VECTOR_BYTES, lanes_of, prefetch

# Values per channel between two updates of the running center.
_BLOCK = 256
_LINES_AHEAD = 128


@inlined
def _fetch_ahead(x: Array, start: int, count: int) -> None:
    """For loops that pause or jump between rows, where the processor stops reading ahead."""
    line = lanes_of(x) * 64 // VECTOR_BYTES
    for offset in range(0, count, line):
        prefetch(x, start + offset + _LINES_AHEAD * line)


@kernel
def _minus(value: Any, center: Any) -> Any:
    return value - center


@kernel
def _line(value: Any, center: Any, scale: Any, shift: Any) -> Any:
    """Forward and backward share these roundings, so the ReLU mask needs no storing."""
    return (value - center) * scale + shift


@kernel
def _clipped(value: Any, relu: bool) -> Any:
    return np.float32(0) if relu and value < 0 else value


@kernel
def _passed(g: Any, y: Any, relu: bool) -> Any:
    return g if (y > 0) | (not relu) else np.float32(0)


@kernel
def _absorb(state: Array, c: int, seen: int, added: int, total: float, squares: float) -> None:
    """Welford's update for a block whose deviations from the running center were summed."""
    center, offset = state[0, c], state[1, c]
    total += seen * offset
    move = total / (seen + added)
    state[2, c] += squares + seen * offset * offset - total * move
    state[0, c] = center + move
    state[1, c] = move - (state[0, c] - center)


@kernel
def moments_rows(x: Array) -> Array:
    """Rows center, offset and M2."""
    rows, channels = x.shape
    state = np.zeros((3, channels))
    center, total, squares = state[0], np.zeros(channels), np.zeros(channels)
    for c in range(channels):
        center[c] = x[0, c]
    for start in range(0, rows, _BLOCK):
        stop = min(start + _BLOCK, rows)
        unrolled = stop - (stop - start) % 4
        for n in range(start, unrolled, 4):
            _fetch_ahead(x, n * channels, 4 * channels)
            for c in range(channels):
                d0, d1 = x[n, c] - center[c], x[n + 1, c] - center[c]
                d2, d3 = x[n + 2, c] - center[c], x[n + 3, c] - center[c]
                total[c] += (d0 + d1) + (d2 + d3)
                squares[c] += (d0 * d0 + d1 * d1) + (d2 * d2 + d3 * d3)
        for n in range(unrolled, stop):
            for c in range(channels):
                d0 = x[n, c] - center[c]
                total[c] += d0
                squares[c] += d0 * d0
        for c in range(channels):
            _absorb(state, c, start, stop - start, total[c], squares[c])
            total[c] = squares[c] = 0.0
    return state


@reduction
def moments_planes(x: Array) -> Array:
    outer, channels, inner = x.shape
    state = np.zeros((3, channels))
    for c in range(channels):
        state[0, c] = x[0, c, 0]
    for n in range(outer):
        for c in range(channels):
            for start in range(0, inner, 4 * _BLOCK):
                block = x[n, c, start : start + 4 * _BLOCK]
                center, total, squares = state[0, c], 0.0, 0.0
                for s in range(len(block)):
                    deviation = _minus(block[s], center)
                    total += deviation
                    squares += deviation * deviation
                _absorb(state, c, n * inner + start, len(block), total, squares)
    return state


@kernel
def affine_rows(x: Array, center: Array, scale: Array, shift: Array, relu: bool, y: Array) -> None:
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            y[n, c] = _clipped(_line(x[n, c], center[c], scale[c], shift[c]), relu)


@kernel
def affine_planes(
    x: Array, center: Array, scale: Array, shift: Array, relu: bool, y: Array
) -> None:
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            mid, gain, bias = center[c], scale[c], shift[c]
            for s in range(x.shape[2]):
                y[n, c, s] = _clipped(_line(x[n, c, s], mid, gain, bias), relu)


@kernel
def sums_rows(x: Array, g: Array, center: Array, scale: Array, shift: Array, relu: bool) -> Array:
    rows, channels = x.shape
    sums = np.zeros((2, channels))
    # Sixteen terms lose little in the input's type, and converting each would double the time.
    plain, weighted = np.zeros(channels, x.dtype), np.zeros(channels, x.dtype)
    for start in range(0, rows, 16):
        for n in range(start, min(start + 16, rows)):
            for c in range(channels):
                passed = _passed(g[n, c], _line(x[n, c], center[c], scale[c], shift[c]), relu)
                plain[c] += passed
                weighted[c] += passed * (x[n, c] - center[c])
        for c in range(channels):
            sums[0, c] += plain[c]
            sums[1, c] += weighted[c]
            plain[c] = weighted[c] = 0
    return sums


@reduction
def sums_planes(x: Array, g: Array, center: Array, scale: Array, shift: Array, relu: bool) -> Array:
    outer, channels, inner = x.shape
    sums = np.zeros((2, channels))
    for n in range(outer):
        for c in range(channels):
            mid, gain, bias = center[c], scale[c], shift[c]
            for start in range(0, inner, 2 * _BLOCK):
                values = x[n, c, start : start + 2 * _BLOCK]
                gradients = g[n, c, start : start + 2 * _BLOCK]
                plain = weighted = x.dtype.type(0)
                for s in range(len(values)):
                    passed = _passed(gradients[s], _line(values[s], mid, gain, bias), relu)
                    plain += passed
                    weighted += passed * _minus(values[s], mid)
                sums[0, c] += plain
                sums[1, c] += weighted
    return sums


@kernel
def gradient_rows(
    x: Array,
    g: Array,
    center: Array,
    scale: Array,
    shift: Array,
    relu: bool,
    slope: Array,
    base: Array,
    dx: Array,
) -> None:
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            passed = _passed(g[n, c], _line(x[n, c], center[c], scale[c], shift[c]), relu)
            dx[n, c] = passed * scale[c] - _line(x[n, c], center[c], slope[c], base[c])


@kernel
def gradient_planes(
    x: Array,
    g: Array,
    center: Array,
    scale: Array,
    shift: Array,
    relu: bool,
    slope: Array,
    base: Array,
    dx: Array,
) -> None:
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            mid, gain, bias, tilt, lift = center[c], scale[c], shift[c], slope[c], base[c]
            for s in range(x.shape[2]):
                passed = _passed(g[n, c, s], _line(x[n, c, s], mid, gain, bias), relu)
                dx[n, c, s] = passed * gain - _line(x[n, c, s], mid, tilt, lift)


@reduction
def affine_l2_rows(
    x: Array,
    center: Array,
    scale: Array,
    shift: Array,
    relu: bool,
    eps: float,
    weight: Array,
    y: Array,
) -> None:
    rows, channels = x.shape
    for n in range(rows):
        _fetch_ahead(x, n * channels, channels)
        values, out = x[n], y[n]
        narrow = x.dtype.type(0)
        for c in range(channels):
            value = _clipped(_line(values[c], center[c], scale[c], shift[c]), relu)
            out[c] = value
            narrow += value * value
        if 1e-25 < narrow < 1e30 and channels <= 16 * _BLOCK:
            factor = x.dtype.type(1.0 / np.sqrt(narrow + eps))
            for c in range(channels):
                out[c] *= factor * weight[c]
        else:  # The squares leave float32's range, or are too many to add up in it.
            wide = eps
            for c in range(channels):
                wide += np.float64(out[c]) ** 2
            inverse = 1.0 if wide == 0 else 1.0 / np.sqrt(wide)
            for c in range(channels):
                out[c] = out[c] * inverse * weight[c]

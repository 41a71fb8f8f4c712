"""The per-channel affine map of batch norm, and its gradient.

`*_rows` take (rows, channels) and run along the channels; `*_planes` take
(outer, channels, inner) and run along the inner axis. Either way the hot loop is contiguous.
"""

from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel
from sparknorm.kernels.jit.vector import GROUP, load_group, rectified, store_group, where_positive


@inlined
def _mapped(value: Any, center: Any, scale: Any, shift: Any) -> Any:
    """Forward and backward share these roundings, so the ReLU mask needs no storing."""
    return (value - center) * scale + shift


@inlined
def _clipped(value: Any, relu: bool) -> Any:
    return np.float32(0) if relu and value < 0 else value


@inlined
def _passed(g: Any, y: Any, relu: bool) -> Any:
    return g if (y > 0) | (not relu) else np.float32(0)


@kernel
def affine_rows(x: Array, center: Array, scale: Array, shift: Array, relu: bool, y: Array) -> None:
    channels = x.shape[1]
    for n in range(x.shape[0]):
        for c in range(0, channels, GROUP):
            at, count = n * channels + c, channels - c
            deviation = load_group(x, at, count) - load_group(center, c, count)
            value = deviation * load_group(scale, c, count) + load_group(shift, c, count)
            store_group(y, at, count, rectified(value) if relu else value)


@kernel
def affine_planes(
    x: Array, center: Array, scale: Array, shift: Array, relu: bool, y: Array
) -> None:
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            center_c, scale_c, shift_c = center[c], scale[c], shift[c]
            for s in range(x.shape[2]):
                y[n, c, s] = _clipped(_mapped(x[n, c, s], center_c, scale_c, shift_c), relu)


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
    """`dx` may be `x`."""
    channels = x.shape[1]
    for n in range(x.shape[0]):
        for c in range(0, channels, GROUP):
            at, count = n * channels + c, channels - c
            deviation = load_group(x, at, count) - load_group(center, c, count)
            passed, gain = load_group(g, at, count), load_group(scale, c, count)
            if relu:
                passed = where_positive(deviation * gain + load_group(shift, c, count), passed)
            through = deviation * load_group(slope, c, count) + load_group(base, c, count)
            store_group(dx, at, count, passed * gain - through)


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
            center_c, scale_c, shift_c = center[c], scale[c], shift[c]
            slope_c, base_c = slope[c], base[c]
            for s in range(x.shape[2]):
                passed = _passed(g[n, c, s], _mapped(x[n, c, s], center_c, scale_c, shift_c), relu)
                dx[n, c, s] = passed * scale_c - _mapped(x[n, c, s], center_c, slope_c, base_c)

"""The per-channel affine map of batch norm, and its gradient.

`*_rows` take (rows, channels) and run along the channels; `*_planes` take
(outer, channels, inner) and run along the inner axis. Either way the hot loop is contiguous.
"""

from typing import Any

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel
from sparknorm.kernels.jit.vector import (
    GROUP,
    address,
    load_group,
    prefetch,
    rectified,
    store_group,
    where_positive,
)

# The processor's own prefetcher stops at the end of each page.
_VALUES_AHEAD = 512


@inlined
def mapped(x: Any, affine: Any, relu: bool) -> Any:
    center, scale, shift = affine
    y = (x - center) * scale + shift
    return rectified(y) if relu else y


@inlined
def _gradient(x: Any, g: Any, affine: Any, relu: bool, slope: Any, base: Any) -> Any:
    """It repeats the roundings of `mapped`, so the ReLU's mask needs no storing."""
    center, scale, shift = affine
    passed = where_positive((x - center) * scale + shift, g) if relu else g
    return passed * scale - ((x - center) * slope + base)


@inlined
def _affine_of_group(vectors: Any, c: int, count: int) -> Any:
    center, scale, shift = vectors
    return load_group(center, c, count), load_group(scale, c, count), load_group(shift, c, count)


@kernel
def affine_rows(x: Array, center: Array, scale: Array, shift: Array, relu: bool, y: Array) -> None:
    channels, vectors = x.shape[1], (address(center, 0), address(scale, 0), address(shift, 0))
    for n in range(x.shape[0]):
        for c in range(0, channels, GROUP):
            at, count = n * channels + c, channels - c
            affine = _affine_of_group(vectors, c, count)
            store_group(y, at, count, mapped(load_group(x, at, count), affine, relu))


@kernel
def affine_planes(
    x: Array, center: Array, scale: Array, shift: Array, relu: bool, y: Array
) -> None:
    outer, channels, inner = x.shape
    for n in range(outer):
        for c in range(channels):
            affine, end = (center[c], scale[c], shift[c]), (n * channels + c + 1) * inner
            for at in range(end - inner, end, GROUP):
                prefetch(x, at + _VALUES_AHEAD)
                prefetch(y, at + _VALUES_AHEAD)
                store_group(y, at, end - at, mapped(load_group(x, at, end - at), affine, relu))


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
    channels, vectors = x.shape[1], (address(center, 0), address(scale, 0), address(shift, 0))
    for n in range(x.shape[0]):
        for c in range(0, channels, GROUP):
            at, count = n * channels + c, channels - c
            affine = _affine_of_group(vectors, c, count)
            given = load_group(x, at, count), load_group(g, at, count)
            through = load_group(slope, c, count), load_group(base, c, count)
            result = _gradient(given[0], given[1], affine, relu, through[0], through[1])
            store_group(dx, at, count, result)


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
    outer, channels, inner = x.shape
    for n in range(outer):
        for c in range(channels):
            affine, end = (center[c], scale[c], shift[c]), (n * channels + c + 1) * inner
            slope_c, base_c = slope[c], base[c]
            for at in range(end - inner, end, GROUP):
                prefetch(x, at + _VALUES_AHEAD)
                prefetch(g, at + _VALUES_AHEAD)
                prefetch(dx, at + _VALUES_AHEAD)
                value, passed = load_group(x, at, end - at), load_group(g, at, end - at)
                result = _gradient(value, passed, affine, relu, slope_c, base_c)
                store_group(dx, at, end - at, result)

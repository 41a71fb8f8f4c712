"""Loops over (N, H, W, C) images, with the channels innermost."""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel
from sparknorm.kernels.window import Window

# Numba tests a signed index for being negative, which stops the loop from vectorizing.
_index = np.uintp


@inlined
def _taps(start: int, kernel_size: int, dilation: int, size: int) -> tuple[int, int]:
    """The range of kernel positions that fall inside the image."""
    if dilation == 1:  # Spares two divisions for each pixel.
        low, high = max(0, -start), size - start
    else:
        low, high = max(0, -(start // dilation)), (size - 1 - start) // dilation + 1
    return min(low, kernel_size), max(min(kernel_size, high), min(low, kernel_size))


@inlined
def _runs(low: int, high: int, dilation: int, channels: int) -> tuple[int, int]:
    """How many contiguous runs the taps of one kernel row form, and the length of each."""
    return (1, (high - low) * channels) if dilation == 1 else (high - low, channels)


@kernel
def add_patches(patches: Array, w: Window, first: int, x: Array) -> None:
    _, height, width, channels = x.shape
    source, target = patches.reshape(-1), x.reshape(-1)
    span = w.kernel_w * channels
    for line in range(len(patches)):
        n, row = divmod(first + line, w.out_h)
        top = row * w.stride_h - w.top
        for column in range(w.out_w):
            left = column * w.stride_w - w.left
            low, high = _taps(left, w.kernel_w, w.dilation_w, width)
            runs, length = _runs(low, high, w.dilation_w, channels)
            for i in range(*_taps(top, w.kernel_h, w.dilation_h, height)):
                h = top + i * w.dilation_h
                for j in range(low, low + runs):
                    read = ((line * w.out_w + column) * w.kernel_h + i) * span + j * channels
                    write = ((n * height + h) * width + left + j * w.dilation_w) * channels
                    for k in range(length):
                        target[_index(write + k)] += source[_index(read + k)]


@inlined
def _covered(w: Window, row: int, column: int, height: int, width: int, found: Array) -> int:
    """List (tap, pixel) for the part of one window that lies on the image; return how many."""
    top, left = row * w.stride_h - w.top, column * w.stride_w - w.left
    count = 0
    for i in range(*_taps(top, w.kernel_h, w.dilation_h, height)):
        for j in range(*_taps(left, w.kernel_w, w.dilation_w, width)):
            found[count, 0] = i * w.kernel_w + j
            found[count, 1] = (top + i * w.dilation_h) * width + left + j * w.dilation_w
            count += 1
    return count


@kernel
def coverage(w: Window, height: int, width: int) -> tuple[Array, Array]:
    """For each output pixel, the (tap, input pixel) pairs that it reads, and their number.

    The table serves every image, and leaves the loops below with no geometry in them.
    """
    most = min(w.kernel_h, height) * min(w.kernel_w, width)
    pairs = np.empty((w.out_h * w.out_w, most, 2), np.uint32)
    counts = np.empty(w.out_h * w.out_w, np.intp)
    for pixel in range(len(counts)):
        row, column = divmod(pixel, w.out_w)
        counts[pixel] = _covered(w, row, column, height, width, pairs[pixel])
    return pairs, counts


# From here on images are (N, pixels, C) and filters (taps, C).


@kernel
def depthwise(x: Array, weight: Array, pairs: Array, counts: Array, y: Array) -> None:
    for n in range(len(x)):
        for out in range(len(counts)):
            for k in range(counts[out]):
                tap, pixel = pairs[out, k, 0], pairs[out, k, 1]
                for c in range(x.shape[2]):
                    y[n, out, c] += x[n, pixel, c] * weight[tap, c]


@kernel
def depthwise_transposed(g: Array, weight: Array, pairs: Array, counts: Array, dx: Array) -> None:
    for n in range(len(g)):
        for out in range(len(counts)):
            for k in range(counts[out]):
                tap, pixel = pairs[out, k, 0], pairs[out, k, 1]
                for c in range(g.shape[2]):
                    dx[n, pixel, c] += g[n, out, c] * weight[tap, c]


@kernel
def depthwise_weight_gradient(
    x: Array, g: Array, pairs: Array, counts: Array, gradient: Array
) -> None:
    for n in range(len(x)):
        for out in range(len(counts)):
            for k in range(counts[out]):
                tap, pixel = pairs[out, k, 0], pairs[out, k, 1]
                for c in range(x.shape[2]):
                    gradient[tap, c] += x[n, pixel, c] * g[n, out, c]


@kernel
def max_pool(x: Array, pairs: Array, counts: Array, y: Array) -> None:
    for n in range(len(x)):
        for out in range(len(counts)):
            for c in range(x.shape[2]):
                y[n, out, c] = -np.inf
            for k in range(counts[out]):
                pixel = pairs[out, k, 1]
                for c in range(x.shape[2]):
                    value, best = x[n, pixel, c], y[n, out, c]
                    y[n, out, c] = value if (value > best) | np.isnan(value) else best


@kernel
def max_pool_gradient(x: Array, y: Array, g: Array, pairs: Array, counts: Array, dx: Array) -> None:
    left = np.empty(x.shape[2], x.dtype)
    for n in range(len(x)):
        for out in range(len(counts)):
            for c in range(x.shape[2]):
                left[c] = g[n, out, c]
            for k in range(counts[out]):
                pixel = pairs[out, k, 1]
                for c in range(x.shape[2]):
                    remaining = left[c]
                    share = remaining if x[n, pixel, c] == y[n, out, c] else np.float32(0)
                    dx[n, pixel, c] += share
                    left[c] = remaining - share

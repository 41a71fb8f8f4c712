"""Convolution as one matrix product, which reads its patches where they lie in the images.

Value k of the patch of output pixel i is at `starts[i] + offsets[k]` in the padded images. The
weight gradient is the same product with the two tables exchanged.
"""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.affine import Epilogue
from sparknorm.kernels.jit.compiler import kernel, read_only
from sparknorm.kernels.jit.epilogue import Operands, located, operands_of
from sparknorm.kernels.jit.product import (
    IN_PANELS,
    multiply,
    packed_transposes,
    product_bytes,
    thread_scratch,
)
from sparknorm.kernels.jit.vector import address
from sparknorm.kernels.layout import aligned
from sparknorm.kernels.shards import checked_edges
from sparknorm.kernels.threads import over_rows
from sparknorm.kernels.window import Window


@kernel
def _multiply_groups(
    x: Array,
    row_table: Array,
    depth_table: Array,
    right: Array,
    right_steps: tuple[int, int],
    edges: Array,
    out: Array,
    scratch: Array,
    epilogue: Operands,
) -> None:
    """`out` is (rows, groups, columns). `right_steps` lie between groups and between rows."""
    rows, groups, columns = out.shape
    cuts, shards, inputs = address(edges, 0), len(edges) - 1, x.shape[3] // groups
    for group in range(groups):
        left = address(x, group * inputs), address(row_table, 0), address(depth_table, 0)
        factor = address(right, group * right_steps[0]), right_steps[1]
        target = address(out, group * columns), groups * columns
        after = located(epilogue, group * columns)
        multiply(left, factor, target, rows, columns, cuts, shards, address(scratch, 0), after)


def _in_threads(
    x: Array,
    tables: tuple[Array, Array],
    right: Array,
    right_steps: tuple[int, int],
    edges: Array,
    out: Array,
    epilogue: Epilogue | None = None,
) -> None:
    x, right = read_only(x), read_only(right.reshape(-1))

    def fill(rows: slice) -> None:
        factors = x, tables[0][rows], tables[1], right, right_steps
        after = operands_of(epilogue, out.reshape(len(out), out.shape[1] * out.shape[2]), rows)
        _multiply_groups(*factors, edges, out[rows], thread_scratch(x.dtype), after)

    over_rows(len(out), product_bytes(out, len(tables[1])), fill)


class Direct:
    """Any convolution of (N, H, W, C) images, with filters (outputs, inputs / groups, h, w)."""

    def __init__(self, weight: Array, groups: int) -> None:
        self._groups, self._columns = groups, len(weight) // groups
        by_patch = weight.transpose(0, 2, 3, 1).reshape(groups, self._columns, -1)
        self._panels = packed_transposes(by_patch)

    def convolve(self, x: Array, window: Window, epilogue: Epilogue | None) -> Array:
        x, starts, offsets = _located_patches(x, window, self._groups)
        y = aligned((len(starts), self._groups, self._columns), x.dtype)
        steps, whole = (self._panels.shape[1], IN_PANELS), checked_edges(None, len(offsets))
        if epilogue is not None and (addend := epilogue.addend) is not None:
            epilogue = epilogue._replace(addend=addend.reshape(len(y), addend.shape[-1]))
        _in_threads(x, (starts, offsets), self._panels, steps, whole, y, epilogue)
        return y.reshape(len(x), window.out_h, window.out_w, self._groups * self._columns)

    @staticmethod
    def weight_gradient(x: Array, g: Array, window: Window, groups: int, edges: Array) -> Array:
        x, starts, offsets = _located_patches(x, window, groups)
        outputs, pixels = g.shape[3], window.out_h * window.out_w
        gradient = aligned((len(offsets), groups, outputs // groups), x.dtype)
        _in_threads(x, (offsets, starts), g, (outputs // groups, outputs), edges * pixels, gradient)
        return gradient.reshape(window.kernel_h, window.kernel_w, -1, outputs).transpose(3, 2, 0, 1)


def _located_patches(x: Array, window: Window, groups: int) -> tuple[Array, Array, Array]:
    """The padded images, where each patch starts, and the offsets of its values in one group."""
    x = _padded(x, window)
    count, height, width, channels = x.shape
    line = width * channels
    starts = _grid(
        (count, height * line),
        (window.out_h, window.stride_h * line),
        (window.out_w, window.stride_w * channels),
    )
    offsets = _grid(
        (window.kernel_h, window.dilation_h * line),
        (window.kernel_w, window.dilation_w * channels),
        (channels // groups, 1),
    )
    return x, starts, offsets


def _grid(*axes: tuple[int, int]) -> Array:
    """The offset of every point along three axes, each given as (length, step)."""
    outer, middle, inner = (np.arange(length, dtype=np.int64) * step for length, step in axes)
    return np.add.outer(outer, np.add.outer(middle, inner).reshape(-1)).reshape(-1)


def _padded(x: Array, window: Window) -> Array:
    """The images, with zeros wherever a window leaves them."""
    count, height, width, channels = x.shape
    reach_h = (window.out_h - 1) * window.stride_h + (window.kernel_h - 1) * window.dilation_h
    reach_w = (window.out_w - 1) * window.stride_w + (window.kernel_w - 1) * window.dilation_w
    needed = max(reach_h + 1, window.top + height), max(reach_w + 1, window.left + width)
    if needed == (height, width):
        return np.ascontiguousarray(x)
    padded = np.zeros((count, *needed, channels), x.dtype)
    padded[:, window.top : window.top + height, window.left : window.left + width] = x
    return padded

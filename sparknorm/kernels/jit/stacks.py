"""Products of stacks of matrices that are views into larger arrays."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from sparknorm.arrays import Array
from sparknorm.errors import ShapeError
from sparknorm.kernels.jit.compiler import read_only
from sparknorm.kernels.jit.product import multiply_arrays, product_bytes, thread_scratch
from sparknorm.kernels.shards import checked_edges
from sparknorm.kernels.threads import over_rows


def operands(left: Array, right: Array, out: Array) -> tuple[Array, Array, Array, Array]:
    """The flat arrays and the steps that `multiply_arrays` takes for these stacks."""
    steps = np.array([left.strides, right.strides, out.strides]) // out.itemsize
    has_gaps = out.shape[2] > 1 and (steps[1, 2] != 1 or steps[2, 2] != 1)
    if steps.min() < 0 or (right.shape[1] > 1 and not steps[1, 1]) or (has_gaps and right.size):
        raise ShapeError("the right factor and the result must have contiguous rows")
    steps[1, 1] = max(steps[1, 1], 1)  # A step of 0 would mean packed panels.
    return read_only(memory_of(left)), read_only(memory_of(right)), memory_of(out), steps


def memory_of(view: Array) -> Array:
    """A vector from the view's first value to its last."""
    if view.flags.c_contiguous:
        return view.reshape(-1)
    last = sum((length - 1) * step for length, step in zip(view.shape, view.strides, strict=True))
    return as_strided(view, (last // view.itemsize + 1,), (view.itemsize,))


def multiply_stacks(left: Array, right: Array, out: Array, edges: Array | None) -> None:
    count, rows, columns = out.shape
    cuts = checked_edges(edges, left.shape[2])

    def fill(part: slice) -> None:
        sizes = count, part.stop - part.start, columns
        arrays = operands(left[:, part], right, out[:, part])
        multiply_arrays(*arrays, sizes, cuts, thread_scratch(out.dtype))

    if out.size:
        over_rows(rows, product_bytes(out, left.shape[2]), fill)

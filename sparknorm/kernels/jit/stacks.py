"""Products of stacks of matrices that are views into larger arrays."""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import ShapeError
from sparknorm.kernels.jit.compiler import read_only
from sparknorm.kernels.jit.product import multiply_arrays, product_bytes, thread_scratch
from sparknorm.kernels.shards import checked_edges
from sparknorm.kernels.threads import over_rows


def operands(left: Array, right: Array, out: Array) -> tuple[Array, Array, Array, Array]:
    """The arrays and the steps that `multiply_arrays` takes for these stacks."""
    size, (_, depth, columns) = out.itemsize, right.shape
    has_gaps = columns > 1 and depth and not right.strides[2] == out.strides[2] == size
    if has_gaps or (depth > 1 and not right.strides[1]):
        raise ShapeError("the right factor and the result must have contiguous rows")
    steps = np.array([left.strides, right.strides, out.strides]) // size
    steps[1, 1] = steps[1, 1] or 1  # A step of 0 would mean packed panels.
    return read_only(start_of(left)), read_only(start_of(right)), start_of(out), steps


def start_of(view: Array) -> Array:
    """A vector of just the view's first value. The product goes on from there by its steps."""
    return view[(slice(1),) * view.ndim].reshape(-1)


def multiply_stacks(left: Array, right: Array, out: Array, edges: Array | None) -> None:
    count, rows, columns = out.shape
    cuts = checked_edges(edges, left.shape[2])

    def fill(part: slice) -> None:
        sizes = count, part.stop - part.start, columns
        arrays = operands(left[:, part], right, out[:, part])
        multiply_arrays(*arrays, sizes, cuts, thread_scratch(out.dtype))

    if out.size:
        over_rows(rows, product_bytes(out, left.shape[2]), fill)

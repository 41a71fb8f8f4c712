"""The three products of a fully connected layer, on contiguous buffers of one float type.

`forward`, `input_gradient` and `weight_gradient` are for other compiled code: they allocate nothing
and check nothing. `scratch` is a `product.new_scratch`. Rows beyond those asked for are left alone.
"""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel, read_only
from sparknorm.kernels.jit.product import IN_PANELS, multiply, product_bytes, thread_scratch
from sparknorm.kernels.jit.vector import address, local_memory
from sparknorm.kernels.threads import over_rows


@inlined
def _times(left: Array, rows: int, right: Array, step: int, out: Array, scratch: Array) -> None:
    depth, columns = left.shape[1], out.shape[1]
    edges = local_memory(depth)
    edges[0], edges[1] = 0, depth
    factors = (address(left, 0), depth, np.intp(1)), (address(right, 0), np.intp(step))
    target = address(out, 0), columns
    multiply(*factors, target, rows, columns, edges, np.intp(1), address(scratch, 0))


@kernel
def forward(x: Array, rows: int, panels: Array, y: Array, scratch: Array) -> None:
    """y[:rows] = x[:rows] @ weight.T, with the weight as `pack_transposed` left it."""
    _times(x, rows, panels, IN_PANELS, y, scratch)


@kernel
def input_gradient(g: Array, rows: int, weight: Array, dx: Array, scratch: Array) -> None:
    """dx[:rows] = g[:rows] @ weight."""
    _times(g, rows, weight, weight.shape[1], dx, scratch)


@kernel
def weight_gradient(g: Array, x: Array, edges: Array, gradient: Array, scratch: Array) -> None:
    """gradient = g.T @ x over the rows within `edges`, summed up the tree of shards."""
    outputs, inputs = gradient.shape
    left, right = (address(g, 0), np.intp(1), outputs), (address(x, 0), inputs)
    out, shards = (address(gradient, 0), inputs), len(edges) - 1
    multiply(left, right, out, outputs, inputs, address(edges, 0), shards, address(scratch, 0))


@kernel
def _any_product(
    left: Array,
    steps: tuple[int, int],
    right: Array,
    right_step: int,
    edges: Array,
    out: Array,
    scratch: Array,
) -> None:
    """One entry from Python for all three products, since each entry is compiled by itself."""
    rows, columns = out.shape
    factors = (address(left, 0), steps[0], steps[1]), (address(right, 0), right_step)
    target, shards = (address(out, 0), columns), len(edges) - 1
    multiply(*factors, target, rows, columns, address(edges, 0), shards, address(scratch, 0))


def in_threads(
    left: Array, steps: tuple[int, int], right: Array, right_step: int, edges: Array, out: Array
) -> Array:
    """Fill and return `out`, with the steps of `product.multiply`. Threads share its rows."""
    left, right = read_only(left.reshape(-1)), read_only(right.reshape(-1))

    def fill(rows: slice) -> None:
        part, scratch = left[rows.start * steps[0] :], thread_scratch(out.dtype)
        _any_product(part, steps, right, right_step, edges, out[rows], scratch)

    over_rows(len(out), product_bytes(out, int(edges[-1])), fill)
    return out

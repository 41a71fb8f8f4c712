"""The three products of a fully connected layer, on contiguous buffers of one float type.

`forward`, `input_gradient` and `weight_gradient` are for other compiled code: they allocate nothing
and check nothing. `scratch` is a `product.new_scratch`. Rows beyond those asked for are left alone.
"""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel
from sparknorm.kernels.jit.product import IN_PANELS, multiply
from sparknorm.kernels.jit.vector import address, local_memory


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
def add_bias(y: Array, rows: int, bias: Array) -> None:
    """y[:rows] += bias."""
    for n in range(rows):
        for j in range(len(bias)):
            y[n, j] += bias[j]

"""The three products of a fully connected layer, as calls of a program."""

from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import read_only
from sparknorm.kernels.jit.native_calls import ROWS, Count, RowBuffer
from sparknorm.kernels.jit.product import (
    IN_PANELS,
    PANEL_BYTES,
    multiply_arrays,
    new_scratch,
    pack_columns,
    pack_transposed,
    steps_of,
)
from sparknorm.kernels.jit.program import Program
from sparknorm.kernels.jit.stacks import operands, start_of
from sparknorm.kernels.layout import aligned


class Products:
    """Appends products to a program. One buffer holds each packed panel, so it stays cached."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.scratch = new_scratch(dtype)
        self._panel = aligned((0,), dtype)
        self._panel_width = PANEL_BYTES // dtype.itemsize

    def forward(self, program: Program, x: RowBuffer, weight: Array, y: RowBuffer) -> None:
        """y = x @ weight.T"""
        self.by_transpose(program, x.array, weight, y.array)

    def by_transpose(self, program: Program, x: Array, weight: Array, y: Array) -> None:
        """`forward` for some of the columns of two row buffers."""
        panel, whole = self._panel_of(x.shape[1]), np.array([0, x.shape[1]])
        steps = steps_of(x.strides[0] // x.itemsize, 1, IN_PANELS, y.strides[0] // y.itemsize)
        for first in range(0, len(weight), self._panel_width):
            strip = read_only(weight[first : first + self._panel_width])
            program.call(pack_transposed, strip, panel)
            factors = start_of(x), panel, start_of(y[:, first:])
            self._multiply(program, factors, steps, (ROWS, len(strip)), whole)

    def weight_gradient(
        self, program: Program, g: RowBuffer, x: RowBuffer, edges: Array, gradient: Array
    ) -> None:
        """gradient = g.T @ x, summed up the tree of shards."""
        panel, steps = self._panel_of(len(x.array)), steps_of(1, g.width, IN_PANELS, x.width)
        for first in range(0, x.width, self._panel_width):
            program.call(pack_columns, x, first, panel)
            shape = g.width, min(self._panel_width, x.width - first)
            factors = g.array, panel, gradient.reshape(-1)[first:]
            self._multiply(program, factors, steps, shape, edges)

    def input_gradient(self, program: Program, g: RowBuffer, weight: Array, dx: RowBuffer) -> None:
        """dx = g @ weight"""
        steps, whole = steps_of(g.width, 1, dx.width, dx.width), np.array([0, g.width])
        self._multiply(program, (g.array, weight, dx.array), steps, (ROWS, dx.width), whole)

    def _panel_of(self, depth: int) -> Array:
        if len(self._panel) < depth * self._panel_width:
            self._panel = aligned((depth * self._panel_width,), self._panel.dtype)
        return self._panel

    def _multiply(
        self,
        program: Program,
        matrices: tuple[Array, Array, Array],
        steps: Array,
        shape: tuple[int | Count, int],
        edges: Array,
    ) -> None:
        left, right, out = (matrix.reshape(-1) for matrix in matrices)
        operands = read_only(left), read_only(right), out, steps
        program.call(multiply_arrays, *operands, (1, *shape), edges, self.scratch)


class MemberProducts:
    """The same for an `EnsembleLinear` whose members have equally many inputs, and share none."""

    def __init__(self, products: Products, members: int) -> None:
        self._scratch, self._members = products.scratch, members
        self._plain = products

    def forward(self, program: Program, x: RowBuffer, weight: Array, y: RowBuffer) -> None:
        weights = self._stacked(weight)
        stacks = operands(self._by_member(x), weights, self._by_member(y))
        sizes, whole = (self._members, ROWS, weights.shape[2]), np.array([0, weights.shape[1]])
        program.call(multiply_arrays, *stacks, sizes, whole, self._scratch)

    def weight_gradient(
        self, program: Program, g: RowBuffer, x: RowBuffer, edges: Array, gradient: Array
    ) -> None:
        out = self._stacked(gradient)
        stacks = operands(self._by_member(x).swapaxes(1, 2), self._by_member(g), out)
        program.call(multiply_arrays, *stacks, out.shape, edges, self._scratch)

    def input_gradient(self, program: Program, g: RowBuffer, weight: Array, dx: RowBuffer) -> None:
        parts = self._by_member(g), self._stacked(weight), self._by_member(dx)
        for left, right, out in zip(*parts, strict=True):
            self._plain.by_transpose(program, left, right, out)

    def _stacked(self, weight: Array) -> Array:
        return weight.reshape(self._members, -1, weight.shape[1])

    def _by_member(self, rows: RowBuffer) -> Array:
        return rows.array.reshape(len(rows.array), self._members, -1).swapaxes(0, 1)

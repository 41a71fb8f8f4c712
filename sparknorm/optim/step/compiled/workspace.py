"""The buffers of one compiled part of a step."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sparknorm.arrays import Array
from sparknorm.kernels.jit import batch_sums
from sparknorm.kernels.jit.native_calls import RowBuffer
from sparknorm.kernels.jit.program import Program
from sparknorm.kernels.jit.tree import stack_height
from sparknorm.kernels.layout import aligned
from sparknorm.kernels.shards import checked_edges


class Workspace:
    """Hands out buffers for batches of about `rows` rows, cut into shards like `edges`."""

    def __init__(self, dtype: np.dtype[Any], rows: int, edges: Array | None) -> None:
        self.dtype = dtype
        # A worker's part of a batch varies. Pages that are never written cost nothing.
        self.capacity = rows + rows // 2 + 32
        self.edges = checked_edges(edges, rows)

    def holds(self, rows: int, edges: Array | None) -> bool:
        return rows <= self.capacity and len(self.edges) == (2 if edges is None else len(edges))

    def begin(self, rows: int, edges: Array | None) -> None:
        """Take the shards of the next batch, which the workspace `holds`. Kernels trust them."""
        offsets = [0, rows] if edges is None else edges.tolist()
        assert (offsets[0], offsets[-1], offsets) == (0, rows, sorted(offsets))
        self.edges[:] = offsets if edges is None else edges

    def by_row(self, width: int, dtype: DTypeLike | None = None) -> RowBuffer:
        return RowBuffer(aligned((self.capacity, width), np.dtype(dtype or self.dtype)))

    def stack(self, *entry: int, dtype: DTypeLike = np.float64) -> Array:
        """Scratch space for a loop of `batch_sums`, which leaves its result in the first entry."""
        return aligned((stack_height(len(self.edges), self.capacity), *entry), np.dtype(dtype))

    def column_sums(self, program: Program, x: RowBuffer) -> Array:
        """Append the sum of the rows of x, and return where it will be."""
        stack = self.stack(x.width, dtype=self.dtype)
        program.call(batch_sums.column_sums, x.given, self.edges, stack)
        return np.asarray(stack[0])

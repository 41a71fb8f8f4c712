"""A matrix product whose bits depend on neither the other rows, nor threads, nor the processor.

Each output is a chain of fused multiply-adds from +0 along a piece of the depth, and the pieces
are added as `tree` says. Tiles and blocks only decide which outputs are computed together.

The left factor is read where it lies. The right one is copied into panels: strips of columns as
wide as a tile, stored row after row, with zeros beyond the last column.
"""

import threading
from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel, read_only
from sparknorm.kernels.jit.epilogue import fetch, finish
from sparknorm.kernels.jit.tile import (
    TILE_REGISTERS,
    TILE_ROWS,
    full_tile,
    half_tile,
    narrow_tile,
    one_row_tile,
    transpose_square,
)
from sparknorm.kernels.jit.tree import merges, piece_count
from sparknorm.kernels.jit.vector import (
    GROUP,
    REGISTER_BYTES,
    address,
    load,
    load_group,
    register_lanes,
    store,
    store_group,
)
from sparknorm.kernels.layout import aligned
from sparknorm.kernels.threads import over_rows

# The length of one chain. Changing it changes the bits.
PIECE_DEPTH = 256
# In place of the step between the rows of a right factor that is already in panels.
IN_PANELS = 0
# Rows that stay in the cache while every panel passes over them.
_BLOCK_ROWS = 44 * TILE_ROWS
# The same over shards, whose short chains make the stack busy: these keep it in the first cache.
_SHARDED_BLOCK_ROWS = 4 * TILE_ROWS
# Enough for 2^47 shards times pieces. The pages of entries that are never reached cost nothing.
_STACK_HEIGHT = 48
PANEL_BYTES = TILE_REGISTERS * REGISTER_BYTES

_of_thread = threading.local()


def new_scratch(dtype: np.dtype[Any]) -> Array:
    """Working memory for products of any size, one at a time: a piece of a panel, and the stack."""
    rows = PIECE_DEPTH + _STACK_HEIGHT * _BLOCK_ROWS
    return aligned((rows * PANEL_BYTES // dtype.itemsize,), dtype)


def thread_scratch(dtype: np.dtype[Any]) -> Array:
    """The calling thread's own `new_scratch`."""
    kept: dict[str, Array] = vars(_of_thread)
    if dtype.char not in kept:
        kept[dtype.char] = new_scratch(dtype)
    return kept[dtype.char]


def panels_size(columns: int, depth: int, dtype: np.dtype[Any]) -> int:
    """How many values the panels of a right factor need."""
    lanes, in_last = REGISTER_BYTES // dtype.itemsize, columns % (PANEL_BYTES // dtype.itemsize)
    return (columns - in_last + (_panel_width(in_last, lanes) if in_last else 0)) * depth


def packed_transposes(matrices: Array) -> Array:
    """A row of new panels for the transpose of each of (count, columns, depth) matrices."""
    count, columns, depth = matrices.shape
    panels = aligned((count, panels_size(columns, depth, matrices.dtype)), matrices.dtype)
    for matrix, row in zip(read_only(np.ascontiguousarray(matrices)), panels, strict=True):
        pack_transposed(matrix, row)
    return panels


def product_bytes(out: Array, depth: int) -> int:
    """How much memory one pass could read in the time that it takes to compute `out`."""
    return out.nbytes * depth // 16


@inlined
def _panel_width(columns_left: int, lanes: int) -> int:
    """The narrowest tile that covers the remaining columns, or else the widest."""
    if columns_left <= lanes:
        return lanes
    half = TILE_REGISTERS // 2 * lanes
    return half if columns_left <= half else 2 * half


@kernel
def pack_transposed(matrix: Array, panels: Array) -> None:
    """Write the transpose of a contiguous (columns, depth) matrix into the vector `panels`."""
    columns, depth = matrix.shape
    lanes = register_lanes(matrix)
    for first in range(0, columns, TILE_REGISTERS * lanes):
        width = _panel_width(columns - first, lanes)
        for strip in range(0, width, lanes):
            source = address(matrix, (first + strip) * depth)
            target = address(panels, first * depth + strip)
            present = min(columns - first - strip, lanes)
            in_squares = depth - depth % lanes if present == lanes else 0
            for k in range(0, in_squares, lanes):
                transpose_square(address(source, k), depth, address(target, k * width), width)
            for k in range(in_squares, depth):
                for j in range(lanes):
                    target[k * width + j] = source[j * depth + k] if j < present else np.float32(0)


@inlined
def _copy_into_panel(
    source: Any, step: int, rows: int, columns: int, panel: Any, width: int
) -> None:
    for k in range(rows):
        if columns == width:
            for j in range(0, width, register_lanes(panel)):
                store(panel, k * width + j, load(source, k * step + j))
        else:
            for j in range(0, width, GROUP):
                values = load_group(source, k * step + j, columns - j)
                store_group(panel, k * width + j, width - j, values)


@kernel
def pack_columns(matrix: Array, first: int, panel: Array) -> None:
    """Write the panel that begins at column `first` of a contiguous (depth, columns) matrix."""
    depth, columns = matrix.shape
    width = _panel_width(columns - first, register_lanes(matrix))
    present = min(columns - first, width)
    _copy_into_panel(address(matrix, first), columns, depth, present, address(panel, 0), width)


@kernel
def multiply(
    left: Any,
    right: Any,
    out: Any,
    rows: int,
    columns: int,
    edges: Any,
    shards: int,
    scratch: Any,
    epilogue: Any = None,
) -> None:
    """out[i, j] = the sum over k of left[i, k] * right[k, j]. Only compiled code can call this.

    Args:
        left: (pointer, spacing of i, spacing of k). A spacing is a step, or a pointer to a table
            of offsets, which lets a convolution read its patches straight from the images.
        right: (pointer, step between rows), or (pointer, IN_PANELS) for a depth from 0.
        out: (pointer, step between rows).
        edges: The `shards` + 1 offsets that cut k, as a pointer or a tuple.
        scratch: A pointer to a `new_scratch`.
        epilogue: What `epilogue.located` gives. Its addend lies as `out` does.
    """
    lanes = register_lanes(scratch)
    widest = TILE_REGISTERS * lanes
    block = _SHARDED_BLOCK_ROWS if shards > 1 and right[1] == IN_PANELS else _BLOCK_ROWS
    stack, entry = address(scratch, PIECE_DEPTH * widest), block * widest
    for first_row in range(0, rows, block):
        end_row = min(first_row + block, rows)
        for column in range(0, columns, widest):
            width = _panel_width(columns - column, lanes)
            present = min(columns - column, width)
            height = 0
            for shard in range(shards):
                pieces = piece_count(edges[shard + 1] - edges[shard], PIECE_DEPTH)
                for piece in range(pieces):
                    start = edges[shard] + piece * PIECE_DEPTH
                    stop = min(start + PIECE_DEPTH, edges[shard + 1])
                    if right[1] == IN_PANELS:
                        panel = address(right[0], column * edges[shards] + start * width)
                    elif right[1] == width == present:
                        panel = address(right[0], start * width + column)
                    else:
                        panel, source = scratch, address(right[0], start * right[1] + column)
                        _copy_into_panel(source, right[1], stop - start, present, panel, width)
                    count = merges(shard, piece, pieces)
                    is_root = shard == shards - 1 and piece == pieces - 1

                    for row in range(first_row, end_row, TILE_ROWS):
                        at = (row - first_row) * width
                        span = row, end_row - 1, start, stop
                        earlier = address(stack, (height - 1) * entry + at), -entry, count
                        pushed = address(stack, (height - count) * entry + at)
                        final = address(out[0], row * out[1] + column)
                        fits = present == width and row + TILE_ROWS <= end_row
                        target = (final, out[1]) if is_root and fits else (pushed, width)
                        ready = (
                            row * out[1] + column,
                            min(TILE_ROWS, end_row - row),
                            out[1],
                            present,
                        )
                        if epilogue is not None and is_root:
                            fetch(epilogue, out[0], ready)
                        if width == lanes:
                            narrow_tile(left, span, panel, earlier, target)
                        elif width < widest:
                            half_tile(left, span, panel, earlier, target)
                        elif row == end_row - 1:
                            one_row_tile(left, span, panel, earlier, target)
                        else:
                            full_tile(left, span, panel, earlier, target)
                        if is_root and not fits:
                            for i in range(min(TILE_ROWS, end_row - row)):
                                for j in range(0, present, GROUP):
                                    values = load_group(pushed, i * width + j, present - j)
                                    store_group(final, i * out[1] + j, present - j, values)
                        if epilogue is not None and is_root:
                            finish(epilogue, out[0], ready, column)
                    height += 1 - count


@kernel
def multiply_arrays(
    left: Array,
    right: Array,
    out: Array,
    steps: Array,
    sizes: tuple[int, int, int],
    edges: Array,
    scratch: Array,
) -> None:
    """`multiply` for callers in Python. They share this entry, since each takes long to compile.

    `sizes` are (products, rows, columns). The matrices lie in flat arrays, and `steps` has a row
    for each array, with the steps between its matrices, their rows and, on the left, columns.
    """
    count, rows, columns = sizes
    cuts, shards = address(edges, 0), len(edges) - 1
    for n in range(count):
        first = address(left, n * steps[0, 0]), steps[0, 1], steps[0, 2]
        second = address(right, n * steps[1, 0]), steps[1, 1]
        target = address(out, n * steps[2, 0]), steps[2, 1]
        multiply(first, second, target, rows, columns, cuts, shards, address(scratch, 0))


def steps_of(left_row: int, left_column: int, right_row: int, out_row: int) -> Array:
    """The `steps` of `multiply_arrays` for a single product."""
    return np.array([0, left_row, left_column, 0, right_row, 0, 0, out_row, 0]).reshape(3, 3)


def multiply_in_threads(
    left: Array, spacing: tuple[int, int], right: Array, right_step: int, edges: Array, out: Array
) -> Array:
    """Fill and return the matrix `out`, from contiguous factors. Threads share its rows."""
    left, right, columns = read_only(left.reshape(-1)), read_only(right.reshape(-1)), out.shape[1]
    steps = steps_of(*spacing, right_step, columns)

    def fill(rows: slice) -> None:
        part, sizes = left[rows.start * spacing[0] :], (1, rows.stop - rows.start, columns)
        scratch = thread_scratch(out.dtype)
        multiply_arrays(part, right, out[rows].reshape(-1), steps, sizes, edges, scratch)

    over_rows(len(out), product_bytes(out, int(edges[-1])), fill)
    return out

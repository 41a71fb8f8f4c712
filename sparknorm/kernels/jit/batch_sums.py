"""Reductions of each channel across the rows of a batch, up the tree of shards.

Inputs are contiguous (rows, channels) or (rows, channels, inner) arrays. The second kind is read as
the (rows * inner, channels) array that it would be with the channels last, so the layout does not
show in the bits, and its `edges` count the rows of that array. Only rows within `edges` are read.
The caller supplies a `stack` with `tree.stack_height` entries, and finds the result in `stack[0]`.
"""

from typing import Any

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel
from sparknorm.kernels.jit.tile import transpose_square
from sparknorm.kernels.jit.tree import merges, piece_count
from sparknorm.kernels.jit.vector import (
    GROUP,
    address,
    fma,
    load_group,
    local_memory,
    prefetch,
    register_lanes,
    store_group,
    where_positive,
    widened,
    zero_group,
)

# Changing either of these two changes the bits.
PIECE_ROWS = 32
# So few terms lose little in the input's type, and converting each would double the time.
_NARROW_TERMS = 16


@inlined
def _piece(x: Array, start: int, rows: int, c: int, buffer: Any) -> Any:
    """A group of channels from `c`, in some rows: (pointer, step between rows, pointer ahead).

    Walking across the order of memory defeats the processor's prefetcher. So for each row the
    caller fetches one group from the last pointer on, which covers the next piece or image.
    """
    channels = x.shape[1]
    if x.ndim == 2:
        values = address(x, start * channels + c)
        return values, channels, address(x, (start + PIECE_ROWS) * channels + c * PIECE_ROWS)
    inner, lanes = x.shape[-1], register_lanes(x)
    image, pixel = divmod(start, max(inner, 1))
    ahead = address(x, (start + max(inner, PIECE_ROWS)) * channels + c * PIECE_ROWS)
    first = (image * channels + c) * inner + pixel
    if rows == PIECE_ROWS and pixel + PIECE_ROWS <= inner and c + GROUP <= channels:
        # With constant bounds the compiler unrolls the usual case. It starts half of the fetches,
        # so that memory stays busy while it transposes.
        for lane in range(0, GROUP, lanes):
            for row in range(0, PIECE_ROWS, lanes):
                source = address(x, first + lane * inner + row)
                transpose_square(source, inner, address(buffer, row * GROUP + lane), GROUP)
                for line in range(0, lanes * lanes, 2 * GROUP):
                    prefetch(ahead, lane * PIECE_ROWS + row * lanes + line)
        return buffer, GROUP, ahead
    row = 0
    while row < rows:
        count = min(rows - row, inner - pixel, lanes)
        for lane in range(0, min(GROUP, channels - c), lanes):
            at = (image * channels + c + lane) * inner + pixel
            target = address(buffer, row * GROUP + lane)
            if at + (lanes - 1) * inner + lanes <= x.size:
                # What this copies too much is overwritten next, or never read.
                transpose_square(address(x, at), inner, target, GROUP)
            else:
                for plane in range(min(lanes, channels - c - lane)):
                    for i in range(count):
                        target[i * GROUP + plane] = address(x, at)[plane * inner + i]
        row, pixel = row + count, pixel + count
        if pixel == inner:
            image, pixel = image + 1, 0
    return buffer, GROUP, ahead


@inlined
def _add(left: Any, right: Any, size: int) -> None:
    for i in range(0, size, GROUP):
        total = load_group(left, i, size - i) + load_group(right, i, size - i)
        store_group(left, i, size - i, total)


@kernel
def column_sums(x: Array, edges: Array, stack: Array) -> None:
    """Sum (rows, channels) in its own type. `stack` is (height, channels), of that type."""
    channels, height = x.shape[1], 0
    for shard in range(len(edges) - 1):
        pieces = piece_count(edges[shard + 1] - edges[shard], PIECE_ROWS)
        for piece in range(pieces):
            start = edges[shard] + piece * PIECE_ROWS
            values = address(x, start * channels)
            for c in range(0, channels, GROUP):
                total = zero_group(x)
                for n in range(min(PIECE_ROWS, edges[shard + 1] - start)):
                    total += load_group(values, n * channels + c, channels - c)
                store_group(stack, height * channels + c, channels - c, total)
            for _ in range(merges(shard, piece, pieces)):
                height -= 1
                left = address(stack, height * channels)
                _add(left, address(left, channels), channels)
            height += 1


@inlined
def _merged(left: Any, left_count: float, right: Any, right_count: float) -> Any:
    """`Moments.merge` of two (center, offset, M2), operation for operation."""
    share = right_count / (left_count + right_count)
    delta = (right[0] - left[0]) + (right[1] - left[1])
    m2 = left[2] + right[2] + delta * delta * (left_count * share)
    return left[0], left[1] + delta * share, m2


@inlined
def _load_moments(entry: Any, channels: int, c: int) -> Any:
    return (
        load_group(entry, 1 + c, channels - c),
        load_group(entry, 1 + channels + c, channels - c),
        load_group(entry, 1 + 2 * channels + c, channels - c),
    )


@inlined
def _store_moments(entry: Any, channels: int, c: int, values: Any) -> None:
    store_group(entry, 1 + c, channels - c, values[0])
    store_group(entry, 1 + channels + c, channels - c, values[1])
    store_group(entry, 1 + 2 * channels + c, channels - c, values[2])


@inlined
def merge_moments(left: Any, right: Any, channels: int) -> None:
    """left = left.merge(right), for pointers or vectors laid out as by `Moments.pack`."""
    if right[0] == 0:
        return
    for c in range(0, channels, GROUP):
        result = _load_moments(right, channels, c)
        if left[0] != 0:
            result = _merged(_load_moments(left, channels, c), left[0], result, right[0])
        _store_moments(left, channels, c, result)
    left[0] += right[0]


@inlined
def _moments_of_piece(piece: Any, rows: int, count: int) -> Any:
    """(center, offset, M2) of a group of channels, from their deviations from the first row."""
    values, step, ahead = piece
    total = squares = zero_group(0.0)
    origin = widened(load_group(values, 0, count if rows else 0))
    for n in range(rows):
        prefetch(ahead, n * GROUP)
        deviation = load_group(values, n * step, count) - origin
        total += deviation
        squares = fma(deviation, deviation, squares)
    move = total * (1 / max(rows, 1))
    center = origin + move
    return center, move - (center - origin), squares - total * move


@kernel
def moments(x: Array, edges: Array, stack: Array) -> None:
    """`stack` is float64 (height, 1 + 3 * channels), with entries as from `Moments.pack`."""
    channels, size, height, buffer = x.shape[1], stack.shape[1], 0, local_memory(x)
    for shard in range(len(edges) - 1):
        pieces = piece_count(edges[shard + 1] - edges[shard], PIECE_ROWS)
        for piece in range(pieces):
            start = edges[shard] + piece * PIECE_ROWS
            rows, entry = min(PIECE_ROWS, edges[shard + 1] - start), address(stack, height * size)
            entry[0] = rows
            for c in range(0, channels, GROUP):
                result = _moments_of_piece(_piece(x, start, rows, c, buffer), rows, channels - c)
                _store_moments(entry, channels, c, result)
            for _ in range(merges(shard, piece, pieces)):
                height -= 1
                left = address(stack, height * size)
                merge_moments(left, address(left, size), channels)
            height += 1


@inlined
def _sums_of_piece(x_piece: Any, g_piece: Any, rows: int, count: int, affine: Any) -> Any:
    (x, step, x_ahead), (g, _, g_ahead), (center, scale, shift, relu) = x_piece, g_piece, affine
    plain = weighted = zero_group(0.0)
    for start in range(0, rows, _NARROW_TERMS):
        few_plain = few_weighted = zero_group(x)
        for n in range(start, min(start + _NARROW_TERMS, rows)):
            prefetch(x_ahead, n * GROUP)
            prefetch(g_ahead, n * GROUP)
            deviation = load_group(x, n * step, count) - center
            passed = load_group(g, n * step, count)
            if relu:
                passed = where_positive(deviation * scale + shift, passed)
            few_plain += passed
            few_weighted = fma(passed, deviation, few_weighted)
        plain += few_plain
        weighted += few_weighted
    return plain, weighted


@kernel
def affine_sums(
    x: Array,
    g: Array,
    center: Array,
    scale: Array,
    shift: Array,
    relu: bool,
    edges: Array,
    stack: Array,
) -> None:
    """sum(g) and sum(g * (x - center)) behind the ReLU, with a float64 (height, 2, channels)."""
    channels, height, x_buffer, g_buffer = x.shape[1], 0, local_memory(x), local_memory(g)
    for shard in range(len(edges) - 1):
        pieces = piece_count(edges[shard + 1] - edges[shard], PIECE_ROWS)
        for piece in range(pieces):
            start = edges[shard] + piece * PIECE_ROWS
            rows = min(PIECE_ROWS, edges[shard + 1] - start)
            entry = address(stack, height * 2 * channels)
            for c in range(0, channels, GROUP):
                count = channels - c
                gain, bias = load_group(scale, c, count), load_group(shift, c, count)
                affine = load_group(center, c, count), gain, bias, relu
                x_piece = _piece(x, start, rows, c, x_buffer)
                g_piece = _piece(g, start, rows, c, g_buffer)
                plain, weighted = _sums_of_piece(x_piece, g_piece, rows, count, affine)
                store_group(entry, c, count, plain)
                store_group(entry, channels + c, count, weighted)
            for _ in range(merges(shard, piece, pieces)):
                height -= 1
                left = address(stack, height * 2 * channels)
                _add(left, address(left, 2 * channels), 2 * channels)
            height += 1

"""Sums of table rows by id, and their gradient. Row r has the ids[offsets[r]:offsets[r + 1]]."""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import kernel
from sparknorm.kernels.jit.vector import GROUP, load_group, store_group, widened, zero_group


@kernel
def embed(table: Array, ids: Array, offsets: Array, mean: bool, out: Array) -> None:
    """Each row is summed in float64, in the order of its ids, and rounded once."""
    width = table.shape[1]
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        for j in range(0, width, GROUP):
            total = zero_group(0.0)
            for i in range(start, stop):
                total += load_group(table, ids[i] * width + j, width - j)
            if mean and stop - start > 1:
                total = total / np.float64(stop - start)
            store_group(out, row * width + j, width - j, total)


@kernel
def embed_gradient(
    g: Array, ids: Array, rows: Array, shards: Array, shares: Array, stack: Array, out: Array
) -> None:
    """out[id] = the sum of g[row] * shares[row] over the uses of an id, up the tree of shards.

    `ids`, `rows` and `shards` list the uses, sorted by id and then by row. `stack` is
    (tree height + 1, width). Shards that do not use an id would add +0, so they are skipped.
    """
    width, start, height = g.shape[1], 0, 0
    shard_of_entry = np.empty(len(stack), np.int64)
    while start < len(ids):
        stop = start + 1
        while stop < len(ids) and ids[stop] == ids[start] and shards[stop] == shards[start]:
            stop += 1
        for j in range(0, width, GROUP):
            total = zero_group(0.0)
            for i in range(start, stop):
                total += widened(load_group(g, rows[i] * width + j, width - j)) * shares[rows[i]]
            store_group(stack, height * width + j, width - j, total)
        shard_of_entry[height] = shard = shards[start]
        # The smaller the XOR of two shards' numbers, the lower in the tree they meet.
        is_last = stop == len(ids) or ids[stop] != ids[start]
        while height and (is_last or shard_of_entry[height - 1] ^ shard < shards[stop] ^ shard):
            height -= 1
            for j in range(width):
                stack[height, j] += stack[height + 1, j]
        if is_last:
            for j in range(width):
                # A sum that underflows to -0 must not tell whether an unused shard was added.
                out[ids[start], j] = stack[0, j] + np.float32(0)
        else:
            height += 1
        start = stop

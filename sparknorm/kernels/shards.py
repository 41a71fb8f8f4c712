"""Sums across rows whose bits do not depend on who holds the rows.

`edges` are S + 1 row offsets, from 0 to the number of rows, that cut the first axis into S shards.
S is a power of two, a shard may be empty, and None means one shard. Each shard is reduced by
itself, and the results go up a fixed binary tree: ((0 + 1) + (2 + 3)) + ... So a worker that holds
an aligned run of shards computes exactly one node of that tree.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TypeVar

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import ShapeError
from sparknorm.kernels.threads import over_rows, thread_share

T = TypeVar("T")


def checked_edges(edges: Array | None, rows: int) -> Array:
    """`edges` as a new int64 vector. Compiled loops trust it, so a wrong one is refused here."""
    if edges is None:
        return np.array([0, rows], np.int64)
    offsets = edges.tolist()
    shards = len(offsets) - 1
    if shards < 1 or shards & (shards - 1):
        raise ShapeError(f"the number of shards must be a power of two, got {shards}")
    if offsets[0] != 0 or offsets[-1] != rows or offsets != sorted(offsets):
        raise ShapeError(f"the edges of the shards must rise from 0 to {rows}, got {edges}")
    return np.array(edges, np.int64)


def up_the_tree(leaves: Iterable[T], combine: Callable[[T, T], T]) -> T:
    """Combine neighbours in pairs, then the pairs in pairs, and so on. An odd one moves up."""
    stack: list[T] = []
    for index, node in enumerate(leaves):
        while index & 1:
            node, index = combine(stack.pop(), node), index >> 1
        stack.append(node)
    root = stack.pop()
    while stack:
        root = combine(stack.pop(), root)
    return root


def reduce_in_threads(
    edges: Array,
    piece_rows: int,
    total_bytes: int,
    reduce: Callable[[Array], T],
    combine: Callable[[T, T], T],
) -> T:
    """The bits of `reduce(edges)`, from threads that each take whole subtrees.

    `reduce` must take a shard in pieces of `piece_rows` and combine those as `up_the_tree` does,
    so that even a single shard has subtrees.
    """
    threads = thread_share(total_bytes)
    if threads < 2:
        return reduce(edges)
    # Several subtrees a thread even out the work, where they are not all of one size.
    wanted = 4 << (threads - 1).bit_length()
    shards = len(edges) - 1
    if shards > 1:
        step = max(shards // wanted, 1)
        subtrees = [edges[first : first + step + 1] for first in range(0, shards, step)]
    else:
        step = piece_rows << (int(edges[1]) // (piece_rows * wanted)).bit_length()
        cuts = [0, *range(step, edges[1], step), edges[1]]
        subtrees = [np.array(ends, np.int64) for ends in pairwise(cuts)]
    parts = over_rows(len(subtrees), total_bytes, lambda part: list(map(reduce, subtrees[part])))
    return up_the_tree((root for part in parts for root in part), combine)

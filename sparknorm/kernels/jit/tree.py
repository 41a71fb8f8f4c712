"""The tree of `kernels.shards` for compiled loops, which walk it with a stack of partial results.

A loop takes each shard in pieces of a fixed number of rows. It pushes a piece's result, and then
combines the top two entries `merges` times. The pieces of a shard thus go up a tree of their own,
which keeps long sums accurate and lets threads share a shard.
"""

from sparknorm.kernels.jit.compiler import inlined


def stack_height(shards: int, rows: int) -> int:
    """Enough entries for any way to cut `rows` into so many shards."""
    return shards.bit_length() + rows.bit_length() + 1


@inlined
def piece_count(rows: int, piece_rows: int) -> int:
    """An empty shard is one empty piece."""
    return max((rows + piece_rows - 1) // piece_rows, 1)


@inlined
def merges(shard: int, piece: int, pieces: int) -> int:
    """How many subtrees end with this piece. Each 1 bit of an index is a waiting left sibling."""
    count, index = 0, piece
    if piece == pieces - 1:
        while index:
            count += index & 1
            index >>= 1
        index = shard
    while index & 1:
        count += 1
        index >>= 1
    return count

"""How a batch's rows are dealt into shards whose number does not depend on the workers.

Every sum over a batch adds up each virtual shard by itself, and then the shards up a binary tree.
A worker owns one whole subtree, and the collective adds the workers' results up the rest of that
same tree. So every rounding is the same on any number of workers.
"""

from sparknorm.arrays import Array
from sparknorm.collective import halves

_HASH_BITS = 64
# Changing any of these three changes the bits.
_ROWS_IN_SHARD = 32
_FEWEST_SHARDS = 8
_MOST_SHARDS = 1024


def shard_count(batch_size: int) -> int:
    """A power of two. It is also the largest number of workers that a fit can use."""
    wanted = min(max(batch_size // _ROWS_IN_SHARD, _FEWEST_SHARDS), _MOST_SHARDS)
    return 1 << wanted.bit_length() - 1


def hash_shift(shards: int) -> int:
    """A row's shard is its signed hash shifted right by this, plus half the shards."""
    return _HASH_BITS - (shards.bit_length() - 1)


def shards_of(hashes: Array, shards: int) -> Array:
    found: Array = (hashes >> hash_shift(shards)) + shards // 2
    return found


def owned_shards(rank: int, workers: int, shards: int) -> range:
    """Halving the ranks halves their shards, until one rank is left."""
    ranks, owned = range(workers), range(shards)
    while len(ranks) > 1:
        side = rank in halves(ranks)[1]
        ranks, owned = halves(ranks)[side], halves(owned)[side]
    return owned


def owners(workers: int, shards: int) -> list[int]:
    """The rank that owns each shard."""
    return [rank for rank in range(workers) for _ in owned_shards(rank, workers, shards)]

"""Which rows make up each batch: a function of the data, the seed and the epoch alone.

Rows are numbered in the order of a hash of their content, and an epoch visits the numbers in a
keyed permutation. The top bits of the hash name a bucket, and a bucket lives on one worker, so
the bucket counts are all that workers need to tell each other.
"""

from collections.abc import Iterator

import numpy as np

from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.errors import TrainingError
from sparknorm.hashing import derive_keys, mix

BUCKET_SHIFT = 48
BUCKETS = 1 << (64 - BUCKET_SHIFT)

_POSITIONS_AT_ONCE = 1 << 14
_SHUFFLE, _DROPOUT = 0, 1
_P1, _P2, _P3, _P4, _P5 = np.array(
    [
        0x9E3779B185EBCA87,
        0xC2B2AE3D27D4EB4F,
        0x165667B19E3779F9,
        0x85EBCA77C2B2AE63,
        0x27D4EB2F165667C5,
    ],
    np.uint64,
)


def row_hashes(*tables: Array) -> Array:
    """Spark SQL's `xxhash64` of rows of floats, so that a fit on arrays equals one on Spark."""
    h = np.full(len(tables[0]), 42, np.uint64)
    for table in tables:
        for column in table.reshape(len(table), -1).T if len(table) else ():
            bits = (column + 0.0).view(f"u{table.itemsize}").astype(np.uint64)  # -0.0 counts as 0.0
            h += _P5 + np.uint64(table.itemsize)
            if table.itemsize == 4:
                h = _rotated(h ^ bits * _P1, 23) * _P2 + _P3
            else:
                h = _rotated(h ^ _rotated(bits * _P2, 31) * _P1, 27) * _P1 + _P4
            h = (h ^ h >> np.uint64(33)) * _P2
            h = (h ^ h >> np.uint64(29)) * _P3
            h ^= h >> np.uint64(32)
    return h.view(np.int64)


def _rotated(values: Array, bits: int) -> Array:
    return np.asarray(values << np.uint64(bits) | values >> np.uint64(64 - bits))


def buckets_of(hashes: Array) -> Array:
    return np.asarray((hashes >> BUCKET_SHIFT) + BUCKETS // 2)


def permuted(positions: Array, count: int, key: Array) -> Array:
    """A keyed bijection of range(count) that needs no table: a Feistel network, cycle-walked."""
    bits = max((count - 1).bit_length(), 6)
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << (bits + 1) // 2) - 1)
    round_keys = [(derive_keys(key, i, 0), derive_keys(key, i, 1)) for i in range(3)]
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        high, low = values[outside] >> low_bits, values[outside] & low_mask
        for high_key, low_key in round_keys:
            high ^= mix(low + high_key) & high_mask
            low ^= mix(high + low_key) & low_mask
        values[outside] = high << low_bits | low
        outside = outside[values[outside] >= count]
    return values.astype(np.int64)


class RowOrder:
    """One worker's view of the global numbering. Its own rows are stored in hash order."""

    def __init__(self, bucket_counts: Array, collective: Collective) -> None:
        everywhere = bucket_counts.copy()
        collective.all_reduce(everywhere)
        used = everywhere > 0
        here, everywhere = bucket_counts[used], everywhere[used]
        self._owned = here > 0
        if (here != everywhere)[self._owned].any():
            raise TrainingError("rows with one hash bucket reached several workers")
        self.rows = int(everywhere.sum())
        self._ends = np.cumsum(everywhere)
        self._foreign_before = self._ends - np.cumsum(here)

    def batches(
        self, seed: int, epoch: int, batch_size: int, skip: int = 0
    ) -> Iterator[tuple[Array, Array]]:
        """For each global batch after the first `skip`: the local rows in it, and their keys."""
        key = derive_keys(np.zeros(1), _SHUFFLE, seed, epoch)
        stride = batch_size * max(_POSITIONS_AT_ONCE // batch_size, 1)
        for start in range(skip * batch_size, self.rows, stride):
            numbers = permuted(np.arange(start, min(start + stride, self.rows)), self.rows, key)
            buckets = np.searchsorted(self._ends, numbers, side="right")
            mine = np.flatnonzero(self._owned[buckets])
            local = numbers[mine] - self._foreign_before[buckets[mine]]
            keys = derive_keys(numbers[mine], _DROPOUT, seed, epoch)
            cuts = np.searchsorted(mine, np.arange(batch_size, len(numbers), batch_size))
            yield from zip(np.split(local, cuts), np.split(keys, cuts), strict=True)

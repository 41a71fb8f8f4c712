"""Counts of 64-bit keys in bounded memory, which do not depend on the order of the rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from sparknorm.arrays import Array

# A hash has this many bits, so that a float64 buffer holds it exactly.
HASH_BITS = 52
_FEWEST_EMPTY = 8
# For a normal curve, in variances.
_QUARTILES_APART_SQUARED = 1.82


@dataclass(frozen=True, eq=False)
class Tally:
    """The sorted `keys`, with how often each came and the highest value that came with it.

    Keys lose their last `shift` bits: the fewest that leave at most `capacity` different ones.
    That number follows from the set of all keys, so any split of the rows merges to the same
    tally. Keys that are ordered numbers so become a histogram, and hashes become hash buckets.
    """

    keys: Array
    counts: Array
    highest: Array
    capacity: int
    shift: int = 0

    @classmethod
    def of(cls, keys: Array, capacity: int, values: Array | None = None) -> Tally:
        values = np.zeros(len(keys)) if values is None else values
        return _gathered(keys.astype(np.uint64), np.ones(len(keys), np.int64), values, capacity, 0)

    @classmethod
    def of_counts(cls, keys: Array, counts: Array, capacity: int) -> Tally:
        return _gathered(keys.astype(np.uint64), counts, np.zeros(len(keys)), capacity, 0)

    @classmethod
    def of_numbers(cls, values: Array, capacity: int) -> Tally:
        """A histogram of the finite values, in which `highest` stands for each bucket."""
        values = values[np.isfinite(values)] + 0.0  # -0.0 counts as 0.0
        bits = values.view(np.uint64)
        return cls.of(np.where(values < 0, ~bits, bits | np.uint64(1 << 63)), capacity, values)

    def merge(self, other: Tally) -> Tally:
        shift = max(self.shift, other.shift)
        keys = [part.keys >> np.uint64(shift - part.shift) for part in (self, other)]
        counts = np.concatenate([self.counts, other.counts])
        highest = np.concatenate([self.highest, other.highest])
        return _gathered(np.concatenate(keys), counts, highest, self.capacity, shift)

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    @property
    def repeats(self) -> float:
        """For hashes: how many rows share the value of the average row, which is 1 for an id.

        Different values that fall into one bucket add total / buckets, so that is taken off.
        """
        squares = sum(count * count for count in self.counts.tolist())
        return float(squares / max(self.total, 1) - self.total / 2 ** (HASH_BITS - self.shift))

    @property
    def distinct(self) -> int:
        """For hashes: how many different ones there are, which is an estimate if they were cut."""
        buckets = 1 << HASH_BITS - self.shift
        if not self.shift:
            return len(self.keys)
        if buckets - len(self.keys) >= _FEWEST_EMPTY:
            # The fuller the buckets, the more values it takes to reach one that is empty.
            return round(math.fsum(buckets / (buckets - np.arange(len(self.keys)))))
        # The rows of one value come in a lump, and larger lumps make the buckets more uneven.
        low, middle, high = np.sort(self.counts)[np.array([1, 2, 3]) * len(self.counts) // 4]
        return int(self.total / max((high - low) ** 2 / _QUARTILES_APART_SQUARED / middle, 1))

    def pack(self) -> bytes:
        header = np.array([self.capacity, self.shift], "<i8")
        parts = self.keys.astype("<u8"), self.counts.astype("<i8"), self.highest.astype("<f8")
        return b"".join(part.tobytes() for part in (header, *parts))

    @classmethod
    def unpack(cls, packed: bytes) -> Tally:
        words = np.frombuffer(packed, "<i8")
        keys, counts, highest = words[2:].reshape(3, len(words) // 3)
        return cls(keys.view("<u8"), counts, highest.view("<f8"), int(words[0]), int(words[1]))


def _gathered(keys: Array, counts: Array, values: Array, capacity: int, shift: int) -> Tally:
    if not len(keys):
        return Tally(keys, counts, values, capacity, shift)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    # Neighbours stay apart for as long as the shift leaves a bit in which they differ.
    differences, further = keys[1:] ^ keys[:-1], 0
    if len(differences) >= capacity:
        further = int(np.partition(differences, -capacity)[-capacity]).bit_length()
    firsts = np.flatnonzero(np.concatenate([[True], differences >> np.uint64(further) != 0]))
    return Tally(
        keys[firsts] >> np.uint64(further),
        np.add.reduceat(counts[order], firsts),
        np.maximum.reduceat(values[order], firsts),
        capacity,
        shift + further,
    )

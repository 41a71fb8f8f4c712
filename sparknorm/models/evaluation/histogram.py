"""A sparse histogram whose bins widen as it fills, the same for any order of its rows."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparknorm.arrays import Array

# Two keys of so many bits and a sign fit in one integer.
KEY_BITS = 30


@dataclass(frozen=True)
class Histogram:
    """The bins that hold rows, in ascending order, along one or two axes.

    Args:
        limit: The most bins. Their width is the least power of two that keeps to it.
        exponent: That of the width.
        keys: Each bin's place on each axis, in widths.
        lowest: The least value in each bin, on each axis.
        highest: The greatest.
        counts: The rows of each bin, with a column for each kind of row.
    """

    limit: int
    exponent: int
    keys: Array
    lowest: Array
    highest: Array
    counts: Array

    @classmethod
    def of_keys(cls, limit: int, keys: Array, values: Array, counts: Array) -> Histogram:
        """Of rows that the caller has given integer keys, which rise with their values."""
        return cls(limit, 0, keys, values, values, counts.astype(np.int64))._grouped()

    @classmethod
    def of_values(cls, limit: int, values: Array) -> Histogram:
        """With bins of equal width. `values` are finite, with a column for each axis."""
        values = values + 0.0  # Else -0.0 or 0.0 would be kept, whichever came first.
        exponent = math.frexp(np.abs(values).max(initial=math.ulp(0)))[1] - KEY_BITS
        keys = np.floor(np.ldexp(values, -exponent)).astype(np.int64)
        counts = np.ones((len(values), 1), np.int64)
        return cls(limit, exponent, keys, values, values, counts)._grouped()

    @classmethod
    def merged(cls, parts: Sequence[Histogram]) -> Histogram:
        exponent = max(part.exponent for part in parts)
        arrays = zip(*(part._widened(exponent).arrays()[1:] for part in parts), strict=True)
        return cls(parts[0].limit, exponent, *map(np.concatenate, arrays))._grouped()

    @classmethod
    def of_arrays(cls, header: Array, *arrays: Array) -> Histogram:
        return cls(int(header[0]), int(header[1]), *arrays)

    def arrays(self) -> list[Array]:
        header = np.array([self.limit, self.exponent])
        return [header, self.keys, self.lowest, self.highest, self.counts]

    @property
    def middles(self) -> Array:
        return np.asarray(self.lowest / 2 + self.highest / 2)

    def _widened(self, exponent: int) -> Histogram:
        keys = self.keys >> min(exponent - self.exponent, 63)
        return replace(self, exponent=exponent, keys=keys)

    def _flat_keys(self) -> Array:
        if self.keys.shape[1] == 1:
            return self.keys[:, 0]
        return np.asarray((self.keys[:, 0] << 32) + self.keys[:, 1])

    def _fits(self, doublings: int) -> bool:
        keys = np.sort(self._widened(self.exponent + doublings)._flat_keys())
        return bool(np.count_nonzero(keys[1:] != keys[:-1]) < self.limit)

    def _grouped(self) -> Histogram:
        doublings = 0 if self._fits(0) else bisect_left(range(64), True, key=self._fits)
        wide = self._widened(self.exponent + doublings)
        keys = wide._flat_keys()
        order = np.argsort(keys)
        starts = np.unique(keys[order], return_index=True)[1]
        return replace(
            wide,
            keys=wide.keys[order[starts]],
            lowest=np.minimum.reduceat(self.lowest[order], starts),
            highest=np.maximum.reduceat(self.highest[order], starts),
            counts=np.add.reduceat(self.counts[order], starts),
        )

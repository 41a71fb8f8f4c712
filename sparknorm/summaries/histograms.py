"""Histograms whose buckets follow from the values alone, so that they merge in any order.

A value's key is its bits as an integer that sorts as the floats do. A cell cuts the fewest low
bits from its keys that leave it few enough, and counts how often each key then occurs. More data
can only cut more bits, so merging parts gives what one pass over all their values gives. Data with
few distinct values loses no bit, and a narrow band of values, however far from 0, gets all the
buckets.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import FormatError
from sparknorm.summaries import bucket_loops
from sparknorm.summaries.bucket_loops import for_size
from sparknorm.summaries.exact import is_worth_compiling

_FRACTION_BITS = 52
_SIGN = np.int64(-(2**63))
_INFINITY = np.array(np.inf).view(np.int64)[()]


class Resolution(NamedTuple):
    """A cell has at most `buckets`, but a value always keeps `bits` after its leading one."""

    buckets: int
    bits: int


# A value is off by at most 1/2048 of itself, and by at most 1/1024 of the range of its cell.
FINE = Resolution(16_384, 11)
# Enough to tell drift: for a whole table, and for each of perhaps millions of groups.
MEDIUM = Resolution(256, 4)
COARSE = Resolution(32, 2)


def keys_of(values: Array) -> Array:
    bits = values.view(np.int64)
    return np.where(bits < 0, _SIGN - bits, bits)


def values_of(keys: Array) -> Array:
    return np.where(keys < 0, _SIGN - keys, keys).view(np.float64)


@dataclass(frozen=True, eq=False)
class Histograms:
    """Cell c has the buckets from starts[c] to starts[c + 1], each 2 ** cuts[c] keys wide.

    Cells are those of `ExactMoments`. Gaps are left out.
    """

    keys: Array
    counts: Array
    starts: Array
    cuts: Array

    @classmethod
    def of(cls, x: Array, resolution: Resolution, edges: Array | None = None) -> Histograms:
        """Those of each column of x, or of each within each run of rows between `edges`."""
        edges = np.array([0, len(x)]) if edges is None else edges
        values, width = np.empty(x.size), x.shape[1]
        for start, stop in pairwise(edges.tolist()):
            by_column = values[start * width : stop * width].reshape(width, -1)
            # In blocks that fit the cache, the transposition is several times as fast.
            for at in range(start, stop, 1024):
                by_column[:, at - start : at - start + 1024] = x[at : min(at + 1024, stop)].T
            by_column.sort()
        starts = np.concatenate([[0], np.cumsum(np.repeat(np.diff(edges), width))])
        keys, counts = values.view(np.int64), np.empty(x.size, np.int64)
        for_size(bucket_loops.make_keys, x.size)(keys, counts, starts)
        return cls(keys, counts, starts, np.zeros(len(starts) - 1, np.int64))._thinned(resolution)

    @classmethod
    def of_more(cls, x: Array, resolution: Resolution, earlier: Histograms) -> Histograms:
        """Those of each column of x, fit only for merging with `earlier` ones of the same columns.

        The bits that those have lost are lost anyway, so counting can take the place of sorting.
        """
        shape = x.shape[1], 4 * resolution.buckets
        if len(x) < 4 * shape[1] or not is_worth_compiling(x.size):
            return cls.of(x, resolution)
        keys, counts = np.zeros((2, *shape), np.int64)
        bits, cuts = np.ascontiguousarray(x, np.float64).view(np.int64), earlier.cuts.copy()
        if not for_size(bucket_loops.count, x.size)(bits, cuts, keys, counts):
            return cls.of(x, resolution)
        columns, slots = np.nonzero(counts)
        keys, counts = keys[columns, slots] << cuts[columns], counts[columns, slots]
        order, starts = np.lexsort((keys, columns)), np.searchsorted(columns, range(len(cuts) + 1))
        return cls(keys[order], counts[order], starts, cuts)._thinned(resolution)

    def _thinned(self, resolution: Resolution) -> Histograms:
        """It overwrites the arrays."""
        thin, widest = for_size(bucket_loops.thin, len(self.keys)), _FRACTION_BITS - resolution.bits
        thin(self.keys, self.counts, self.starts, self.cuts, resolution.buckets, widest)
        keys, counts = (array[: self.starts[-1]].copy() for array in (self.keys, self.counts))
        return Histograms(keys, counts, self.starts, self.cuts)

    def __len__(self) -> int:
        return len(self.cuts)

    @classmethod
    def joined(cls, parts: Sequence[Histograms]) -> Histograms:
        """The cells of all parts, one after the other."""
        return cls(
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.counts for part in parts]),
            np.cumsum(np.concatenate([[0], *(np.diff(part.starts) for part in parts)])),
            np.concatenate([part.cuts for part in parts]),
        )

    def merge_runs(self, edges: Array, width: int, resolution: Resolution) -> Histograms:
        """Take the cells as samples of `width` columns, and merge each run between `edges`."""
        merged, lengths = self, np.diff(edges)
        while lengths.max() > 1:  # Each round merges neighbours in pairs.
            ends = np.cumsum(lengths)
            place = np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)
            left = np.flatnonzero(place % 2 == 0)
            has_right = np.repeat(left + 1 < np.repeat(ends, lengths)[left], width)
            cells = (left[:, None] * width + np.arange(width)).reshape(-1)
            merged = merged._paired(cells, cells + width * has_right)._thinned(resolution)
            lengths = (lengths + 1) // 2
        return merged

    def _paired(self, left: Array, right: Array) -> Histograms:
        """The buckets of each two cells together, or those of one where both are the same."""
        one, other = (np.column_stack([self.starts[c], self.starts[c + 1]]) for c in (left, right))
        other[left == right] = 0
        keys, counts = np.empty_like(self.keys), np.empty_like(self.counts)
        interleave = for_size(bucket_loops.interleave, len(keys))
        interleave(self.keys, self.counts, one, other, keys, counts)
        starts = np.concatenate([[0], np.cumsum(np.diff(one + other))])
        return Histograms(keys, counts, starts, np.maximum(self.cuts[left], self.cuts[right]))

    # Reading. Results have a row for each cell, which means nothing if that has no values.

    @cached_property
    def _before(self) -> Array:
        """How many values lie in all earlier buckets of all cells."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    @property
    def totals(self) -> Array:
        return np.diff(self._before[self.starts])

    def keys_at(self, ranks: Array) -> Array:
        """The keys of the values that have so many before them in their cell."""
        places = np.searchsorted(
            self._before, self._before[self.starts[:-1], None] + ranks, "right"
        )
        return np.asarray(np.append(self.keys, 0)[np.minimum(places - 1, len(self.keys))])

    def quantiles(self, shares: Sequence[float]) -> Array:
        """What `numpy.quantile` gives for the values, each lowered to the start of its bucket."""
        ranks = np.maximum(self.totals[:, None] - 1, 0) * np.array(shares)
        low, high = (
            values_of(np.maximum(self.keys_at(rounded(ranks).astype(np.int64)), 1 - _INFINITY))
            for rounded in (np.floor, np.ceil)
        )
        weight = ranks % 1
        return np.where(low == high, low, low * (1 - weight) + high * weight)

    def count_below(self, limits: Array) -> Array:
        """How many values lie in buckets whose keys are below each of a cell's `limits`."""
        first = self.starts[:-1, None]
        low, high, _ = np.broadcast_arrays(first, self.starts[1:, None], limits)
        while (is_open := low < high).any():
            middle = (low + high) // 2
            is_below = is_open & (self.keys.take(middle, mode="clip") < limits)
            low, high = np.where(is_below, middle + 1, low), np.where(is_below, high, middle)
        return np.asarray(self._before[low] - self._before[first])

    # Bytes, for a Spark row or a file.

    def packed_rows(self, width: int) -> list[bytes]:
        """Bytes for every `width` cells, which follow from the values alone."""
        out, ends = np.empty(20 * (len(self.keys) + len(self)), np.uint8), np.empty_like(self.cuts)
        encode = for_size(bucket_loops.encode, len(self.keys))
        encode(self.keys, self.counts, self.starts, self.cuts, out, ends)
        return [out[a:b].tobytes() for a, b in pairwise([0, *ends[width - 1 :: width].tolist()])]

    @classmethod
    def unpack(cls, rows: Sequence[bytes], width: int) -> Histograms:
        data, cells = np.frombuffer(b"".join(rows), np.uint8), len(rows) * width
        keys, counts = (np.empty(len(data) // 2, np.int64) for _ in range(2))
        starts, cuts = np.zeros(cells + 1, np.int64), np.zeros(cells, np.int64)
        if not for_size(bucket_loops.decode, len(keys))(data, keys, counts, starts, cuts):
            raise FormatError("the stored histograms are damaged")
        return cls(keys[: starts[-1]], counts[: starts[-1]], starts, cuts)

"""Totals by key, which merge exactly and in bounded memory, and are quick to look up."""

from functools import cached_property

import numpy as np

from sparknorm.arrays import Array
from sparknorm.nn.tables.tally import HASH_BITS

# Above every key.
NO_KEY = 1 << HASH_BITS


def merged(left: Array, right: Array, width: int, capacity: int) -> Array:
    """Add up two flat tables of integers, whose rows are a key and then its totals.

    A table with more keys than `capacity` becomes one row of -1 and stays so, in whatever order
    its parts come.
    """
    overflowed = np.full(width, -1, np.int64)
    if (left[:1] < 0).any() or (right[:1] < 0).any():
        return overflowed
    rows = np.concatenate([left, right]).reshape(-1, width)
    rows = rows.take(np.argsort(rows[:, 0]), axis=0)
    firsts = np.flatnonzero(np.diff(rows[:, 0], prepend=-1))
    if len(firsts) > capacity:
        return overflowed
    table = np.add.reduceat(rows, firsts)
    table[:, 0] = rows[firsts, 0]
    return np.asarray(table.reshape(-1))


class Groups:
    """Sorted `keys`, each with a row of `totals`. The last is `NO_KEY`, with zeros."""

    def __init__(self, keys: Array, totals: Array) -> None:
        self.keys, self.totals = keys, totals

    @cached_property
    def index(self) -> tuple[Array, Array, int]:
        """The keys as integers, and where those begin that have each value of their first bits."""
        keys = self.keys.astype(np.int64)
        shift = HASH_BITS - 2 - len(keys).bit_length()
        sizes = np.bincount(keys[:-1] >> shift, minlength=1)
        return keys, np.append(0, np.cumsum(sizes)).astype(np.int32), shift

    def totals_of(self, wanted: Array) -> Array:
        """Zeros for a key that is absent. Hashes are spread evenly, so this takes few probes."""
        keys, starts, shift = self.index
        flat = wanted.reshape(-1)
        places = starts.take(flat >> shift, mode="clip")
        early = np.flatnonzero(keys.take(places) < flat)
        while len(early):
            places[early] += 1
            early = early[keys.take(places[early]) < flat[early]]
        places[keys.take(places) != flat] = len(keys) - 1
        return self.totals.take(places, axis=0).reshape(*wanted.shape, self.totals.shape[1])

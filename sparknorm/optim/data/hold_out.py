"""Choosing validation rows by the hash of their content."""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.hashing import derive_keys

_LABEL = 2  # Those of the shuffle and of dropout are 0 and 1.


class HoldOut:
    """Marks a `fraction` of a worker's rows, which must come in the order of their hashes.

    Equal rows have one hash, and a table of a few categories consists of little else. Holding out
    all of them or none would hide whole categories from the fit. So each further copy moves its
    key on by the fraction, which marks that share of the copies.
    """

    def __init__(self, fraction: float | None, seed: int) -> None:
        self._step = np.uint64(int((fraction or 0) * 2**64))
        self._seed = seed
        self._last_hash, self._copies = 0, 0

    def __call__(self, hashes: Array, marked: Array) -> Array:
        """The mask of validation rows: those that the user `marked`, and a fraction of the rest.

        Marked copies of a row are not counted, as they may lie anywhere among the others.
        """
        held_out = marked.copy()
        held_out[~marked] = self._drawn(hashes[~marked])
        return held_out

    def _drawn(self, hashes: Array) -> Array:
        if not self._step or not len(hashes):
            return np.zeros(len(hashes), bool)
        copies = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
        copies[hashes == self._last_hash] += self._copies
        self._last_hash, self._copies = int(hashes[-1]), int(copies[-1]) + 1
        keys = derive_keys(hashes, _LABEL, self._seed) + copies.astype(np.uint64) * self._step
        return np.asarray(keys < self._step)

"""Choosing validation rows by the hash of their content."""

import math
from collections.abc import Iterable

import numpy as np

from sparknorm.arrays import Array
from sparknorm.hashing import derive_keys

_LABEL = 2  # Those of the shuffle and of dropout are 0 and 1.
# For a net that reads no table, whose rows tell nothing of their variety.
USUAL_COPIES = 16
# A row that makes up more of a table than this is a pattern.
_PATTERN_SHARE = 1 / 50
_LEAST_CHANCE_COPIES = 0.1


def copies_together(rows: int, agreements: Iterable[float]) -> int:
    """How many equal rows of a table count as duplicates.

    `agreements` has, for each column, the chance that two rows agree in it. Where whole rows often
    agree by chance, as in a table of a few categories, equal rows are different cases.
    """
    by_chance = rows * math.prod(agreements)
    return 1 if by_chance >= _LEAST_CHANCE_COPIES else max(int(rows * _PATTERN_SHARE), 1)


class HoldOut:
    """Marks a `fraction` of a worker's rows, which must come in the order of their hashes.

    Equal rows have one hash. Up to `together` copies of a row fall on one side, or the validation
    would score rows that were trained on. A row that is more frequent is a pattern of the table and
    no duplicate, and the fit must not miss it. So each further copy moves its key on by the
    fraction, which marks that share of those copies.
    """

    def __init__(self, fraction: float | None, seed: int, together: int) -> None:
        self._step = np.uint64(int((fraction or 0) * 2**64))
        self._seed, self._together = seed, together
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
        moves = np.maximum(copies + 1 - self._together, 0)
        keys = derive_keys(hashes, _LABEL, self._seed) + moves.astype(np.uint64) * self._step
        return np.asarray(keys < self._step)

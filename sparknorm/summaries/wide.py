"""Fixed-point numbers with as many digits as their terms need, so that no addition rounds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparknorm.arrays import Array

DIGIT_BITS = 32
_MASK, _HALF = 2**DIGIT_BITS - 1, 2 ** (DIGIT_BITS - 1)


@dataclass(frozen=True, eq=False)
class WideNumbers:
    """Number c is the sum over k of digits[k, c] * 2 ** (32 * (first + k)).

    A digit is an int64, so it takes 2 ** 30 terms before it has to be `carried`. Only the places
    that the data reach are kept: about 3 for a sum of measurements, and 6 for their squares.
    """

    first: int
    digits: Array

    @classmethod
    def zeros(cls, count: int) -> WideNumbers:
        return cls(0, np.zeros((0, count), np.int64))

    @property
    def places(self) -> range:
        return range(self.first, self.first + len(self.digits))

    def reaching(self, places: range) -> WideNumbers:
        """The same numbers with digits in these places too. It copies only if it must."""
        wanted = _spanning([self.places, places])
        if wanted == self.places:
            return self
        digits = np.zeros((len(wanted), self.digits.shape[1]), np.int64)
        digits[self.first - wanted.start :][: len(self.digits)] = self.digits
        return WideNumbers(wanted.start, digits)

    def deposit(self, which: Array, terms: Array, exponents: Array) -> None:
        """Add the int64 terms * 2 ** exponents to the numbers `which`, in three places each."""
        place, shift = np.divmod(exponents, DIGIT_BITS)
        low, high = (terms & _MASK) << shift, (terms >> DIGIT_BITS) << shift
        pieces = low & _MASK, (low >> DIGIT_BITS) + (high & _MASK), high >> DIGIT_BITS
        for above, piece in enumerate(pieces):
            at = (place + (above - self.first)) * self.digits.shape[1] + which
            np.add.at(self.digits.reshape(-1), at, piece)

    def carried(self) -> WideNumbers:
        """The one form of these numbers in which digits fit an int32 and no place is spare."""
        digits = np.zeros((len(self.digits) + 2, self.digits.shape[1]), np.int64)
        digits[:-2] = self.digits
        for place in range(len(digits) - 1):
            carry = (digits[place] + _HALF) >> DIGIT_BITS
            digits[place] -= carry << DIGIT_BITS
            digits[place + 1] += carry
        if not len(used := np.flatnonzero(digits.any(axis=1))):
            return WideNumbers.zeros(digits.shape[1])
        return WideNumbers(self.first + int(used[0]), digits[used[0] : used[-1] + 1])

    def take(self, which: Array | slice) -> WideNumbers:
        return WideNumbers(self.first, np.ascontiguousarray(self.digits[:, which]))

    @classmethod
    def joined(cls, parts: Sequence[WideNumbers]) -> WideNumbers:
        places = _spanning([part.places for part in parts])
        return cls(places.start, np.hstack([part.reaching(places).digits for part in parts]))

    def integers(self, first: int) -> list[int]:
        """The numbers as multiples of 2 ** (32 * first). No digit may lie below that place."""
        digits = self.carried().reaching(range(first, first + 1)).digits
        # With half the base added to each, the digits are those of an unsigned integer.
        unsigned = np.ascontiguousarray((digits + _HALF).T, "<u4")
        added = int.from_bytes(np.full(len(digits), _HALF, "<u4").tobytes(), "little")
        rows, read = unsigned.view(f"V{4 * len(digits)}")[:, 0].tolist(), int.from_bytes
        return [read(row, "little") - added for row in rows]


def _spanning(runs: Sequence[range]) -> range:
    runs = [run for run in runs if run] or [range(0)]
    return range(min(run.start for run in runs), max(run.stop for run in runs))

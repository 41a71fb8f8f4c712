"""Counts, extremes and exact sums of x and x², from which a mean or variance is rounded once."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from operator import truediv

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.summaries.wide import DIGIT_BITS, WideNumbers

# Up to so many values, NumPy is done before Numba is imported. Exact sums leave no trace of which.
FEW_VALUES = 1 << 15
# A value adds at most 2 ** 35 to a digit.
_ROWS_BETWEEN_CARRIES = 1 << 26
# The kernel reads this many bits below a cell's largest value, and takes that to be at least
# 2 ** _LEAST_EXPONENT.
_BITS_READ, _LEAST_EXPONENT = 69, -1000
_HEADER_WORDS = 5


def is_worth_compiling(values: int) -> bool:
    return values > FEW_VALUES and kernels.active().name == "numba"


@dataclass(frozen=True, eq=False)
class ExactMoments:
    """The moments of some cells. A cell is a column, or with groups a column within a group.

    NaN is a gap: it counts in `gaps` and nowhere else. Infinity shows in `lowest` or `highest`,
    and makes the sums meaningless.
    """

    count: Array
    gaps: Array
    lowest: Array
    highest: Array
    sums: WideNumbers
    squares: WideNumbers

    @classmethod
    def empty(cls, cells: int) -> ExactMoments:
        count, gaps = np.zeros((2, cells), np.int64)
        extremes = np.full(cells, np.inf), np.full(cells, -np.inf)
        return cls(count, gaps, *extremes, WideNumbers.zeros(cells), WideNumbers.zeros(cells))

    @classmethod
    def of(cls, x: Array, edges: Array | None = None) -> ExactMoments:
        """The moments of each column of x, or of each within each run of rows between `edges`."""
        return cls.empty(x.shape[1] * (1 if edges is None else len(edges) - 1)).absorb(x, edges)

    def absorb(self, x: Array, edges: Array | None = None) -> ExactMoments:
        """These moments with more rows. It reuses their memory, so use only the result."""
        if not x.size:
            return self
        x = np.ascontiguousarray(x)
        edges = np.array([0, len(x)] if edges is None else edges, np.int64)
        if is_worth_compiling(x.size):
            from sparknorm.kernels.jit.exact_sums import add_exactly, survey
        else:
            add_exactly, survey = _add_exactly, _survey
        count, lowest, highest, least = survey(x, edges)
        gaps, largest = np.repeat(np.diff(edges), x.shape[1]) - count, np.maximum(-lowest, highest)
        sums, squares = self.sums, self.squares
        if 0 < (most := largest.max()) < np.inf:
            low = math.frexp(least.min())[1] - _BITS_READ
            high = max(math.frexp(most)[1], _LEAST_EXPONENT)
            sums, squares = (
                sums.reaching(_places(low, high)),
                squares.reaching(_places(low, high, 2)),
            )
            least = np.where(gaps, 0, np.tile(least, len(edges) - 1))
            add_exactly(
                x, edges, largest, least, sums.first, sums.digits, squares.first, squares.digits
            )
        before = int(self.count.max())
        if (before + len(x)) // _ROWS_BETWEEN_CARRIES > before // _ROWS_BETWEEN_CARRIES:
            sums, squares = sums.carried(), squares.carried()
        # Adding 0 turns -0.0 into 0.0, either of which might have come first.
        extremes = np.minimum(self.lowest, lowest) + 0.0, np.maximum(self.highest, highest) + 0.0
        return ExactMoments(self.count + count, self.gaps + gaps, *extremes, sums, squares)

    def __len__(self) -> int:
        return len(self.count)

    def take(self, cells: Array | slice) -> ExactMoments:
        plain = (array[cells] for array in (self.count, self.gaps, self.lowest, self.highest))
        count, gaps, lowest, highest = plain
        return ExactMoments(
            count, gaps, lowest, highest, self.sums.take(cells), self.squares.take(cells)
        )

    @classmethod
    def joined(cls, parts: Sequence[ExactMoments]) -> ExactMoments:
        """The cells of all parts, one after the other."""
        return cls(
            np.concatenate([part.count for part in parts]),
            np.concatenate([part.gaps for part in parts]),
            np.concatenate([part.lowest for part in parts]),
            np.concatenate([part.highest for part in parts]),
            WideNumbers.joined([part.sums for part in parts]),
            WideNumbers.joined([part.squares for part in parts]),
        )

    def merge(self, other: ExactMoments) -> ExactMoments:
        """The moments of both samples together."""
        return ExactMoments.joined([self, other]).merge_runs(np.array([0, 2]), len(self))

    def merge_runs(self, edges: Array, width: int) -> ExactMoments:
        """Take the cells as samples of `width` columns, and merge each run between `edges`."""

        def reduced(operation: np.ufunc, array: Array) -> Array:
            samples = array.reshape(*array.shape[:-1], len(self) // width, width)
            merged = operation.reduceat(samples, edges[:-1], axis=-2)
            return merged.reshape(*array.shape[:-1], (len(edges) - 1) * width)

        def added(numbers: WideNumbers) -> WideNumbers:
            numbers = numbers.carried()
            return WideNumbers(numbers.first, reduced(np.add, numbers.digits))

        return ExactMoments(
            reduced(np.add, self.count),
            reduced(np.add, self.gaps),
            reduced(np.minimum, self.lowest),
            reduced(np.maximum, self.highest),
            added(self.sums),
            added(self.squares),
        )

    def digest_since(self, earlier: ExactMoments) -> str:
        """A hash of the counts and sums of the values that these moments have beyond `earlier`."""

        def added(now: WideNumbers, before: WideNumbers) -> WideNumbers:
            both = WideNumbers.joined([now, before])
            return WideNumbers(both.first, np.subtract(*np.hsplit(both.digits, 2)))

        difference = replace(
            ExactMoments.empty(len(self)),
            count=self.count - earlier.count,
            gaps=self.gaps - earlier.gaps,
            sums=added(self.sums, earlier.sums),
            squares=added(self.squares, earlier.squares),
        )
        return hashlib.sha256(difference.pack()).hexdigest()

    # What is rounded. A cell without values gives NaN.

    @property
    def is_finite(self) -> Array:
        """Whether each cell is free of infinity."""
        return np.asarray((self.lowest > -np.inf) & (self.highest < np.inf))

    @cached_property
    def mean(self) -> Array:
        """The float64 nearest to the exact mean."""
        varying, unit, sums = self._varying_sums
        mean = np.where(self.count > 0, self.lowest, np.nan)
        mean[varying] = _quotients(sums, self.count[varying].tolist(), unit * DIGIT_BITS)
        return mean

    def variance(self, ddof: int = 0) -> Array:
        """The float64 nearest to the exact variance, or to the biased one up to `ddof` values."""
        return self._scaled_variance(ddof, 0)

    def deviation(self, ddof: int = 0) -> Array:
        """The root of the variance, also where that itself is too large or small for a float64."""
        variance = self.variance(ddof)
        deviation: Array = np.sqrt(variance)
        too_small = (variance < np.finfo(np.float64).tiny) & (self.lowest < self.highest)
        for cells, shift in (too_small, 600), (variance == np.inf, -600):
            if cells.any():
                scaled = self.take(cells)._scaled_variance(ddof, 2 * shift)
                with np.errstate(over="ignore"):
                    deviation[cells] = np.ldexp(np.sqrt(scaled), -shift)
        return deviation

    @cached_property
    def _varying_sums(self) -> tuple[Array, int, list[int]]:
        """The cells that are not constant, a place, and their sums as multiples of its unit."""
        varying = np.flatnonzero(self.lowest < self.highest)
        unit = min(self.sums.first, self.squares.first // 2)
        return varying, unit, self.sums.take(varying).integers(unit)

    def _scaled_variance(self, ddof: int, exponent: int) -> Array:
        varying, unit, sums = self._varying_sums
        counts, squares = (
            self.count[varying].tolist(),
            self.squares.take(varying).integers(2 * unit),
        )
        spreads = [n * q - s * s for n, s, q in zip(counts, sums, squares, strict=True)]
        divisors = [n * (n - ddof if n > ddof else n) for n in counts]
        variance = np.where(self.count > 0, 0.0, np.nan)
        variance[varying] = _quotients(spreads, divisors, 2 * unit * DIGIT_BITS + exponent)
        return variance

    # Bytes, for a socket, a Spark row or a file.

    def pack(self) -> bytes:
        """Bytes that follow from the values alone."""
        return self.packed_rows(len(self)).tobytes()

    def packed_rows(self, width: int) -> Array:
        """A row of bytes for every `width` cells, which `unpack` can read by itself."""
        sums, squares = self.sums.carried(), self.squares.carried()
        header = [width, sums.first, len(sums.digits), squares.first, len(squares.digits)]
        rows = len(self) // width
        parts = [
            np.tile(np.array(header, "<i4"), rows),
            *(array.astype("<i8") for array in (self.count, self.gaps)),
            *(array.astype("<f8") for array in (self.lowest, self.highest)),
            np.ascontiguousarray(np.vstack([sums.digits, squares.digits]).T, "<i4"),
        ]
        return np.hstack([part.reshape(rows, part.size // rows).view(np.uint8) for part in parts])

    @classmethod
    def unpack(cls, *packed: bytes) -> ExactMoments:
        """The cells of all these rows, one after the other."""
        by_header: dict[bytes, list[int]] = {}
        for index, row in enumerate(packed):
            by_header.setdefault(row[: 4 * _HEADER_WORDS], []).append(index)
        alike = list(by_header.values())
        parts = [cls._unpack_alike([packed[index] for index in indexes]) for indexes in alike]
        if len(parts) == 1:
            return parts[0]
        joined = cls.joined(parts)
        rows = [np.repeat(at, len(part) // len(at)) for at, part in zip(alike, parts, strict=True)]
        return joined.take(np.argsort(np.concatenate(rows), kind="stable"))

    @classmethod
    def _unpack_alike(cls, packed: Sequence[bytes]) -> ExactMoments:
        header = np.frombuffer(packed[0], "<i4", _HEADER_WORDS).tolist()
        width, sums_first, sums_places, squares_first, squares_places = header
        rows = np.frombuffer(b"".join(packed), np.uint8).reshape(len(packed), -1)
        parts = np.split(rows[:, 4 * _HEADER_WORDS :], 8 * width * np.arange(1, 5), axis=1)
        count, gaps, lowest, highest, digits = (
            part.flatten().view(kind)
            for part, kind in zip(parts, ("<i8", "<i8", "<f8", "<f8", "<i4"), strict=True)
        )
        by_place = digits.reshape(len(count), sums_places + squares_places).T.astype(np.int64, "C")
        sums = WideNumbers(sums_first, by_place[:sums_places])
        squares = WideNumbers(squares_first, by_place[sums_places:])
        return cls(count, gaps, lowest, highest, sums, squares)


def _places(low: int, high: int, power: int = 1) -> range:
    """The places that `deposit` touches, for this power of values with bits between these."""
    return range(power * low // DIGIT_BITS, power * high // DIGIT_BITS + 3)


def _quotients(numerators: list[int], divisors: list[int], exponent: int) -> Array:
    """numerator / divisor * 2 ** exponent. Python rounds a quotient of integers correctly."""
    found = np.zeros(len(numerators))
    with suppress(OverflowError), np.errstate(over="ignore"):
        found = np.ldexp(np.fromiter(map(truediv, numerators, divisors), float), exponent)
    # That is quick, but it may overflow too soon, and it rounds a subnormal number twice.
    up, down = max(exponent, 0), max(-exponent, 0)
    for i in np.flatnonzero(np.abs(found) <= np.finfo(np.float64).tiny).tolist():
        try:
            found[i] = (numerators[i] << up) / (divisors[i] << down)
        except OverflowError:
            found[i] = math.inf
    return found


# The NumPy forms of the kernels in `kernels.jit.exact_sums`. No run of rows is empty.


def _survey(x: Array, edges: Array) -> tuple[Array, Array, Array, Array]:
    """Each cell's count, lowest and highest value, and each column's least magnitude above 0."""
    present = ~np.isnan(x)
    count = np.add.reduceat(present, edges[:-1], dtype=np.int64)
    lowest = np.minimum.reduceat(np.where(present, x, np.inf), edges[:-1], dtype=np.float64)
    highest = np.maximum.reduceat(np.where(present, x, -np.inf), edges[:-1], dtype=np.float64)
    least = np.abs(x).min(axis=0, where=present & (x != 0), initial=np.inf)
    return count.reshape(-1), lowest.reshape(-1), highest.reshape(-1), least


def _add_exactly(
    x: Array,
    edges: Array,
    largest: Array,
    least: Array,
    sums_first: int,
    sums: Array,
    squares_first: int,
    squares: Array,
) -> None:
    """Add each value and its square to the digits of its cell.

    Only the kernel needs each cell's `largest` and `least` magnitude, of which a gap makes 0.
    """
    rows, columns = np.nonzero(np.abs(x) > 0)
    cells = (np.searchsorted(edges, rows, side="right") - 1) * x.shape[1] + columns
    fractions, exponents = np.frexp(x[rows, columns].astype(np.float64))
    whole, exponents = np.ldexp(fractions, 53).astype(np.int64), exponents.astype(np.int64) - 53
    WideNumbers(sums_first, sums).deposit(cells, whole, exponents)
    high, low = np.divmod(np.abs(whole), 2**26)
    for term, above in (high * high, 52), (high * low, 27), (low * low, 0):
        WideNumbers(squares_first, squares).deposit(cells, term, 2 * exponents + above)

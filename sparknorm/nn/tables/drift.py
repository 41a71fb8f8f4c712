"""What an encoder's codings remember of their columns, as samples to compare new rows with."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError
from sparknorm.nn.tables.codings import Bag, Binned, Categories, Scaled
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.nn.tables.raw import RawColumn
from sparknorm.summaries.drift import (
    BINS,
    Drift,
    Sample,
    compare,
    decile_bins,
    normal_below,
    shift_p_value,
)
from sparknorm.summaries.exact import ExactMoments
from sparknorm.summaries.histograms import Histograms, keys_of, values_of

# The fit counts so many different numbers exactly.
_EXACT_NUMBERS = 4096
_NORMAL_DECILES = np.array([-1.2816, -0.8416, -0.5244, -0.2533, 0, 0.2533, 0.5244, 0.8416, 1.2816])
_MOST_DEVIATIONS = 8
# A category that was fitted less often may be among the commonest by chance.
_FEWEST_FOR_A_BIN = 10
_LARGEST_DEFAULT_MIN_COUNT = 5


class Observed(NamedTuple):
    """The moments and the bins of some new rows of one column."""

    moments: ExactMoments
    counts: Array

    def merge(self, other: Observed) -> Observed:
        return Observed(self.moments.merge(other.moments), self.counts + other.counts)

    def pack(self) -> bytes:
        return (
            np.append(self.counts.size, self.counts).astype("<i8").tobytes() + self.moments.pack()
        )

    @classmethod
    def unpack(cls, packed: bytes) -> Observed:
        size = int.from_bytes(packed[:8], "little")
        counts = np.frombuffer(packed, "<i8", size, offset=8)
        return cls(ExactMoments.unpack(packed[8 + 8 * size :]), counts)

    def sample(self, cells: int) -> Sample:
        moments = self.moments.take(slice(cells))
        bins = self.counts.reshape(cells, self.counts.size // cells)
        return Sample(moments.count, moments.gaps, moments.mean, moments.deviation(), bins)


class _BinnedBaseline:
    """Numbers, the elements of arrays, or the instants of times."""

    def __init__(self, coding: Binned) -> None:
        self._coding = coding
        parts = len(coding.edge_counts) if coding.reading == "array" else 1
        self.names = _names(coding.column, parts, is_array=coding.reading == "array")
        ends = np.cumsum(coding.edge_counts[:parts])
        by_part = (np.split(array, ends)[:parts] for array in (coding.edges, coding.counts))
        found = map(self._part, *by_part)
        self._limits, self._bins, self._moments = map(np.array, zip(*found, strict=True))

    def _part(self, edges: Array, counts: Array) -> tuple[Array, Array, list[Array | float]]:
        """Where the bins begin, their counts, the least and the most mean, and the deviation."""
        coding, total = self._coding, counts.sum()
        if not total:
            edges, counts = np.zeros(1), np.zeros(1, np.int64)
        shares, starts = counts / max(total, 1), np.append(edges[0], edges[:-1])
        least, most = shares @ starts, shares @ edges
        moments: list[Array | float]
        if coding.mean is None or coding.variance is None:
            middles = (starts + edges - least - most) / 2
            moments = [least, most, np.sqrt(shares @ (middles**2 + (edges - starts) ** 2 / 12))]
        else:
            moments = [coding.mean, coding.mean, np.sqrt(coding.variance)]
        # An edge is the highest value of its bin, so the means agree only if it is the only one.
        is_exact = np.isclose(most, moments[0], rtol=0, atol=1e-9 * np.ptp(edges))
        lowest = edges[0]
        if total > _EXACT_NUMBERS and not is_exact:  # Those just below were counted with it.
            lowest -= min(abs(lowest), np.ptp(edges)) / 32
        # Negated, the bins begin at their edges, as a histogram's buckets do.
        keys, cuts = -keys_of(edges)[::-1], np.zeros(1, np.int64)
        negated = Histograms(keys, counts[::-1].astype(np.int64), np.array([0, len(keys)]), cuts)
        stop = 1 - keys_of(np.array([lowest]))
        limits, bins = decile_bins(negated, keys[:1], stop, cuts if is_exact else None)
        return values_of(1 - limits[0, ::-1]), bins[0, ::-1], moments

    def observe(self, column: RawColumn) -> Observed:
        values = _finite(self._coding.values(column)[:, : len(self.names)])
        counts = [
            np.bincount(limits.searchsorted(x[~np.isnan(x)], "right"), minlength=len(limits) + 1)
            for limits, x in zip(self._limits, values.T, strict=True)
        ]
        return Observed(ExactMoments.of(values), np.concatenate(counts))

    def drift(self, observed: Observed) -> Drift:
        new, values = observed.sample(len(self.names)), self._bins.sum(axis=1)
        least, most, deviation = self._moments.T
        # Of an array only the bins are kept, so its shift is the least that they allow.
        mean = np.where(values > 0, np.clip(new.mean, least, most), np.nan)
        drift = compare(
            Sample(values, self._coding.rows - values, mean, deviation, self._bins), new
        )
        if self._coding.reading != "time":
            return drift._replace(bin_edges=self._limits)
        times = [str(np.datetime64(int(limit), "s")) for limit in self._limits[0]]
        names = [f"before {times[0]}", *(f"from {time}" for time in times)]
        return drift._replace(bin_edges=self._limits, bin_names=[names])


class _ScaledBaseline:
    """Z-scored numbers. Only their moments are kept, so normal curves stand in for the bins."""

    def __init__(self, coding: Scaled) -> None:
        self._coding = coding
        self.names = _names(coding.column, len(coding.mean), is_array=coding.is_array)

    def observe(self, column: RawColumn) -> Observed:
        coding = self._coding
        values = _finite(coding.values(column))
        with np.errstate(all="ignore"):
            scores = np.where(values == coding.mean, 0, (values - coding.mean) / coding.deviation)
        # Cut off as for the net, so that a few outliers do not pass for a change of the whole.
        scores = np.clip(scores, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        moments = ExactMoments.of(np.hstack([values, scores, scores**2]))
        return Observed(moments, np.zeros(0, np.int64))

    def drift(self, observed: Observed) -> Drift:
        coding, new = self._coding, observed.sample(len(self.names))
        values = np.full(len(self.names), coding.rows - coding.nulls)
        fitted = Sample(values, coding.rows - values, coding.mean, coding.deviation, new.bins)
        _, shift, square = np.split(observed.moments.mean, 3)
        _, spread, square_spread = np.split(observed.moments.variance(), 3)
        with np.errstate(all="ignore"):
            ratio = self._ratio_beyond_chance(new, shift, spread, square_spread / square**2)
            # The curves know nothing of skew, so a shift counts only where its own test agrees.
            shift = np.where(shift_p_value(fitted, new) < 0.01, shift, 0)
            limits = (_NORMAL_DECILES - shift[:, None]) / np.maximum(ratio, 1e-9)[:, None]
        fitted_bins, bins = (
            np.diff(normal_below(np.nan_to_num(z)), prepend=0, append=1) * count[:, None]
            for z, count in ((_NORMAL_DECILES, values), (limits, new.values))
        )
        # What was constant has two bins. The score of any other value is the highest.
        is_constant = coding.deviation == 0
        moved = np.nan_to_num(square) / _MOST_DEVIATIONS**2 * new.values
        fitted_bins[is_constant], bins[is_constant] = 0, 0
        fitted_bins[is_constant, 0] = values[is_constant]
        bins[is_constant, :2] = np.column_stack([new.values - moved, moved])[is_constant].round()
        drift = compare(fitted._replace(bins=fitted_bins), new._replace(bins=bins))
        return drift._replace(fitted_bins=None, new_bins=None)

    def _ratio_beyond_chance(self, new: Sample, shift: Array, spread: Array, tails: Array) -> Array:
        """The ratio of the deviations, or 1 where chance may explain it.

        `tails` is the kurtosis less 1, which is 2 for a normal curve. It says how much a variance
        varies. New rows may miss the rare large values of a heavy tail, so a fall needs more.
        """
        coding = self._coding
        rows = coding.rows - coding.nulls
        ratio = np.where(spread > 1, spread, np.minimum(new.deviation / coding.deviation, 1) ** 2)
        # What is now constant may differ only in rare rows, of which the shift gives the share.
        may_be_rare = (new.deviation == 0) & (coding.is_array | (shift**2 * rows > 4))
        tails = np.fmax(np.where(may_be_rare, shift**-2.0, tails), 2)
        tails = np.where(ratio < 1, tails**2 / 2, tails)
        change = 1 - np.minimum(ratio, 1 / ratio)
        return np.where(change**2 > 16 * tails * (1 / rows + 1 / new.values), np.sqrt(ratio), 1)


class _KeyBaseline:
    """Categories, words or items. The commonest have a bin each, then come others, then unseen."""

    def __init__(self, coding: Categories | Bag, min_count: int) -> None:
        self._coding, self.names = coding, [coding.column]
        rare, counts = coding.counts[0], coding.counts[1:]
        commonest = np.argsort(-counts, kind="stable")[: 2 * BINS]
        if rare:
            commonest = commonest[counts[commonest] >= max(_FEWEST_FOR_A_BIN, min_count + 1)]
        self._commonest, others = commonest, len(commonest)
        self._bin_of_slot = np.full(len(coding.counts), others)
        self._bin_of_slot[0], self._bin_of_slot[1 + commonest] = others + 1, range(others)
        # The keys that only just got a slot tell how many more new values will have none, by
        # Good and Turing's estimate.
        self._marginal = counts[counts == counts.min(initial=min_count)].sum() if rare else 0

    def observe(self, column: RawColumn) -> Observed:
        coding = self._coding
        bins = self._bin_of_slot[coding.slots(coding.keys_in(column).hashes)]
        presence = ExactMoments.of(np.where(coding.is_null(column), np.nan, 0)[:, None])
        return Observed(presence, np.bincount(bins, minlength=len(self._commonest) + 2))

    def drift(self, observed: Observed) -> Drift:
        coding, counts = self._coding, observed.counts
        bins = np.bincount(self._bin_of_slot, coding.counts, len(counts)).astype(np.int64)
        unseen_share = counts[-1] / max(counts.sum(), 1)
        expected = int(np.clip(round(unseen_share * bins.sum()) - bins[-1], 0, self._marginal))
        bins[-2:] += -expected, expected
        nulls, undefined = np.array([coding.nulls]), np.array([np.nan])
        fitted = Sample(coding.rows - nulls, nulls, undefined, undefined, bins[None])
        known = coding.category_names if isinstance(coding, Categories) else ()
        names = [known[key] if known else f"#{at + 1}" for at, key in enumerate(self._commonest)]
        return compare(fitted, observed.sample(1))._replace(
            unseen_share=np.array([unseen_share]), bin_names=[[*names, "others", "unseen or rare"]]
        )


# Each has the `names` of its rows in a report, can `observe` new rows, and tells their `drift`.
Baseline: TypeAlias = _BinnedBaseline | _ScaledBaseline | _KeyBaseline


def baselines_of(net: Module) -> dict[str, Baseline]:
    """The baseline of each column that `net` reads, by its name."""
    encoder = encoder_of(net)
    if encoder is None or not encoder.codings:
        raise ConfigError(
            "drift needs a net that begins with a fitted TableEncoder; for any other, fit a Scaler "
            "on its training rows"
        )
    found: dict[str, Baseline] = {}
    for coding in encoder.codings:
        if isinstance(coding, Binned):
            found[coding.column] = _BinnedBaseline(coding)
        elif isinstance(coding, Scaled):
            found[coding.column] = _ScaledBaseline(coding)
        elif isinstance(coding, Categories | Bag):
            min_count = encoder.min_count or _LARGEST_DEFAULT_MIN_COUNT
            found[coding.column] = _KeyBaseline(coding, min_count)
    return found


def _names(column: str, parts: int, *, is_array: bool) -> list[str]:
    return [f"{column}[{i}]" for i in range(parts)] if is_array else [column]


def _finite(values: Array) -> Array:
    """Infinity is a gap, as it was in the fit."""
    return np.where(np.isinf(values), np.nan, values)

"""The one comparison of new values with fitted ones, and how often chance would differ as much.

Every array has an item, or a row of bins, for each cell. NaN stands for what is undefined.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.summaries.histograms import Histograms, keys_of, values_of
from sparknorm.summaries.summary import Summary

BINS = 10

_erfc = np.vectorize(math.erfc, otypes=[float])


class Sample(NamedTuple):
    """What is compared of a column: its numbers of values and of nulls, its moments, its bins."""

    values: Array
    nulls: Array
    mean: Array
    deviation: Array
    bins: Array

    @property
    def null_share(self) -> Array:
        return np.asarray(self.nulls / (self.values + self.nulls))

    @property
    def bins_with_nulls(self) -> Array:
        """Rows by bin, and then the null ones. The words of one text count as one row together."""
        weight = self.values / np.maximum(self.bins.sum(axis=1), 1)
        return np.column_stack([self.bins * weight[:, None], self.nulls])


class Drift(NamedTuple):
    """The columns of a report. A p-value is how often chance alone gives so large a measure."""

    values: Array
    mean_shift: Array
    deviation_ratio: Array
    null_share: Array
    fitted_null_share: Array
    psi: Array
    unseen_share: Array
    psi_p_value: Array
    shift_p_value: Array
    # Where each bin but the first begins, the bins' names, and their fitted and new counts.
    bin_edges: Array | None = None
    bin_names: list[list[str]] | None = None
    fitted_bins: Array | None = None
    new_bins: Array | None = None


def compare(fitted: Sample, new: Sample) -> Drift:
    """The drift of `new`, which has the bins of `fitted`.

    For a column that was constant, the shift and the ratio are 0 and 1 while it stays so, and
    otherwise infinite.
    """
    with np.errstate(all="ignore"):
        shift = new.mean - fitted.mean
        # Every row of a column that lost all its values is a witness, however few they are.
        is_emptied = (new.values == 0) & (fitted.values > 0)
        emptied_p_value = np.where(is_emptied, fitted.null_share**new.nulls, 1)
        return Drift(
            values=new.values,
            mean_shift=np.where(shift == 0, 0, shift / fitted.deviation),
            deviation_ratio=np.where(
                new.deviation == fitted.deviation, 1, new.deviation / fitted.deviation
            ),
            null_share=new.null_share,
            fitted_null_share=fitted.null_share,
            psi=_stability_index(fitted, new),
            unseen_share=np.full(len(shift), np.nan),
            psi_p_value=np.minimum(_bins_p_value(fitted, new), emptied_p_value),
            shift_p_value=shift_p_value(fitted, new),
            fitted_bins=fitted.bins,
            new_bins=new.bins,
        )


def compare_summaries(fitted: Summary, new: Summary, ddof: int) -> Drift:
    """`compare` for a scaler, whose bins begin on edges of the buckets of both histograms."""
    has_values, new_cuts = fitted.moments.count > 0, new.histograms.cuts
    lowest, highest = (
        keys_of(np.where(has_values, extreme, 0.0)) >> new_cuts
        for extreme in (fitted.moments.lowest, fitted.moments.highest)
    )
    limits, fitted_bins = decile_bins(
        fitted.histograms,
        start=lowest << new_cuts,
        stop=(highest + 1) << new_cuts,
        cuts=np.maximum(fitted.histograms.cuts, new_cuts),
    )
    new_bins = _between(new.histograms.count_below(limits), new.histograms)
    samples = (
        Sample(moments.count, moments.gaps, moments.mean, moments.deviation(ddof), bins)
        for moments, bins in ((fitted.moments, fitted_bins), (new.moments, new_bins))
    )
    return compare(*samples)._replace(bin_edges=values_of(limits))


def decile_bins(
    fitted: Histograms, start: Array, stop: Array, cuts: Array | None
) -> tuple[Array, Array]:
    """The keys at which bins begin, of which some may repeat, and the fitted count of each bin.

    The fitted keys lie from `start` to before `stop`, and there is a bin beyond each of those.
    Within them, bins begin at the deciles, or at every bucket if there are few. A value that is
    frequent or one of few has a bin to itself, so that a move into the gap after it shows.

    Args:
        cuts: A bucket is 2 ** cuts keys wide. With None it reaches to the next, and leaves no gap.
    """
    totals, buckets = fitted.totals[:, None], np.diff(fitted.starts)[:, None]
    deciles = fitted.keys_at(totals * np.arange(BINS) // BINS)
    places = fitted.starts[:-1, None] + np.minimum(np.arange(BINS), buckets - 1)
    are_few = buckets <= BINS
    width = 1 if cuts is None else 1 << cuts[:, None]
    keys = np.where(are_few, np.append(fitted.keys, 0)[places], deciles) & -width
    below, through = fitted.count_below(keys), fitted.count_below(keys + width)
    repeats = through - below
    is_alone = (repeats > 1) & (are_few | (repeats * BINS > totals)) & (cuts is not None)
    # A bin that began at the highest value would hold only that, and no new one would be in it.
    keys = np.where((through == totals) & (repeats == 1), start[:, None], keys)
    inner = np.where(below == 0, start[:, None], keys), np.where(is_alone, keys + width, keys)
    limits = np.column_stack([start, inner[0], np.where((below == 0) & ~is_alone, *inner), stop])
    limits = np.sort(np.clip(limits, start[:, None], stop[:, None]))
    counts = np.where(limits == start[:, None], 0, fitted.count_below(limits))
    return limits, _between(np.where(limits == stop[:, None], totals, counts), fitted)


def normal_below(z: Array) -> Array:
    """The share of a standard normal distribution that lies below z."""
    return np.asarray(_erfc(-z / math.sqrt(2)) / 2)


def _between(below: Array, histograms: Histograms) -> Array:
    return np.diff(below, prepend=0, append=histograms.totals[:, None])


def _stability_index(fitted: Sample, new: Sample) -> Array:
    """The sum over the bins of (new share - fitted share) * log(new share / fitted share).

    A bin that is empty on one side counts as half a row there, or as the other side's share if
    that is less.
    """
    rows, new_rows = ((side.values + side.nulls)[:, None] for side in (fitted, new))
    before, now = fitted.bins_with_nulls / rows, new.bins_with_nulls / new_rows
    before, now = (
        np.where(before == 0, np.minimum(0.5 / rows, now), before),
        np.where(now == 0, np.minimum(0.5 / new_rows, before), now),
    )
    return np.asarray(np.where(before == now, 0, (now - before) * np.log(now / before)).sum(axis=1))


def _bins_p_value(fitted: Sample, new: Sample) -> Array:
    """That of the G-test of whether both samples fill the bins from one distribution."""
    counts = np.array([fitted.bins_with_nulls, new.bins_with_nulls])
    rows = np.array([side.values + side.nulls for side in (fitted, new)])[:, :, None]
    expected = counts.sum(axis=0) * rows / rows.sum(axis=0)
    g = 2 * np.where(counts > 0, counts * np.log(counts / expected), 0).sum(axis=(0, 2))
    # A bin that only one side fills adds twice as much by chance as another.
    filled = (counts > 0).sum(axis=0)
    freedom = np.maximum((filled == 2).sum(axis=1) + 2 * (filled == 1).sum(axis=1) - 1, 1)
    g /= 1 + freedom / (4 * rows[0, :, 0])  # It runs high where a bin has few fitted rows.
    # The cube root of a chi-square variable is nearly normal (Wilson and Hilferty).
    variance = 2 / (9 * freedom)
    return normal_below((1 - variance - np.cbrt(g / freedom)) / np.sqrt(variance))


def shift_p_value(fitted: Sample, new: Sample) -> Array:
    """That of the z-test of two means, under the larger of the pooled and the separate variances.

    The spread is in squared shifts, which keeps it from overflowing.
    """
    m, n = fitted.values.astype(float), new.values.astype(float)
    shift = new.mean - fitted.mean
    before, now = (fitted.deviation / shift) ** 2, (new.deviation / shift) ** 2
    pooled = (m * before + n * now) / (m + n) + m * n / (m + n) ** 2
    variance = np.maximum(pooled * (1 / m + 1 / n), before / m + now / n)
    # A few values of a skewed column stray further than the test allows: as far as those of a flag.
    of_a_flag = (pooled / (pooled + 1)) ** np.minimum(m, n)
    return np.where(shift == 0, 1, np.maximum(2 * normal_below(-(variance**-0.5)), of_a_flag))

"""How far new rows lie from those that a model was fitted on."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.summaries.exact import ExactMoments
from sparknorm.summaries.histograms import Histograms, values_of
from sparknorm.summaries.summary import Summary

BINS = 10


class Drift(NamedTuple):
    """An item for each cell, or a row with one for each bin. NaN stands for what is undefined."""

    values: Array
    mean_shift: Array
    deviation_ratio: Array
    null_share: Array
    fitted_null_share: Array
    psi: Array
    # Where each bin but the first begins, and how many fitted and new values it has.
    edges: Array
    fitted_counts: Array
    counts: Array

    @classmethod
    def between(cls, fitted: Summary, new: Summary, ddof: int) -> Drift:
        before, now = fitted.moments, new.moments
        limits = _deciles(
            fitted.histograms, np.maximum(fitted.histograms.cuts, new.histograms.cuts)
        )
        old_counts, counts = (_binned(summary.histograms, limits) for summary in (fitted, new))
        return cls(
            now.count,
            *movement(before.mean, before.deviation(ddof), now, ddof),
            now.gaps / (now.count + now.gaps),
            before.gaps / (before.count + before.gaps),
            stability_index(old_counts, counts),
            values_of(limits),
            old_counts,
            counts,
        )


class ReportRow(NamedTuple):
    """A row of a report of drift, after any group columns. NaN stands for what is undefined."""

    column: str
    values: int
    mean_shift: float = math.nan
    deviation_ratio: float = math.nan
    null_share: float = math.nan
    fitted_null_share: float = math.nan
    psi: float = math.nan
    unseen_share: float = math.nan
    bin_edges: list[float] | None = None
    bin_names: list[str] | None = None
    fitted_bins: list[int] | None = None
    new_bins: list[int] | None = None

    def plain(self) -> list[Any]:
        """In Python's own types, with None for NaN."""
        items = (item.item() if isinstance(item, np.generic) else item for item in self)
        return [None if item != item else item for item in items]


def movement(mean: Array, deviation: Array, now: ExactMoments, ddof: int) -> tuple[Array, Array]:
    """The shift of the mean in fitted deviations, and the ratio of the deviations.

    For a column that was constant they are 0 and 1 while it stays so, and otherwise infinite.
    """
    shift, spread = now.mean - mean, now.deviation(ddof)
    with np.errstate(all="ignore"):
        return (
            np.where(shift == 0, 0, shift / deviation),
            np.where(spread == deviation, 1, spread / deviation),
        )


def stability_index(fitted_counts: Array, counts: Array) -> Array:
    """The sum over the last axis of (new share - old share) * log(new share / old share).

    A bin that is empty on one side counts as half a value there, or as the other side's share if
    that is less.
    """
    totals = [side.sum(axis=-1, keepdims=True) for side in (fitted_counts, counts)]
    with np.errstate(all="ignore"):
        old, new = fitted_counts / totals[0], counts / totals[1]
        old, new = (
            np.where(old == 0, np.minimum(0.5 / totals[0], new), old),
            np.where(new == 0, np.minimum(0.5 / totals[1], old), new),
        )
        return np.asarray(np.where(old == new, 0, (new - old) * np.log(new / old)).sum(axis=-1))


def _deciles(histograms: Histograms, cuts: Array) -> Array:
    """The keys at which bins begin. They lie on the edges of buckets that are cut so."""
    ranks = histograms.totals[:, None] * np.arange(1, BINS) // BINS
    keys = histograms.keys_at(ranks) >> cuts[:, None]
    # A bucket with several deciles in it, as of a constant or a flag, becomes a bin of its own.
    keys[:, 1:] += keys[:, 1:] == keys[:, :-1]
    return np.asarray(keys << cuts[:, None])


def _binned(histograms: Histograms, limits: Array) -> Array:
    return np.diff(histograms.count_below(limits), prepend=0, append=histograms.totals[:, None])

"""How well one class's probability ranks its rows above the others."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.models.evaluation.histogram import Histogram


class Ranking(NamedTuple):
    """Bins of ascending probability, with their bounds and the rows in and outside the class."""

    lowest: Array
    highest: Array
    hits: Array
    others: Array

    @classmethod
    def of(cls, histogram: Histogram) -> "Ranking":
        return cls(histogram.lowest[:, 0], histogram.highest[:, 0], *histogram.counts.T)

    @property
    def is_defined(self) -> bool:
        return bool(self.hits.any() and self.others.any())

    def auc(self) -> float:
        """The rows of one bin count as tied."""
        below = np.cumsum(self.others) - self.others / 2
        return math.fsum(self.hits * below) / (int(self.hits.sum()) * int(self.others.sum()))

    def auc_doubt(self) -> float:
        """About how far the AUC may be off, for want of the order within each bin."""
        pairs = self.hits / self.hits.sum() * (self.others / self.others.sum())
        return math.sqrt(math.fsum(np.square(pairs[self.lowest < self.highest]))) / 2

    def errors(self) -> tuple[Array, Array]:
        """False positives and false negatives, for a threshold before each bin and after all."""
        passed = np.append(0, np.cumsum(self.others))
        return passed[-1] - passed, np.append(0, np.cumsum(self.hits))

    def best_threshold(self, false_positive_cost: float, false_negative_cost: float) -> float:
        false_positives, false_negatives = self.errors()
        costs = false_positive_cost * false_positives + false_negative_cost * false_negatives
        if self.lowest[0] == 0:  # No threshold lies below it.
            costs[0] = np.inf
        best = int(np.argmin(costs))
        below, above = np.append(0, self.highest)[best], np.append(self.lowest, 1)[best]
        middle = (below + above) / 2
        return float(middle if middle < above else below)


def ranked(limit: int, probabilities: Array, is_hit: Array, before: Ranking | None) -> Histogram:
    """Bins that are even in the log-odds, or that share out the rows of an earlier pass evenly."""
    keys = _log_odds(probabilities) if before is None else _quantiles(probabilities, before)
    counts = np.column_stack([is_hit, ~is_hit])
    return Histogram.of_keys(limit, keys[:, None], probabilities[:, None], counts)


def mean_over(values: Sequence[float]) -> float | None:
    return math.fsum(values) / len(values) if values else None


def _log_odds(probabilities: Array) -> Array:
    """The bits of a float are about its logarithm, and are the same on every machine."""
    return np.asarray(np.abs(probabilities).view(np.int64) - (1 - probabilities).view(np.int64))


def _quantiles(probabilities: Array, before: Ranking) -> Array:
    shares = before.hits / max(before.hits.sum(), 1) + before.others / max(before.others.sum(), 1)
    ends = np.cumsum(shares)
    # A gap after each bin keeps its rows apart from those of the next.
    places = np.column_stack([ends - shares, ends - shares / 2]).ravel()
    bounds = _log_odds(np.column_stack([before.lowest, before.highest]).ravel())
    return np.asarray(np.ldexp(np.interp(_log_odds(probabilities), bounds, places), 60), np.int64)

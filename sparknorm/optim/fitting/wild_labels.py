"""Finding the very few labels that lie so far out that a regressor would learn nothing else."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import SparknormWarning

if TYPE_CHECKING:
    from sparknorm.nn.tables.tally import Tally

# A label is wild if it is so many times as far from the median as all but a few others. A heavy
# tail has no such gap, so it keeps its weight in the mean.
_TIMES_AS_FAR = 20
_MOST_WILD, _ROWS_FOR_EACH = 10, 1000
_FEWEST_ROWS = 20


class Tamed(NamedTuple):
    """Where wild labels begin, what stands in for them, and the moments after that."""

    wild_below: float
    wild_above: float
    lowest: float
    highest: float
    mean: float = 0.0
    deviation: float = 0.0

    def of(self, labels: Array) -> Array:
        is_wild = np.isfinite(labels) & ((labels < self.wild_below) | (labels > self.wild_above))
        return np.where(is_wild, np.clip(labels, self.lowest, self.highest), labels)


def tamed_labels(column: str, histogram: Tally) -> Tamed | None:
    """None if no label is wild. Otherwise this also tells the user."""
    values, counts = histogram.highest, histogram.counts
    median = values[np.searchsorted(np.cumsum(counts), (histogram.total + 1) // 2)]
    distances = np.abs(values - median)
    # Of amounts that are mostly 0, only the others tell what is usual.
    varied = int(counts[distances > 0].sum())
    if varied < _FEWEST_ROWS:
        return None
    few = min(1 + varied // _ROWS_FOR_EACH, _MOST_WILD)
    farthest_first = np.argsort(-distances, kind="stable")
    usual = farthest_first[np.searchsorted(np.cumsum(counts[farthest_first]), few, "right")]
    reach = _TIMES_AS_FAR * distances[usual]
    is_wild = distances > reach
    if not is_wild.any():
        return None
    kept = values[~is_wild]
    tamed = Tamed(*map(float, (median - reach, median + reach, kept[0], kept[-1])))
    warnings.warn(
        f"column {column!r} has {counts[is_wild].sum()} of {histogram.total:,} labels far beyond "
        f"all others, such as {values[farthest_first[0]]:g}; they are learned as the nearest of "
        f"those, which lie from {tamed.lowest:g} to {tamed.highest:g}",
        SparknormWarning,
        stacklevel=2,
    )
    values, shares = tamed.of(values), counts / histogram.total
    mean = math.fsum(values * shares)
    deviation = reach * math.sqrt(math.fsum(np.square((values - mean) / reach) * shares))
    return tamed._replace(mean=mean, deviation=float(deviation))

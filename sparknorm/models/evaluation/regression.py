"""The sums of a regressor's rows, and the report that follows from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sparknorm.arrays import Array
from sparknorm.models.evaluation import drawing
from sparknorm.models.evaluation.histogram import Histogram
from sparknorm.models.evaluation.ranking import mean_over
from sparknorm.models.evaluation.report import Report
from sparknorm.models.evaluation.sums import Sums
from sparknorm.summaries.exact import ExactMoments

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BINS = 2048


def error_sums(labels: Array, predictions: Array, quantiles: Array | None) -> Sums:
    """The sums of these rows. A label that is an array may have NaN for a missing value."""
    residuals = labels - predictions
    is_known = ~np.isnan(labels)
    pairs = np.column_stack([predictions[is_known], labels[is_known]])
    histograms = [Histogram.of_values(_MOST_BINS, x) for x in (pairs, residuals[is_known][:, None])]
    counts = []
    if quantiles is not None:
        is_covered = (quantiles.min(axis=1) <= labels.T) & (quantiles.max(axis=1) >= labels.T)
        counts = [is_covered.sum(), *(labels <= quantiles).sum(axis=0)]
    moments = ExactMoments.of(np.hstack([labels, np.abs(residuals)]))
    return Sums(len(labels), 0, np.array(counts, np.int64), moments, histograms)


@dataclass(frozen=True, eq=False, repr=False)
class RegressionReport(Report):
    """For labels that are arrays, RMSE and MAE are over all values, and R² is a mean over places.

    Coverage is the share of labels from the lowest to the highest quantile.
    """

    quantiles: Sequence[float] | None = None

    @property
    def metrics(self) -> dict[str, float | None]:
        both, width = self._sums.moments, len(self._sums.moments) // 2
        places = np.flatnonzero(both.count[:width])
        spread, errors = both.take(places).deviation(), both.take(width + places)
        shares = errors.count / errors.count.sum()
        rmse = np.array(list(map(math.hypot, errors.mean, errors.deviation())))
        r2 = 1 - np.square(rmse[spread > 0] / spread[spread > 0])
        metrics = {
            "rmse": math.hypot(*(np.sqrt(shares) * rmse)),
            "mae": math.fsum(shares * errors.mean),
            "r2": mean_over(r2.tolist()),
        }
        if self.quantiles:
            metrics["coverage"] = int(self._sums.counts[0]) / self.rows
        return metrics

    def figure(self) -> "Figure":
        figure, panels = drawing.panels(3 if self.quantiles else 2)
        pairs, residuals = self._sums.histograms
        drawing.labels_by_prediction(panels[0], self.label, pairs)
        drawing.residuals(panels[1], residuals)
        if self.quantiles:
            shares = self._sums.counts / self.rows
            drawing.coverage(panels[2], self.quantiles, shares[1:], shares[0])
        return figure

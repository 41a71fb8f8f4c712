"""All that a scaler keeps of its data, and the centers and scales that follow from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import DataError
from sparknorm.summaries.exact import ExactMoments
from sparknorm.summaries.histograms import COARSE, FINE, MEDIUM, Histograms, Resolution, values_of

METHODS = ("standard", "minmax", "robust")
IMPUTATIONS = ("mean", "median")
_QUARTILES = (0.25, 0.5, 0.75)
# Quartiles that may be off by more than this share of their distance are refused.
_ROUGH_SHARE = 0.02


class Packed(NamedTuple):
    """The summary of one group, or of a whole table, as bytes."""

    moments: bytes
    histograms: bytes


@dataclass(frozen=True, eq=False)
class Summary:
    """The moments and histograms of `width` columns, for one sample of rows or for several."""

    moments: ExactMoments
    histograms: Histograms
    width: int

    @classmethod
    def of(cls, x: Array, resolution: Resolution, edges: Array | None = None) -> Summary:
        """That of x, or of each run of rows between `edges`. NaN is a gap."""
        return cls(ExactMoments.of(x, edges), Histograms.of(x, resolution, edges), x.shape[1])

    def of_more(self, x: Array, resolution: Resolution) -> Summary:
        """That of more rows, found more quickly, which is fit only for merging with this one."""
        histograms = Histograms.of_more(x, resolution, self.histograms)
        return Summary(ExactMoments.of(x), histograms, self.width)

    @classmethod
    def joined(cls, parts: Sequence[Summary]) -> Summary:
        moments = ExactMoments.joined([part.moments for part in parts])
        return cls(moments, Histograms.joined([part.histograms for part in parts]), parts[0].width)

    def merge_runs(self, edges: Array, resolution: Resolution) -> Summary:
        """One sample for each run of samples between `edges`."""
        histograms = self.histograms.merge_runs(edges, self.width, resolution)
        return Summary(self.moments.merge_runs(edges, self.width), histograms, self.width)

    @classmethod
    def merged(cls, parts: Sequence[Summary], resolution: Resolution) -> Summary:
        """All samples of all parts as one."""
        joined = cls.joined(parts)
        return joined.merge_runs(np.array([0, len(joined.rows)]), resolution)

    @property
    def rows(self) -> Array:
        """The number of rows in each sample."""
        return np.asarray((self.moments.count + self.moments.gaps)[:: self.width])

    def pack(self) -> list[Packed]:
        moments = (row.tobytes() for row in self.moments.packed_rows(self.width))
        return list(map(Packed, moments, self.histograms.packed_rows(self.width)))

    @classmethod
    def unpack(cls, samples: Sequence[Packed]) -> Summary:
        moments = ExactMoments.unpack(*(sample.moments for sample in samples))
        width = len(moments) // len(samples)
        return cls(moments, Histograms.unpack([s.histograms for s in samples], width), width)

    def quartiles(self) -> Array:
        """Three rows, with NaN for a cell that has no values."""
        found = np.maximum(self.histograms.quantiles(_QUARTILES).T, self.moments.lowest)
        return np.where(self.moments.count > 0, found, np.nan)

    def has_rough_quartiles(self) -> Array:
        """For each cell, whether the quartiles' buckets are wide beside the distance between them.

        It takes a narrow band that holds most values, among many distinct ones far from it.
        """
        histograms = self.histograms
        keys = histograms.keys_at((histograms.totals[:, None] * _QUARTILES).astype(np.int64))
        low = values_of(keys)
        with np.errstate(over="ignore", invalid="ignore"):
            widths = (values_of(keys + (1 << histograms.cuts[:, None])) - low).max(axis=1)
            is_wide = widths > _ROUGH_SHARE * (low[:, 2] - low[:, 0])
        # What fills the bucket at 0 is 0, for every purpose.
        return np.asarray(is_wide & (histograms.cuts > 0) & keys.any(axis=1))


class Recipe(NamedTuple):
    """How to scale: y = (x - center) / scale, where a gap in x first becomes `fill`."""

    method: str
    impute: str | None
    ddof: int

    def resolution(self, *, of_groups: bool) -> Resolution:
        if self.method == "robust" or self.impute == "median":
            return FINE
        return COARSE if of_groups else MEDIUM

    def parameters(self, summary: Summary) -> Array:
        """(samples, 3, width): center, scale and fill. NaN stands for none."""
        moments = summary.moments
        with np.errstate(over="ignore", invalid="ignore"):
            if self.method == "standard":
                center, scale = moments.mean, moments.deviation(self.ddof)
            elif self.method == "minmax":
                center, scale = moments.lowest, moments.highest - moments.lowest
            else:
                low, center, high = summary.quartiles()
                scale = high - low
        if (scale == np.inf).any():
            raise DataError("the values lie further apart than a double can tell; change the unit")
        fill = np.full(len(moments), np.nan)
        if self.impute is not None:
            fill = moments.mean if self.impute == "mean" else summary.quartiles()[1]
        found = np.where(moments.count > 0, [center, np.where(scale == 0, 1, scale), fill], np.nan)
        return found.reshape(3, -1, summary.width).transpose(1, 0, 2)

    def check_quartiles(self, summary: Summary, names: Sequence[str]) -> None:
        """Refuse a scale that would rest on quartiles that are known only roughly."""
        if self.method != "robust":
            return
        is_rough = summary.has_rough_quartiles() & (summary.moments.count > 0)
        if is_rough.any():
            name = names[int(is_rough.argmax()) % summary.width]
            raise DataError(
                f"most values of column {name!r} lie in a band that is narrow beside its mean, and "
                "many others far from it, so its interquartile range cannot be measured; subtract "
                "the band's level from the column first"
            )

"""How far a table's rows lie from those that an encoder's codings were fitted on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.nn.tables.codings import Bag, Binned, Categories, Coding, Scaled
from sparknorm.nn.tables.raw import RawColumn
from sparknorm.summaries.drift import BINS, ReportRow, movement, stability_index
from sparknorm.summaries.exact import ExactMoments


class Observed(NamedTuple):
    """The moments of each part of a column, and its counts (parts, bins)."""

    moments: ExactMoments
    counts: Array

    def merge(self, other: Observed) -> Observed:
        return Observed(self.moments.merge(other.moments), self.counts + other.counts)


def watch_of(coding: Coding) -> NumberWatch | KeyWatch:
    if isinstance(coding, Binned | Scaled):
        return NumberWatch(coding)
    assert isinstance(coding, Categories | Bag)
    return KeyWatch(coding)


class NumberWatch:
    """Numbers, the elements of arrays, or the instants of times. Only bins give an index."""

    def __init__(self, coding: Binned | Scaled) -> None:
        self.coding = coding
        self._bins: list[tuple[Array, Array]] = []
        if isinstance(coding, Scaled):
            self._is_array = coding.is_array
            self._mean, self._deviation = coding.mean, coding.deviation
            return
        self._is_array, cuts = coding.reading == "array", np.cumsum(coding.edge_counts)[:-1]
        by_part = list(map(_deciles, np.split(coding.edges, cuts), np.split(coding.counts, cuts)))
        self._bins = by_part if self._is_array else by_part[:1]
        self._mean, variance = (
            np.full(len(self._bins), known, float) for known in (coding.mean, coding.variance)
        )
        self._deviation = np.sqrt(variance)

    def observe(self, column: RawColumn) -> Observed:
        values = self.coding.values(column)[:, : len(self._mean)]
        counts = np.zeros((len(self._bins), BINS + 1), np.int64)
        for (edges, _), part, found in zip(self._bins, values.T, counts, strict=False):
            found += np.bincount(np.searchsorted(edges, part[~np.isnan(part)]), minlength=BINS + 1)
        return Observed(ExactMoments.of(np.where(np.isinf(values), np.nan, values)), counts)

    def report(self, new: Observed) -> Iterator[ReportRow]:
        shifts, ratios = movement(self._mean, self._deviation, new.moments, ddof=0)
        for part, name in enumerate(self._names()):
            row = _row(name, self.coding, new.moments, part)
            row = row._replace(mean_shift=shifts[part], deviation_ratio=ratios[part])
            if self._bins:
                edges, fitted = self._bins[part]
                texts = [self._text(edge) for edge in edges]
                names = [*(f"≤ {text}" for text in texts), f"> {texts[-1]}" if texts else "all"]
                row = _with_bins(row, names, fitted, new.counts[part, : len(fitted)])
                row = row._replace(fitted_null_share=1 - fitted.sum() / self.coding.rows)
            yield row

    def _names(self) -> list[str]:
        name = self.coding.column
        return [f"{name}[{i}]" for i in range(len(self._mean))] if self._is_array else [name]

    def _text(self, edge: float) -> str:
        is_time = isinstance(self.coding, Binned) and self.coding.reading == "time"
        return str(np.datetime64(int(edge), "s")) if is_time else f"{edge:.6g}"


def _deciles(edges: Array, counts: Array) -> tuple[Array, Array]:
    """The encoder's edges that lie near the deciles, and the counts up to and above them."""
    ends, places = np.cumsum(counts), np.arange(len(edges))
    if len(edges) > BINS:
        places = np.searchsorted(ends, ends[-1] * np.arange(1, BINS) / BINS)
        # A value with several deciles in it becomes a bin of its own.
        places[:-1] -= places[:-1] == places[1:]
        places = np.unique(places[places >= 0])
    return edges[places], np.diff(ends[places], prepend=0, append=counts.sum())


class KeyWatch:
    """Categories, words or items. The commonest have a bin each, then come others, then unseen."""

    def __init__(self, coding: Categories | Bag) -> None:
        self.coding = coding
        self._commonest = np.argsort(-coding.counts[1:], kind="stable")[: 2 * BINS]
        others = len(self._commonest)
        self._bin_of_slot = np.full(len(coding.counts), others)
        self._bin_of_slot[0], self._bin_of_slot[1 + self._commonest] = others + 1, range(others)

    def observe(self, column: RawColumn) -> Observed:
        coding = self.coding
        keys = coding.keys_in(column) if isinstance(coding, Bag) else column.single_categories()
        bins = self._bin_of_slot[coding.slots(keys.hashes)]
        presence = ExactMoments.of(np.where(column.is_null(), np.nan, 0)[:, None])
        return Observed(presence, np.bincount(bins, minlength=len(self._commonest) + 2)[None])

    def report(self, new: Observed) -> Iterator[ReportRow]:
        coding, counts = self.coding, new.counts[0]
        known = coding.category_names if isinstance(coding, Categories) else ()
        names = [known[key] if known else f"#{at + 1}" for at, key in enumerate(self._commonest)]
        fitted = np.bincount(self._bin_of_slot, coding.counts, len(counts))
        row = _row(coding.column, coding, new.moments, 0)
        row = _with_bins(row, [*names, "others", "unseen or rare"], fitted, counts)
        yield row._replace(unseen_share=counts[-1] / max(counts.sum(), 1))


def _row(name: str, coding: Coding, moments: ExactMoments, part: int) -> ReportRow:
    count, gaps = moments.count[part], moments.gaps[part]
    shares = {"null_share": gaps / (count + gaps), "fitted_null_share": coding.nulls / coding.rows}
    return ReportRow(name, count, **shares)


def _with_bins(row: ReportRow, names: list[str], fitted: Array, counts: Array) -> ReportRow:
    return row._replace(
        psi=float(stability_index(fitted, counts)),
        bin_names=names,
        fitted_bins=fitted.astype(np.int64).tolist(),
        new_bins=counts.tolist(),
    )

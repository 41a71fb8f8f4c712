"""All that a report keeps of its rows."""

from __future__ import annotations

import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from sparknorm.arrays import Array
from sparknorm.models.evaluation.histogram import Histogram
from sparknorm.summaries.exact import ExactMoments


@dataclass(frozen=True)
class Sums:
    """Integer counts and exact sums, which merge to the same bits in any order.

    Args:
        rows: How many rows have both a label and a prediction.
        left_out: How many lack one of them.
        unknown_label: The least of the labels that the model does not know.
    """

    rows: int
    left_out: int
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    moments: ExactMoments = field(default_factory=lambda: ExactMoments.empty(1))
    histograms: Sequence[Histogram] = ()
    unknown_label: str | None = None

    @classmethod
    def merged(cls, parts: Sequence[Sums]) -> Sums:
        left_out = sum(part.left_out for part in parts)
        parts = [part for part in parts if part.rows]
        if len(parts) < 2:
            return replace(parts[0], left_out=left_out) if parts else cls(0, left_out)
        alike = zip(*(part.histograms for part in parts), strict=True)
        unknown = [part.unknown_label for part in parts if part.unknown_label is not None]
        return cls(
            sum(part.rows for part in parts),
            left_out,
            np.sum([part.counts for part in parts], axis=0),
            reduce(ExactMoments.merge, (part.moments for part in parts)),
            [Histogram.merged(histograms) for histograms in alike],
            min(unknown, default=None),
        )

    def pack(self) -> bytes:
        arrays = [
            np.array([self.rows, self.left_out, len(self.histograms)]),
            self.counts,
            np.frombuffer(self.moments.pack(), np.uint8),
            np.array([] if self.unknown_label is None else [self.unknown_label], str),
            *(array for histogram in self.histograms for array in histogram.arrays()),
        ]
        file = io.BytesIO()
        for array in arrays:
            np.save(file, np.ascontiguousarray(array))
        return zlib.compress(file.getbuffer(), 1)

    @classmethod
    def unpack(cls, packed: bytes) -> Sums:
        file = io.BytesIO(zlib.decompress(packed))
        header, counts, moments, unknown = (np.load(file) for _ in range(4))
        rows, left_out, count = header.tolist()
        histograms = [Histogram.of_arrays(*(np.load(file) for _ in range(5))) for _ in range(count)]
        moments = ExactMoments.unpack(moments.tobytes())
        return cls(rows, left_out, counts, moments, histograms, min(unknown.tolist(), default=None))

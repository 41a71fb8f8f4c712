"""The mean size of each column's contributions, by the same steps in memory and on Spark.

A large table is sampled. Its rows are ranked by a hash of their codes, and those at evenly spaced
ranks are explained. So neither the order of the rows nor their copies bias the sample.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from sparknorm.arrays import Array
from sparknorm.core.module import Module
from sparknorm.errors import DataError
from sparknorm.frames.columns import InputColumns
from sparknorm.frames.inputs import Inputs, float_type_of
from sparknorm.frames.outputs import Output
from sparknorm.frames.reader import ColumnSpec
from sparknorm.frames.scorer import Scorer, chosen_engine
from sparknorm.frames.streaming import scored_tiles
from sparknorm.models.explanation.shapley import Explainer
from sparknorm.models.tasks import Task
from sparknorm.nn.tables.tally import Tally
from sparknorm.optim.data.row_hash import row_hashes
from sparknorm.summaries.exact import ExactMoments

SAMPLE_ROWS = 1024
# With so many buckets of hashes, each pass leaves about a sixtieth of the rows to choose from.
BUCKETS = 1 << 16
_CHANGED = "the rows changed between two passes over them; cache the DataFrame, or write it first"

Part = TypeVar("Part", Tally, ExactMoments)
# From batches of the model's columns, as Spark sends them, to parts that merge.
Summarize: TypeAlias = Callable[[Iterable[pa.Array]], Iterator[Part]]


class Importance:
    """The importances of one table's rows. `merged` makes a pass over them."""

    def __init__(self, explainer: Explainer, spec: ColumnSpec) -> None:
        self._explainer = explainer
        self._scorer = partial(Scorer, explainer.coder, spec, engine=chosen_engine(None))

    def merged(self, summarize: Summarize[Part], kind: type[Part]) -> Part | None:
        raise NotImplementedError

    def frame(self) -> pd.DataFrame:
        hashes, copies, draws = self._sample()
        head = _Sizes(self._explainer, hashes, draws / copies)
        scorer = self._scorer([Output("sizes", "array<double>"), Output("drawn", "bigint")], head)
        sizes = self.merged(partial(_moments, scorer), ExactMoments)
        if sizes is None or (sizes.count + sizes.gaps)[0] != copies.sum():
            raise DataError(_CHANGED)
        means = sizes.mean * (copies.sum() / draws.sum())
        frame = pd.DataFrame({"column": self._explainer.columns, "importance": means})
        return frame.sort_values("importance", ascending=False, kind="stable", ignore_index=True)

    def _sample(self) -> tuple[Array, Array, Array]:
        """The hashes that are drawn, how many rows have each, and how often each is drawn."""
        tally = self._tally(np.zeros(1, np.uint64), 64)
        if not tally.total:
            raise DataError("there are no valid rows from which to take importances")
        count = min(tally.total, SAMPLE_ROWS)
        ranks = (2 * np.arange(count) + 1) * tally.total // (2 * count)
        while True:
            ends = np.cumsum(tally.counts)
            buckets = np.searchsorted(ends, ranks, side="right")
            kept, places, draws = np.unique(buckets, return_inverse=True, return_counts=True)
            copies = tally.counts[kept]
            if not tally.shift:
                return tally.keys[kept], copies, draws
            ranks += np.cumsum(copies)[places] - ends[buckets]
            tally = self._tally(tally.keys[kept], tally.shift)
            if tally.total != copies.sum():
                raise DataError(_CHANGED)

    def _tally(self, buckets: Array, shift: int) -> Tally:
        """Count the hashes that, less their last `shift` bits, are among the `buckets`."""
        scorer = self._scorer([Output("hash", "bigint")], _hashes)
        found = self.merged(partial(_tallies, scorer, buckets, shift), Tally)
        return found or Tally.of(np.empty(0), BUCKETS)


class FrameImportance(Importance):
    """The importances of a frame in memory."""

    def __init__(self, net: Module, task: Task, inputs: Inputs, frame: pd.DataFrame | pa.Table):
        explainer = Explainer(net, task)
        columns = InputColumns.of(frame, net, inputs, float_type_of(net))
        super().__init__(explainer, columns.spec)
        self._batches = columns.batches()

    def merged(self, summarize: Summarize[Part], kind: type[Part]) -> Part | None:
        parts = summarize(self._batches)
        first = next(parts, None)
        return None if first is None else reduce(kind.merge, parts, first)


def _hashes(codes: Array) -> Sequence[Array]:
    return [row_hashes(codes)]


def _tallies(
    scorer: Scorer, buckets: Array, shift: int, batches: Iterable[pa.Array]
) -> Iterator[Tally]:
    for (column,) in scored_tiles(scorer, batches):
        hashes = column.drop_null().to_numpy().view(np.uint64)
        yield Tally.of(hashes[np.isin(hashes >> np.uint64(shift), buckets)], BUCKETS)


@dataclass
class _Sizes:
    """A head for the weighted sizes of the drawn rows' contributions, and which those are."""

    explainer: Explainer
    hashes: Array
    weights: Array
    _known: dict[int, Array] = field(default_factory=dict)

    def __call__(self, codes: Array) -> Sequence[Array]:
        hashes = row_hashes(codes).view(np.uint64)
        is_drawn = np.isin(hashes, self.hashes)
        rows = np.flatnonzero(is_drawn)
        places = np.searchsorted(self.hashes, hashes[rows]).tolist()
        new = {p: row for p, row in zip(places, rows, strict=True) if p not in self._known}
        if new:
            self._known.update(zip(new, self.explainer(codes[list(new.values())])[1], strict=True))
        sizes = np.zeros((len(codes), len(self.explainer.columns)))
        if places:
            sizes[rows] = np.abs([self._known[p] for p in places]) * self.weights[places, None]
        return sizes, is_drawn


def _moments(scorer: Scorer, batches: Iterable[pa.Array]) -> Iterator[ExactMoments]:
    for sizes, drawn in scored_tiles(scorer, batches):
        rows = sizes.filter(drawn.cast(pa.bool_()))
        if len(rows):
            yield ExactMoments.of(rows.flatten().to_numpy().reshape(len(rows), -1))

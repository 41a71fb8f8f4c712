"""Features from the labels of the training rows that share a row's categories.

An embedding needs many rows of a category, and many more of a pair of them. A count and a mean
label say at once how much is known, and a net learns how far to trust them. In training a row's
own label is left out of its statistics, so that they mean what they will for a new row.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, unread_gradient
from sparknorm.core.fields import buffer, config, transient
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, TensorType
from sparknorm.hashing import GOLDEN_GAMMA, mix
from sparknorm.nn.tables.codings import MOST_ONE_HOT
from sparknorm.nn.tables.groups import NO_KEY, Groups, merged
from sparknorm.nn.tables.tally import HASH_BITS
from sparknorm.summaries.exact import ExactMoments

# Further classes share a sum with an earlier one, and further values of a label have none.
MOST_SUMS = 8

_MOST_SINGLES = 12
# Fewer groups of one row cannot tell whether rows have been counted before.
_FEWEST_LONE_GROUPS = 50
# A cross with more groups than this keeps none, which bounds the memory of a fit and of a model.
_MOST_GROUPS, _MOST_GROUPS_OF_SEVERAL, _MOST_WHOLE_ROWS = 1 << 20, 1 << 16, 1 << 18
# Nor does one in which too few rows share a group for a net to learn what that means.
_LEAST_SHARED = 0.01
# Codes count as equal if they round to the same multiple of this.
CODE_UNIT = 2.0**-12
# Labels are summed as integers, in this unit of their deviation, so that no order changes a bit.
_UNIT = 2.0**-16
_MOST_DEVIATIONS = 4.0
_FEWEST_PRIOR_ROWS, _MOST_PRIOR_ROWS = 2.0, 100.0
# How often a row in training loses the labels of its copies too, as if it were new.
_SHARE_AS_NEW = 0.3
# How often it loses the statistics of its time as well. No row of a later day has any, and a net
# that has never met such a row predicts it near the mean of all labels.
_SHARE_AS_LATER = 0.15

# A pass over this worker's training rows, which gives pieces of their codes and targets.
Scan = Callable[[], Iterator[tuple[Array, Array]]]


class LabelledContext(Context):
    """The context of a training step, which knows the targets of its batch."""

    target: Array


def uniform_draws(ctx: Context, rows: int, columns: int) -> Array:
    """Random numbers from 0 to 1 that follow from the keys of the rows."""
    offsets = np.arange(columns, dtype=np.uint64) * GOLDEN_GAMMA
    bits = mix(ctx.row_keys(rows)[:, None] + offsets) >> np.uint64(32)
    return np.asarray(bits.view(np.int64) / 2.0**32)


def crosses_of(sizes: Mapping[int, int], sums: int) -> tuple[tuple[int, ...], ...]:
    """Which sets of key codes get statistics, given how many different values each has.

    They are the columns too large for one-hot, their pairs with the largest others, and all
    together. The first layer learns the effects of small columns well enough.
    """
    by_size = sorted(sizes, key=lambda code: -sizes[code])
    large = [code for code in by_size if sizes[code] > MOST_ONE_HOT][:_MOST_SINGLES]
    pairs = [pair for pair in combinations(by_size[: 8 if sums < 3 else 5], 2) if pair[0] in large]
    together = [tuple(by_size)] if large and len(sizes) > 2 else []
    return (*((code,) for code in large), *pairs, *together)


class _Counted(NamedTuple):
    """The groups of the rows of the fit under way, and the moments of what they average."""

    groups: Groups
    mean: Array
    deviation: Array


class LabelStatistics(Module):
    """From a row's codes to features of the training rows that have the same ones.

    A *cross* is a set of codes, and the rows that agree in all of them are a *group*. The whole row
    is a further, last cross, whose groups are copies. For each cross the output tells the size of
    the row's group, and then its mean labels. Those are drawn to the mean of all rows as if by the
    cross's `prior_rows`, which are many where the labels within a group have little in common.

    Args:
        crosses: The places of each cross's codes.
        sums: How many means a group has.
        of_classes: Whether each mean is the share of a class, and not a value of the target.
        times: The places of the codes that are times.
    """

    crosses: tuple[tuple[int, ...], ...] = config(
        checks.sequence(checks.sequence(checks.integer(0)))
    )
    sums: int = config(checks.integer(1))
    of_classes: bool = config(checks.flag, default=False)
    times: tuple[int, ...] = config(checks.sequence(checks.integer(0)), default=())
    keys: Array = buffer(default=None)
    # For each key: the rows, and the sums of their labels in deviations from the mean.
    totals: Array = buffer(default=None)
    prior_rows: Array = buffer(lambda m: (len(m.crosses) + 1,), initial=_MOST_PRIOR_ROWS)
    # The mean and the deviation of what is averaged.
    moments: Array = buffer(lambda m: (2, m.sums), initial=1)
    _groups: Groups | None = transient()
    _counted: _Counted | None = transient()

    def __post_init__(self) -> None:
        if self.keys is None:
            self.keys, self.totals = np.array([NO_KEY]), np.zeros((1, 1 + self.sums))

    @property
    def width(self) -> int:
        return len(self.prior_rows) * (1 + self.sums)

    @property
    def key_bits(self) -> int:
        """How many bits of a key are its hash. The number of its cross lies above them."""
        return HASH_BITS - len(self.crosses).bit_length()

    def output_type(self, x: TensorType) -> TensorType:
        return TensorType(FLOAT, (self.width,))

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        if len(self.keys) == 1:  # No rows had anything in common, so there is nothing to hash.
            totals = np.zeros((len(x), len(self.prior_rows), 1 + self.sums))
        elif self._counted is not None and isinstance(ctx, LabelledContext):
            totals = self._without_own(x, self._counted, ctx)
        else:
            if self._groups is None or self._groups.keys is not self.keys:
                self._groups = Groups(self.keys, self.totals)
            totals = self._groups.totals_of(self._keys_of(x))
        counts = np.maximum(totals[:, :, 0], 0)
        features = np.empty(totals.shape, x.dtype)
        features[:, :, 0] = 2 / np.sqrt(counts + 1)
        factors = 2 / (counts + self.prior_rows)
        for column in range(1, 1 + self.sums):
            features[:, :, column] = totals[:, :, column] * factors
        return features.reshape(len(x), self.width), lambda g: unread_gradient(x)

    def _without_own(self, codes: Array, counted: _Counted, ctx: LabelledContext) -> Array:
        """The totals less the row's own label, or now and then less those of all its copies.

        Without the latter, a table of repeated rows would teach nothing else.
        """
        totals = counted.groups.totals_of(self._keys_of(codes))
        scores = self._scores(ctx.target, counted.mean, counted.deviation) * _UNIT
        own, copies = np.column_stack([np.ones(len(codes)), scores]), totals[:, -1]
        draws = uniform_draws(ctx, len(codes), 1)[:, 0]
        is_new = (draws < _SHARE_AS_NEW) & (copies[:, 0] > 0)
        own[is_new] = copies[is_new]
        is_counted = totals[:, :, 0] > 0
        for column in range(1 + self.sums):
            totals[:, :, column] -= own[:, column, None] * is_counted
        of_times = [not set(cross).isdisjoint(self.times) for cross in self.crosses]
        totals[np.ix_(draws < _SHARE_AS_LATER, np.array([*of_times, False]))] = 0
        return totals

    def _keys_of(self, codes: Array) -> Array:
        """(rows, crosses): the number of the cross, and then a hash of the row's codes in it."""
        places = np.arange(1, codes.shape[1] + 1, dtype=np.uint64) * GOLDEN_GAMMA
        # A net that trained in float32 may predict in float64.
        rounded = np.clip(codes, -(2.0**32), 2.0**32).astype(np.float32, copy=False)
        whole = np.rint(rounded / CODE_UNIT).astype(np.int64)
        hashes = mix(whole.view(np.uint64) + places).T.copy()
        by_cross = [reduce(np.add, [hashes[code] for code in cross]) for cross in self.crosses]
        sums = np.array([*by_cross, hashes.sum(axis=0)]).T.copy()
        numbers = np.arange(sums.shape[1], dtype=np.int64) << self.key_bits
        return np.asarray((sums >> np.uint64(64 - self.key_bits)).view(np.int64) | numbers)

    def _values(self, target: Array) -> Array:
        """(rows, sums): what is averaged."""
        target = target.reshape(len(target), math.prod(target.shape[1:]))
        if self.of_classes:
            return np.asarray(target[:, :1] % self.sums == np.arange(self.sums), np.float64)
        return target.take(np.arange(self.sums), axis=1, mode="wrap")

    def _scores(self, target: Array, mean: Array, deviation: Array) -> Array:
        """The `_values` in whole `_UNIT`s from their mean."""
        scores = (self._values(target) - mean) / deviation
        return np.asarray(np.rint(np.clip(scores, -_MOST_DEVIATIONS, _MOST_DEVIATIONS) / _UNIT))

    def count(self, scan: Scan, collective: Collective) -> None:
        """Count the training rows of all workers, for the fit that begins.

        The fit trains on these counts alone, since earlier ones may hold the same rows' labels.
        For predictions, a group keeps its earlier totals if those are of more rows.
        """
        mean, deviation = self.moments[:] = self._moments(scan, collective)
        tables = []
        for cross, table in enumerate(self._tables(scan, mean, deviation, collective)):
            counts = table[:, 1]
            if counts[counts > 1].sum() > _LEAST_SHARED * counts.sum() > 0:
                self.prior_rows[cross] = _prior_rows(table[counts > 1])
                tables.append(table[:, :-1])
        table = np.concatenate([*tables, [[NO_KEY] + [0] * (1 + self.sums)]])
        totals = table[:, 1:] * np.array([1.0] + [_UNIT] * self.sums)
        self._counted = _Counted(Groups(table[:, 0], totals), mean, deviation)
        keys = np.concatenate([table[:, 0], self.keys])
        totals = np.concatenate([totals, self.totals])
        by_size = np.lexsort((-totals[:, 0], keys))
        kept = by_size[np.diff(keys[by_size], prepend=-1) > 0]
        self.keys, self.totals = keys[kept], totals[kept]

    def add(self, scan: Scan, collective: Collective) -> None:
        """Add new rows to the totals of the crosses that have any, and room for further groups."""
        mean, deviation = self.moments
        crosses, keys, totals = self._cross_of_keys(), [self.keys], [self.totals]
        for cross, table in enumerate(self._tables(scan, mean, deviation, collective)):
            known = self.keys[crosses == cross]
            if len(known) and (table[:, 1] > 0).all():
                if len(np.union1d(known, table[:, 0])) > self._limits[cross]:
                    table = table[np.isin(table[:, 0], known)]
                keys.append(table[:, 0])
                totals.append(table[:, 1:-1] * np.array([1.0] + [_UNIT] * self.sums))
        self.keys, places = np.unique(np.concatenate(keys), return_inverse=True)
        self.totals = np.column_stack([np.bincount(places, x) for x in np.concatenate(totals).T])

    def has_counted(self, scan: Scan, collective: Collective) -> bool:
        """Whether these rows seem to include most of those that were counted.

        Counted rows meet every group of one row again. New rows meet only a share of those groups,
        which Good and Turing's estimate tells from the number of groups of two.
        """
        crosses, counts = self._cross_of_keys(), self.totals[:, 0]
        cross = np.bincount(crosses[counts == 1], minlength=1).argmax()
        counts = counts[crosses == cross]
        lone = self.keys[crosses == cross][counts == 1].astype(np.int64)
        if len(lone) < _FEWEST_LONE_GROUPS:
            return False
        met = np.zeros(len(lone) + 1, np.int64)  # The last entry counts the rows.
        for codes, _ in scan():
            met += np.append(np.isin(lone, self._keys_of(codes)[:, cross]), len(codes))
        collective.all_reduce(met)
        visits = 2 * (counts == 2).sum() / len(lone) * met[-1] / counts.sum()
        # By Jensen's inequality, new rows miss a share of at least exp(-visits).
        missed = kernels.active().exp(np.array([-visits]))[0]
        return bool(np.mean(met[:-1] == 0) < missed / 2)

    def _cross_of_keys(self) -> Array:
        return self.keys.astype(np.int64) >> self.key_bits

    @property
    def _limits(self) -> list[int]:
        limits = [_MOST_GROUPS if len(c) == 1 else _MOST_GROUPS_OF_SEVERAL for c in self.crosses]
        return [*limits, _MOST_WHOLE_ROWS]

    def _moments(self, scan: Scan, collective: Collective) -> tuple[Array, Array]:
        pieces = (ExactMoments.of(self._values(target)) for _, target in scan())
        mine = reduce(ExactMoments.merge, pieces, ExactMoments.empty(self.sums))
        parts = collective.all_gather(np.frombuffer(mine.pack(), np.uint8))
        total = reduce(ExactMoments.merge, (ExactMoments.unpack(part.tobytes()) for part in parts))
        return np.nan_to_num(total.mean), np.where(total.deviation() > 0, total.deviation(), 1)

    def _tables(
        self, scan: Scan, mean: Array, deviation: Array, collective: Collective
    ) -> Iterator[Array]:
        """For each cross, a row for each group: its key, rows, sums, and sum of squares."""
        width = 3 + self.sums
        merges = [partial(merged, width=width, capacity=n) for n in self._limits]
        tables = [np.empty(0, np.int64) for _ in merges]
        for codes, target in scan():
            scores = self._scores(target, mean, deviation).astype(np.int64)
            squares = np.square(scores).sum(axis=1) // int(1 / _UNIT)
            rows = np.column_stack([np.ones((len(codes), 2), np.int64), scores, squares])
            for cross, keys in enumerate(self._keys_of(codes).T):
                rows[:, 0] = keys
                tables[cross] = merges[cross](tables[cross], rows.reshape(-1))
        for table, merge in zip(tables, merges, strict=True):
            yield collective.combined(table, merge).reshape(-1, width)


def _prior_rows(groups: Array) -> float:
    """One over the correlation of the labels of two rows in a group, from rows of `_tables`."""
    counts, squares = groups[:, 1], groups[:, -1] * _UNIT
    products = reduce(np.add, np.square(groups[:, 2:-1].T * _UNIT)) - squares
    covariance = abs(math.fsum((products / counts).tolist())) / (counts.sum() - len(counts))
    variance = groups[:, -1].sum() * _UNIT / counts.sum()
    rows = variance / covariance if covariance else math.inf
    return float(min(max(rows, _FEWEST_PRIOR_ROWS), _MOST_PRIOR_ROWS))

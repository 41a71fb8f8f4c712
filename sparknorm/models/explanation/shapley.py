"""Shapley values of a table model's raw columns, worked out on their codes.

A coalition of columns is worth the mean score of rows that have the explained row's codes in those
columns, and a background row's in the others. Every row is explained with the same coalitions, and
every sum is taken in one order, so a row's result depends on nothing but the row.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core import tree
from sparknorm.core.context import Value
from sparknorm.core.inference import Predictor, require_sizes
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError
from sparknorm.models.tasks import Arrival, Classification, Regression, Task
from sparknorm.nn.criteria.predictions import Classes
from sparknorm.nn.tables.background import background, shuffled
from sparknorm.nn.tables.coder import Codes, Layout
from sparknorm.nn.tables.encoder import encoder_of

MOST_EXACT_COLUMNS = 4
# How many rows the net scores to explain one, unless that leaves too few background rows.
_SCORES_A_ROW = 1024
_FEWEST_BACKGROUND_ROWS, _MOST_BACKGROUND_ROWS = 8, 128
# The same for the larger background, which is scored once.
_SCORES_TO_CENTRE, _MOST_CENTRING_ROWS = 1 << 15, 2048
_SCORES_AT_ONCE, _VALUES_AT_ONCE = 2048, 1 << 21
_TINY = np.finfo(np.float64).tiny


class Coalitions(NamedTuple):
    """What is scored with each background row. Coalition 0 is empty.

    Coalition c has the columns whose `turns` (background rows, orders, columns) in the order
    `orders[c]` are below `sizes[c]`. A column's value is the sum, by `weights`, of the differences
    between the coalitions `after` and `before` (background rows, columns, terms) it joins.
    """

    turns: Array
    orders: Array
    sizes: Array
    after: Array
    before: Array
    weights: Array


def all_coalitions(columns: int, rows: int) -> Coalitions:
    """Shapley's formula."""
    numbers, bits = np.arange(1 << columns), 1 << np.arange(columns)
    before = np.array([numbers[numbers & bit == 0] for bit in bits])
    weights = [1 / (columns * math.comb(columns - 1, int(n).bit_count())) for n in before[0]]
    turns, after, before = (
        np.broadcast_to(array, (rows, *array.shape))
        for array in (numbers[:, None] & bits == 0, before + bits[:, None], before)
    )
    return Coalitions(turns, numbers, np.ones_like(numbers), after, before, np.array(weights))


def sampled_coalitions(columns: int, rows: int) -> Coalitions:
    """For each background row, the columns join in one order and in its reverse.

    That is exact for effects of one or two columns. The orders are rows of Latin squares, so each
    column comes at each turn about equally often.
    """
    forward = np.empty((rows, columns), np.int64)
    for row in range(rows):
        square = row // columns
        forward[row] = shuffled(columns, square, 0)[(shuffled(columns, square, 1) + row) % columns]
    backward = columns - 1 - forward
    # The reverse order ends with the whole row, as the forward one does.
    sizes = np.concatenate([np.arange(columns + 1), np.arange(1, columns)])
    orders = (np.arange(2 * columns) > columns).astype(np.int64)
    reverse = np.concatenate([[0], np.arange(columns + 1, 2 * columns), [columns]])
    after = np.stack([forward + 1, reverse[backward + 1]], axis=2)
    before = np.stack([forward, reverse[backward]], axis=2)
    turns = np.stack([forward, backward], axis=1)
    return Coalitions(turns, orders, sizes, after, before, np.full(2, 0.5))


class Explainer:
    """From the codes that `coder` gives to a base, and a contribution for each of the `columns`.

    A few background rows miss the rare values of a column, which would shift its contributions in
    every row. True Shapley values have a mean of 0 over the background. So the mean over a much
    larger background is found once, and is moved from the contributions to the base.
    """

    def __init__(self, net: Module, task: Task) -> None:
        if not isinstance(task, Classification | Regression):
            raise ConfigError("only a classifier or a regressor can be explained")
        if isinstance(task, Regression) and task.prediction_type != "double":
            raise ConfigError(f"the label {task.label_col!r} is an array; explain needs one number")
        encoder = encoder_of(net)
        if encoder is None:
            raise ConfigError(
                f"{net.label} cannot be explained, as it keeps no distribution of its columns; "
                "fit a net that begins with nn.TableEncoder, as the default net does"
            )
        require_sizes(encoder)
        self.columns, count = encoder.columns, len(encoder.codings)
        self.coder, learner = encoder.split()
        self._net = tree.substituted(net, encoder, learner)
        head = task.decoding(net, Arrival([encoder.input_type])).head
        self._head = replace(head, wanted=[True] * 3) if isinstance(head, Classes) else head
        self._layout, self._width = Layout(encoder.codings), encoder.width or 0
        self._owners = np.repeat(np.arange(count), [len([*c.uses()]) for c in encoder.codings])
        rows = _MOST_BACKGROUND_ROWS
        if count <= MOST_EXACT_COLUMNS:
            self._coalitions = all_coalitions(count, rows)
        else:
            rows = max(_SCORES_A_ROW // (2 * count), _FEWEST_BACKGROUND_ROWS)
            self._coalitions = sampled_coalitions(count, rows)
        self.background = background(encoder, rows)
        many = min(_SCORES_TO_CENTRE // len(self._coalitions.sizes), _MOST_CENTRING_ROWS)
        self._centre(background(encoder, max(many // rows, 4) * rows))

    def _centre(self, many: Codes) -> None:
        """Set the base and the columns' shifts, for each class that may be explained."""
        rows = np.arange(len(many.fixed))
        total = np.zeros(())
        for _, gains in self._gains(many, rows, rows % len(self.background.fixed), None):
            total = total + _sum(gains, 0)
        self._shifts = total[1:].T / len(rows)
        self._bases = _sum(total, 0) / len(rows)

    def __call__(self, packed: Array) -> tuple[Array, Array]:
        """The base of each row, and its contributions."""
        count, each = len(packed), len(self.background.fixed)
        totals, classes = np.zeros((count, 1 + len(self.columns))), np.zeros(count, np.int64)
        if count and len(self._bases) > 1:
            classes = self._head(Predictor(self._net)(packed))[2]
        rows, others = np.divmod(np.arange(count * each), each)
        for own, gains in self._gains(self._layout.unpacked(packed), rows, others, classes):
            np.add.at(totals, own, gains[:, :, 0])
        return self._bases[classes], totals[:, 1:] / each - self._shifts[classes]

    def _gains(
        self, codes: Codes, rows: Array, others: Array, classes: Array | None
    ) -> Iterator[tuple[Array, Array]]:
        """Explain each of the `rows` against one background row, a few at a time.

        It gives those rows, and (rows, 1 + columns, classes): the background row's score, and what
        each column adds. With `classes`, each row keeps only its own.
        """
        plan, predict = self._coalitions, Predictor(self._net)
        pool = _Pool(self._layout, self._owners, self.background, codes)
        step = max(_SCORES_AT_ONCE // len(plan.sizes), 1)
        for start in range(0, len(rows), step):
            own, other = rows[start : start + step], others[start : start + step]
            is_own = plan.turns[other][:, plan.orders] < plan.sizes[:, None]
            sources = np.where(is_own, own[:, None, None] + pool.first_own, other[:, None, None])
            pieces = pool.mixed(sources.reshape(-1, len(self.columns)), self._width)
            scores = np.concatenate([self._scores(predict(piece)) for piece in pieces])
            scores = scores.reshape(len(own), len(plan.sizes), -1)
            if classes is not None:
                scores = np.take_along_axis(scores, classes[own, None, None], axis=2)
            each = np.arange(len(own))[:, None, None]
            terms = scores[each, plan.after[other]] - scores[each, plan.before[other]]
            gains = _sum(terms * plan.weights[:, None], 2)
            yield own, np.concatenate([scores[:, :1], gains], axis=1)

    def _scores(self, output: Value) -> Array:
        """One column of predictions or log-odds, or past two classes the log-odds of each."""
        found = self._head(output)
        if not isinstance(self._head, Classes):
            return found[0].astype(np.float64).reshape(-1, 1)
        raw, probabilities, _ = found
        if raw is probabilities:
            raw = kernels.active().log(np.maximum(raw, _TINY))
        elif raw.shape[1] == 2:
            return raw[:, 1:]
        if raw.shape[1] == 2 or self._head.binary_classes:
            first, second = self._head.binary_classes or (0, 1)
            return np.asarray(raw[:, [second]] - raw[:, [first]])
        return _log_odds(raw)


class _Pool:
    """The background rows and then the explained ones, from whose columns new rows are mixed."""

    def __init__(self, layout: Layout, owners: Array, others: Codes, own: Codes) -> None:
        self._layout, self._owners, self.first_own = layout, owners, len(others.fixed)
        self._fixed, self._pairs = map(np.concatenate, zip(others, own, strict=True))
        self._lengths = self._fixed[:, layout.bags].astype(np.int64)
        self._starts = self._lengths.cumsum().reshape(self._lengths.shape) - self._lengths

    def mixed(self, sources: Array, width: int) -> Iterator[Array]:
        """Packed rows, in pieces of a bounded size. `sources` has the pool's row for each cell."""
        bags = sources[:, self._owners[self._layout.bags]], np.arange(len(self._layout.bags))
        lengths, starts = self._lengths[bags], self._starts[bags]
        pieces = np.cumsum(width + 2 * lengths.sum(axis=1)) // _VALUES_AT_ONCE
        for first, end in pairwise([*np.unique(pieces, return_index=True)[1], len(sources)]):
            places = sources[first:end] * len(self._owners)
            fixed = self._fixed.take(places.take(self._owners, 1) + np.arange(len(self._owners)))
            counts = lengths[first:end].reshape(-1)
            jumps = np.repeat(starts[first:end].reshape(-1) - (counts.cumsum() - counts), counts)
            yield self._layout.packed(Codes(fixed, self._pairs[jumps + np.arange(len(jumps))]))


def _sum(values: Array, axis: int) -> Array:
    """A sum from first to last. The order of NumPy's own depends on the array's shape."""
    return np.asarray(np.cumsum(values, axis).take(-1, axis))


def _log_odds(scores: Array) -> Array:
    """log(p / (1 - p)) of a softmax, which stays exact where p rounds to 1."""
    top = np.arange(len(scores)), scores.argmax(axis=1)
    scores = scores - scores[top][:, None]
    shares = kernels.active().exp(scores)
    shares[top] = 0
    below_top = _sum(shares, 1)
    others = 1 + below_top[:, None] - shares
    others[top] = np.maximum(below_top, _TINY)
    return np.asarray(scores - kernels.active().log(others))

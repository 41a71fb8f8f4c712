"""Training a table of which a batch uses few rows, in a time that ignores how many it has."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.optim.rules.optimizers import Optimizer, Update, run_update


class _RowGradient(NamedTuple):
    """A gradient that is 0 but for the rows `ids`, which are sorted and differ."""

    ids: Array
    values: Array

    def plus(self, other: "_RowGradient") -> "_RowGradient":
        ids = np.union1d(self.ids, other.ids)
        values = np.zeros((len(ids), self.values.shape[1]), self.values.dtype)
        values[np.searchsorted(ids, self.ids)] = self.values
        values[np.searchsorted(ids, other.ids)] += other.values
        return _RowGradient(ids, values)

    def packed(self) -> Array:
        parts = self.ids.astype(np.int64), np.ascontiguousarray(self.values).reshape(-1)
        return np.concatenate([part.view(np.uint8) for part in parts])


class RowTable:
    """One of a layer's `row_parameters`, with the optimizer's `state`, all as (rows, width).

    Only the rows that some worker's batch used are exchanged and updated. The others keep their
    weights and their state, so they neither decay nor drift on with momentum.
    """

    def __init__(
        self, weights: Array, state: Sequence[Array], multipliers: tuple[float, float]
    ) -> None:
        self._weights, self._state = weights, state
        self.multipliers = multipliers
        self._by_use: list[_RowGradient] = []
        self._total = self._nothing = _RowGradient(np.empty(0, np.int64), weights[:0].copy())

    @property
    def gradient(self) -> Array:
        """After `exchange`: the gradients of the rows that were used, as a writable vector."""
        return self._total.values.reshape(-1)

    def clear(self) -> None:
        self._by_use.clear()

    def add(self, ids: Array, gradients: Array) -> None:
        """This worker's gradient from one use of the layer."""
        values = gradients.astype(self._weights.dtype).reshape(len(ids), self._weights.shape[1])
        self._by_use.append(_RowGradient(ids, values))

    def exchange(self, collective: Collective) -> None:
        """Add each use up the tree of the workers, and only then the uses, as for other weights."""
        uses = self._by_use
        if collective.size > 1:
            add = partial(collective.combined, combine=self._packed_sum)
            uses = [self._unpacked(add(use.packed())) for use in uses]
        self._total = reduce(_RowGradient.plus, uses) if uses else self._nothing

    def _packed_sum(self, left: Array, right: Array) -> Array:
        return self._unpacked(left).plus(self._unpacked(right)).packed()

    def _unpacked(self, message: Array) -> _RowGradient:
        width, dtype = self._weights.shape[1], self._weights.dtype
        count = len(message) // (8 + width * dtype.itemsize)
        ids, values = np.split(message, [8 * count])
        return _RowGradient(ids.view(np.int64), values.view(dtype).reshape(count, width))

    def update(self, optimizer: Optimizer, at: Update) -> None:
        ids, tables = self._total.ids, (self._weights, *self._state)
        if len(ids):
            used = [table.take(ids, axis=0) for table in tables]
            weights, *state = (rows.reshape(-1) for rows in used)
            run_update(optimizer, weights, self.gradient, state, at)
            for table, rows in zip(tables, used, strict=True):
                table[ids] = rows

"""The part of an encoder that learns nothing: from raw columns to a row of codes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, no_pullback
from sparknorm.core.fields import children, config
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, TABLE, TensorType, object_array
from sparknorm.nn.tables.codings import Bag, Binned, Categories, Coding, Use
from sparknorm.nn.tables.module_coding import ModuleCoding

_NO_END = 2.0**100


class Codes(NamedTuple):
    """`fixed` is (rows, codes). `pairs` has the (slot, weight) of all bags, row after row."""

    fixed: Array
    pairs: Array


class Layout:
    """Which code each value of the encoder's output comes from.

    With `views`, the ramps come once for each, with at most so many for a number.
    """

    def __init__(self, codings: Sequence[Coding], views: Sequence[int] = ()) -> None:
        uses = [use for coding in codings for use in coding.uses()]
        self.code_count = len(uses)
        self.sizes = sizes = np.array([size for _, size in uses], np.int64)
        places = {use: np.flatnonzero([used is use for used, _ in uses]) for use in Use}
        self.plain, self.embedded, self.bags = (
            places[use] for use in (Use.PLAIN, Use.EMBEDDED, Use.BAG)
        )
        self.time_keys = tuple(places[Use.TIME_KEY].tolist())
        keys = sorted([*places[Use.KEY].tolist(), *self.time_keys])
        self.key_sizes = {place: int(sizes[place]) for place in keys}
        # A number with one bin has nothing to add to its z-score.
        by_view = [np.minimum(sizes, bins) * (sizes > 1) for bins in views] or [sizes]
        ramps, starts = zip(*(_widened(places[Use.RAMPS], bins) for bins in by_view), strict=True)
        self.ramps, self.ramp_starts = np.concatenate(ramps), np.concatenate(starts)
        self.ramp_scales = np.concatenate(
            [bins[own] / sizes[own] for bins, own in zip(by_view, ramps, strict=True)]
        ).astype(np.float32)
        self.view_widths = tuple(map(len, ramps))
        counts = [len(list(coding.uses())) for coding in codings]
        # For each code: its column's first code, how many slots updates have added to it, and the
        # least value that is no slot.
        self.first_codes = np.repeat(np.cumsum([0, *counts[:-1]]), counts)
        self.appended = np.array([n for coding in codings for n in _appended(coding)], np.int64)
        self.slot_ends = np.full(len(uses), _NO_END)
        for use in (Use.ONE_HOT, Use.EMBEDDED, Use.RAMPS):
            ends = sizes + 1 + self.appended if use is Use.RAMPS else sizes
            self.slot_ends[places[use]] = ends[places[use]]
        categories, below = _widened(places[Use.ONE_HOT], sizes - 1)
        numbers, past = _widened(places[Use.RAMPS], self.appended)
        self.one_hot = np.append(categories, numbers)
        self.one_hot_slots = np.append(below, past + sizes[numbers]).astype(np.float32) + 1
        # Each embedded column has its own run of rows in one table, and the bags come last.
        ends = np.cumsum([0, *sizes[self.embedded], *sizes[self.bags]])
        self.first_rows, self.first_bag_rows = np.split(ends[:-1], [len(self.embedded)])
        self.table_rows = int(ends[-1])
        self.slot_counts = np.concatenate([np.empty(0), *map(_slot_counts, codings)])
        self.fixed_width = len(self.ramps) + len(self.one_hot) + len(self.plain)
        # Where the outputs of columns' modules lie among the plain codes, and their scales.
        scales = np.array([scale for coding in codings for scale in _output_scales(coding)])
        self.module_outputs = np.flatnonzero(scales[self.plain])
        self.module_scales = scales[scales > 0]
        self.vector_count = len(self.embedded) + len(self.bags)

    @property
    def row_type(self) -> TensorType:
        """The type of `packed` codes."""
        return TensorType(FLOAT, (None if len(self.bags) else self.code_count,))

    def packed(self, codes: Codes) -> Array:
        """One vector for each row: its fixed codes, and then its pairs."""
        if not len(self.bags):
            return codes.fixed
        lengths = self.code_count + 2 * codes.fixed[:, self.bags].astype(np.int64).sum(axis=1)
        flat, is_fixed = np.empty(lengths.sum(), codes.fixed.dtype), self._is_fixed(lengths)
        flat[is_fixed], flat[~is_fixed] = codes.fixed.reshape(-1), codes.pairs.reshape(-1)
        return object_array(np.split(flat, np.cumsum(lengths))[:-1])

    def unpacked(self, rows: Array) -> Codes:
        if rows.dtype != object:
            return Codes(rows[:, : self.code_count], rows[:, self.code_count :].reshape(-1, 2))
        flat = np.concatenate([np.empty(0, np.float32), *rows])
        is_fixed = self._is_fixed(np.fromiter(map(len, rows), np.int64, len(rows)))
        return Codes(flat[is_fixed].reshape(-1, self.code_count), flat[~is_fixed].reshape(-1, 2))

    def _is_fixed(self, lengths: Array) -> Array:
        runs = np.column_stack([np.full(len(lengths), self.code_count), lengths - self.code_count])
        return np.repeat(np.tile([True, False], len(lengths)), runs.reshape(-1))


def _output_scales(coding: Coding) -> list[float]:
    """For each code of a column: its scale if a module gave it, and otherwise 0."""
    if isinstance(coding, ModuleCoding):
        return [coding.scale] * coding.width + [0.0]
    return [0.0 for _ in coding.uses()]


def _appended(coding: Coding) -> list[int]:
    counts = [0 for _ in coding.uses()]
    if isinstance(coding, Binned | Categories | Bag):
        counts[0] = len(coding.new_numbers) if isinstance(coding, Binned) else coding.appended
    return counts


def _slot_counts(coding: Coding) -> Array:
    """For an embedded column: how many rows of the fit had each slot."""
    if isinstance(coding, Categories) and next(coding.uses())[0] is Use.EMBEDDED:
        of_null = len(coding.counts) - coding.appended
        return np.insert(coding.counts, of_null, [coding.nulls] * bool(coding.nulls))
    return np.empty(0)


def _widened(places: Array, sizes: Array) -> tuple[Array, Array]:
    """Each place as often as its size says, and 0, 1, 2, ... for each such run."""
    steps = [np.arange(size, dtype=np.float32) for size in sizes[places]]
    return np.repeat(places, sizes[places]), np.concatenate([np.empty(0, np.float32), *steps])


def codes_of(codings: Sequence[Coding], table: Any, dtype: np.dtype[Any]) -> Codes:
    from sparknorm.nn.tables.raw import columns_of

    columns = columns_of(table, [coding.column for coding in codings])
    coded = [coding.code(column) for coding, column in zip(codings, columns, strict=True)]
    fixed = np.concatenate([each.codes for each in coded], axis=1, dtype=dtype)
    bags = [(each.codes[:, 0], each.pairs) for each in coded if each.pairs is not None]
    pairs = np.concatenate([np.empty((0, 2)), *(pairs for _, pairs in bags)], dtype=dtype)
    if len(bags) > 1:
        rows = [np.repeat(np.arange(len(fixed)), counts.astype(np.int64)) for counts, _ in bags]
        pairs = pairs[np.argsort(np.concatenate(rows), kind="stable")]
    return Codes(fixed, pairs)


class TableCoder(Module):
    """Gives the packed codes of a table's rows, which a fit stores in place of those."""

    never_learns = True

    codings: tuple[Coding, ...] = children()
    dtype: str = config(checks.one_of("float32", "float64"))

    @property
    def input_type(self) -> TensorType:
        return TensorType(TABLE, columns=tuple(coding.column for coding in self.codings))

    def output_type(self, x: TensorType) -> TensorType:
        return Layout(self.codings).row_type

    def apply(self, x: Any, ctx: Context) -> tuple[Array, Pullback]:
        codes = codes_of(self.codings, x, np.dtype(self.dtype))
        return Layout(self.codings).packed(codes), no_pullback

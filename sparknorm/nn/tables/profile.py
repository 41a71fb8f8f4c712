"""All that fitting an encoder needs to know of a column, from one pass over its rows.

A profile is a dict of named parts. Each part has a bounded size, and merges to the same result in
any order. Which treatment a column gets is decided afterwards, so it has the parts for each one
that its type allows.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import DataError
from sparknorm.nn.tables import raw
from sparknorm.nn.tables.codings import DATE_ORDERS, time_parts
from sparknorm.nn.tables.raw import Entries, RawColumn
from sparknorm.nn.tables.tally import Tally
from sparknorm.summaries.exact import ExactMoments

# Arrays up to this length are binned element by element, and up to the next they may be scaled.
MOST_BINNED_ELEMENTS = 256
MOST_SCALED_ELEMENTS = 16_384
MOST_NAMES = 256

_BUCKETS = 4096
_ROWS_AT_ONCE = 1 << 16
_DENSE_VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Count:
    value: int

    def merge(self, other: Count) -> Count:
        return Count(self.value + other.value)

    def pack(self) -> bytes:
        return str(self.value).encode()

    @classmethod
    def unpack(cls, packed: bytes) -> Count:
        return cls(int(packed))


@dataclass(frozen=True)
class Names:
    """The texts that have the smallest hashes, which are all texts if there are few."""

    by_hash: dict[int, str]

    def merge(self, other: Names) -> Names:
        return Names(dict(sorted((self.by_hash | other.by_hash).items())[:MOST_NAMES]))

    def pack(self) -> bytes:
        return json.dumps(list(self.by_hash.items())).encode()

    @classmethod
    def unpack(cls, packed: bytes) -> Names:
        return cls(dict(json.loads(packed)))


Profile: TypeAlias = dict[str, Any]
Parts: TypeAlias = Iterator[tuple[str, Any]]

_PART_TYPES: tuple[Any, ...] = (Count, Names, Tally, ExactMoments)


def packed(part: Any) -> bytes:
    return bytes([_PART_TYPES.index(type(part))]) + bytes(part.pack())


def unpacked(content: bytes) -> Any:
    return _PART_TYPES[content[0]].unpack(content[1:])


def merge_into(profile: Profile, parts: Iterable[tuple[str, Any]]) -> Profile:
    for name, part in parts:
        profile[name] = profile[name].merge(part) if name in profile else part
    return profile


def profiles_of(
    table: Any, kept: Array | None, treatments: Mapping[str, str | None], most_keys: int
) -> dict[str, Profile]:
    """The profile of each column of a table in memory, over all rows or those that are `kept`."""
    found = {}
    for column in raw.columns_of(table, list(treatments)):
        rows = column if kept is None else column.where(kept)
        found[column.name] = merge_into({}, parts_of(rows, treatments[column.name], most_keys))
    return found


def parts_of(column: RawColumn, treatment: str | None, most_keys: int) -> Parts:
    """The parts for some rows. A name may come more than once."""
    for start in range(0, len(column), _ROWS_AT_ONCE):
        rows = column.slice(start, _ROWS_AT_ONCE)
        yield "rows", Count(len(rows))
        yield "nulls", Count(nulls := int(rows.is_null().sum()))
        if nulls < len(rows):
            yield rows.holds, Count(len(rows))
            yield from _parts_of_values(rows, treatment, most_keys)


def _parts_of_values(column: RawColumn, treatment: str | None, most_keys: int) -> Parts:
    holds = column.holds
    if treatment == "category" or (treatment is None and holds == raw.LISTS):
        yield from _categories(column, most_keys)
    elif treatment == "text":
        yield "words", Tally.of(column.words().hashes, most_keys)
    elif treatment == "time" or (treatment is None and holds == raw.TIMES):
        yield from _times(column)
    elif holds == raw.ARRAYS:
        yield from _arrays(column, treatment, most_keys)
    elif treatment is not None or holds != raw.TEXTS:
        yield from _numbers(column.numbers())
    else:
        yield from _categories(column, most_keys)
        words = column.words(only_of_phrases=True)
        yield "words", Tally.of(words.hashes, most_keys)
        yield "phrases", Count(int(np.count_nonzero(words.counts)))
        # These parts are used only if they turn out to cover every row.
        with suppress(DataError):
            yield from _numbers(column.numbers())
        with suppress(DataError):
            yield from _times(column)


def _categories(column: RawColumn, most_keys: int) -> Parts:
    yield "categories", Tally.of(column.categories().hashes, most_keys)
    if column.holds not in (raw.LISTS, raw.ARRAYS):
        yield "names", Names(column.category_names(MOST_NAMES))


def _numbers(values: Array) -> Parts:
    finite = values[np.isfinite(values)] + 0.0
    yield "number/0", Tally.of_numbers(finite, _BUCKETS)
    yield "number", ExactMoments.of(finite[:, None])
    yield "fractions", Count(int(np.count_nonzero(finite != np.floor(finite))))
    yield "distinct", Tally.of(raw.integer_hashes(finite.view(np.uint64)), _BUCKETS)


def _times(column: RawColumn) -> Parts:
    """Only all rows together can tell the day from the month, so each order has its own parts."""
    if not column.needs_date_order:
        yield from _instants("time", column.times())
        return
    for order in DATE_ORDERS:
        with suppress(DataError):
            yield from _instants(order, column.times(order))


def _instants(name: str, seconds: Array) -> Parts:
    yield name, ExactMoments.of(seconds[:, None])
    for index, values in enumerate(time_parts(seconds).T):
        yield f"{name}/{index}", Tally.of_numbers(values, _BUCKETS)


def _arrays(column: RawColumn, treatment: str | None, most_keys: int) -> Parts:
    entries = column.entries()
    lengths = entries.lengths[entries.lengths >= 0]
    yield "lengths", Tally.of(lengths, _BUCKETS, lengths.astype(np.float64))
    width = int(lengths.max())
    if treatment is None:
        nonzero = entries.nonzero()
        assert nonzero.values is not None
        yield "entries", Tally.of(nonzero.hashes, most_keys, np.abs(nonzero.values))
        if column.holds_integer_lists:
            yield from _categories(column, most_keys)
    if width <= MOST_BINNED_ELEMENTS and treatment != "scaled":
        for index, values in enumerate(entries.dense(width).T):
            yield f"array/{index}", Tally.of_numbers(values, _BUCKETS)
    elif 0 < width == lengths.min() and (width <= MOST_SCALED_ELEMENTS or treatment == "scaled"):
        step = _DENSE_VALUES_AT_ONCE // width + 1
        for start in range(0, len(column), step):
            yield f"scaled/{width}", _moments(column.slice(start, step).entries(), width)


def _moments(entries: Entries, width: int) -> ExactMoments:
    values = entries.dense(width)
    return ExactMoments.of(np.where(np.isfinite(values), values, np.nan))

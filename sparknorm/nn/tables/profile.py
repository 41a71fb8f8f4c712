"""All that fitting an encoder needs to know of a column, from one pass over its rows.

A profile is a dict of named parts. Each part has a bounded size, and merges to the same result in
any order. Which treatment a column gets is decided afterwards, so it has the parts for each one
that its type allows.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array
from sparknorm.arrow_tables import TEXT
from sparknorm.errors import InvalidRowsError, SchemaError
from sparknorm.nn.tables import dates, numerals, raw
from sparknorm.nn.tables.codings import NOTATIONS, Bag, Binned, Categories, Coding, time_parts
from sparknorm.nn.tables.module_coding import MODULE
from sparknorm.nn.tables.raw import Entries, RawColumn
from sparknorm.nn.tables.tally import Tally
from sparknorm.nn.tables.texts import (
    NULL_SPELLINGS,
    are_among,
    character_runs,
    integer_hashes,
    matches,
    text_hashes,
)
from sparknorm.summaries.exact import ExactMoments

# Arrays up to this length are binned element by element, and up to the next they may be scaled.
MOST_BINNED_ELEMENTS = 256
MOST_SCALED_ELEMENTS = 16_384
MOST_NAMES = 256
MOST_TEXTS, MOST_TEXT_BYTES = 1 << 16, 4 << 20
# Large integers that lie within this range of each other are counted from an origin.
MOST_OFFSET_RANGE = 2.0**40

_BUCKETS = 4096
_DENSE_VALUES_AT_ONCE = 1 << 21
_ORIGIN_STEP = 1 << 52
_UNSPACED = r"^\S*\pL\S*$|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# Hexadecimal ids and timestamps, whose letters mean nothing.
_SERIAL = r"^(?:[0-9a-f-]{8,}|[0-9A-F-]{16,}|\d[\d:.+TZ-]{8,})$"
_NUMBERING = r"[0-9a-f][0-9a-f-]{7,}|\d+"
# What people and programs write where they have no value.
_PLACEHOLDER = (
    r"(?i)^(?:[-?*._/\x{2013}\x{2014} ]+|n\.?[ad]\.?|n/[ad]|nil|null|none|nan|\\N|#[a-z/0]+[!?]?"
    r"|[(<\[]?(?:unknown|missing|undefined|blank|empty|null)[)>\]]?|unk|tb[ad]|no data"
    r"|not (?:available|applicable|known|provided|specified)|0000-00-00(?: 00:00:00)?)$"
)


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


@dataclass(frozen=True, eq=False)
class Texts:
    """All different texts, or None if there are too many to keep."""

    values: pa.Array | None

    @classmethod
    def of(cls, values: pa.Array) -> Texts:
        values = pc.unique(values)
        size = pc.sum(pc.binary_length(values), min_count=0).as_py()
        return cls(values if len(values) <= MOST_TEXTS and size <= MOST_TEXT_BYTES else None)

    def merge(self, other: Texts) -> Texts:
        if self.values is None or other.values is None:
            return Texts(None)
        return Texts.of(pa.concat_arrays([self.values, other.values]))

    def including(self, texts: list[str]) -> Texts:
        return self.merge(Texts(pa.array(texts, TEXT)))

    def pack(self) -> bytes:
        return json.dumps(None if self.values is None else self.values.sort().to_pylist()).encode()

    @classmethod
    def unpack(cls, packed: bytes) -> Texts:
        values = json.loads(packed)
        return cls(None if values is None else pa.array(values, TEXT))


Profile: TypeAlias = dict[str, Any]
# The name of a treatment, None for any that suits, or the coding that a fit has chosen.
Treatment: TypeAlias = str | Coding | None
Parts: TypeAlias = Iterator[tuple[str, Any]]

_PART_TYPES: tuple[Any, ...] = (Count, Names, Tally, ExactMoments, Texts)


def packed(part: Any) -> bytes:
    return bytes([_PART_TYPES.index(type(part))]) + bytes(part.pack())


def unpacked(content: bytes) -> Any:
    return _PART_TYPES[content[0]].unpack(content[1:])


def merge_into(profile: Profile, parts: Iterable[tuple[str, Any]]) -> Profile:
    for name, part in parts:
        profile[name] = profile[name].merge(part) if name in profile else part
    return profile


def profiles_of(
    table: Any, kept: Array | None, treatments: Mapping[str, Treatment], most_keys: int
) -> dict[str, Profile]:
    """The profile of each column of a table in memory, over all rows or those that are `kept`."""
    found = {}
    columns = raw.columns_of(table, list(treatments))
    for column, treatment in zip(columns, treatments.values(), strict=True):
        rows = column if kept is None else column.where(kept)
        found[column.name] = merge_into({}, parts_of(rows, treatment, most_keys))
    return found


def parts_of(column: RawColumn, treatment: Treatment, most_keys: int) -> Parts:
    """The parts for some rows. A name may come more than once."""
    for rows in column.pieces():
        if isinstance(treatment, Coding):
            yield from _as_coded(rows, treatment, most_keys)
            continue
        nulls = int(rows.is_null().sum())
        yield "rows", Count(len(rows))
        yield "nulls", Count(nulls)
        if nulls < len(rows) and treatment != MODULE:
            yield rows.holds, Count(len(rows))
            yield from _parts_of_values(rows, treatment, most_keys)


def _as_coded(column: RawColumn, coding: Coding, most_keys: int) -> Parts:
    """For an update: the rows in each slot or bin, and the values that have none."""
    yield "rows", Count(len(column))
    if isinstance(coding, Categories | Bag):
        hashes = coding.keys_in(column).hashes
        slots = coding.slots(hashes)
        yield "nulls", Count(int(coding.is_null(column).sum()))
        yield "slots", Tally.of(slots, len(coding.counts))
        yield "unknown", Tally.of(hashes[slots == 0], most_keys)
        if isinstance(coding, Categories) and len(hashes):
            yield "names", Names(column.category_names(MOST_NAMES))
            yield "texts", Texts.of(column.distinct[1])
    elif isinstance(coding, Binned):
        yield from _as_binned(column, coding, most_keys)
    else:
        yield "nulls", Count(int(column.is_null().sum()))


def _as_binned(column: RawColumn, coding: Binned, most_keys: int) -> Parts:
    try:
        values = coding.values(column)
    except InvalidRowsError as error:  # The training refuses these rows, or leaves them out.
        values = coding.values(column.where(~np.isin(np.arange(len(column)), error.rows)))
    yield "nulls", Count(len(column) - int((~np.isnan(values)).any(axis=1).sum()))
    yield "moments", ExactMoments.of(np.where(np.isinf(values), np.nan, values)[:, :1])
    ends = np.cumsum(coding.edge_counts)
    for x, start, end in zip(values.T, ends - coding.edge_counts, ends, strict=True):
        if start < end:
            bins = start + coding.edges[start : end - 1].searchsorted(x[np.isfinite(x)])
            yield "slots", Tally.of(bins, len(coding.counts))
    if coding.reading == "number" and len(coding.edges):
        above = values[(values > coding.edges[-1]) & (values == np.floor(values))]
        yield "unknown", Tally.of_numbers(above[~np.isin(above, coding.new_numbers)], most_keys)


def _parts_of_values(column: RawColumn, treatment: str | None, most_keys: int) -> Parts:
    holds = column.holds
    if holds == raw.FILES:
        raise SchemaError(
            f"column {column.name!r} holds binary data, which only a module can encode; give it "
            "one as its treatment, or leave it out of the features"
        )
    if treatment == "category" or (treatment is None and holds == raw.LISTS):
        yield from _categories(column, most_keys)
    elif treatment == "text":
        yield "words", Tally.of(column.words().hashes, most_keys)
        yield from _unspaced(column, most_keys)
    elif holds == raw.TEXTS:
        yield from _texts(column, treatment, most_keys)
    elif treatment == "time" or (treatment is None and holds == raw.TIMES):
        yield from _instants(column.times())
    elif holds == raw.ARRAYS:
        yield from _arrays(column, treatment, most_keys)
    else:
        numbers = column.numbers()
        yield from _numbers(numbers)
        yield from _offsets(column, numbers)
        if pa.types.is_duration(column.array.type):
            yield "durations", Count(len(column))


def _categories(column: RawColumn, most_keys: int) -> Parts:
    items = column.items
    yield "categories", Tally.of(items.single_categories().hashes, most_keys)
    if items is column:
        yield "names", Names(column.category_names(MOST_NAMES))
        yield "texts", Texts.of(column.distinct[1])
    _, is_number, has_fraction = items.spelled
    yield "other than integers", _rows_with(items, ~is_number | has_fraction)
    if items.holds == raw.NUMBERS:
        yield "typed fractions", _rows_with(items, has_fraction)


def _rows_with(column: RawColumn, marks: Array) -> Count:
    """The rows that have one of the marked distinct texts."""
    return Count(int(column.by_row(marks, False).sum()))


def _texts(column: RawColumn, treatment: str | None, most_keys: int) -> Parts:
    """Only all rows together tell what a text column holds, so each reading has its parts."""
    texts = column.distinct[1]
    if treatment is None:
        yield from _categories(column, most_keys)
        words = column.words(only_of_phrases=True)
        yield "words", Tally.of(words.hashes, most_keys)
        yield "phrases", Count(int(np.count_nonzero(words.counts)))
        yield from _unspaced(column, most_keys)
        yield "padded", _rows_with(column, matches(texts, r"^0\d+$"))
    is_placeholder = matches(texts, _PLACEHOLDER) | are_among(texts, NULL_SPELLINGS)
    yield "placeholders", _rows_with(column, is_placeholder)
    if treatment != "time":
        yield from _within("numbers", _written_numbers(column))
    if treatment in (None, "time"):
        yield from _within("times", _written_times(column))


def _unspaced(column: RawColumn, most_keys: int) -> Parts:
    """For texts in which no spaces mark the words, such as Thai, URLs and codes."""
    places, texts = column.distinct
    is_unspaced = matches(texts, _UNSPACED) & ~matches(texts, _SERIAL)
    if not is_unspaced.any():
        return
    rows = np.bincount(places[places >= 0], minlength=len(texts))[is_unspaced]
    texts = texts.filter(pa.array(is_unspaced))
    owners, hashes = character_runs(texts)
    yield "unspaced", Count(int(rows.sum()))
    yield "characters", Tally.of_counts(hashes, rows[owners], most_keys)
    forms = text_hashes(pc.replace_substring_regex(texts, _NUMBERING, "0"))
    yield "forms", Tally.of_counts(forms, rows, 2)


def _written_numbers(column: RawColumn) -> Parts:
    texts = column.distinct[1]
    (by_point, units), (by_comma, more_units) = (numerals.read(texts, n) for n in NOTATIONS)
    yield from _by_style(column, dict(zip(NOTATIONS, (by_point, by_comma), strict=True)), _numbers)
    is_read = ~(np.isnan(by_point) & np.isnan(by_comma))
    yield from _cells("like", column, _matching(texts, ~is_read, numerals.QUANTITY))
    if not is_read.any():
        return
    is_plain = numerals.are_plain(texts)
    is_plain[~is_plain] = ~np.isnan(numerals.read(pc.filter(texts, ~is_plain), None)[0])
    yield from _cells("formatted", column, is_read & ~is_plain)
    units = np.where(np.isnan(by_point), more_units, units)
    yield from _cells("bare", column, is_read & (units == "") & (by_point != 0))
    for unit in set(units.tolist()) - {""}:
        yield from _within("unit", [(unit, Names(column.category_names(1, units == unit)))])
    yield from _offsets(column, column.by_row(np.where(is_plain, by_point, np.nan), np.nan))


def _written_times(column: RawColumn) -> Parts:
    texts = column.distinct[1]
    by_order = dates.read_in_each_order(texts)
    yield from _by_style(column, by_order, _instants)
    is_unread = np.isnan(np.fmax(*by_order.values()))
    yield from _cells("like", column, _matching(texts, is_unread, dates.DATE_LIKE))


def _matching(texts: pa.Array, among: Array, pattern: str) -> Array:
    return among & matches(texts, pattern) if among.any() else among


def _by_style(
    column: RawColumn, by_style: Mapping[str, Array], summarize: Callable[[Array], Parts]
) -> Parts:
    """For two styles of writing, and the value of each distinct text in each.

    The cells on which both agree are summarized once, and the others for each style.
    """
    one, other = by_style.values()
    agree, is_odd = one == other, np.isnan(one) & np.isnan(other)
    yield from _cells("odd", column, is_odd)
    yield from _cells("disputed", column, ~agree & ~is_odd)
    read = {"both": np.where(agree, one, np.nan)}
    for style, values in by_style.items():
        read[style] = np.where(agree, np.nan, values)
        yield from _cells(f"not {style}", column, np.isnan(values) & ~is_odd)
    for style, values in read.items():
        if not np.isnan(values).all():
            yield from _within(style, summarize(column.by_row(values, np.nan)))


def _cells(name: str, column: RawColumn, marks: Array) -> Parts:
    """How many rows have one of the marked distinct texts, and some of those texts."""
    if marks.any():
        yield name, _rows_with(column, marks)
        yield f"{name} cells", Names(column.category_names(MOST_NAMES, marks))


def _within(group: str, parts: Iterable[tuple[str, Any]]) -> Parts:
    return ((f"{group}:{name}", part) for name, part in parts)


def group_of(profile: Profile, group: str) -> Profile:
    """The parts whose names begin with that of the group and a colon, without those."""
    prefix = f"{group}:"
    return {k.removeprefix(prefix): part for k, part in profile.items() if k.startswith(prefix)}


def _offsets(column: RawColumn, numbers: Array) -> Parts:
    """For numbers that floats would merge: their distances from a round number near them."""
    is_finite = np.isfinite(numbers)
    finite = numbers[is_finite]
    if not len(finite) or np.abs(finite).min() < 2.0**52 or np.abs(finite).max() > 1e38:
        return
    if np.ptp(finite) <= MOST_OFFSET_RANGE:
        texts = column.where(is_finite).distinct[1].to_pylist()
        steps = {(int(Decimal(text)) + _ORIGIN_STEP // 2) // _ORIGIN_STEP for text in texts}
        yield "origins", Names({step: str(step * _ORIGIN_STEP) for step in sorted(steps)[:2]})
        offsets = column.offsets(min(steps) * _ORIGIN_STEP, numbers)
        yield from _within("offsets", _numbers(offsets))


def _numbers(values: Array) -> Parts:
    finite = values[np.isfinite(values)] + 0.0
    yield "number/0", Tally.of_numbers(finite, _BUCKETS)
    yield "number", ExactMoments.of(finite[:, None])
    yield "fractions", Count(int(np.count_nonzero(finite != np.floor(finite))))
    yield "distinct", Tally.of(integer_hashes(finite.view(np.uint64)), _BUCKETS)


def _instants(seconds: Array) -> Parts:
    seconds = seconds[~np.isnan(seconds)]
    yield "time", ExactMoments.of(seconds[:, None])
    yield "distinct", Tally.of(integer_hashes((seconds + 0.0).view(np.uint64)), _BUCKETS)
    for index, values in enumerate(time_parts(seconds).T):
        yield f"time/{index}", Tally.of_numbers(values, _BUCKETS)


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

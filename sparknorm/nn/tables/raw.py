"""A column of a Spark, pandas or Arrow table, read as numbers, times, categories or words.

All of them pass through Arrow and then through the same functions, which give the same values for
every way in which a table may hold them. NaN, None, NaT and empty text are null.
"""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple, NoReturn, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array
from sparknorm.arrow_tables import TEXT, VECTOR, Columnar, arrays_named
from sparknorm.errors import InvalidRowsError, SchemaError, ShapeError
from sparknorm.nn.tables import dates, numerals, spellings
from sparknorm.nn.tables.codings import MOST_NAME_LENGTH
from sparknorm.nn.tables.texts import (
    NULL_SPELLINGS,
    are_among,
    character_runs,
    integer_hashes,
    matches,
    places_within,
)

NUMBERS, BOOLEANS, TEXTS, TIMES = "numbers", "booleans", "text", "times"
ARRAYS, LISTS, FILES, NULLS = "arrays", "lists of text", "binary data", "nulls"

_ROWS_AT_ONCE = 1 << 16
# Of bytes of text and values of arrays. Each takes some tens of bytes while it is read.
_SIZE_AT_ONCE = 1 << 20


class Keys(NamedTuple):
    """Hashes, row after row: row r has `counts[r]` of them. `values` has a number for each."""

    counts: Array
    hashes: Array
    values: Array | None = None


class Entries(NamedTuple):
    """The values that arrays or Vectors store, with their places. A null row has the length -1."""

    lengths: Array
    rows: Array
    places: Array
    values: Array

    def dense(self, width: int) -> Array:
        """(rows, width), with NaN beyond the end of a row."""
        found = np.where(np.arange(width) < self.lengths[:, None], 0.0, np.nan)
        found[self.rows, self.places] = self.values
        return found

    def nonzero(self) -> Keys:
        kept = np.isfinite(self.values) & (self.values != 0)
        counts = np.bincount(self.rows[kept], minlength=len(self.lengths))
        return Keys(counts, integer_hashes(self.places[kept]), self.values[kept])


class Known(NamedTuple):
    """The sorted keys of a fit's categories, and whether it saw typed numbers with fractions."""

    keys: Array
    typed_fractions: bool


def columns_of(table: Columnar, wanted: Sequence[str]) -> "list[RawColumn]":
    """The named columns, wherever they stand. A name that is absent may be in another case."""
    return list(map(RawColumn, map(str, wanted), arrays_named(table, wanted)))


class RawColumn:
    """Each reading takes every type that can mean it, and otherwise names the column.

    A cell that cannot be read raises `InvalidRowsError`, with all rows that have such a cell.
    """

    def __init__(self, name: str, array: pa.Array) -> None:
        self.name = name
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def _with(self, array: pa.Array) -> Self:
        return type(self)(self.name, array)

    def slice(self, start: int, rows: int) -> Self:
        return self._with(self.array.slice(start, rows))

    def where(self, kept: Array) -> Self:
        if kept.shape != (len(self),):
            raise ShapeError(f"there are {len(self)} rows, but marks of shape {kept.shape}")
        return self._with(self.array.filter(pa.array(kept)))

    def pieces(self) -> Iterator[Self]:
        """Consecutive slices, bounded in rows and in size. Only a single row can be larger."""
        if len(self) <= _ROWS_AT_ONCE and self.array.nbytes <= _SIZE_AT_ONCE:
            yield self
            return
        for start in range(0, len(self), _ROWS_AT_ONCE):
            rows = self.slice(start, _ROWS_AT_ONCE)
            ends, first = np.append(0, np.cumsum(rows._sizes())), 0
            while first < len(rows):
                fitting = int(np.searchsorted(ends, ends[first] + _SIZE_AT_ONCE, "right")) - 1
                count = max(fitting - first, 1)
                yield rows.slice(first, count)
                first += count

    def _sizes(self) -> Array:
        """The bytes of text, or else the values, that each row has."""
        if self.holds in (TEXTS, FILES):
            return np.asarray(pc.binary_length(self.array).fill_null(0).to_numpy())
        if pa.types.is_struct(self.array.type):
            return self._with(self.array.field("values"))._sizes()
        if not _is_list(self.array.type):
            return np.ones(len(self), np.int64)
        counts, items = self._flat()
        return counts if self.holds == ARRAYS else _sums(self._with(items)._sizes() + 1, counts)

    @cached_property
    def holds(self) -> str:
        """What the type says that the column holds."""
        kind, types = self.array.type, pa.types
        if types.is_struct(kind) and {f.name for f in kind} == {f.name for f in VECTOR}:
            return ARRAYS
        if _is_list(kind):
            items = self._with(pa.nulls(0, kind.value_type)).holds
            return LISTS if items in (TEXTS, TIMES, LISTS) else ARRAYS
        tests = {
            NULLS: [types.is_null],
            BOOLEANS: [types.is_boolean],
            NUMBERS: [types.is_integer, types.is_floating, types.is_decimal, types.is_duration],
            TEXTS: [types.is_string, types.is_large_string],
            TIMES: [types.is_timestamp, types.is_date],
            FILES: [types.is_binary, types.is_large_binary],
        }
        for holds, checks_of_type in tests.items():
            if any(test(kind) for test in checks_of_type):
                return holds
        raise SchemaError(f"column {self.name!r} has the type {kind}, which cannot be encoded")

    @property
    def holds_integer_lists(self) -> bool:
        return _is_list(self.array.type) and pa.types.is_integer(self._flat()[1].type)

    @property
    def items(self) -> Self:
        """The column itself, or the values in its lists."""
        return self._with(self._flat()[1]) if _is_list(self.array.type) else self

    def is_null(self) -> Array:
        if self.holds == TEXTS:
            return np.asarray(self.distinct[0] < 0)
        return np.asarray(self.array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))

    def without(self, texts: tuple[str, ...]) -> Self:
        """With null in place of these texts."""
        if self.holds != TEXTS:
            return self
        is_listed = self.by_row(are_among(self.distinct[1], texts), False)
        if not is_listed.any():
            return self
        return self._with(pc.if_else(is_listed, pa.scalar(None, self.array.type), self.array))

    def _expect(self, wanted: str, *usable: str) -> bool:
        """Whether there is any value to read. Nulls suit every reading, whatever their type."""
        if self.array.null_count == len(self):
            return False
        if self.holds not in usable:
            raise SchemaError(f"column {self.name!r} holds {self.holds}, where {wanted} are needed")
        return True

    def numbers(
        self, notation: str | None = None, unit: str = "", missing: tuple[str, ...] = ()
    ) -> Array:
        """Float64, with NaN for null. A boolean is 0 or 1, and a duration counts seconds.

        A text is in this `notation` and may carry this `unit`, or it is one of the `missing`.
        """
        if not self._expect(NUMBERS, NUMBERS, BOOLEANS, TEXTS):
            return np.full(len(self), np.nan)
        array = self.array
        if self.holds == TEXTS or unit == "%":
            values, units = numerals.read(
                self.distinct[1], notation if self.holds == TEXTS else None
            )
            # 0.5 may mean half a percent or fifty, but an amount is the same without its currency.
            fits = (units == unit) | (values == 0 if unit == "%" else units == "")
            form = f" in {unit}" * bool(unit) + f" with a {notation}" * bool(notation)
            return self._checked(np.where(fits, values, np.nan), missing, f"a number{form}")
        if pa.types.is_duration(array.type):
            return dates.seconds_of(array)
        if pa.types.is_decimal(array.type):
            array = array.cast(pa.string())  # Arrow's direct cast may be off in the last bit.
        return _floats(array)

    def durations(self) -> Array:
        """Seconds, with NaN for null. A bare number is refused, as its unit is unknown."""
        if pa.types.is_duration(self.array.type):
            return dates.seconds_of(self.array)
        if not self._expect("durations, or texts such as PT1H30M,", TEXTS):
            return np.full(len(self), np.nan)
        seconds = dates.read_durations(self.distinct[1])
        return self._checked(seconds, (), "a duration such as PT1H30M or 1 days 01:30:00")

    def offsets(self, origin: int, numbers: Array) -> Array:
        """The column's `numbers` less `origin`, subtracted before they are rounded to floats."""
        texts = self.distinct[1]
        is_plain, exact = numerals.are_plain(texts), np.full(len(texts), np.nan)
        exact[is_plain] = [
            Decimal(text) - origin for text in pc.filter(texts, is_plain).to_pylist()
        ]
        exact = self.by_row(exact, np.nan)
        return np.where(np.isnan(exact), numbers - float(origin), exact)

    def times(self, order: str | None = None, missing: tuple[str, ...] = ()) -> Array:
        """Seconds since 1970 in UTC, with NaN for null. A time without a zone is in UTC.

        `order` is one of `DATE_ORDERS`, and says how to read a text such as 03/04/2024.
        """
        if not self._expect("dates or timestamps", TIMES, TEXTS):
            return np.full(len(self), np.nan)
        if self.holds == TEXTS:
            form = f"with the {order}" if order else "in the form 2024-01-31 12:00:00"
            seconds = dates.read(self.distinct[1], order)
            return self._checked(seconds, missing, f"a date or a time {form}")
        is_date = pa.types.is_date(self.array.type)
        return dates.seconds_of(self.array.cast(pa.timestamp("ms")) if is_date else self.array)

    def as_times(self) -> Self:
        """With timestamps in place of text."""
        if self.holds != TEXTS:
            return self
        ticks = pa.array(np.round(self.times() * 10**6), from_pandas=True)
        return self._with(ticks.cast(pa.int64(), safe=False).cast(pa.timestamp("us")))

    def _checked(self, values: Array, missing: tuple[str, ...], expected: str) -> Array:
        """Each row's value, if the distinct texts that gave NaN are all meant as missing."""
        is_unread = np.isnan(values)
        if is_unread.any():
            names = pc.utf8_slice_codeunits(self.distinct[1], 0, MOST_NAME_LENGTH)
            is_unread &= ~are_among(names, NULL_SPELLINGS + missing)
        if is_unread.any():
            self._refuse(is_unread, f"which is not {expected}")
        return self.by_row(values, np.nan)

    def _refuse(self, is_invalid: Array, reason: str) -> NoReturn:
        places, texts = self.distinct
        rows = np.flatnonzero(self.by_row(is_invalid, False)).tolist()
        cell = texts[places[rows[0]]].as_py()
        shown = repr(cell[:60]) if self.holds == TEXTS else cell
        raise InvalidRowsError(f"holds {shown}, {reason}", rows, self.name)

    def by_row(self, values: Array, null: object) -> Array:
        """From a value for each distinct text to one for each row."""
        return np.asarray(np.append(values, np.array(null, values.dtype))[self.distinct[0]])

    @cached_property
    def distinct(self) -> tuple[Array, pa.Array]:
        """Each row's place among the different values, or -1 for null; and those as text."""
        if not self._expect("single values", NUMBERS, BOOLEANS, TEXTS, TIMES):
            return np.full(len(self), -1), pa.array([], TEXT)
        encoded = self.array.dictionary_encode()
        texts = self._as_texts(encoded.dictionary)
        is_null = np.append(texts.is_null().to_numpy(zero_copy_only=False), True)
        places = np.where(is_null, -1, np.cumsum(~is_null) - 1)
        return places[encoded.indices.fill_null(-1).to_numpy()], texts.drop_null()

    def _as_texts(self, values: pa.Array) -> pa.Array:
        """The text that stands for each value, or null."""
        if self.holds == TIMES:
            return pa.array(map(_written_time, self._with(values).times()), TEXT)
        if self.holds == NUMBERS:
            is_duration = pa.types.is_duration(values.type)
            texts = spellings.written(pa.array(dates.seconds_of(values)) if is_duration else values)
            return _respelled(texts, {"nan": None})
        texts = pc.utf8_trim_whitespace(values.cast(TEXT))
        booleans = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
        return _respelled(texts, {"": None, **booleans})

    @cached_property
    def spelled(self) -> spellings.Spelled:
        """The keys of the distinct texts."""
        return spellings.spelled(self.distinct[1])

    def _keys(self, known: Known | None) -> Array:
        """The key of each distinct text, or the `known` one that spells the same number."""
        keys, is_number, has_fraction = self.spelled
        if self.holds == NUMBERS and pa.types.is_floating(self.array.type):
            sizes = np.abs(_floats(self.distinct[1]))
            exact_bits = 53 if self.array.type == pa.float64() else 24
            is_rounded = (sizes >= 2.0**exact_bits) & (sizes <= 2.0**64)
            if is_rounded.any():
                remedy = "give the column as integers (Int64 in pandas) or as text"
                self._refuse(is_rounded, f"a float too large to tell ids apart; {remedy}")
        if known is None or not len(known.keys) or not is_number.any():
            return keys
        count, first = spellings.same_values(keys, known.keys.astype(np.uint64))
        if self.holds == TEXTS:
            # Between two texts, 1.1 and 1.10 are different codes.
            is_number = is_number & (known.typed_fractions | ~has_fraction)
        elif not known.typed_fractions and (count > 1).any():
            remedy = "give the column as text"
            self._refuse(count > 1, f"a number that the fit saw in several spellings; {remedy}")
        return np.where(is_number & (count == 1), first, keys)

    def categories(self, known: Known | None = None) -> Keys:
        """The key of each row's value, or of each item of its list."""
        if not _is_list(self.array.type):
            return self.single_categories(known)
        counts, items = self._flat()
        try:
            found = self._with(items).single_categories(known)
        except InvalidRowsError as error:
            rows = np.unique(np.repeat(np.arange(len(self)), counts)[error.rows])
            raise InvalidRowsError(error.cause, rows.tolist(), self.name) from None
        return Keys(_sums(found.counts, counts), found.hashes)

    def single_categories(self, known: Known | None = None) -> Keys:
        """The key of each row's value."""
        places = self.distinct[0]
        return Keys((places >= 0).astype(np.int64), self._keys(known)[places[places >= 0]])

    def category_names(self, most: int, among: Array | None = None) -> dict[int, str]:
        """The distinct texts with the smallest keys, of all or of those that `among` marks."""
        keys = self.spelled.keys
        places = np.arange(len(keys)) if among is None else np.flatnonzero(among)
        smallest, firsts = np.unique(keys[places], return_index=True)
        names = self.distinct[1].take(places[firsts[:most]]).to_pylist()
        pairs = zip(smallest[:most].tolist(), names, strict=True)
        return {key: name[:MOST_NAME_LENGTH] for key, name in pairs}

    def words(self, *, only_of_phrases: bool = False) -> Keys:
        """The keys of the words in lower case. A Chinese or Japanese character is a word."""
        spaced = texts = self.distinct[1]
        if not pc.all(pc.string_is_ascii(texts)).as_py():
            ideograph = r"([\p{Han}\p{Hiragana}\p{Katakana}])"
            spaced = pc.replace_substring_regex(texts, ideograph, r" \1 ")
        if only_of_phrases:
            spaced = pc.if_else(matches(spaced, r"\s"), spaced, pa.scalar(None, TEXT))
        letters = pc.replace_substring_regex(pc.utf8_lower(spaced), r"[^\p{L}\p{M}\p{N}]+", " ")
        by_text = self._with(pc.split_pattern(letters, " ")).categories()
        return self._keys_by_row(by_text)

    def characters(self) -> Keys:
        """The keys of the short runs of characters in each row's text."""
        texts = self.distinct[1]
        owners, hashes = character_runs(texts)
        return self._keys_by_row(Keys(np.bincount(owners, minlength=len(texts)), hashes))

    def _keys_by_row(self, by_text: Keys) -> Keys:
        places = self.distinct[0]
        counts = np.append(by_text.counts, 0)[places]
        starts = np.append(np.cumsum(by_text.counts) - by_text.counts, 0)[places]
        return Keys(counts, by_text.hashes[np.repeat(starts, counts) + places_within(counts)])

    def entries(self) -> Entries:
        """Arrays or Vectors, which stay as sparse as they are."""
        if not self._expect("arrays of numbers", ARRAYS):
            nothing = np.empty(0, np.int64)
            return Entries(np.full(len(self), -1), nothing, nothing, np.empty(0))
        is_present = self.array.is_valid().to_numpy(zero_copy_only=False)
        fields = {}
        if pa.types.is_struct(self.array.type):
            parts = zip(self.array.type, self.array.flatten(), strict=True)
            fields = {field.name: RawColumn(self.name, part) for field, part in parts}
        counts, values = fields.get("values", self)._flat()
        lengths, places = counts, places_within(counts)
        if fields:
            kinds = fields["type"].numbers()
            is_present = is_present & ~np.isnan(kinds)
            if (is_sparse := kinds == 0).any():
                lengths = np.where(is_sparse, fields["size"].numbers(), counts).astype(np.int64)
                stored, indices = fields["indices"]._flat()
                places[np.repeat(is_sparse, counts)] = indices.to_numpy()[
                    np.repeat(is_sparse, stored)
                ]
        rows = np.repeat(np.arange(len(self)), counts)
        numbers = RawColumn(self.name, values).numbers()
        return Entries(np.where(is_present, lengths, -1), rows, places, numbers)

    def _flat(self) -> tuple[Array, pa.Array]:
        """For lists of any depth: how many single values each row has, and all those values."""
        values, ends = self.array, np.arange(len(self) + 1)
        while _is_list(values.type):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            values, ends = values.flatten(), np.concatenate([[0], np.cumsum(lengths)])[ends]
        return np.diff(ends), values


def _sums(values: Array, counts: Array) -> Array:
    """The sum of each run of these lengths."""
    totals = np.append(0, np.cumsum(values))
    return np.asarray(np.diff(totals[np.append(0, np.cumsum(counts))]))


def _respelled(texts: pa.Array, changes: Mapping[str, str | None]) -> pa.Array:
    places = pc.index_in(texts, pa.array(list(changes), TEXT))
    if places.null_count == len(texts):
        return texts
    return pc.if_else(places.is_null(), texts, pa.array(changes.values(), TEXT).take(places))


def _written_time(seconds: float) -> str:
    whole, rest = divmod(seconds, 1)
    time = np.datetime64(int(whole), "s") + np.timedelta64(round(rest * 10**6), "us")
    return str(time).replace("T", " ").removesuffix(".000000").removesuffix(" 00:00:00")


def _floats(array: pa.Array) -> Array:
    return np.asarray(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)

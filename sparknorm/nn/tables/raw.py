"""A column of a Spark, pandas or Arrow table, read as numbers, times, categories or words.

All of them pass through Arrow and then through the same functions, which give the same values for
every way in which a table may hold them: 7, 7.0, "7" and Decimal("7") are one number and one
category, and NaN, None, NaT, "" and "NA" are all null.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.errors import DataError, SchemaError, ShapeError
from sparknorm.hashing import GOLDEN_GAMMA, mix
from sparknorm.nn.tables import dates
from sparknorm.nn.tables.tally import HASH_BITS

NUMBERS, BOOLEANS, TEXTS, TIMES = "numbers", "booleans", "text", "times"
ARRAYS, LISTS, NULLS = "arrays", "lists of text", "nulls"

_VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)
_TEXT = pa.large_string()
_NO_TEXT = pa.scalar(None, _TEXT)
# What pandas reads from a CSV file as null, while Spark keeps it as text.
_MISSING = pa.array(
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"], _TEXT
)
_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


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


def column_names(table: Any) -> list[str]:
    if isinstance(table, pa.Table | pa.RecordBatch):
        return list(table.schema.names)
    if isinstance(table, Mapping) or hasattr(table, "iloc") and table.ndim == 2:  # noqa: RUF021
        return [str(name) for name in table]
    raise DataError(
        "a TableEncoder takes a pandas DataFrame, a pyarrow Table or a dict of columns, "
        f"not {type(table).__name__}"
    )


def columns_of(table: Any, wanted: Sequence[str]) -> "list[RawColumn]":
    """The named columns, wherever they stand."""
    names = column_names(table)
    uses, places = Counter(names), {name: place for place, name in enumerate(names)}
    for name in wanted:
        if not uses[name]:
            raise SchemaError(f"there is no column {name!r}; {checks.suggestion(name, names)}")
        if uses[name] > 1:
            raise SchemaError(f"{uses[name]} columns are named {name!r}")
    if isinstance(table, pa.Table | pa.RecordBatch):
        stored = table.columns
    else:
        stored = [values for _, values in table.items()]
    found = [RawColumn(name, _as_arrow(name, stored[places[name]])) for name in wanted]
    if len(lengths := sorted({len(column) for column in found})) > 1:
        raise DataError(f"the columns have {lengths[0]} and {lengths[-1]} rows")
    return found


def _as_arrow(name: str, values: Any) -> Any:
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise DataError(f"column {name!r} needs a value for each row; put one value in a list")
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):
            values = _from_objects(name, list(values))
    if isinstance(values, pa.ChunkedArray):
        values = values.cast(_TEXT) if pa.types.is_string(values.type) else values
        values = values.combine_chunks()
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _from_objects(name: str, items: list[Any]) -> Any:
    """Spark's Vectors, nested NumPy arrays, or single values of mixed types, as text."""
    items = [None if _is_missing(item) else item for item in items]
    if any(hasattr(item, "toArray") for item in items):
        return pa.array([None if item is None else _vector(item) for item in items], _VECTOR)
    if all(item is None or isinstance(item, list | np.ndarray) for item in items):
        return pa.array([None if item is None else np.ravel(item).tolist() for item in items])
    if odd := [item for item in items if isinstance(item, Mapping | list | np.ndarray | set)]:
        raise SchemaError(f"column {name!r} holds {odd[0]!r:.60}, which cannot be encoded")
    return pa.array([None if item is None else str(item) for item in items], _TEXT)


def _is_missing(item: Any) -> bool:
    is_nan = isinstance(item, float | np.floating) and item != item
    return item is None or is_nan or type(item).__name__ in ("NAType", "NaTType")


def _vector(item: Any) -> dict[str, Any]:
    if hasattr(item, "indices"):
        return {"type": 0, "size": item.size, "indices": item.indices, "values": item.values}
    return {"type": 1, "values": np.asarray(item, np.float64)}


class RawColumn:
    """Each reading takes every type that can mean it, and otherwise names the column."""

    def __init__(self, name: str, array: Any) -> None:
        self.name = name
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def slice(self, start: int, rows: int) -> "RawColumn":
        return RawColumn(self.name, self._array.slice(start, rows))

    def where(self, kept: Array) -> "RawColumn":
        if kept.shape != (len(self),):
            raise ShapeError(f"there are {len(self)} rows, but marks of shape {kept.shape}")
        return RawColumn(self.name, self._array.filter(pa.array(kept)))

    @cached_property
    def holds(self) -> str:
        """What the type says that the column holds."""
        kind, types = self._array.type, pa.types
        if types.is_struct(kind) and {f.name for f in kind} == {f.name for f in _VECTOR}:
            return ARRAYS
        if _is_list(kind):
            items = RawColumn(self.name, self._flat()[1]).holds
            return LISTS if items in (TEXTS, TIMES) else ARRAYS
        tests = {
            NULLS: [types.is_null],
            BOOLEANS: [types.is_boolean],
            NUMBERS: [types.is_integer, types.is_floating, types.is_decimal, types.is_duration],
            TEXTS: [types.is_string, types.is_large_string, lambda _: str(kind) == "string_view"],
            TIMES: [types.is_timestamp, types.is_date],
        }
        for holds, checks_of_type in tests.items():
            if any(test(kind) for test in checks_of_type):
                return holds
        raise SchemaError(f"column {self.name!r} has the type {kind}, which cannot be encoded")

    @property
    def holds_integer_lists(self) -> bool:
        return _is_list(self._array.type) and pa.types.is_integer(self._flat()[1].type)

    @property
    def needs_date_order(self) -> bool:
        return self.holds == TEXTS and dates.end_in_years(self._distinct[1])

    def is_null(self) -> Array:
        if self.holds == TEXTS:
            return np.asarray(self._distinct[0] < 0)
        return np.asarray(self._array.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))

    def _expect(self, wanted: str, *usable: str) -> bool:
        """Whether there is any value to read. Nulls suit every reading, whatever their type."""
        if self._array.null_count == len(self):
            return False
        if self.holds not in usable:
            raise SchemaError(f"column {self.name!r} holds {self.holds}, where {wanted} are needed")
        return True

    def numbers(self) -> Array:
        """Float64, with NaN for null. A boolean is 0 or 1, and a duration counts seconds."""
        if not self._expect(NUMBERS, NUMBERS, BOOLEANS, TEXTS):
            return np.full(len(self), np.nan)
        array = self._array
        if self.holds == TEXTS:
            return self._parsed(_text_as_numbers, "a number")
        if pa.types.is_duration(array.type):
            return _seconds(array)
        if pa.types.is_decimal(array.type):
            array = array.cast(pa.string())  # Arrow's direct cast may be off in the last bit.
        return _floats(array)

    def times(self, order: str | None = None) -> Array:
        """Seconds since 1970 in UTC, with NaN for null. A time without a zone is in UTC.

        `order` is one of `DATE_ORDERS`, and says how to read a text such as 03/04/2024.
        """
        if not self._expect("dates or timestamps", TIMES, TEXTS):
            return np.full(len(self), np.nan)
        if self.holds == TEXTS:
            form = f"with the {order}" if order else "in the form 2024-01-31 12:00:00"
            return self._parsed(
                lambda texts: _seconds(dates.timestamps(texts, order)), f"a date or a time {form}"
            )
        is_date = pa.types.is_date(self._array.type)
        return _seconds(self._array.cast(pa.timestamp("ms")) if is_date else self._array)

    def _parsed(self, parse: Callable[[Any], Array], expected: str) -> Array:
        places, texts = self._distinct
        # Most text is neither number nor date, and its first value shows that.
        if not _can(parse, texts[:1]):
            texts = texts[:1]
        try:
            return np.append(parse(texts), np.nan)[places]
        except pa.ArrowInvalid:
            while len(texts) > 1:  # Halve the texts down to the first that is at fault.
                first, second = texts[: len(texts) // 2], texts[len(texts) // 2 :]
                texts = second if _can(parse, first) else first
            raise DataError(
                f"column {self.name!r} holds {texts[0].as_py()!r:.60}, which is not {expected}"
            ) from None

    @cached_property
    def _distinct(self) -> tuple[Array, Any]:
        """Each row's place among the different texts, or -1 for null; and those texts."""
        array = self._array
        if not self._expect("single values", NUMBERS, BOOLEANS, TEXTS, TIMES):
            array = pa.nulls(len(self), _TEXT)
        elif self.holds == TIMES:
            array = pa.array(self.times(), from_pandas=True)
        if not pa.types.is_floating(array.type):
            array = array.cast(_TEXT)
        encoded = array.dictionary_encode()
        places = encoded.indices.fill_null(-1).to_numpy()
        texts = _canonical(encoded.dictionary)
        is_null = np.append(texts.is_null().to_numpy(zero_copy_only=False), True)
        return np.where(is_null, -1, np.cumsum(~is_null) - 1)[places], texts.drop_null()

    def categories(self) -> Keys:
        """The hash of each row's value, or of each item of its list."""
        if _is_list(self._array.type):
            counts, items = self._flat()
            found = RawColumn(self.name, items).categories()
            kept = np.concatenate([[0], np.cumsum(found.counts)])
            return Keys(np.diff(kept[np.concatenate([[0], np.cumsum(counts)])]), found.hashes)
        return self.single_categories()

    def single_categories(self) -> Keys:
        """The hash of each row's value."""
        places, texts = self._distinct
        return Keys((places >= 0).astype(np.int64), _text_hashes(texts)[places[places >= 0]])

    def category_names(self, most: int) -> dict[int, str]:
        """The texts with the smallest hashes."""
        texts = self._distinct[1]
        hashes, places = np.unique(_text_hashes(texts), return_index=True)
        names = texts.take(pa.array(places[:most])).to_pylist()
        return {key: name[:80] for key, name in zip(hashes.tolist(), names, strict=False)}

    def words(self, *, only_of_phrases: bool = False) -> Keys:
        """The hashes of the words in lower case. A Chinese or Japanese character is a word."""
        places, texts = self._distinct
        spaced = pc.replace_substring_regex(texts, r"([\p{Han}\p{Hiragana}\p{Katakana}])", r" \1 ")
        if only_of_phrases:
            spaced = pc.if_else(pc.match_substring_regex(spaced, r"\s"), spaced, _NO_TEXT)
        letters = pc.replace_substring_regex(pc.utf8_lower(spaced), r"[^\p{L}\p{M}\p{N}]+", " ")
        by_text = RawColumn(self.name, pc.split_pattern(letters, " ")).categories()
        counts = np.append(by_text.counts, 0)[places]
        starts = np.append(np.cumsum(by_text.counts) - by_text.counts, 0)[places]
        return Keys(counts, by_text.hashes[np.repeat(starts, counts) + _places_within(counts)])

    def entries(self) -> Entries:
        """Arrays or Vectors, which stay as sparse as they are."""
        if not self._expect("arrays of numbers", ARRAYS):
            nothing = np.empty(0, np.int64)
            return Entries(np.full(len(self), -1), nothing, nothing, np.empty(0))
        is_present = self._array.is_valid().to_numpy(zero_copy_only=False)
        fields = {}
        if pa.types.is_struct(self._array.type):
            parts = zip(self._array.type, self._array.flatten(), strict=True)
            fields = {field.name: RawColumn(self.name, part) for field, part in parts}
        counts, values = fields.get("values", self)._flat()
        lengths, places = counts, _places_within(counts)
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

    def _flat(self) -> tuple[Array, Any]:
        """For lists of any depth: how many single values each row has, and all those values."""
        values, ends = self._array, np.arange(len(self) + 1)
        while _is_list(values.type):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            values, ends = values.flatten(), np.concatenate([[0], np.cumsum(lengths)])[ends]
        return np.diff(ends), values


def integer_hashes(values: Array) -> Array:
    return mix(values.astype(np.uint64) + GOLDEN_GAMMA) >> np.uint64(64 - HASH_BITS)


def _text_hashes(texts: Any) -> Array:
    """The sum of a hash of each byte and its place, mixed. Saved models depend on it."""
    if not len(texts):
        return np.empty(0, np.uint64)
    _, offsets, content = texts.cast(_TEXT).buffers()
    ends = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    letters = np.frombuffer(content, np.uint8)[ends[0] : ends[-1]]
    terms = mix((_places_within(np.diff(ends)) << 8 | letters).astype(np.uint64) + GOLDEN_GAMMA)
    return integer_hashes(np.add.reduceat(terms, ends[:-1] - ends[0]))


def _places_within(counts: Array) -> Array:
    """0, 1, 2, ... for each run of these lengths."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def _canonical(values: Any) -> Any:
    """Text as it would be after a reader of CSV files had parsed it and it was written again."""
    if pa.types.is_floating(values.type):
        numbers = _floats(values)
        is_whole = (np.abs(numbers) < 2.0**63) & (numbers == np.floor(numbers))
        whole = pa.array(np.where(is_whole, numbers, 0).astype(np.int64)).cast(_TEXT)
        values = pc.if_else(is_whole, whole, pa.array(numbers, from_pandas=True).cast(_TEXT))
    texts = pc.utf8_trim_whitespace(values)
    for pattern, plain in (
        (r"^(-?)0*(\d+)(?:\.0*|(\.\d*[1-9])0*)?$", r"\1\2\3"),
        ("^(?:True|TRUE)$", "true"),
        ("^(?:False|FALSE)$", "false"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, plain)
    return pc.if_else(pc.is_in(texts, _MISSING), _NO_TEXT, texts)


def _text_as_numbers(texts: Any) -> Array:
    for word, digit in ("^true$", "1"), ("^false$", "0"):
        texts = pc.replace_substring_regex(texts, word, digit)
    return _floats(texts)


def _can(parse: Callable[[Any], Array], texts: Any) -> bool:
    try:
        parse(texts)
    except pa.ArrowInvalid:
        return False
    return True


def _floats(array: Any) -> Array:
    return np.asarray(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _seconds(array: Any) -> Array:
    """Timestamps or durations, cut to Spark's microseconds, the same in every unit."""
    ticks = array.cast(pa.int64()).fill_null(0).to_numpy()
    per_second = _TICKS_A_SECOND[array.type.unit]
    whole, rest = np.divmod(ticks, per_second)
    seconds = whole + (rest * 10**6 // per_second) / 10**6
    return np.where(array.is_valid().to_numpy(zero_copy_only=False), seconds, np.nan)


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)

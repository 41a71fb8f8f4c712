"""What a fitted encoder knows of each column, and how that turns a value into codes.

A code is one float that the encoder later widens: a position among bins, the slot of a category,
or a value that is used as it is. Codes take no learned weights, so a fit computes them only once.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.fields import buffer, config
from sparknorm.core.module import Module
from sparknorm.errors import DataError, InvalidRowsError, SchemaError
from sparknorm.hashing import mix

if TYPE_CHECKING:
    import pyarrow as pa

    from sparknorm.nn.tables.raw import Entries, Keys, Known, RawColumn

# Up to so many categories are one-hot. The next layer's weights are then their embedding.
MOST_ONE_HOT = 64
TIME_PARTS = ("instant", "day of the year", "day of the month", "weekday", "time of day")
DATE_ORDERS = DAY_FIRST, MONTH_FIRST = "day first", "month first"
NOTATIONS = DECIMAL_POINT, DECIMAL_COMMA = "decimal point", "decimal comma"
# Where the fit saw no number that tells, as in "5 €", each cell must tell by itself.
EITHER_NOTATION = "decimal point or comma"
# The unit of a column that held durations, which count seconds.
DURATION = "duration"
# A coding keeps so many characters of a cell's text.
MOST_NAME_LENGTH = 80
# The version of the rules by which a value gets its key.
KEY_RULES = 2

_SECONDS_A_DAY = 86_400
MOST_DEVIATIONS = 8.0
SOFT_DEVIATIONS = 3.0
# A key travels as a float32, which holds whole numbers of so many bits.
KEY_BITS = 24
_COUNT = checks.integer(0)
_COUNTS = checks.sequence(_COUNT)


class Use(Enum):
    """How the encoder widens a code."""

    RAMPS = "for each bin, how much of it lies below the value"
    ONE_HOT = "a 1 in the place of the slot, or none for slot 0"
    PLAIN = "the code itself"
    EMBEDDED = "the slot's row of the embedding"
    BAG = "the code counts (slot, weight) pairs, whose weighted rows of the embedding are added"
    KEY = "a hash of the value, by which statistics of the label are looked up"
    TIME_KEY = "the key of a day or an hour, which later rows will not share"


class Coded(NamedTuple):
    """One column's codes (rows, codes), and for a bag its pairs, row after row."""

    codes: Array
    pairs: Array | None = None


class Coding(Module):
    """`rows` counts the rows of the fit, and `nulls` those without a value in this column."""

    column: str = config(checks.text)
    rows: int = config(_COUNT)
    nulls: int = config(_COUNT)

    def uses(self) -> Iterator[tuple[Use, int]]:
        """The use of each code, with its number of bins or slots."""
        raise NotImplementedError

    def code(self, column: RawColumn) -> Coded:
        """The codes of all rows, made a bounded piece at a time."""
        coded, invalid, cause, start = [], [], "", 0
        for piece in column.pieces():
            try:
                coded.append(self._code(piece))
            except InvalidRowsError as error:
                cause = cause or error.cause
                invalid += [start + row for row in error.rows]
            start += len(piece)
        if invalid:
            raise InvalidRowsError(cause, invalid, self.column)
        if len(coded) == 1:
            return coded[0]
        codes, pairs = zip(*coded, strict=True)
        return Coded(np.concatenate(codes), None if pairs[0] is None else np.concatenate(pairs))

    def _code(self, column: RawColumn) -> Coded:
        raise NotImplementedError

    def account(self) -> str:
        """A few words on the treatment, for a summary."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{self.column!r}: {self.account()}"


def time_parts(seconds: Array) -> Array:
    """(rows, parts) in the order of `TIME_PARTS`."""
    days = np.floor(np.nan_to_num(seconds) / _SECONDS_A_DAY).astype(np.int64)
    dates = days.view("datetime64[D]")
    within = [(dates - dates.astype(f"datetime64[{unit}]")).astype(np.int64) for unit in "YM"]
    parts = np.column_stack([seconds, *within, (days + 3) % 7, seconds - days * _SECONDS_A_DAY])
    return np.where(np.isnan(seconds)[:, None], np.nan, parts)


class _Numeric(Coding):
    """How the fit found the column's values to be written.

    Numbers as text are in the `notation`, and may carry the `unit`, a currency or percent sign.
    The unit `DURATION` takes only durations. The texts in `missing` count as null. Integers too
    close for floats count from `origin`.
    """

    notation: str | None = config(
        checks.optional(checks.one_of(*NOTATIONS, EITHER_NOTATION)),
        default=None,
        kw_only=True,
        omit_default=True,
    )
    unit: str | None = config(
        checks.optional(checks.text), default=None, kw_only=True, omit_default=True
    )
    missing: tuple[str, ...] = config(
        checks.sequence(checks.text), default=(), kw_only=True, omit_default=True
    )
    origin: str | None = config(
        checks.optional(checks.text), default=None, kw_only=True, omit_default=True
    )

    def _numbers(self, column: RawColumn) -> Array:
        if self.unit == DURATION:
            return column.durations()[:, None]
        numbers = column.numbers(self.notation, self.unit or "", self.missing)
        return (column.offsets(int(self.origin), numbers) if self.origin else numbers)[:, None]

    def _as_written(self) -> str:
        notes = [f", {note}" for note in (self.notation, self.unit) if note]
        if self.missing:
            notes.append(f"; {', '.join(map(repr, self.missing))} read as missing")
        return "".join(notes)


class Binned(_Numeric):
    """Numbers by their position among the edges of bins, which stops at the first and the last.

    A column has one part if it holds numbers, `TIME_PARTS` if times, and one for each element if
    arrays. Part i has `edge_counts[i]` of the `edges`, and `counts` has the rows above the edge
    before and up to each. A null stands at the median, and raises a flag if the fit saw any.
    `mean` and `variance` (with ddof 0) are those of a number or of an instant. `date_order` is
    how the fit found dates such as 03/04/2024 to be written.

    With `scales`, each part also gives its distance from the median in that unit, which levels
    off at 3. With `distinct`, the number of different values, the first part also gives a key.

    `new_numbers` are ids above the last edge that updates have added, from `new_counts` rows. Each
    has a position of its own past the bins, and a one-hot feature.
    """

    reading: str = config(checks.one_of("number", "time", "array"))
    edge_counts: tuple[int, ...] = config(_COUNTS)
    flagged: tuple[int, ...] = config(_COUNTS)
    mean: float | None = config(checks.optional(checks.number()))
    variance: float | None = config(checks.optional(checks.number(0, finite=False)))
    edges: Array = buffer(lambda m: (sum(m.edge_counts),))
    counts: Array = buffer(lambda m: (sum(m.edge_counts),))
    medians: Array = buffer(lambda m: (len(m.edge_counts),))
    date_order: str | None = config(
        checks.optional(checks.one_of(*DATE_ORDERS)), default=None, kw_only=True
    )
    scales: Array | None = buffer(default=None)
    distinct: int = config(_COUNT, default=0, kw_only=True, omit_default=True)
    new_numbers: tuple[float, ...] = config(
        checks.sequence(checks.number()), default=(), kw_only=True, omit_default=True
    )
    new_counts: tuple[int, ...] = config(_COUNTS, default=(), kw_only=True, omit_default=True)

    def uses(self) -> Iterator[tuple[Use, int]]:
        yield from ((Use.RAMPS, count - 1) for count in self.edge_counts if count > 1)
        yield from ((Use.PLAIN, 1) for _ in self.flagged)
        if self.scales is not None:
            yield from ((Use.PLAIN, 1) for count in self.edge_counts if count > 1)
        if self.distinct:
            yield Use.TIME_KEY if self.reading == "time" else Use.KEY, self.distinct

    def values(self, column: RawColumn) -> Array:
        """(rows, parts), with NaN for null."""
        if self.reading == "array":
            return _checked(self, column.entries(), len(self.medians), shorter=True).dense(
                len(self.medians)
            )
        if self.reading == "time":
            return time_parts(column.times(self.date_order, self.missing))
        return self._numbers(column)

    def _code(self, column: RawColumn) -> Coded:
        return Coded(self.codes_of_values(self.values(column)))

    def codes_of_values(self, values: Array) -> Array:
        is_null = np.isnan(values)
        filled = np.where(is_null, self.medians, values)
        by_part = np.split(self.edges, np.cumsum(self.edge_counts)[:-1])
        varied = [part for part, edges in enumerate(by_part) if len(edges) > 1]
        codes = [_positions(filled[:, part], by_part[part]) for part in varied]
        for position, number in enumerate(self.new_numbers, len(self.edges)):
            codes[0][values[:, 0] == number] = position
        codes.append(is_null[:, list(self.flagged)])
        if self.scales is not None:
            for part in varied:
                within = np.clip(filled[:, part], by_part[part][0], by_part[part][-1])
                scores = np.clip((within - self.medians[part]) / self.scales[part], -1e9, 1e9)
                codes.append(scores / np.sqrt(1 + np.square(scores / SOFT_DEVIATIONS)))
        if self.distinct:
            whole = np.clip(np.nan_to_num(values[:, 0], nan=np.inf), -(2.0**62), 2.0**62)
            codes.append(key_codes(whole.astype(np.int64).view(np.uint64)))
        return np.column_stack(codes)

    def account(self) -> str:
        bins = sum(max(count - 1, 0) for count in self.edge_counts)
        if self.reading == "time":
            parts = zip(TIME_PARTS, self.edge_counts, strict=True)
            used = ", ".join(name for name, count in parts if count > 1) or "null or not"
            what = f"time, {self.date_order}" if self.date_order else "time"
            return f"{what}: {used}{self._as_written()}"
        what = "number" if self.reading == "number" else f"{len(self.medians)} numbers"
        return f"{what} in {bins:,} bin{'s' * (bins != 1)}{self._as_written()}"


def _positions(values: Array, edges: Array) -> Array:
    values = np.clip(values, edges[0], edges[-1])
    bins = np.minimum(np.searchsorted(edges, values, side="right"), len(edges) - 1) - 1
    return np.asarray(bins + (values - edges[bins]) / (edges[bins + 1] - edges[bins]))


class Scaled(_Numeric):
    """Numbers or arrays as z-scores, cut off at 8 deviations. A null stands at the mean."""

    is_array: bool = config(checks.flag)
    mean: Array = buffer()
    deviation: Array = buffer()

    def uses(self) -> Iterator[tuple[Use, int]]:
        return iter([(Use.PLAIN, 1)] * (len(self.mean) + bool(self.nulls)))

    def values(self, column: RawColumn) -> Array:
        """(rows, numbers), with NaN for null."""
        if self.is_array:
            return _checked(self, column.entries(), len(self.mean)).dense(len(self.mean))
        return self._numbers(column)

    def _code(self, column: RawColumn) -> Coded:
        values = self.values(column)
        scores = (values - self.mean) / np.where(self.deviation > 0, self.deviation, 1)
        scores = np.clip(np.nan_to_num(scores), -MOST_DEVIATIONS, MOST_DEVIATIONS)
        flags = [np.isnan(values).all(axis=1)] if self.nulls else []
        return Coded(np.column_stack([np.where(self.deviation > 0, scores, 0), *flags]))

    def account(self) -> str:
        what = f"{len(self.mean):,} numbers" if self.is_array else "number"
        return f"{what}, scaled{self._as_written()}"


class _Keyed(Coding):
    """Slot i + 1 belongs to the hash that, less its last `shift` bits, is `keys[i]`.

    All others share slot 0. `counts` has the rows of each slot in the fit. `rules` is the version
    of the rules that made the keys. `source` is what the fit saw: "integers" in any type, typed
    "fractions", typed "times", or else "text". With `distinct`, the number of different values,
    each value also gives a key code, however rare it is. The keys are sorted, but for the last
    `appended` ones, which updates have added.
    """

    shift: int = config(_COUNT)
    keys: Array = buffer()
    counts: Array = buffer(lambda m: (len(m.keys) + 1,))
    rules: int = config(checks.integer(1), default=1, kw_only=True, omit_default=True)
    source: str = config(
        checks.one_of("text", "integers", "fractions", "times"),
        default="text",
        kw_only=True,
        omit_default=True,
    )
    distinct: int = config(_COUNT, default=0, kw_only=True, omit_default=True)
    appended: int = config(_COUNT, default=0, kw_only=True, omit_default=True)

    def _as_fitted(self, column: RawColumn) -> RawColumn:
        """The column as the fit would have seen it."""
        from sparknorm.nn.tables.first_rules import FirstRulesColumn
        from sparknorm.nn.tables.texts import NULL_SPELLINGS

        if self.rules == 1:
            return FirstRulesColumn(column.name, column.array)
        if self.source == "text":
            return column
        column = column.without(NULL_SPELLINGS)
        return column.as_times() if self.source == "times" else column

    def _known(self) -> Known | None:
        from sparknorm.nn.tables.raw import Known

        keys = np.sort(self.keys, kind="stable") if self.appended else self.keys
        return None if self.shift else Known(keys, self.source == "fractions")

    def is_null(self, column: RawColumn) -> Array:
        return self._as_fitted(column).is_null()

    def slots(self, hashes: Array) -> Array:
        keys = (hashes >> np.uint64(self.shift)).astype(np.float64)
        if not len(self.keys):
            return np.zeros(len(keys), np.int64)
        order = np.argsort(self.keys, kind="stable") if self.appended else None
        places = np.minimum(np.searchsorted(self.keys, keys, sorter=order), len(self.keys) - 1)
        places = places if order is None else order[places]
        return np.where(self.keys[places] == keys, places + 1, 0)

    def _counted(self, what: str) -> str:
        return f"{len(self.keys):,} {'hash buckets of ' * bool(self.shift)}{what}"


class Categories(_Keyed):
    """One category a row. Null has a slot if the fit saw any, and else counts as unseen.

    In the codes that slot comes before those of appended keys, so that an update changes no code.
    `category_names` has the text of each key, if there are few. Where those are not all the texts
    that have a slot or a key code of their own, `vocabulary` has them, up to a limit. It is
    for an export to a runtime that cannot hash them, and holds four bytes of JSON in each number.
    """

    category_names: tuple[str, ...] = config(checks.sequence(checks.text))
    vocabulary: Array | None = buffer(default=None)

    def texts(self) -> list[str]:
        """The texts of the categories, as far as they were kept."""
        if self.vocabulary is None:
            return list(self.category_names)
        return list(json.loads(self.vocabulary.astype("<u4").tobytes()))

    def keep_texts(self, texts: pa.Array) -> None:
        """Remember those of these different texts that do not count as unseen."""
        from sparknorm.nn.tables.spellings import spelled

        if not self.distinct:
            texts = texts.filter(self.slots(spelled(texts).keys) > 0)
        kept = sorted(texts.to_pylist())
        if kept != sorted(self.category_names):
            listing = json.dumps(kept, ensure_ascii=False, separators=(",", ":")).encode()
            words = np.frombuffer(listing + b" " * (-len(listing) % 4), "<u4")
            self.vocabulary = words.astype(np.float64)

    def uses(self) -> Iterator[tuple[Use, int]]:
        slots = 1 + len(self.keys) + bool(self.nulls)
        yield Use.ONE_HOT if len(self.keys) - self.appended <= MOST_ONE_HOT else Use.EMBEDDED, slots
        if self.distinct:
            yield Use.KEY, self.distinct

    def keys_in(self, column: RawColumn) -> Keys:
        return self._as_fitted(column).single_categories(self._known())

    def _code(self, column: RawColumn) -> Coded:
        found = self.keys_in(column)
        slots = np.full(len(column), len(self.keys) + 1 if self.nulls else 0)
        slots[found.counts > 0] = self.slots(found.hashes)
        keys = [_keys_by_row(found)] if self.distinct else []
        return Coded(np.column_stack([self.slot_codes(slots), *keys]))

    def codes_of_slots(self, slots: Array) -> Array:
        """The codes of a value in each of these slots, where null has the last."""
        # The rare categories of slot 0 have no stored hash, so they count as unseen.
        hashes = np.concatenate([[1], self.keys, [0]]).astype(np.uint64)[slots]
        keys = [key_codes(hashes)] if self.distinct else []
        return np.column_stack([self.slot_codes(slots), *keys])

    def slot_codes(self, slots: Array) -> Array:
        if not (self.nulls and self.appended):
            return slots
        of_null = len(self.keys) - self.appended + 1
        return np.where(slots > len(self.keys), of_null, slots + (slots >= of_null))

    def account(self) -> str:
        return self._counted("categories")


class Bag(_Keyed):
    """Any number of words, runs of characters, items of a list, or entries of a sparse Vector.

    Each weighs 1 / sqrt(their number), and an entry also its value over the `largest` that the fit
    saw there. `width` is the size of the Vectors. Keys without a slot are passed over.
    """

    reading: str = config(checks.one_of("words", "characters", "items", "entries"))
    width: int | None = config(checks.optional(_COUNT))
    largest: Array | None = buffer(lambda m: None if m.width is None else m.keys.shape)

    def uses(self) -> Iterator[tuple[Use, int]]:
        yield Use.BAG, len(self.keys)
        yield from [(Use.PLAIN, 1)] * bool(self.nulls)
        if self.distinct:
            yield Use.KEY, self.distinct

    def keys_in(self, column: RawColumn) -> Keys:
        if self.width is not None:
            return _checked(self, column.entries(), self.width).nonzero()
        column = self._as_fitted(column)
        if self.reading == "items" and column.holds == "text" and not column.is_null().all():
            raise SchemaError(f"column {self.column!r} holds text, where the fit saw lists")
        if self.reading == "characters":
            return column.characters()
        return column.words() if self.reading == "words" else column.categories(self._known())

    def _code(self, column: RawColumn) -> Coded:
        found = self.keys_in(column)
        slots = self.slots(found.hashes) - 1
        known = slots >= 0
        rows = np.repeat(np.arange(len(column)), found.counts)[known]
        counts = np.bincount(rows, minlength=len(column))
        weights = 1 / np.sqrt(counts[rows])
        if self.largest is not None and found.values is not None:
            weights *= np.clip(found.values[known] / self.largest[slots[known]], -2, 2)
        slots = slots[known]
        if self.reading == "words" and self.rules > 1:  # A long text repeats most of its words.
            pairs, times = np.unique(rows * len(self.keys) + slots, return_counts=True)
            rows, slots = np.divmod(pairs, max(len(self.keys), 1))
            weights = times / np.sqrt(counts[rows])
            counts = np.bincount(rows, minlength=len(column))
        flags = [self.is_null(column)] if self.nulls else []
        keys = [_keys_by_row(column.single_categories())] if self.distinct else []
        return Coded(np.column_stack([counts, *flags, *keys]), np.column_stack([slots, weights]))

    def account(self) -> str:
        names = {"words": "words", "characters": "runs of characters", "items": "list items"}
        what = names.get(self.reading)
        return self._counted(what or f"entries of {self.width:,}, sparse")


def key_codes(hashes: Array) -> Array:
    return np.asarray(mix(hashes) >> np.uint64(64 - KEY_BITS))


def _keys_by_row(categories: Keys) -> Array:
    codes = np.zeros(len(categories.counts))
    codes[categories.counts > 0] = key_codes(categories.hashes)
    return codes


def _checked(coding: Coding, entries: Entries, width: int, shorter: bool = False) -> Entries:
    """`entries`, if its rows are as long as in the fit."""
    lengths = entries.lengths[entries.lengths >= 0]
    wrong = lengths[lengths > width if shorter else lengths != width]
    if wrong.size:
        raise DataError(
            f"column {coding.column!r} has a row of length {wrong[0]}, where {width} is expected"
        )
    return entries

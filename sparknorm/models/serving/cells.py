"""The codes of one row, without the fixed cost of reading a column through Arrow.

A shortcut in plain Python takes the values whose reading is beyond doubt, and gives None for the
others. Those go to the coding itself.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime
from functools import lru_cache
from itertools import count
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from sparknorm.arrays import Array
from sparknorm.arrow_tables import TEXT, as_table
from sparknorm.frames.columns import in_time_zones
from sparknorm.hashing import GOLDEN_GAMMA
from sparknorm.models.serving import loops
from sparknorm.nn.tables import codings, dates
from sparknorm.nn.tables.coder import Layout
from sparknorm.nn.tables.codings import DECIMAL_POINT, Binned, Categories, Coding, Scaled
from sparknorm.nn.tables.module_coding import ModuleCoding
from sparknorm.nn.tables.raw import columns_of
from sparknorm.nn.tables.spellings import SPELLING_BITS
from sparknorm.nn.tables.tally import HASH_BITS
from sparknorm.nn.tables.texts import NULL_SPELLINGS

# A cell's numbers if it is binned and else its codes, and the flat pairs of its bag.
Cell: TypeAlias = tuple[Sequence[float], Sequence[float]]
Shortcut: TypeAlias = Callable[[object], list[float] | None]

# Together these bound the memory of the cells whose codes are remembered.
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 1 << 14, 64
# Values of one of these types have the same codes if they are equal, which times in zones do not.
_REMEMBERED_TYPES = {type(None), type(pd.NA), type(pd.NaT), bool, int, float, date, np.int64}
_NUMBER_TYPES = {bool, int, float, np.int32, np.int64, np.float32, np.float64}
_EXACT = 2**53
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,20})?")
# An integer as Python writes it, or ASCII without outer spaces that cannot be a number.
_PLAIN_CATEGORY = re.compile(r"0|-?[1-9][0-9]*|(?=.*[^-+.0-9eE])[!-~]([ -~]*[!-~])?")
_RESPELLED = {"True", "TRUE", "False", "FALSE", *NULL_SPELLINGS}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECONDS_A_DAY = 86_400
_GAMMA, _WORD = int(GOLDEN_GAMMA), 2**64 - 1


class RowCoder:
    """From a value for each of the `codings` to their packed codes, as a batch of one row."""

    def __init__(
        self, own: Sequence[Coding], zones: Mapping[str, str], dtype: np.dtype[np.floating]
    ) -> None:
        self._codings, self._zones, self._dtype = own, zones, dtype
        zoned = {name.lower() for name, zone in zones.items() if zone != "UTC"}
        self._shortcuts = [_shortcut(coding, coding.column.lower() in zoned) for coding in own]
        remembered = lru_cache(_MOST_REMEMBERED, typed=True)(self._read)
        # A column's module may change, unseen from here.
        self._remembered = [self._read if isinstance(c, ModuleCoding) else remembered for c in own]
        self._takes_floats = [
            type(c) is Binned and c.reading == "number" and _number(c, 1.0) is not None for c in own
        ]
        self._parts = _laid_out(own)
        self._code_count = Layout(own).code_count

    def __call__(self, values: Sequence[object]) -> Array:
        parts: list[object] = []
        pairs: list[float] = []
        for place, value in enumerate(values):
            is_number = type(value) is float or (type(value) is int and -_EXACT < value < _EXACT)
            if is_number and self._takes_floats[place]:
                parts.append(value)
                continue
            if type(value) is str:
                recurs = len(value) <= _LONGEST_REMEMBERED
            elif type(value) is float and math.isnan(value):
                value, recurs = math.nan, True  # A cache finds NaN only by its identity.
            else:
                recurs = type(value) in _REMEMBERED_TYPES
            own, bag = (self._remembered[place] if recurs else self._read)(place, value)
            parts += own
            pairs += bag
        codes = np.empty(self._code_count + len(pairs), self._dtype)
        loops.code_parts(np.array(parts, np.float64), *self._parts, codes)
        if pairs:
            codes[self._code_count :] = pairs
        return codes[None]

    def _read(self, place: int, value: object) -> Cell:
        parts = self._shortcuts[place](value)
        if parts is not None:
            return parts, ()
        coding = self._codings[place]
        table = in_time_zones(as_table({coding.column: [value]}), self._zones)
        (column,) = columns_of(table, [coding.column])
        if type(coding) is Binned:
            return coding.values(column)[0].tolist(), ()
        codes, pairs = coding.code(column)
        return codes[0].tolist(), () if pairs is None else pairs.reshape(-1).tolist()


def _laid_out(own: Sequence[Coding]) -> tuple[Array, Array, Array]:
    """The `parts`, `centers` and `edges` of `loops.code_parts`."""
    parts: list[Sequence[int]] = []
    centers: list[Sequence[float]] = []
    edges: list[float] = []
    places = count()
    for coding in own:
        if type(coding) is not Binned:
            parts += [(0, 0, next(places), -1, -1, -1, -1, 0, 0) for _ in coding.uses()]
            centers += [(0, 0) for _ in coding.uses()]
            continue
        ends = len(edges) + np.cumsum(coding.edge_counts)
        rows = np.column_stack([ends - coding.edge_counts, ends, np.full((len(ends), 7), -1)])
        varied = [part for part, size in enumerate(coding.edge_counts) if size > 1]
        scored, keyed = varied * (coding.scales is not None), [0] * bool(coding.distinct)
        for column, used in enumerate([varied, coding.flagged, scored, keyed], start=3):
            rows[list(used), column] = [next(places) for _ in used]
        rows[0, -2:] = ends[-1], ends[-1] + len(coding.new_numbers)
        parts += rows.tolist()
        scales = np.ones(len(ends)) if coding.scales is None else coding.scales
        centers += zip(coding.medians, scales, strict=True)
        edges += [*coding.edges, *coding.new_numbers]
    return np.array(parts, np.int64), np.array(centers, np.float64), np.array(edges, np.float64)


def _shortcut(coding: Coding, has_zone: bool) -> Shortcut:
    if type(coding) is Categories and coding.source != "times":
        return _CategoryShortcut(coding)
    if type(coding) is Binned and coding.reading == "time":
        return lambda value: _time_parts(_seconds(coding, value, has_zone))
    if type(coding) is Binned and coding.reading == "number":
        return lambda value: None if (number := _number(coding, value)) is None else [number]
    if type(coding) is Scaled and not coding.is_array:
        return _ScaledShortcut(coding)
    return lambda value: None


def _number(coding: Binned | Scaled, value: object) -> float | None:
    if coding.origin or coding.unit in ("%", codings.DURATION):
        return None
    if type(value) is str:
        is_plain = coding.notation in (None, DECIMAL_POINT) and _PLAIN_NUMBER.fullmatch(value)
        return float(value) if is_plain else None
    if type(value) not in _NUMBER_TYPES:
        return None
    assert isinstance(value, int | float | np.number)
    return float(value) if -_EXACT < value < _EXACT else None


def _seconds(coding: Binned, value: object, has_zone: bool) -> float | None:
    if type(value) is str:
        if not value.isascii() or value != value.strip():
            return None
        (seconds,) = dates.read(pa.array([value], TEXT), coding.date_order).tolist()
        return None if math.isnan(seconds) else seconds
    if type(value) is date:
        return float((value - _EPOCH.date()).days * _SECONDS_A_DAY)
    if type(value) is pd.Timestamp and not value.nanosecond and 1 < value.year < 9999:
        value = value.to_pydatetime()
    if type(value) is not datetime or (has_zone and value.tzinfo is None):
        return None
    since = (value if value.tzinfo else value.replace(tzinfo=UTC)) - _EPOCH
    return since.days * _SECONDS_A_DAY + since.seconds + since.microseconds / 10**6


def _time_parts(seconds: float | None) -> list[float] | None:
    if seconds is None:
        return None
    days = math.floor(seconds / _SECONDS_A_DAY)
    if not 1 <= days + _EPOCH.toordinal() <= date.max.toordinal():
        return None
    day = date.fromordinal(days + _EPOCH.toordinal())
    of_year = (day - day.replace(month=1, day=1)).days
    return [seconds, of_year, day.day - 1, day.weekday(), seconds - days * _SECONDS_A_DAY]


class _ScaledShortcut:
    def __init__(self, coding: Scaled) -> None:
        self._coding = coding
        self._mean, self._deviation = coding.mean.item(), coding.deviation.item()

    def __call__(self, value: object) -> list[float] | None:
        number = _number(self._coding, value)
        if number is None or not self._deviation > 0:
            return None
        score, most = (number - self._mean) / self._deviation, codings.MOST_DEVIATIONS
        return [min(max(score, -most), most), *[0.0] * bool(self._coding.nulls)]


class _CategoryShortcut:
    def __init__(self, coding: Categories) -> None:
        order = np.argsort(coding.keys)
        self._coding, self._keys = coding, coding.keys[order].astype(np.int64).tolist()
        self._slots = coding.slot_codes(order + 1).tolist()

    def __call__(self, value: object) -> list[float] | None:
        if isinstance(value, int | np.integer) and -_EXACT < value < _EXACT:
            value = str(value)
        if type(value) is not str or len(value) > _LONGEST_REMEMBERED:
            return None
        if value in _RESPELLED or not _PLAIN_CATEGORY.fullmatch(value):
            return None
        hashed = _text_hash(value)
        key = hashed >> self._coding.shift
        spellings = 1 if self._coding.shift else 1 << int(SPELLING_BITS)
        first = bisect_left(self._keys, key - key % spellings)
        end = bisect_left(self._keys, key - key % spellings + spellings)
        if self._keys[first:end] not in ([], [key]):  # The fit saw other spellings of a number.
            return None
        slot = self._slots[first] if end > first else 0
        return [slot, _mixed(hashed) >> 64 - codings.KEY_BITS] if self._coding.distinct else [slot]


def _mixed(key: int) -> int:
    """`hashing.mix` for one integer."""
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    key = (key ^ key >> 27) * 0x94D049BB133111EB & _WORD
    return key ^ key >> 31


def _text_hash(text: str) -> int:
    """`texts.text_hashes` for one text."""
    terms = (_mixed((place << 8 | byte) + _GAMMA) for place, byte in enumerate(text.encode()))
    return _mixed(sum(terms) + _GAMMA & _WORD) >> 64 - HASH_BITS

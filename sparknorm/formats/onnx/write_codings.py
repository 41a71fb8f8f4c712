"""From an input for each raw column to the codes that its coding gives.

Label statistics are found by a hash of the codes, so these must have the bits of the coding's own.
The formulas therefore work in double, in the coding's order.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from sparknorm.arrays import Array
from sparknorm.arrow_tables import TEXT
from sparknorm.errors import InvalidRowsError
from sparknorm.formats.onnx.builder import Builder
from sparknorm.formats.onnx.terms import Term, side_by_side
from sparknorm.formats.onnx.write_texts import parsed, trimmed
from sparknorm.nn.tables import codings
from sparknorm.nn.tables.codings import Bag, Binned, Categories, Coding, Scaled
from sparknorm.nn.tables.profile import MOST_NAMES
from sparknorm.nn.tables.raw import RawColumn
from sparknorm.nn.tables.spellings import spelled
from sparknorm.nn.tables.texts import NULL_SPELLINGS, matches

# The key code of a category that the fit did not see. No hash is so large.
_UNSEEN_KEY = 1 << codings.KEY_BITS

_NULL_INTEGER = np.iinfo(np.int64).min
_SECONDS_A_DAY = 86_400
# The calendar repeats after 400 years. One such era began so many days before 1970, on 1 March.
_DAYS_OF_AN_ERA, _DAYS_BEFORE_1970 = 146_097, 719_468
_MOST_ZEROS = 8
_WHOLE, _WITH_EXPONENT = r"[-+]?0*\d{1,18}(\.0*)?", r"-?[1-9](\.\d+)?[eE][-+]?\d\d?"
_OTHER_BOOLEANS = ("True", "TRUE", "False", "FALSE")


class Lookup(NamedTuple):
    """The values that an input of categories may hold, and a row of codes for each."""

    values: Array
    codes: Array


def refusal(coding: Coding) -> str | None:
    """Why ONNX cannot express this column and what to do, or None if it can."""
    if not coding.column:
        return "has no name, which an input needs; rename it before the fit"
    if isinstance(coding, Bag):
        remedy = 'the treatment "category" if its texts repeat, or ' * (
            coding.reading in ("words", "characters")
        )
        return f'is read as {coding.account()}; fit with {remedy}the treatment "drop"'
    if isinstance(coding, Categories):
        if coding.shift:
            return "has its categories hashed into buckets; raise max_categories, or drop it"
        if not _is_complete(coding):
            return (
                "has categories whose texts the model does not hold; fit it again, with at most "
                "65,536 different values and 4 MiB of them"
            )
        return None
    if not isinstance(coding, Binned | Scaled):
        return "is read by a module; compute its output beforehand, and fit on that array"
    if coding.origin and abs(int(coding.origin)) > 2**63:
        return 'has integers beyond 64 bits; scale them down, or fit with the treatment "drop"'
    return None


def _is_complete(coding: Categories) -> bool:
    """Whether the stored texts give every slot, and every key that has statistics."""
    texts = coding.texts()
    slots = set(_codes(coding, pa.array(texts, TEXT))[:, 0].tolist())
    has_all_keys = len(texts) + bool(coding.nulls) >= coding.distinct
    return has_all_keys and slots >= set(
        coding.slot_codes(np.arange(len(coding.keys)) + 1).tolist()
    )


def written_codes(out: Builder, columns: Sequence[Coding]) -> Iterator[Term]:
    """Declare each column's input, and give its (rows, codes) in double."""
    lookups = {c.column: lookup(c) for c in columns if isinstance(c, Categories)}
    texts = trimmed(out, [name for name in lookups if lookups[name].values.dtype == object])
    for coding in columns:
        if isinstance(coding, Categories):
            found = lookups[coding.column]
            given = _input(out, coding, found.values.dtype)
            yield _categories(texts.get(coding.column, given), coding, found)
        elif isinstance(coding, Binned):
            yield _binned(out, coding)
        else:
            assert isinstance(coding, Scaled)
            yield _scaled(out, coding)


def _input(out: Builder, coding: Coding, dtype: DTypeLike, *row_shape: int) -> Term:
    out.declare_input(coding.column, dtype, (0, *row_shape))
    return Term(out, coding.column, dtype)


def _numbers(out: Builder, coding: Binned | Scaled) -> Term:
    if not coding.origin:
        return _input(out, coding, np.float64).rows_of(1)
    whole = _input(out, coding, np.int64).rows_of(1)
    origin = min(int(coding.origin), 2**63 - 1)
    # The exact difference may overflow, but only where the rounded one is as good.
    exact = (whole - origin - (int(coding.origin) - origin)).cast(np.float64)
    rounded = whole.cast(np.float64) - float(coding.origin)
    offsets = exact.replaced(rounded.node("Abs").test("Greater", 2.0**62), rounded)
    return offsets.replaced(whole.test("Equal", _NULL_INTEGER), np.nan)


def _time_parts(seconds: Term) -> Term:
    """`codings.time_parts`. Years begin in March here, so that a leap day is the last of one."""
    is_null = seconds.test("IsNaN")
    days = (seconds.replaced(is_null, 0) / _SECONDS_A_DAY).node("Floor").cast(np.int64)
    of_era = (days + _DAYS_BEFORE_1970) % _DAYS_OF_AN_ERA
    year = (of_era - of_era / 1460 + of_era / 36_524 - of_era / 146_096) / 365
    since_march = of_era - (year * 365 + year / 4 - year / 100)
    of_month = since_march - ((since_march * 5 + 2) / 153 * 153 + 2) / 5
    years = np.arange(400)
    is_leap = (years % 4 == 0) & ((years % 100 != 0) | (years == 0))
    year_length = year.among(365 + is_leap.astype(np.int64))
    of_year = (since_march - 306) % year_length
    within = [part.cast(np.float64) for part in (of_year, of_month, (days + 3) % 7)]
    time = seconds - (days * _SECONDS_A_DAY).cast(np.float64)
    return side_by_side(seconds, *within, time).replaced(is_null, np.nan)


def _binned(out: Builder, coding: Binned) -> Term:
    if coding.reading == "array":
        values = _input(out, coding, np.float64, len(coding.medians))
    else:
        values = _numbers(out, coding)
        values = _time_parts(values) if coding.reading == "time" else values
    is_null = values.test("IsNaN")
    by_part = np.split(coding.edges, np.cumsum(coding.edge_counts)[:-1])
    varied = [part for part, edges in enumerate(by_part) if len(edges) > 1]
    positions, scores, flags, keys = [], [], [], []
    if varied:
        edges = [by_part[part] for part in varied]
        filled = values.replaced(is_null, coding.medians).columns(varied)
        within = filled.clipped([each[0] for each in edges], [each[-1] for each in edges])
        positions = [_positions(within, edges)]
        for position, number in enumerate(coding.new_numbers, len(coding.edges)):
            positions[0] = positions[0].replaced(values.test("Equal", number), position)
        if coding.scales is not None:
            far = ((within - coding.medians[varied]) / coding.scales[varied]).clipped(-1e9, 1e9)
            softened = far / codings.SOFT_DEVIATIONS
            scores = [far / (softened * softened + 1).node("Sqrt")]
    if coding.flagged:
        flags = [is_null.columns(coding.flagged).cast(np.float64)]
    if coding.distinct:
        whole = values.replaced(is_null, np.inf).columns([0]).clipped(-(2.0**62), 2.0**62)
        keys = [(mixed(whole.cast(np.int64)) >> 64 - codings.KEY_BITS).cast(np.float64)]
    return side_by_side(*positions, *flags, *scores, *keys)


def _positions(values: Term, edges: list[Array]) -> Term:
    """Column i of the `values` lies within `edges[i]`. Its bin counts the inner edges below it."""
    most = max(map(len, edges))
    inner = np.full((len(edges), most), np.inf)
    for row, own in zip(inner, edges, strict=True):
        row[: len(own) - 2] = own[1:-1]
    below = values.along("Unsqueeze", [2]).test("GreaterOrEqual", inner).cast(np.float32)
    bins = below.along("ReduceSum", [2], keepdims=0)
    places = bins.cast(np.int64) + np.cumsum([0, *map(len, edges[:-1])])
    flat = np.concatenate(edges)
    share = (values - places.among(flat)) / places.among(np.diff(flat))
    return bins.cast(np.float64) + share


def _scaled(out: Builder, coding: Scaled) -> Term:
    width = len(coding.mean)
    values = _input(out, coding, np.float64, width) if coding.is_array else _numbers(out, coding)
    is_null, varies = values.test("IsNaN"), coding.deviation > 0
    scores = ((values - coding.mean) / np.where(varies, coding.deviation, 1)).replaced(is_null, 0)
    scores = scores.clipped(-codings.MOST_DEVIATIONS, codings.MOST_DEVIATIONS) * varies
    if not coding.nulls:
        return scores
    return side_by_side(scores, is_null.cast(np.float64).along("ReduceMin", [1]))


def mixed(keys: Term) -> Term:
    """`hashing.mix`, on the same bits as int64."""
    keys = (keys ^ keys >> 30) * (0xBF58476D1CE4E5B9 - 2**64)
    keys = (keys ^ keys >> 27) * (0x94D049BB133111EB - 2**64)
    return keys ^ keys >> 31


def _categories(given: Term, coding: Categories, listed: Lookup) -> Term:
    unseen = [0, _UNSEEN_KEY][: listed.codes.shape[1]]
    places, codes = given.place_among(listed.values), listed.codes
    for read, found in _by_value(given, coding):
        is_unlisted = places.test("Equal", len(codes))
        places = places.replaced(is_unlisted, read.place_among(found.values) + len(codes))
        codes = np.vstack([codes, found.codes])
    return places.among(np.vstack([codes, unseen]).astype(np.float32)).cast(np.float64)


def _by_value(given: Term, coding: Categories) -> Iterator[tuple[Term, Lookup]]:
    """Texts read as numbers, with the codes of each known number in a spelling that is new."""
    if np.dtype(given.dtype) != object or coding.rules == 1:
        return
    known = pa.array(coding.texts(), TEXT)
    values = {Decimal(text) for text in known.filter(spelled(known).is_number).to_pylist()}
    if whole := sorted(int(x) for x in values if x == int(x) and abs(x) < 10**18):
        texts = [f"{number:+}.{'0' * 14}" for number in whole]
        found = Lookup(np.array(whole, np.int64), _codes(coding, pa.array(texts, TEXT)))
        yield parsed(given, _WHOLE, np.int64, str(10**18)), found
    if floats := sorted({float(x) for x in values if x}):
        texts = [np.format_float_scientific(number, trim="-") for number in floats]
        found = Lookup(np.array(floats), _codes(coding, pa.array(texts, TEXT)))
        yield parsed(given, _WITH_EXPONENT, np.float64, "0"), found


def lookup(coding: Categories) -> Lookup:
    """ONNX cannot hash a text, so the coding codes here and now each value that it knows."""
    texts = pa.array(coding.texts(), TEXT)
    with suppress(InvalidRowsError, pa.ArrowInvalid):  # Only text tells such categories apart.
        if (found := _typed_lookup(coding, texts)) is not None:
            return found
    others = [*_respelled_numbers(coding, texts), "", *_OTHER_BOOLEANS, *NULL_SPELLINGS]
    values = dict.fromkeys([*texts.to_pylist(), *others])
    return Lookup(np.array(list(values), object), _codes(coding, pa.array(list(values), TEXT)))


def _respelled_numbers(coding: Categories, texts: pa.Array) -> Iterator[str]:
    """The numbers that `_by_value` does not find, with fewer zeros, and if few also with more."""
    usual = r"^[-+]?\d+(\.\d+)?$"
    if coding.rules > 1 and coding.source != "fractions":
        usual = r"^[-+]?\d{19,}(\.0+)?$"
    numerals = texts.filter(matches(texts, usual)).to_pylist()
    zeros = range(_MOST_ZEROS + 1 if len(numerals) <= MOST_NAMES else 1)
    for numeral in numerals:
        whole, _, fraction = numeral.lstrip("+-").partition(".")
        whole, fraction = whole.lstrip("0") or "0", fraction.rstrip("0")
        for sign, before, after in product(["-"] if "-" in numeral else ["", "+"], zeros, zeros):
            yield f"{sign}{'0' * before}{whole}.{fraction}{'0' * after}".removesuffix(".")


def _typed_lookup(coding: Categories, texts: pa.Array) -> Lookup | None:
    """By doubles, where the fit saw times or numbers."""
    if coding.source == "times" and coding.rules > 1:
        seconds = np.append(RawColumn(coding.column, texts).times(), np.nan)
        return Lookup(seconds, _codes(coding, pa.array([*texts.to_pylist(), None], TEXT)))
    if coding.rules > 1 and (coding.source == "text" or matches(texts, r"^0\d|^\+").any()):
        return None
    numbers = texts.cast(pa.float64()).to_numpy()
    if not len(numbers) or not (np.abs(numbers) < 2.0**53).all():
        return None
    # A fraction is the same category in the digits of a float32 and in those of a double.
    narrow = numbers[numbers != np.floor(numbers)].astype(np.float32)
    values = np.unique(
        np.concatenate([numbers, narrow, narrow.astype(str).astype(float), [np.nan]])
    )
    return Lookup(values, _codes(coding, pa.array(values)))


def _codes(coding: Categories, values: pa.Array) -> Array:
    return coding.code(RawColumn(coding.column, values)).codes

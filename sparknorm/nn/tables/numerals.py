"""Numbers as people write them. Each text is read on its own, whatever came with it."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array
from sparknorm.nn.tables.codings import DECIMAL_COMMA, DECIMAL_POINT, EITHER_NOTATION, NOTATIONS
from sparknorm.nn.tables.texts import are_among, matches

_PLAIN = r"^-?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity))$"
_GAPS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_SPACE = "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]*"
_SIGN = "[-+\N{MINUS SIGN}]?"
_CURRENCY = r"(?:[A-Z]{1,2}\$|[$€£¥￥₹₩₽₺₪₫₱฿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|kr\.?|zł|Kč)"
_DIGITS = rf"[.,]?[0-9](?:[0-9.,{_GAPS}]*[0-9.])?(?:[eE][-+]?[0-9]+)?"
_FORMATTED = re.compile(
    rf"^(\(?)({_SIGN})(?:({_CURRENCY}){_SPACE})?(\(?)({_SIGN})({_DIGITS})"
    rf"(?:{_SPACE}(%|{_CURRENCY}))?(-?)(\)?)$"
)
_SHORT_UNIT = "(?:[kKMB]|bn|[kcm]?[mgl]|[kKMGT]i?B|m?s|min|h|lbs?|ft|°[CF]?)"
# An amount in a unit that is not understood, such as 1.2M or 5 kg, or a duration such as 41:07.
QUANTITY = (
    rf"^(?:{_SIGN}{_CURRENCY}?{_SPACE}{_DIGITS}(?: [A-Za-z°µ²³/]{{1,8}}|{_SHORT_UNIT})"
    r"|\d+(?::[0-5]\d){1,2}(?:\.\d+)?)$"
)


def _digits(decimal: str, thousands: str) -> re.Pattern[str]:
    """Digits in groups of three, in the Indian groups of two and three, or in none."""
    mark = f"[{thousands}{_GAPS}]"
    whole = rf"[1-9]\d{{0,2}}(?:{mark}\d{{3}})+|[1-9]\d?(?:{mark}\d\d)+[{thousands}]\d{{3}}|\d*"
    return re.compile(rf"({whole})(?:[{decimal}](\d*))?([eE][-+]?\d+)?")


_DIGITS_BY_NOTATION = {DECIMAL_POINT: _digits(".", ","), DECIMAL_COMMA: _digits(",", ".")}
_WITHOUT_MARKS = str.maketrans("", "", ".," + _GAPS)


def are_plain(texts: pa.Array) -> Array:
    """Whether each is a number as a program writes it."""
    return matches(texts, _PLAIN)


def read(texts: pa.Array, notation: str | None) -> tuple[Array, Array]:
    """The numbers, with NaN for what is none, and the currency or percent sign of each.

    Without a `notation`, only a number without thousands marks and such a sign is one.
    """
    if notation == EITHER_NOTATION:
        (by_point, units), (by_comma, more_units) = (read(texts, each) for each in NOTATIONS)
        values = np.fmax(by_point, by_comma)
        values[values != np.fmin(by_point, by_comma)] = np.nan
        return values, np.where(np.isnan(by_point), more_units, units)
    values, units = np.full(len(texts), np.nan), np.full(len(texts), "", object)
    is_plain = are_plain(texts)
    values[is_plain] = pc.filter(texts, is_plain).cast(pa.float64()).to_numpy()
    if notation == DECIMAL_COMMA:
        values[matches(texts, r"\.")] = np.nan
        is_plain &= ~matches(texts, r"^-?[1-9]\d{0,2}\.\d{3}$")
    if is_plain.all():
        return values, units
    values[are_among(texts, ("true",))] = 1
    values[are_among(texts, ("false",))] = 0
    others = ~is_plain & matches(texts, _FORMATTED.pattern if notation else r"^\+[\d.eE+-]+$")
    if others.any():
        digits = _DIGITS_BY_NOTATION[notation or DECIMAL_POINT]
        found = [_formatted(text, digits) for text in pc.filter(texts, others).to_pylist()]
        values[others], units[others] = zip(*found, strict=True)
    return values, units


def _formatted(text: str, notation: re.Pattern[str]) -> tuple[float, str]:
    parts = _FORMATTED.match(text)
    digits = parts and notation.fullmatch(parts[6])
    if not parts or not digits:
        return np.nan, ""
    opens, sign, before, opens_late, late_sign, _, after, minus, closes = parts.groups("")
    # Accountants put a negative amount in brackets, or its minus after it.
    signs = opens + sign + opens_late + late_sign + minus
    if len(signs) > 1 or (signs == "(") != bool(closes) or (before and after):
        return np.nan, ""
    whole, fraction, exponent = digits.groups("")
    value = float(f"0{whole.translate(_WITHOUT_MARKS)}.{fraction}{exponent}")
    return (value if signs in ("", "+") else -value), before + after

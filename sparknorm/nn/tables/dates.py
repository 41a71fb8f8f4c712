"""Dates and times as people write them. Each text is read on its own, whatever came with it."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array
from sparknorm.nn.tables.codings import DATE_ORDERS, DAY_FIRST
from sparknorm.nn.tables.texts import matches

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_YEAR, _MONTH, _DAY = r"(?P<year>\d{4})", rf"(?P<month>{_NAME})\.?", r"(?P<day>\d\d?)"
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?P<zone>[-+]\d\d(?::?\d\d)?)?"
)
_DATES = (
    rf"{_YEAR}[-/.](?P<month>\d\d?)[-/.]{_DAY}",
    rf"(?P<first>\d\d?)[-/.](?P<other>\d\d?)[-/.]{_YEAR}",
    rf"{_WEEKDAY}{_MONTH}[- ]+{_DAY}(?:st|nd|rd|th)?,?[- ]{_YEAR}",
    rf"{_WEEKDAY}{_DAY}(?:st|nd|rd|th|\.)?[-/ ]?{_MONTH},?[-/ ]?{_YEAR}",
    rf"{_YEAR}[-/ ]{_MONTH}[-/ ]{_DAY}",
    rf"{_YEAR}年(?P<month>\d\d?)月{_DAY}日",
)
# As pandas and Python write them: only the days may be negative.
_ISO_DURATION = re.compile(
    r"P(?:(-?\d{1,9})D)?(?:T(?:(\d{1,9})H)?(?:(\d{1,9})M)?(?:(\d{1,12})(?:\.(\d+))?S)?)?"
)
_CLOCK_DURATION = re.compile(
    r"(?:(-?\d{1,9}) days?,? ?)?(?:\+?(\d{1,9}):(\d\d):(\d\d)(?:\.(\d+))?)?"
)
_PATTERNS = (
    *(rf"{date}(?:(?:t|,? +){_TIME})?" for date in _DATES),
    rf"{_WEEKDAY}{_MONTH} +{_DAY} {_TIME} {_YEAR}",
    r"(?P<year>(?:19|20)\d\d)[-/](?P<month>\d\d)",
    r"(?P<month>\d\d)/(?P<year>(?:19|20)\d\d)",
    rf"{_MONTH},?[-/ ]{_YEAR}",
    _TIME,
)
_FORMS = [re.compile(pattern, re.IGNORECASE | re.ASCII) for pattern in _PATTERNS]
_ANY_FORM = re.sub(r"\?P<\w+>", "?:", f"(?i)^(?:{'|'.join(_PATTERNS)})$")
# Arrow takes longer to compile that pattern than Python takes to try so many texts.
_FEW = 256
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]|$)")
_ISO_DAY, _ISO_TIME = r"^[1-9]\d{3}-\d\d-\d\d", r"[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?"
# What Arrow reads at once, for each zone of its result.
_STRICT_ISO = {
    None: rf"{_ISO_DAY}(?:{_ISO_TIME})?$",
    "UTC": rf"{_ISO_DAY}{_ISO_TIME}(?:Z|[-+]\d\d:\d\d)$",
}
_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# What is meant as a date, even if its year has two digits or its zone has only a name.
DATE_LIKE = (
    rf"(?i)^{_WEEKDAY}(?:[0-3]?\d[-/][0-3]?\d[-/]\d\d(?:\d\d)?|[0-3]\d\.[01]\d\.\d\d(?:\d\d)?"
    rf"|\d\d(?:\d\d)?[-/][01]?\d[-/][0-3]?\d|(?:\d\d?[-/ ]?)?{_NAME}\.?[-/ ]?\d\d(?:\d\d)?"
    rf"|{_NAME}\.? \d\d?,? \d\d(?:\d\d)?)(?:(?:t|,? +)\d\d?[:.]\d\d.{{0,40}})?$"
)


def read(texts: pa.Array, order: str | None) -> Array:
    """Seconds since 1970 in UTC. NaN is for no date, and without an `order` for 03/04/2024."""
    if len(texts) <= _FEW:
        return np.array([_seconds(text, order) for text in texts.to_pylist()], np.float64)
    seconds = np.full(len(texts), np.nan)
    for zone, pattern in _STRICT_ISO.items():
        is_iso = matches(texts, pattern)
        with suppress(pa.ArrowInvalid):  # A day such as 30 February fails them all.
            seconds[is_iso] = seconds_of(pc.filter(texts, is_iso).cast(pa.timestamp("us", zone)))
    left = np.isnan(seconds)
    left[left] = matches(pc.filter(texts, left), rf"^\d{{4}}-\d\d-|{_ANY_FORM}")
    seconds[left] = [_seconds(text, order) for text in pc.filter(texts, left).to_pylist()]
    return seconds


def read_in_each_order(texts: pa.Array) -> dict[str, Array]:
    """What `read` gives for each of the `DATE_ORDERS`."""
    is_open = matches(texts, r"^\d\d?[-/.]\d\d?[-/.]\d{4}")
    settled = np.full(len(texts), np.nan)
    settled[~is_open] = read(pc.filter(texts, ~is_open), None)
    found = {order: settled.copy() for order in DATE_ORDERS}
    if is_open.any():
        for order, seconds in found.items():
            day = r"\d\d?[-/.]" if order == DAY_FIRST else ""
            has_month = is_open & matches(texts, rf"^{day}(?:0?\d|1[0-2])[-/.]")
            seconds[has_month] = read(pc.filter(texts, has_month), order)
    return found


def read_durations(texts: pa.Array) -> Array:
    """The seconds of each, as `seconds_of` gives them, with NaN for what is no duration."""
    return np.array(list(map(_duration, texts.to_pylist())), np.float64)


def _duration(text: str) -> float:
    parts = _ISO_DURATION.fullmatch(text) or _CLOCK_DURATION.fullmatch(text)
    if not parts or not any(parts.groups()):
        return np.nan
    *whole, fraction = parts.groups("0")
    days, hours, minutes, seconds = map(int, whole)
    micros = int(fraction[:6].ljust(6, "0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds + micros / 10**6


def seconds_of(array: pa.Array) -> Array:
    """Timestamps or durations, cut to Spark's microseconds, the same in every unit."""
    ticks = array.cast(pa.int64()).fill_null(0).to_numpy()
    per_second = _TICKS_A_SECOND[array.type.unit]
    whole, rest = np.divmod(ticks, per_second)
    seconds = whole + (rest * 10**6 // per_second) / 10**6
    return np.where(array.is_valid().to_numpy(zero_copy_only=False), seconds, np.nan)


def _seconds(text: str, order: str | None) -> float:
    try:
        time = _from_iso(text) or datetime.fromisoformat(_as_iso(text, order))
    except ValueError:
        return np.nan
    since = (time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH
    return since.days * 86_400 + since.seconds + since.microseconds / 10**6


def _from_iso(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if _ISO.match(text) else None
    except ValueError:
        return None


def _as_iso(text: str, order: str | None) -> str:
    """A month alone stands for its first day, and a time alone is on the first day of 1970."""
    match = next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
    if match is None:
        raise ValueError(text)
    parts = match.groupdict("")
    year, month, day = parts.get("year", "1970"), parts.get("month", "1"), parts.get("day", "1")
    if "first" in parts:
        first, other = parts["first"], parts["other"]
        if order is None and int(first) != int(other):
            raise ValueError(text)
        day, month = (first, other) if order == DAY_FIRST else (other, first)
    if month.isalpha():
        month = str(_MONTHS.index(month[:3].lower()) + 1)
    date = f"{year}-{month:0>2}-{day:0>2}"
    if not parts.get("hour"):
        return date
    hour = int(parts["hour"])
    if parts["half"] and hour <= 12:
        hour = hour % 12 + 12 * (parts["half"].lower() == "pm")
    return f"{date}T{hour:02}:{parts['minute']}:{parts['second'] or '00'}{parts['zone']}"

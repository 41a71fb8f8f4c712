"""Whether a column of text holds numbers or times, and how they are written.

It goes by the merged profile, so the answer does not depend on which rows came together.
"""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from sparknorm.errors import DataError
from sparknorm.nn.tables import raw
from sparknorm.nn.tables.codings import (
    DATE_ORDERS,
    DECIMAL_POINT,
    DURATION,
    EITHER_NOTATION,
    NOTATIONS,
    TIME_PARTS,
)
from sparknorm.nn.tables.profile import MOST_OFFSET_RANGE, Count, Profile, group_of, merge_into
from sparknorm.nn.tables.tally import Tally

# Cells that cannot be read count as missing if they have few spellings. Unless they are words,
# they must also be rare.
_MOST_ODD_SPELLINGS = 20
_MOST_ODD_SHARE = 0.05
# Among so few values, a word that repeats is a level of its own, as in 2, 4 and "more".
_MOST_LEVELS = 32
_BELOW, _ABOVE = re.compile(r"[<≤].*\d"), re.compile(r"[>≥].*\d")
_POINT_CURRENCIES = {"$", "US$", "£", "¥", "₹", "USD", "GBP"}
_OVERRULE = "or give the column a treatment such as 'category' or 'drop'"
_REMEDIES = {
    raw.NUMBERS: "write the numbers as in 52300.5, without thousands marks and units",
    raw.TIMES: "write the dates as in 2024-01-31 12:00:00+01:00",
}


class Inferred(NamedTuple):
    """The profile as of a typed column, and the coding's fields for how its values are written."""

    profile: Profile
    written: dict[str, Any]


def count_of(profile: Profile, part: str) -> int:
    return int(profile.get(part, Count(0)).value)


def are_categories(tally: Tally, min_count: int) -> bool:
    """Whether nearly all rows have a value that repeats."""
    frequent = tally.counts[tally.counts >= min_count].sum()
    return bool(tally.repeats >= min_count and frequent >= 0.9 * tally.total)


def inferred(name: str, profile: Profile, treatment: str | None, min_count: int) -> Inferred:
    if "durations" in profile:
        return Inferred(profile, {"unit": DURATION})
    if raw.TEXTS not in profile or treatment in ("category", "text"):
        return _from_origin(Inferred(profile, {}), profile)
    if treatment is not None:
        kind = raw.TIMES if treatment == "time" else raw.NUMBERS
        return _Reading(name, profile, kind, min_count).demanded()
    if len(profile["categories"].keys) > 1 or count_of(profile, "nulls"):
        readings = [_Reading(name, profile, kind, min_count) for kind in (raw.TIMES, raw.NUMBERS)]
        for reading in readings:
            if reading.suits():
                return reading.typed()
        for reading in readings:
            reading.refuse_if_meant()
    return Inferred(profile, {})


def _from_origin(found: Inferred, parts: Profile) -> Inferred:
    """With exact distances from an origin in place of large numbers that lie close together."""
    if "origins" not in parts or len(parts["origins"].by_hash) > 1:
        return found
    numbers, offsets = found.profile["number"], group_of(parts, "offsets")
    are_close = numbers.highest[0] - numbers.lowest[0] <= MOST_OFFSET_RANGE
    if not are_close or offsets["number"].count[0] != numbers.count[0]:
        return found
    (origin,) = parts["origins"].by_hash.values()
    return Inferred(found.profile | offsets, found.written | {"origin": origin})


@dataclass
class _Reading:
    """A column of text, taken for numbers or for times. An odd cell is one that is neither."""

    name: str
    profile: Profile
    kind: str
    min_count: int

    def __post_init__(self) -> None:
        self.parts = group_of(self.profile, self.kind)
        self.styles = DATE_ORDERS if self.kind == raw.TIMES else NOTATIONS
        present = count_of(self.profile, "rows") - count_of(self.profile, "nulls")
        self.read = present - count_of(self.parts, "odd")
        # The odd cells, less placeholders such as "?", of which there may be any number.
        self.strays = count_of(self.parts, "odd") - count_of(self.profile, "placeholders")

    def _cells(self, part: str) -> list[str]:
        names = self.parts.get(f"{part} cells")
        return sorted(names.by_hash.values()) if names else []

    @property
    def _repeats(self) -> bool:
        return are_categories(self.profile["categories"], self.min_count)

    @property
    def _has_levels(self) -> bool:
        return self._repeats and len(self.profile["categories"].keys) <= _MOST_LEVELS

    @property
    def _has_fractions(self) -> bool:
        """In the notations that can read all its numbers."""
        styles = [style for style in self.styles if f"not {style}" not in self.parts]
        return any(count_of(self.parts, f"{style}:fractions") for style in ("both", *styles))

    @property
    def _strays_are_words(self) -> bool:
        return not any(re.search("[1-9]", cell) for cell in self._cells("odd"))

    @property
    def _odd_cells_are_missing(self) -> bool:
        if len(self._cells("odd")) > _MOST_ODD_SPELLINGS or self.strays > self.read:
            return False
        are_rare = self.strays <= max(_MOST_ODD_SHARE * (self.read + self.strays), 1)
        return are_rare or self._strays_are_words

    def suits(self) -> bool:
        if not self.read or not self._odd_cells_are_missing:
            return False
        return self.kind == raw.TIMES or not self._are_codes()

    def _are_codes(self) -> bool:
        """Whether numbers that repeat stand for categories."""
        if not self._repeats:
            return False
        if self.strays >= self.min_count and (self._has_levels or not self._strays_are_words):
            return True
        if self._has_fractions or "formatted" in self.parts:
            names = self.profile["names"].by_hash.values()
            fractions = [name for name in names if re.fullmatch(r"\d+[.,]\d*[1-9]0*", name)]
            return any(n > 1 for n in Counter(name.rstrip("0") for name in fractions).values())
        # Integers are text by someone's choice, unless an odd cell made a reader take them for it.
        return "odd" not in self.parts or count_of(self.profile, "padded") > 0

    def refuse_if_meant(self) -> None:
        """Refuse what is meant as numbers or times, and would be of no use as categories."""
        alike, is_time = count_of(self.parts, "like"), self.kind == raw.TIMES
        cells = self.read + self.strays
        if 2 * alike > cells and (is_time or not self._has_levels):
            self._refuse(self._cells("like")[0], f"which cannot be read as {self._one}")
        if not self.strays or 2 * (self.read + alike) <= cells or self._has_levels:
            return
        # Codes such as 250.1 and V45.8 have fractions too, but they repeat.
        if is_time or group_of(self.parts, "unit") or (self._has_fractions and not self._repeats):
            self._refuse_odd()

    def demanded(self) -> Inferred:
        if not self._odd_cells_are_missing:
            self._refuse_odd()
        return self.typed()

    @property
    def _one(self) -> str:
        return "a date or a time" if self.kind == raw.TIMES else "a number"

    def _refuse_odd(self) -> NoReturn:
        cells = self._cells("like") or self._cells("odd")
        cell = max(cells, key=lambda text: bool(re.search(r"\d", text)))
        self._refuse(cell, f"which is not {self._one}, in too many cells to count as missing")

    def _refuse(self, cell: str, reason: str) -> NoReturn:
        remedy = f"{_REMEDIES[self.kind]}, {_OVERRULE}"
        raise DataError(f"column {self.name!r} holds {cell!r}, {reason}; {remedy}")

    def _check_bounds(self) -> None:
        """All odd cells and nulls share one flag, so a bound such as >100 must have it alone."""
        cells = self._cells("odd")
        for side in _BELOW, _ABOVE:
            bounds = list(filter(side.match, cells))
            if bounds and (len(bounds) < len(cells) or count_of(self.profile, "nulls")):
                reason = "a bound that would count as missing, like other cells that mean otherwise"
                self._refuse(bounds[0], reason)

    def typed(self) -> Inferred:
        self._check_bounds()
        written: dict[str, Any] = {"missing": tuple(self._cells("odd"))}
        if self.kind == raw.TIMES:
            style = written["date_order"] = self._date_order()
        else:
            written["unit"] = self._unit()
            written["notation"] = self._notation(written["unit"])
            style = written["notation"] or DECIMAL_POINT
        rows = self.profile["rows"]
        profile = {"rows": rows, "nulls": Count(rows.value - self.read), self.kind: rows}
        return _from_origin(Inferred(profile | self._in_style(style), written), self.parts)

    def _in_style(self, style: str | None) -> Profile:
        own = group_of(self.parts, style) if style else {}
        return merge_into(group_of(self.parts, "both"), own.items())

    def _possible_styles(self) -> list[str]:
        styles = [style for style in self.styles if f"not {style}" not in self.parts]
        if not styles:
            other, one = (self._cells(f"not {style}")[0] for style in self.styles)
            first, second = self.styles
            self._refuse(one, f"with the {first}, but also {other!r}, with the {second}")
        return styles

    def _date_order(self) -> str | None:
        """The order that suits every date; of two, the one with the same day in each month."""
        if "disputed" not in self.parts:
            return None
        orders = self._possible_styles()
        if len(orders) > 1:
            day = f"time/{TIME_PARTS.index('day of the month')}"
            orders = [order for order in orders if len(self._in_style(order)[day].keys) == 1]
        if len(orders) != 1:
            reason = "and no date in it tells whether the day or the month comes first"
            self._refuse(self._cells("disputed")[0], reason)
        return orders[0]

    def _unit(self) -> str | None:
        units = group_of(self.parts, "unit")
        cells = [next(iter(units[unit].by_hash.values())) for unit in sorted(units)]
        if "%" in units:
            cells += self._cells("bare")[:1]
        if len(cells) > 1:
            self._refuse(cells[0], f"but also {cells[1]!r}, which is not in the same unit")
        return next(iter(units), None)

    def _notation(self, unit: str | None) -> str | None:
        if "formatted" not in self.parts:
            return None
        notations = self._possible_styles()
        if len(notations) == 1 or unit in _POINT_CURRENCIES:
            return notations[0]
        if "disputed" in self.parts:
            reason = "and no number in it tells whether that has a thousands mark or a decimal mark"
            self._refuse(self._cells("disputed")[0], reason)
        return EITHER_NOTATION

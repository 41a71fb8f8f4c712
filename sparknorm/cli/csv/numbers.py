"""How the numbers of a CSV file are written."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sparknorm.cli.job import config
from sparknorm.errors import ConfigError

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
# Either 1.234 with a decimal mark, or 1234 with a thousands mark.
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "-")
# Spreadsheets write a no-break space, wide or narrow, where people type a plain one.
_SPACES = " \u00a0\u202f"


@dataclass(frozen=True)
class Notation:
    decimal: str
    thousands: str  # any of these characters
    missing: tuple[str, ...]  # in lower case

    @classmethod
    def of(cls, source: config.Input, cells: Iterable[str]) -> "Notation":
        """What the job says. Where it is silent, the numeric `cells` decide the decimal mark."""
        thousands = thousands_marks(source)
        if thousands != _SPACES and not re.fullmatch(r"[^\da-zA-Z+-]?", thousands):
            raise ConfigError(f"--thousands takes one mark such as , or 'space', got {thousands!r}")
        if thousands == source.decimal:
            raise ConfigError(f"--thousands and --decimal cannot both be {thousands!r}")
        missing = missing_marks(source)
        decimal = source.decimal or {",": ".", ".": ","}.get(thousands)
        if decimal is None:
            present = (cell for cell in map(str.strip, cells) if cell.lower() not in missing)
            decimal = _decimal_mark(present, thousands)
        return cls(decimal, thousands, missing)

    @property
    def missing_numbers(self) -> list[float]:
        """The marks that are numbers, so that -999 also stands for -999.0."""
        return [float(m.replace(",", ".")) for m in self.missing if NUMBER.fullmatch(m)]

    def rules_out(self, cell: str) -> bool:
        """Whether the cell is surely neither a number nor a mark for a missing one."""
        text = cell.strip().lower()
        spelt_out = text.lstrip("+-") in ("nan", "inf", "infinity")
        return not (text in self.missing or spelt_out) and bool(re.search(r"[^\W\de]", text))


def thousands_marks(source: config.Input) -> str:
    return _SPACES if source.thousands in (" ", "space") else source.thousands or ""


def missing_marks(source: config.Input) -> tuple[str, ...]:
    """The cells that mean no number, in lower case."""
    return (*_MISSING, *(mark.strip().lower() for mark in source.missing))


def _decimal_mark(cells: Iterable[str], thousands: str) -> str:
    """A comma where some value can mean nothing else, and otherwise a point."""
    for cell in cells:
        plain = cell.translate(str.maketrans("", "", thousands))
        if "," in plain and NUMBER.fullmatch(plain) and not _MAYBE_THOUSANDS.fullmatch(cell):
            return ","
    return "."

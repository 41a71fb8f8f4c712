"""Reading the separator, the header and the decimal mark off the first lines of a CSV file."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from sparknorm.errors import ConfigError, DataError

_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
# Either 1.234 with a decimal mark, or 1234 with a thousands mark.
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class CsvLayout:
    separator: str
    names: list[str]
    # The header and whatever stands above it, which every file of a folder may repeat.
    preamble: list[list[str]]
    rows: list[list[str]]

    @classmethod
    def of(cls, lines: Sequence[str], separator: str | None, skip_lines: int | None) -> "CsvLayout":
        """`skip_lines` counts the lines with text above the header."""
        if any("\0" in line for line in lines):
            raise DataError("it is not text in this encoding; for UTF-16 give --encoding UTF-16")
        lines = [line.removeprefix("\ufeff") + "\n" for line in lines if line.strip("\ufeff")]
        if not lines:
            raise DataError("it is empty")
        separator = {"tab": "\t", "\\t": "\t"}.get(separator or "", separator)
        if separator is not None and len(separator) != 1:
            raise ConfigError(f"the separator must be one character or 'tab', got {separator!r}")
        try:
            layouts = [cls._split(lines, mark, skip_lines) for mark in separator or _SEPARATORS]
        except csv.Error as error:
            raise DataError(f"it is not CSV: {error}") from None
        layout = max(layouts, key=CsvLayout._plausibility)
        layout._check_header()
        return layout

    @classmethod
    def _split(cls, lines: Sequence[str], separator: str, skip_lines: int | None) -> "CsvLayout":
        rows = list(csv.reader(lines, delimiter=separator))
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        if skip_lines is None:
            # A title fills one cell or a few. A header fills about as many as the rows do, less
            # one for an unnamed index.
            usual = max(
                Counter(filled[1:] or filled).most_common(),
                key=lambda pair: (pair[0] > 0, pair[1], pair[0]),
            )[0]
            enough = max(usual - 1, min(usual, 2))
            wide = (i for i, row in enumerate(rows) if filled[i] >= enough and len(row) >= usual)
            at = next(wide, 0)
        else:
            at = min(skip_lines, len(rows) - 1)
        names = [cell.strip() or f"_c{i}" for i, cell in enumerate(rows[at])]
        if len(names) > 1 and not any("".join(row[len(names) - 1 :]).strip() for row in rows[at:]):
            names.pop()  # Every line ends in a separator.
            rows[at:] = (row[: len(names)] for row in rows[at:])
        return cls(separator, names, rows[: at + 1], rows[at + 1 :])

    def _plausibility(self) -> tuple[bool, bool, float, int, bool]:
        """Decimal commas split the rows too, but never the header."""
        fitting = sum(len(row) == len(self.names) for row in self.rows) / max(len(self.rows), 1)
        foreign = set(_SEPARATORS[1:]) - {self.separator}
        split_wrongly = any(foreign & set(name) and name[:1].isdigit() for name in self.names)
        return (
            len(self.names) > 1 and not split_wrongly,
            not self._looks_like_data(),
            fitting,
            len(self.names),
            not foreign & set("".join(self.names)),
        )

    def _looks_like_data(self) -> bool:
        header = [cell.strip() for cell in self.preamble[-1] if cell.strip()]
        numbers = [cell for cell in header if _NUMBER.fullmatch(cell)]
        counted = (
            all(n.isdigit() for n in numbers)
            and len(numbers) > 1
            and all(int(b) - int(a) == 1 for a, b in pairwise(numbers))
        )
        return 2 * len(numbers) > len(header) and not counted

    def _check_header(self) -> None:
        if self._looks_like_data():
            raise DataError(
                f"its header should name the columns, but holds "
                f"{self.separator.join(self.names)!r:.60}; "
                "add one, or give --skip-lines, --separator or --decimal"
            )
        for name, count in Counter(name.lower() for name in self.names).items():
            if count > 1:
                raise DataError(f"{count} columns are named {name!r}")

    def decimal_mark(self, columns: Sequence[str]) -> str:
        """A comma where some value can mean nothing else, and otherwise a point."""
        places = [self.names.index(name) for name in columns]
        cells = [row[i].strip() for row in self.rows for i in places if i < len(row)]
        sure = [c for c in cells if _NUMBER.fullmatch(c) and not _MAYBE_THOUSANDS.fullmatch(c)]
        return "," if any("," in cell for cell in sure) else "."

"""The separator and the header of a CSV file, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import multimode

from sparknorm.cli.csv.numbers import NUMBER
from sparknorm.cli.job import config
from sparknorm.errors import ConfigError, DataError

# Among separators that fit equally well the first wins, as commas also occur in numbers.
_SEPARATORS = "\t;,|"
# As for Spark, a cell may be as long as a JVM's string.
csv.field_size_limit(2**31 - 1)


@dataclass(frozen=True)
class CsvLayout:
    separator: str
    quote: str  # empty if cells are never quoted
    titles: int  # the number of rows above the header
    header: list[str] | None
    names: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, lines: Sequence[str], source: config.Input) -> "CsvLayout":
        """The layout that the job states. Where it is silent, the lines decide."""
        if source.encoding is None and any("\0" in line for line in lines):
            raise DataError("it holds NUL bytes; give --encoding: UTF-16, or UTF-8 to keep them")
        # Where rows end in CRLF, Spark leaves in its lines the LF that Excel writes within a cell.
        pieces = re.split("[\r\n]", "\n".join(lines).removeprefix("\ufeff"))
        lines = [piece + "\n" for piece in pieces if piece.strip(" ")]
        given = {"tab": "\t", "\\t": "\t"}.get(source.separator or "", source.separator)
        quote = "" if source.quote.lower() == "none" else source.quote
        if given is not None and len(given) != 1:
            raise ConfigError(f"--separator must be one character or 'tab', got {given!r}")
        if len(quote) > 1 or quote == given:
            raise ConfigError(f"--quote must be 'none' or a character of its own, got {quote!r}")
        splits = {mark: split(lines, mark, quote) for mark in given or _SEPARATORS}
        skipped = source.skip_lines or 0
        separator = max(splits, key=lambda mark: _fit(splits[mark][skipped:], source.names))
        rows = splits[separator]
        if len(rows) <= skipped:
            raise DataError("--skip-lines passes over all its lines" if rows else "it is empty")
        has_header = source.names is None if source.header is None else source.header
        titles = _count_titles(rows) if has_header and source.skip_lines is None else skipped
        rows = rows[titles:]
        width = len(rows[0]) if has_header else _usual(map(len, rows))
        # A separator at the end of each line makes no column.
        width = min(width, max(len(source.names or ()), *(len(trimmed(row)) for row in rows)))
        header = rows.pop(0)[:width] if has_header else None
        if header and source.header is None and _looks_like_data(header):
            raise DataError(
                f"its header should name the columns, but holds {header!r:.60}; give --header if "
                "those are names, --no-header or --names if they are data, or else --skip-lines "
                "or --separator"
            )
        names = named(source.names or header or [""] * width)
        if len(names) != width:
            raise DataError(
                f"--names has {len(names)} names for the {width} columns of "
                f"{header or rows[0]!r:.60}; check it, --separator and --skip-lines"
            )
        for name, count in Counter(map(str.lower, names)).items():
            if count > 1:
                raise DataError(
                    f"{count} columns are named {name!r}; give --names and --header to rename "
                    "them, or --no-header if the first row is data"
                )
        return cls(separator, quote, titles, header, names, rows)


def split(
    lines: Iterable[str], separator: str, quote: str, strict: bool = False
) -> list[list[str]]:
    return list(csv.reader(lines, delimiter=separator, quotechar=quote or None, strict=strict))


def named(cells: Iterable[str | None]) -> list[str]:
    return [(cell or "").strip() or f"_c{i}" for i, cell in enumerate(cells)]


def trimmed(row: Sequence[str | None]) -> list[str]:
    """The row without the spaces around its cells, and without empty cells at its end."""
    cells = [(cell or "").strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _usual(counts: Iterable[int]) -> int:
    return max(multimode(filter(None, counts)), default=0)


def _fit(rows: list[list[str]], names: Sequence[str] | None) -> tuple[bool, bool, int]:
    """The right separator gives most rows the same number of cells, and more than one."""
    widths = [len(row) for row in rows]
    width = _usual(widths)
    return width == len(names or ()), width > 1, widths.count(width)


def _count_titles(rows: list[list[str]]) -> int:
    """A title fills one cell or a few. A header fills about as many as the rows do."""
    filled = [sum(map(bool, trimmed(row))) for row in rows]
    usual = _usual(filled[1:] or filled)
    enough = max(usual - 1, min(usual, 2))  # An index column may have no name.
    width = _usual(len(trimmed(row)) for row in rows)
    return next((i for i, row in enumerate(rows) if filled[i] >= enough and len(row) >= width), 0)


def _looks_like_data(header: list[str]) -> bool:
    """Whether most names are numbers, unless they count up as in pandas' default header."""
    names = list(filter(None, trimmed(header)))
    numbers = [name for name in names if re.match(NUMBER, name)]
    offsets = {float(name.replace(",", ".")) - i for i, name in enumerate(numbers)}
    count_up = len(numbers) > 1 and len(offsets) == 1 and "".join(numbers).isdigit()
    return 2 * len(numbers) > len(names) and not count_up

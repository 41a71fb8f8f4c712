"""Reading the separator and the header off the first lines of a CSV file."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from sparknorm.cli.csv.numbers import NUMBER
from sparknorm.cli.job import config
from sparknorm.errors import ConfigError, DataError

_SEPARATORS = ",;\t|"
# As for Spark, a cell may be as long as a JVM's string. Python's default would refuse a long text.
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True)
class CsvLayout:
    separator: str
    quote: str  # empty if cells are never quoted
    names: list[str]
    # What stands above the header, and the header as the file spells it.
    titles: list[list[str]]
    header: list[str] | None
    rows: list[list[str]]

    @classmethod
    def of(cls, lines: Sequence[str], source: config.Input) -> "CsvLayout":
        """The layout that the job states. Where it is silent, the lines decide."""
        if source.encoding is None and any("\0" in line for line in lines):
            raise DataError("it holds NUL bytes; give --encoding: UTF-16, or UTF-8 to keep them")
        # Where rows end in CRLF, Spark leaves in its lines the LF that Excel writes within a cell.
        pieces = (p for line in lines for p in re.split("[\r\n]", line.removeprefix("\ufeff")))
        lines = [piece + "\n" for piece in pieces if piece.strip(" ")]
        if not lines:
            raise DataError("it is empty")
        separator = {"tab": "\t", "\\t": "\t"}.get(source.separator or "", source.separator)
        if separator is not None and len(separator) != 1:
            raise ConfigError(f"--separator must be one character or 'tab', got {separator!r}")
        quote = "" if source.quote.lower() == "none" else source.quote
        if len(quote) > 1 or quote == separator:
            raise ConfigError(f"--quote must be 'none' or a character of its own, got {quote!r}")
        csv.field_size_limit(_LONGEST_CELL)
        try:
            layouts = [cls._split(lines, mark, quote, source) for mark in separator or _SEPARATORS]
        except (csv.Error, ValueError) as error:
            raise DataError(f"it is not CSV: {error}; check its quotes and --quote") from None
        layout = max(layouts, key=lambda layout: layout._plausibility(source.names))
        if source.header is None and layout._header_looks_like_data():
            raise DataError(
                f"its header should name the columns, but holds {layout.first_line():.60}; "
                "give --header if those are names, --no-header or --names if they are data, "
                "or else --skip-lines or --separator"
            )
        return layout._named(source.names)

    @classmethod
    def _split(
        cls, lines: Sequence[str], separator: str, quote: str, source: config.Input
    ) -> "CsvLayout":
        rows = list(csv.reader(lines, delimiter=separator, quotechar=quote or None))
        has_header = source.names is None if source.header is None else source.header
        at = source.skip_lines
        if at is None:
            at = _header_place(rows) if has_header else 0
        if at >= len(rows):
            return cls(separator, quote, [], rows, None, [])
        titles, table = rows[:at], rows[at:]
        width = len(table[0]) if has_header else _usual([len(row) for row in table])
        wanted = len(source.names) if source.names else 1
        while width > wanted and not any("".join(row[width - 1 :]).strip() for row in table):
            width -= 1  # Every line ends in a separator.
            table = [row[:width] for row in table]
        header = table[0] if has_header else None
        names = [cell.strip() or f"_c{i}" for i, cell in enumerate(header or [""] * width)]
        return cls(separator, quote, names, titles, header, table[1:] if has_header else table)

    def _plausibility(self, given_names: Sequence[str] | None) -> tuple[float, ...]:
        """Ranks the layouts that the separators give, with the weightiest evidence first."""
        fitting = sum(len(row) == len(self.names) for row in self.rows) / max(len(self.rows), 1)
        foreign = set(_SEPARATORS[1:]) - {self.separator}
        first = [cell.strip() for cell in self.header or next(iter(self.rows), [])]
        split_wrongly = any(foreign & set(cell) and cell[:1].isdigit() for cell in first)
        return (
            len(self.names) == len(given_names or self.names),
            len(self.names) > 1 and not split_wrongly,
            # Decimal commas split the rows but not the header, which then passes for a title.
            not (self.titles and self._header_looks_like_data()),
            fitting,
            -len(self.titles),
            len(self.names),
            not foreign & set("".join(first)),
        )

    def _header_looks_like_data(self) -> bool:
        """Whether most names are numbers, unless they count up as in pandas' default header."""
        header = [cell.strip() for cell in self.header or () if cell.strip()]
        numbers = [cell for cell in header if NUMBER.fullmatch(cell)]
        counted = (
            all(n.isdigit() for n in numbers)
            and len(numbers) > 1
            and all(int(b) - int(a) == 1 for a, b in pairwise(numbers))
        )
        return 2 * len(numbers) > len(header) and not counted

    def _named(self, given: Sequence[str] | None) -> "CsvLayout":
        if not self.names:
            raise DataError(f"--skip-lines passes over all {len(self.titles)} lines that were read")
        if given is not None and len(given) != len(self.names):
            raise DataError(
                f"--names has {len(given)} names for the {len(self.names)} columns of "
                f"{self.first_line():.60}; check it, --separator and --skip-lines"
            )
        names = [new.strip() or f"_c{i}" for i, new in enumerate(given or self.names)]
        for name, count in Counter(name.lower() for name in names).items():
            if count > 1:
                raise DataError(
                    f"{count} columns are named {name!r}; give --names and --header to rename "
                    "them, or --no-header if the first row is data"
                )
        return replace(self, names=names)

    def first_line(self) -> str:
        """The header, or else the first row, as a message shows it."""
        return repr(self.separator.join(self.header or self.rows[0]))

    def how_read(self) -> str:
        """What was guessed and which flags overrule it, for an error that a guess may cause."""
        start = "header" if self.header else "first row"
        return (
            f"The file was split at {self.separator!r}, with the {start} {self.first_line():.40}; "
            "to read it otherwise give --separator, --skip-lines, --header, --no-header or --names"
        )

    def cells(self, row: Sequence[str], columns: Sequence[str]) -> Iterator[str]:
        """The cells that a row has of these columns."""
        wanted = set(columns)
        return (cell for name, cell in zip(self.names, row, strict=False) if name in wanted)


def _usual(counts: Sequence[int]) -> int:
    return max(Counter(counts).items(), key=lambda pair: (pair[0] > 0, pair[1], pair[0]))[0]


def _header_place(rows: Sequence[Sequence[str]]) -> int:
    """A title fills one cell or a few. A header fills about as many as the rows do."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = _usual(filled[1:] or filled)
    enough = max(usual - 1, min(usual, 2))  # An index column may have no name.
    return next((i for i, row in enumerate(rows) if filled[i] >= enough and len(row) >= usual), 0)

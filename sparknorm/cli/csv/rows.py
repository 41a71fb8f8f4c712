"""From the text cells of a CSV file to typed rows, or an error that shows the cell.

Cells go by generated names until the end, and the user's text enters SQL only through `_text`.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from sparknorm.cli.csv.layout import CsvLayout
from sparknorm.cli.csv.numbers import Notation
from sparknorm.cli.csv.preamble import squeezed
from sparknorm.cli.job import config

# Java would read "5d" and "2f" as numbers.
_TYPE_SUFFIX = "'[0-9.][dDfF]'"
_TOTAL = "(?i)(?<![a-z])(total|sum|gesamt)"
_SPREADSHEET_ROWS = 1 << 20


def _text(text: str) -> str:
    """A string literal that no character can break out of."""
    return f"CAST(X'{text.encode(errors='replace').hex()}' AS STRING)"


def _escaped(characters: str) -> str:
    """The characters as a Java regular expression takes them literally."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in characters)


def _error(*parts: str) -> str:
    """Fails the job with a DataError that `remote_cause` finds. The parts are SQL."""
    opening, ending = _text("\nsparknorm.errors.DataError: "), _text("\n")
    return f"raise_error(concat({opening}, {', '.join(parts)}, {ending}))"


def _shown(value: str) -> str:
    return f"left(substring_index(replace({value}, chr(13), chr(10)), chr(10), 1), 200)"


def _row_error(cause: str, remedy: str) -> str:
    """An error that shows the file and the line, by which the user finds the place."""
    line = _shown("coalesce(raw, line)")
    file = "substring(piece, instr(piece, ' ') + 1)"
    return _error(file, _text(f": {cause}: "), line, _text(f" ({remedy})"))


@dataclass(frozen=True)
class CsvRows:
    """The SQL that checks and converts the rows of a file.

    The DataFrames here have the file's `cells`, a `folder` column for each of `partitions`,
    the row's `raw` text, and the `piece` of a file that it came from.
    """

    source: config.Input
    layout: CsvLayout
    notation: Notation
    partitions: Sequence[str]

    @property
    def cells(self) -> list[str]:
        """Two more than the header has, which show up rows that are too long."""
        return [f"cell{i}" for i in range(len(self.layout.names) + 2)]

    @property
    def places(self) -> dict[str, str]:
        """The generated name of each of the table's columns."""
        in_file = dict(zip(self.layout.names, self.cells, strict=False))
        return in_file | {name: f"folder{i}" for i, name in enumerate(self.partitions)}

    def parsed(
        self,
        df: DataFrame,
        numbers: Sequence[str],
        flags: Sequence[str],
        headers: Sequence[Sequence[str]],
        texts: Sequence[str] = (),
        labels: Sequence[str] = (),
    ) -> DataFrame:
        """The typed table. Rows equal to one of `headers` are passed over wherever they stand.

        In `texts` only the user's own marks are nulls, as "none" may well be a category. Those
        that are `labels` also lose the spaces around them.
        """
        places = self.places
        typed = {name: self._number(places[name]) for name in numbers}
        marks = ", ".join(_text(mark.strip().lower()) for mark in ("", *self.source.missing))
        for name in texts:
            cell = f"trim({places[name]})" if name in labels else places[name]
            typed[name] = f"IF(lower(trim({cell})) IN ({marks}), NULL, {cell})"
        typed |= {name: _truth(name, places[name]) for name in flags}
        passed_over = [*map(squeezed, headers), *([] if self.source.keep_empty_rows else [""])]
        line = f"array_join(array({', '.join(self.cells)}), {_text(self.layout.separator)})"
        rows = df.selectExpr("*", f"{line} AS line").where(self._is_data(numbers, passed_over))
        return rows.selectExpr(*(typed.get(name, cell) for name, cell in places.items())).toDF(
            *places
        )

    def has_total_row(self, df: DataFrame, numbers: Sequence[str]) -> bool:
        """Whether just one row is labelled as a total, and it holds the sums of the others."""
        labelled = f"concat_ws(' ', cell0, cell1) RLIKE {_text(_TOTAL)}"
        values = [self._number(self.places[name]) for name in numbers[:8]]
        sums = (f"array(sum(IF({labelled}, {v}, 0)), sum(IF({labelled}, 0, {v})))" for v in values)
        sheet = df.limit(_SPREADSHEET_ROWS)
        count, *found = sheet.selectExpr(f"count_if({labelled})", *sums).collect()[0]
        pairs = [(total, rest) for total, rest in found if count == 1 and (total or rest)]
        # A sheet saves what it shows, so the sums may be rounded.
        return bool(pairs) and all(math.isclose(a or 0, b or 0, rel_tol=1e-3) for a, b in pairs)

    def _number(self, text: str) -> str:
        """The number in a cell, or null where the text is missing or unreadable."""
        number = self._as_written(text)
        marks = [f"double('{mark!r}')" for mark in self.notation.missing_numbers]
        if not marks:
            return number
        return f"IF({number} IN ({', '.join(marks)}) OR {self._is_missing(text)}, NULL, {number})"

    def _as_written(self, text: str) -> str:
        if thousands := self.notation.thousands:
            # Only whole groups lose their marks, so that 1,5 never becomes 15. India has pairs.
            mark, decimal = f"[{_escaped(thousands)}]", _escaped(self.notation.decimal)
            grouped = rf"^\s*[+-]?[1-9]\d{{0,2}}({mark}\d{{2,3}})*{mark}\d{{3}}({decimal}\d*)?\s*$"
            plain = f"translate({text}, {_text(thousands)}, '')"
            text = f"IF({text} RLIKE {_text(grouped)}, {plain}, {text})"
        if self.notation.decimal == ",":
            # Swapping the marks makes a stray point as unreadable as a stray comma otherwise is.
            text = f"translate({text}, ',.', '.,')"
        return f"try_cast({text} AS DOUBLE)"

    def _is_missing(self, text: str) -> str:
        return f"lower(trim({text})) IN ({', '.join(map(_text, self.notation.missing))})"

    def _is_data(self, numbers: Sequence[str], passed_over: Sequence[str]) -> str:
        """False for headers and empty rows. Raises for a row that would lose something."""
        joined = f"array_join(array({', '.join(self.cells)}), chr(1), '')"
        blanks = _text(" \t\r\n\u00a0\ufeff")
        squeezed_row = f"trim(TRAILING chr(1) FROM lower(translate({joined}, {blanks}, '')))"
        undecoded = f"contains(line, {_text(chr(0xFFFD))})"
        branches = {
            f"{undecoded} AND {self.source.encoding is None}": _row_error(
                "this row seems to be in another encoding",
                "give --encoding, such as windows-1252, or UTF-8 to take it as shown",
            ),
            self._has_open_quote(): _row_error(
                "a quote is not closed in this line",
                "close it, or give --quote none if quotes are plain text, or --multiline",
            ),
            self._has_stray_line_end(): _row_error(
                "this line ends in another way than the first", "give --no-multiline"
            ),
            f"{squeezed_row} IN ({', '.join(map(_text, passed_over)) or 'NULL'})": "false",
            f"trim(concat_ws('', {', '.join(self.cells[-2:])})) != ''": _row_error(
                "a row has more cells than the header",
                "check its quotes and line ends, --separator and --names",
            ),
        }
        cases = " ".join(f"WHEN {test} THEN {result}" for test, result in branches.items())
        # This always holds, but as it is not deterministic, Spark moves no later filter in front
        # of the checks. One that skips nulls would otherwise hide the rows that they refuse.
        always = "spark_partition_id() >= 0"
        return f"CASE {cases} {self._check_numbers(numbers)} ELSE {always} END"

    def _has_open_quote(self) -> str:
        """Spark reads on to the next quote or the end of the file, and takes rows for text."""
        if not self.layout.quote:
            return "false"
        quote, separator = _escaped(self.layout.quote), _escaped(self.layout.separator)
        opened = f"{quote}(?:[^{quote}]++|{quote}{quote})*+"
        cell = rf"(?:{opened}{quote} *+|(?!{quote})[^{separator}]*+)"
        sound_cells = rf"\A\ufeff?[\r\n]*+(?:{cell}{separator})*+"
        unsound = rf"{sound_cells}(?!{cell}\s*\z)"
        # Text after a closing quote, as in "5" tall, harms nothing as long as it is one line.
        swallows = rf"(?:{opened}\z|[^\r\n]*+[\r\n]++[^\r\n])"
        has_quote = f"contains(raw, {_text(self.layout.quote)})"
        return f"{has_quote} AND raw RLIKE {_text(unsound + swallows)}"

    def _has_stray_line_end(self) -> str:
        """Spark knows one kind of line end in a file, and takes any other for text in a cell."""
        quote = _escaped(self.layout.quote)
        quoted = f"{quote}[^{quote}]*+{quote}|" if quote else ""
        pattern = rf"\A[\r\n]*+(?:{quoted}[^\r\n])*+[\r\n]++[^\r\n]"
        has_line_end = "contains(raw, chr(10)) OR contains(raw, chr(13))"
        return f"({has_line_end}) AND raw RLIKE {_text(pattern)}"

    def _check_numbers(self, names: Sequence[str]) -> str:
        """Two branches of a CASE. Only a row with a cell that did not convert is looked into."""
        if not names:
            return ""
        places = self.places
        cells = [places[name] for name in names]
        texts = f"array({', '.join(cells)})"
        failures = ", ".join(f"isnull({self._as_written(cell)})" for cell in cells)
        suspect = f"array_contains(array({failures}), true)"
        unreadable = (
            f"text IS NOT NULL AND NOT {self._is_missing('text')} "
            f"AND ({self._as_written('text')} IS NULL OR text RLIKE {_TYPE_SUFFIX})"
        )
        place = f"int(array_position(transform({texts}, text -> {unreadable}), true))"
        labels = _text("\x01".join(map(repr, names)))
        remedy = "give --thousands or --decimal for a number, --missing for a missing value"
        remedy += ", --treat NAME=category to train on it as text"
        if self.layout.header is None:
            remedy += ", or --header for a name"
        error = _error(
            _text("column "),
            f"element_at(split({labels}, chr(1)), {place})",
            _text(f" needs numbers with the --decimal mark {self.notation.decimal!r}, but holds: "),
            _shown(f"trim(element_at({texts}, {place}))"),
            _text(f" ({remedy})"),
        )
        fine = f"NOT ({suspect} OR array_join({texts}, ' ') RLIKE {_TYPE_SUFFIX})"
        return f"WHEN {fine} THEN true WHEN {place} > 0 THEN {error}"


def mentions_a_total(lines: Iterable[str]) -> bool:
    return any(re.search(_TOTAL, line) for line in lines)


def _truth(name: str, cell: str) -> str:
    text = f"coalesce(lower(trim({cell})), '')"
    error = _error(_text(f"column {name!r} must be true or false, but holds: "), _shown(cell))
    return (
        f"CASE WHEN {text} IN ('true', 't', 'yes', 'y', '1') THEN true "
        f"WHEN {text} IN ('false', 'f', 'no', 'n', '0', '') THEN false ELSE {error} END"
    )

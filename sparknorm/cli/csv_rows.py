"""From the text cells of a CSV file to typed rows, or an error that shows the cell.

Cells go by generated names until the end, so the SQL text here holds nothing of the user's.
"""

import math
from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf

from sparknorm.cli.csv_layout import CsvLayout
from sparknorm.spark.shipping import sql_error

_MISSING = "('', 'na', 'n/a', '#n/a', 'null', 'none', '-')"
# Java would read "5d" and "2f" as numbers.
_TYPE_SUFFIX = "'[0-9.][dDfF]'"
_SPREADSHEET_ROWS = 1 << 20


def schema(layout: CsvLayout) -> str:
    """One column more than the header has, which shows up rows that are too long."""
    return ", ".join(f"cell{i} string" for i in range(len(layout.names) + 1))


def parsed(
    cells: DataFrame, layout: CsvLayout, numbers: Sequence[str], flags: Sequence[str], mark: str
) -> DataFrame:
    places = {name: f"cell{i}" for i, name in enumerate(layout.names)}
    as_number = _as_number(mark)
    check = _check_numbers(numbers, [places[name] for name in numbers], as_number, mark)
    typed = {name: sf.expr(as_number.format(places[name])) for name in numbers}
    typed |= {name: _truth(name, places[name]) for name in flags}
    rows = cells.where(_is_data(cells.columns, layout, check))
    return rows.select([typed.get(name, cell) for name, cell in places.items()]).toDF(*places)


def _as_number(mark: str) -> str:
    # Swapping the marks makes a stray point as unreadable as a stray comma otherwise is.
    text = "translate({}, ',.', '.,')" if mark == "," else "{}"
    return f"try_cast({text} AS DOUBLE)"


def has_total_row(cells: DataFrame, layout: CsvLayout, numbers: Sequence[str], mark: str) -> bool:
    """Whether just one row is labelled as a total, and it holds the sums of the others."""
    labelled = "concat_ws(' ', cell0, cell1) RLIKE '(?i)(?<![a-z])(total|sum|gesamt)'"
    values = [_as_number(mark).format(f"cell{layout.names.index(name)}") for name in numbers[:8]]
    sums = (f"array(sum(IF({labelled}, {v}, 0)), sum(IF({labelled}, 0, {v})))" for v in values)
    sheet = cells.limit(_SPREADSHEET_ROWS)
    count, *found = sheet.selectExpr(f"count_if({labelled})", *sums).collect()[0]
    pairs = [(total, rest) for total, rest in found if count == 1 and (total or rest)]
    # A sheet saves what it shows, so the sums may be rounded.
    return bool(pairs) and all(math.isclose(a or 0, b or 0, rel_tol=1e-3) for a, b in pairs)


def _is_data(cells: Sequence[str], layout: CsvLayout, check: Column) -> Column:
    """False for headers, titles and empty rows. Raises for a row that would lose something."""
    line = sf.array_join(sf.expr(f"array({', '.join(cells)})"), layout.separator)
    blanks = f" \t\r\n\ufeff{layout.separator}"
    squeezed = [
        "".join(row[: len(cells)]).translate(str.maketrans("", "", blanks))
        for row in layout.preamble
    ]
    wrong_encoding = "this row is in another encoding; give --encoding, such as windows-1252: "
    too_long = "a row has more cells than the header; check its quotes, line ends and --separator: "
    return (
        sf.when(line.contains("\ufffd"), sql_error(wrong_encoding, line))
        .when(sf.translate(line, blanks, "").isin("", *squeezed), False)
        .when(sf.trim(cells[-1]) != "", sql_error(too_long, line))
        .otherwise(check)
    )


def _check_numbers(names: Sequence[str], cells: Sequence[str], as_number: str, mark: str) -> Column:
    """True, or an error. Only a row with a cell that did not convert is looked at closely."""
    texts = f"array({', '.join(cells)})"
    failures = ", ".join(f"isnull({as_number.format(cell)})" for cell in cells)
    suspect = f"array_contains(array({failures}), true)"
    unreadable = (
        f"text IS NOT NULL AND lower(trim(text)) NOT IN {_MISSING} "
        f"AND ({as_number.format('text')} IS NULL OR text RLIKE {_TYPE_SUFFIX})"
    )
    place = sf.expr(f"int(array_position(transform({texts}, text -> {unreadable}), true))")
    name = sf.element_at(sf.split(sf.lit("\x01".join(map(repr, names))), "\x01"), place)
    complaint = f" needs numbers with the --decimal mark {mark!r}, but holds: "
    error = sql_error("column ", name, complaint, sf.element_at(sf.expr(texts), place))
    fine = sf.expr(f"NOT ({suspect} OR array_join({texts}, ' ') RLIKE {_TYPE_SUFFIX})")
    return sf.when(fine, True).when(place > 0, error).otherwise(True)


def _truth(name: str, cell: str) -> Column:
    text = sf.lower(sf.trim(cell))
    return (
        sf.when(text.isin("true", "t", "yes", "y", "1"), True)
        .when(text.isNull() | text.isin("false", "f", "no", "n", "0", ""), False)
        .otherwise(sql_error(f"column {name!r} must be true or false, but holds: ", text))
    )

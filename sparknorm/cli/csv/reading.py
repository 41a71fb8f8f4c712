"""Reading CSV files through Spark."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import types as st

from sparknorm.cli.csv.layout import CsvLayout
from sparknorm.cli.csv.numbers import NUMBER, Notation, missing_marks, thousands_marks
from sparknorm.cli.csv.preamble import without_preamble
from sparknorm.cli.csv.rows import CsvRows, mentions_a_total
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.choosing import chosen, chosen_label
from sparknorm.cli.job.sources import FileSource
from sparknorm.errors import DataError, SchemaError

_LAYOUT_LINES = 200
# A file that ends within these needs no job of its own to rule out a row of totals.
_SAMPLE_LINES = 1000
_MOST_COLUMNS = 100_000
# No partition folder can have this in its key, so such names are free for our own columns.
_OURS = "\x01"


class ByContent(NamedTuple):
    """The columns whose first rows decide if they are numbers or text.

    Those are the `label`, and the features too if `features` is set. The `texts` are always text.
    """

    label: str | None = None
    texts: Sequence[str] = ()
    features: bool = False


def read_csv(
    files: FileSource,
    source: config.Input,
    *,
    by_content: ByContent,
    numbers: Sequence[str],
    flags: Sequence[str],
    stream: bool,
    to_learn_from: bool,
) -> tuple[DataFrame, list[str], int | None]:
    """The rows, the names of the features, and the number of lines if the sample had them all."""
    lines, partitions = _sample(files, source)
    layout = _layout(files.path, lines, source, partitions)
    names = [*layout.names, *partitions]
    try:
        labels = chosen_label(by_content.label, names) if by_content.label else []
        features = chosen(source.columns or (), names, [*labels, *numbers, *flags])
        numeric = features + (chosen(numbers, names) if numbers else [])
        truths = chosen(flags, names) if flags else []
    except SchemaError as error:
        raise SchemaError(f"{str(error).rstrip('.')} ({layout.how_read()})") from None
    judged = [*labels, *(features if by_content.features else [])]
    kept = {name.lower() for name in by_content.texts}
    texts = [n for n in judged if n.lower() in kept or not _looks_numeric(layout, source, n)]
    numeric = [name for name in dict.fromkeys([*numeric, *labels]) if name not in texts]
    notation = Notation.of(source, (c for row in layout.rows for c in layout.cells(row, numeric)))
    _warn_of_numbers_as_names(files.path, layout, source, numeric)
    rows = CsvRows(source, layout, notation, partitions)
    df = _cells(files, source, rows, stream)

    # A header with a word above a numeric column is known by its text, wherever it stands.
    preamble = [*layout.titles, *filter(None, [layout.header])]
    headers = [row for row in preamble if any(map(notation.rules_out, layout.cells(row, numeric)))]
    if layout.titles or headers != preamble:
        df = without_preamble(df, layout.titles, layout.header, len(rows.cells))

    is_whole = len(lines) < _SAMPLE_LINES
    is_a_sheet = to_learn_from and len(files.found.files) == 1 and not source.keep_totals
    may_have_total = not is_whole or mentions_a_total(lines[len(preamble) :])
    if is_a_sheet and may_have_total and rows.has_total_row(df, numeric):
        raise DataError(
            f"{files.path} has a row of totals, which would count as data; remove it, "
            "or give --keep-totals if it is data"
        )
    parsed = rows.parsed(df, numeric, truths, headers, texts, labels)
    return parsed, features, len(lines) if is_whole else None


def _looks_numeric(layout: CsvLayout, source: config.Input, name: str) -> bool:
    """Whether the first cells are numbers, and no codes with a leading zero.

    One other text among many numbers is likely a mark for a missing value. It does not make the
    column text, so that it is reported.
    """
    missing = missing_marks(source)
    cells = (cell.strip() for row in layout.rows for cell in layout.cells(row, [name]))
    present = [cell for cell in cells if cell.lower() not in missing]
    marks = str.maketrans("", "", thousands_marks(source))
    others = [cell for cell in present if not NUMBER.fullmatch(cell.translate(marks))]
    has_codes = any(re.fullmatch(r"0\d+", cell) for cell in present)
    return len(set(others)) <= 1 and 2 * len(others) < len(present) and not has_codes


def _warn_of_numbers_as_names(
    path: str, layout: CsvLayout, source: config.Input, numeric: Sequence[str]
) -> None:
    """A first row such as 0,1,2 is the header that pandas writes, but it may as well be data."""
    if source.header is None and numeric and all(map(NUMBER.fullmatch, numeric)) and layout.header:
        terminal.complain(
            "warning",
            f"{path}: the row {layout.first_line():.40} is taken for the names of the columns; "
            "give --header if that is right, or --no-header if it is data",
        )


def _texts(names: Iterable[str]) -> st.StructType:
    return st.StructType([st.StructField(name, st.StringType()) for name in names])


def _options(source: config.Input) -> dict[str, Any]:
    encoding = source.encoding or "UTF-8"
    return {"encoding": encoding, "multiLine": source.multiline, "maxColumns": _MOST_COLUMNS}


def _sample(files: FileSource, source: config.Input) -> tuple[list[str], list[str]]:
    """The first lines, and the columns that folders such as day=1 stand for."""
    df = files.batch(_texts([_OURS]), **_options(source), sep="\x01", quote="\x02")
    return [row[0] or "" for row in df.limit(_SAMPLE_LINES).collect()], df.columns[1:]


def _layout(
    path: str, lines: Sequence[str], source: config.Input, partitions: Sequence[str]
) -> CsvLayout:
    try:
        layout = CsvLayout.of(lines[: _LAYOUT_LINES + (source.skip_lines or 0)], source)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    for name in {name.lower() for name in layout.names} & {name.lower() for name in partitions}:
        raise DataError(
            f"{path}: both the files and the names of their folders have a column {name!r}; "
            "give --recursive to take that of the files"
        )
    return layout


def _cells(files: FileSource, source: config.Input, rows: CsvRows, stream: bool) -> DataFrame:
    """The columns that `CsvRows` works on. Partitions are text too, so day=01 keeps its zero."""
    in_file = [*rows.cells, "raw"]
    schema = _texts([*(_OURS + name for name in in_file), *rows.partitions])
    options = _options(source) | {
        "sep": rows.layout.separator,
        "quote": rows.layout.quote,
        "escape": rows.layout.quote,
        # Spark fills this for each row with fewer cells than the schema, which has two to spare.
        "columnNameOfCorruptRecord": _OURS + "raw",
    }
    df = files.stream(schema, **options) if stream else files.batch(schema, **options)
    piece = "concat(input_file_block_start(), ' ', input_file_name()) AS piece"
    folders = [f"folder{i}" for i in range(len(rows.partitions))]
    return df.toDF(*in_file, *folders).selectExpr("*", piece)

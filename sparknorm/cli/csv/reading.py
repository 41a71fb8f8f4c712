"""Reading CSV files: Spark splits them into cells, and a `Parser` checks and converts those."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.cli.csv.layout import CsvLayout, named, split, trimmed
from sparknorm.cli.csv.numbers import NUMBER, Notation, are_numbers
from sparknorm.cli.csv.rows import Kind, Parser
from sparknorm.cli.job import config
from sparknorm.cli.job.choosing import chosen, chosen_label
from sparknorm.cli.job.sources import FileSource
from sparknorm.errors import DataError, SchemaError
from sparknorm.spark.platform.shipping import ship

_SAMPLE_LINES, _SMALL_CHARACTERS = 1000, 1 << 20
_MOST_COLUMNS = 100_000
# So many numbers in a row do not count up by chance.
_LONG_COUNT = 8
# No partition folder can have this in its key, so such names are free for our own columns.
_OURS = "\x01"
_WHOLE_LINES = {"sep": "\x01", "quote": "\x02"}
_SQL_TYPES = {"number": "double", "whole": "bigint", "flag": "boolean"}


class CsvTyping(NamedTuple):
    """How to read the columns. The `texts` stay text, and the other features are `features`.

    Where that is None, their cells decide, as they do for the `label`, and unless some are named
    all columns are features.
    """

    label: str | None = None
    texts: Sequence[str] = ()
    features: Kind | None = "number"


def read_csv(
    files: FileSource,
    csv_typing: CsvTyping,
    *,
    numbers: Sequence[str],
    flags: Sequence[str],
    stream: bool,
    to_learn_from: bool,
) -> tuple[DataFrame, list[str], int | None]:
    """The rows, the names of the features, and the number of rows if the table is small."""
    source = files.source
    lines = _read(files, [_OURS], False, **_WHOLE_LINES)
    partitions = lines.columns[1:]
    layout, is_small = _sample(lines, source, files.path)
    if shared := set(map(str.lower, layout.names)) & set(map(str.lower, partitions)):
        raise DataError(
            f"{files.path}: both the files and the names of their folders have a column "
            f"{min(shared)!r}; give --recursive to take that of the files"
        )
    wanted, index = source.columns or (), []
    if not wanted and csv_typing.features is None:
        # pandas writes its index under an empty name.
        has_index = layout.header and not layout.header[0] and not source.names
        wanted, index = ("*",), layout.names[:1] if has_index else []
    if source.allow_missing_columns and layout.header and not source.names:
        layout = _with_all_columns(layout, lines)
    names = [*layout.names, *partitions]
    try:
        labels = chosen_label(csv_typing.label, names) if csv_typing.label else []
        features = chosen(wanted, names, [*labels, *numbers, *flags, *index])
        asked: dict[str, Kind | None] = dict.fromkeys(features, csv_typing.features)
        asked |= dict.fromkeys(labels)
        asked |= dict.fromkeys(chosen(numbers, names) if numbers else (), "number")
        asked |= dict.fromkeys(chosen(flags, names) if flags else (), "flag")
    except SchemaError as error:
        raise SchemaError(
            f"{str(error).rstrip('.')} (the file was split at {layout.separator!r}; to read it "
            "otherwise give --separator, --skip-lines, --header, --no-header or --names)"
        ) from None
    texts = {name.lower() for name in csv_typing.texts}
    asked |= {n: "label" if n in labels else "text" for n in asked if n.lower() in texts}
    if source.header is None and _header_may_be_data(layout, set(features) - set(wanted)):
        raise DataError(
            f"{files.path}: the row {layout.header!r:.40} could be names or data; give --header "
            "if it names the columns, or else --no-header"
        )
    parser, cells = Parser(layout, Notation(source), partitions), _cells(files, layout, partitions)
    # Starting a Python worker would take longer than the work on a small table.
    batches = _collected(cells) if is_small and not stream else None
    forms = _forms(parser, asked, cells, batches, to_learn_from)
    kinds = {n: kind or _kind_of(forms[n], is_label=n in labels) for n, kind in asked.items()}
    if to_learn_from:  # All its cells were seen, so a label of whole numbers can stay whole.
        kinds |= {n: "whole" for n in labels if n in forms and forms[n].keys() == {"whole"}}
    marks = sum((forms[n] for n in forms if kinds[n] not in ("text", "label")), Counter[str]())
    notation = Notation(source, "," if marks["comma"] > marks["point"] + marks["padded"] else ".")
    is_a_sheet = to_learn_from and len(files.found.files) == 1 and not source.keep_totals
    parser = Parser(layout, notation, partitions, kinds, is_a_sheet)
    types = (_SQL_TYPES.get(kinds.get(name, ""), "string") for name in names)
    schema = ", ".join(f"`{i}` {kind}" for i, kind in enumerate(types))
    if batches is not None:
        rows = [row for batch in parser.parse(batches) for row in batch.to_pylist()]
        literal = sf.from_json(sf.lit(json.dumps(rows)), f"array<struct<{schema}>>")
        df = files.spark.range(1, numPartitions=1).select(sf.inline(literal))
        return df.toDF(*names), features, len(rows)
    cells = _cells(files, layout, partitions, stream=True) if stream else cells
    receive = ship(parser)
    df = cells.mapInArrow(lambda batches: receive().parse(batches), schema)
    return df.toDF(*names), features, None


def _header_may_be_data(layout: CsvLayout, matched: set[str]) -> bool:
    """Whether patterns `matched` only a few numbers, such as 1,2,3, above whole numbers."""
    if not (layout.header and 0 < len(matched) < _LONG_COUNT):
        return False
    rows = (zip(layout.names, row, strict=False) for row in layout.rows)
    cells = (cell for row in rows for name, cell in row if name in matched)
    are_whole = all(re.fullmatch(r"\s*[-+]?\d*\s*", cell) for cell in cells)
    return all(re.match(NUMBER, name) for name in matched) and are_whole


def _forms(
    parser: Parser,
    asked: dict[str, Kind | None],
    cells: DataFrame,
    batches: list[pa.RecordBatch] | None,
    to_learn_from: bool,
) -> dict[str, Counter[str]]:
    """The forms of the cells that may be numbers: of all rows, unless the first settle enough."""
    layout, source = parser.layout, parser.notation.source
    names = [name for name, kind in asked.items() if kind in (None, "number", "numeral")]
    if batches is not None:
        return dict(zip(names, parser.survey(batches, names), strict=True))
    rows = [dict(zip(layout.names, row, strict=False)) for row in layout.rows]
    columns = {name: pa.array([row.get(name) for row in rows], pa.string()) for name in names}
    forms = {name: parser.notation.forms(column) for name, column in columns.items()}
    shows_mark = any(found.keys() & {"point", "padded", "comma"} for found in forms.values())
    knows_mark = shows_mark or source.decimal or {layout.separator, source.thousands} & {",", "."}
    if not names or (knows_mark and not (to_learn_from and None in asked.values())):
        return forms
    receive = ship(parser)

    def survey(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch([[json.dumps(receive().survey(batches, names))]], names=["forms"])

    parts = [json.loads(row.forms) for row in cells.mapInArrow(survey, "forms string").collect()]
    return {name: sum((Counter(p[i]) for p in parts), Counter()) for i, name in enumerate(names)}


def _kind_of(forms: Counter[str], *, is_label: bool) -> Kind:
    """A label must be a number throughout. A TableEncoder judges the odd cells of a feature.

    Plain numbers are converted here, as it would take whole ones in text for categories.
    """
    if not are_numbers(forms):
        return "label" if is_label else "text"
    if is_label:
        return "label" if forms["long"] and forms.keys() <= {"whole", "long"} else "number"
    return "numeral" if forms["other"] or forms["long"] or forms["padded"] else "number"


def _read(files: FileSource, names: list[str], stream: bool = False, **options: str) -> DataFrame:
    schema = st.StructType([st.StructField(name, st.StringType()) for name in names])
    options |= {
        "encoding": files.source.encoding or "UTF-8",
        "multiLine": str(files.source.multiline),
        "maxColumns": str(_MOST_COLUMNS),
    }
    return files.stream(schema, **options) if stream else files.batch(schema, **options)


def _sample(lines: DataFrame, source: config.Input, path: str) -> tuple[CsvLayout, bool]:
    """The layout of one file, and whether the whole table is small."""
    limit = _SAMPLE_LINES + (source.skip_lines or 0)
    rows = lines.select(sf.input_file_name(), sf.coalesce(lines[0], sf.lit("")))
    first = rows.limit(limit).collect()
    try:
        layout = CsvLayout.of([line for file, line in first if file == first[0][0]], source)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    return layout, len(first) < limit and sum(len(line) for _, line in first) < _SMALL_CHARACTERS


def _with_all_columns(layout: CsvLayout, lines: DataFrame) -> CsvLayout:
    """The layout with the columns that any file's header has."""
    rows = lines.select(
        sf.input_file_name().alias("file"),
        sf.input_file_block_start().alias("start"),
        sf.monotonically_increasing_id().alias("place"),
        lines[0].alias("line"),
    )
    number = sf.row_number().over(Window.partitionBy("file").orderBy("start", "place"))
    heads = rows.where(sf.trim("line") != "").select("line", number.alias("number"))
    found = heads.where(sf.col("number") == layout.titles + 1).distinct().sort("line").collect()
    names = {name.lower(): name for name in layout.names}
    for row in found:
        header = named(trimmed(split([row.line], layout.separator, layout.quote)[0]))
        if names.keys() & set(map(str.lower, header)):
            names |= {name.lower(): name for name in header if name.lower() not in names}
    return replace(layout, header=list(names.values()), names=list(names.values()))


def _cells(
    files: FileSource, layout: CsvLayout, partitions: Sequence[str], stream: bool = False
) -> DataFrame:
    """What a `Parser` reads. Partitions are text too, so day=01 keeps its zero."""
    # Two spare cells show up rows that are too long, and make Spark keep the `raw` text of others.
    own = [*(f"cell{i}" for i in range(len(layout.names) + 2)), "raw"]
    folders = [f"folder{i}" for i in range(len(partitions))]
    options = {"sep": layout.separator, "quote": layout.quote, "escape": layout.quote}
    names = [*(_OURS + name for name in own), *partitions]
    df = _read(files, names, stream, columnNameOfCorruptRecord=_OURS + "raw", **options)
    place = "input_file_name() AS file", "input_file_block_start() AS start"
    return df.toDF(*own, *folders).selectExpr(*own, *place, *folders)


def _collected(cells: DataFrame) -> list[pa.RecordBatch]:
    types = {name: pa.int64() if name == "start" else pa.string() for name in cells.columns}
    rows = [row.asDict() for row in cells.collect()]
    return [pa.RecordBatch.from_pylist(rows, pa.schema(types))]

"""Reading a job's input through Spark, and choosing its feature columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as st

from sparknorm.cli import config, csv_rows
from sparknorm.cli.csv_layout import CsvLayout
from sparknorm.core import checks
from sparknorm.errors import ConfigError, DataError, SchemaError
from sparknorm.spark import read_images
from sparknorm.spark.columns import element_of, is_number

_SAMPLE_LINES = 200
_MOST_CSV_COLUMNS = 100_000
_SUFFIXES = {
    "csv": (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz"),
    "parquet": (".parquet", ".pq"),
    "images": (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm"),
}


@dataclass(frozen=True)
class Table:
    """Rows, and the exact names of the feature columns."""

    df: DataFrame
    features: list[str]
    format: str


def read_table(
    spark: SparkSession,
    source: config.Input,
    path: str,
    *,
    numbers: Sequence[str] = (),
    flags: Sequence[str] = (),
    stream: bool = False,
    to_learn_from: bool = False,
) -> Table:
    """In a CSV file the features, `numbers` and `flags` are parsed, and the rest stays text."""
    kind = source.format or _format_of(spark, path)
    reader: Any = spark.readStream if stream else spark.read
    if kind == "csv":
        return _read_csv(spark, reader, source, path, numbers, flags, to_learn_from)
    if kind == "images":
        df = read_images(spark, path)
        if stream:
            files = spark.read.format("binaryFile").load(path).schema
            df = reader.format("binaryFile").schema(files).load(path).select(*df.columns)
        return Table(df, ["content"], kind)
    df = spark.read.parquet(path)
    df = reader.schema(df.schema).parquet(path) if stream else df
    return Table(
        df, _chosen(source.columns or _only_tensor(df), df.columns, [*numbers, *flags]), kind
    )


def format_by_name(path: str) -> str | None:
    name = path.lower().rstrip("/")
    return next((kind for kind, endings in _SUFFIXES.items() if name.endswith(endings)), None)


def _format_of(spark: SparkSession, path: str) -> str:
    if kind := format_by_name(path):
        return kind
    files = (
        spark.read.format("binaryFile")
        .option("recursiveFileLookup", "true")
        .load(path)
        .inputFiles()
    )
    kinds = Counter(filter(None, map(format_by_name, files)))
    if not kinds:
        raise ConfigError(
            f"{path} has no Parquet, CSV or image files by their names; give --format"
        )
    return kinds.most_common(1)[0][0]


def _only_tensor(df: DataFrame) -> list[str]:
    tensors = [
        field.name
        for field in df.schema.fields
        if isinstance(field.dataType, VectorUDT)
        or (isinstance(field.dataType, st.ArrayType) and is_number(element_of(field.dataType)[0]))
    ]
    return tensors if len(tensors) == 1 else []


def _chosen(wanted: Sequence[str], names: Sequence[str], reserved: Sequence[str] = ()) -> list[str]:
    """Names in any letter case, or patterns such as "pixel*", which never match a label."""
    if not wanted:
        raise ConfigError(
            f"name the feature columns with --columns; {checks.suggestion('', names)}"
        )
    free = [name for name in names if name.lower() not in {r.lower() for r in reserved}]
    chosen: list[str] = []
    for pattern in wanted:
        folded = pattern.strip().lower()
        found = [name for name in names if name.lower() == folded]
        found = found or [name for name in free if fnmatchcase(name.lower(), folded)]
        if not found:
            raise SchemaError(
                f"there is no column {pattern!r}; {checks.suggestion(pattern, names)}"
            )
        chosen += found
    return list(dict.fromkeys(chosen))


def _read_csv(
    spark: SparkSession,
    reader: Any,
    source: config.Input,
    path: str,
    numbers: Sequence[str],
    flags: Sequence[str],
    to_learn_from: bool,
) -> Table:
    common: dict[str, Any] = {
        "encoding": source.encoding,
        "multiLine": source.multiline,
        "maxColumns": _MOST_CSV_COLUMNS,
    }
    whole_lines = spark.read.options(**common, sep="\x01", quote="\x02").schema("line string")
    lines = [row[0] or "" for row in whole_lines.csv(path).limit(_SAMPLE_LINES).collect()]
    try:
        layout = CsvLayout.of(lines, source.separator, source.skip_lines)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    features = _chosen(source.columns or (), layout.names, [*numbers, *flags])
    numeric = features + (_chosen(numbers, layout.names) if numbers else [])
    truths = _chosen(flags, layout.names) if flags else []
    mark = source.decimal or layout.decimal_mark(numeric)
    options = {**common, "sep": layout.separator, "escape": '"'}
    cells = reader.options(**options).schema(csv_rows.schema(layout)).csv(path)
    is_a_sheet = to_learn_from and len(cells.inputFiles()) == 1
    if is_a_sheet and csv_rows.has_total_row(cells, layout, features, mark):
        raise DataError(f"{path} has a row of totals, which would count as data; remove it")
    return Table(csv_rows.parsed(cells, layout, numeric, truths, mark), features, "csv")

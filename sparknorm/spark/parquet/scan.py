"""Deciding on the driver whether workers may read a table's Parquet files for themselves.

Only what is known to be safe is allowed. Anything else gives a reason, and Spark's reader is used.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.spark import internals
from sparknorm.spark.parquet.files import StoredColumn, UnsuitableFileError, VettedFile

# These bound what the driver reads to choose a route.
MOST_FILES = 2000
MOST_FOOTER_BYTES = 32 << 20

# These choose files, or concern types that are never read here.
_HARMLESS_OPTIONS = {
    "basepath",
    "compression",
    "datetimerebasemode",
    "int96rebasemode",
    "mergeschema",
    "modifiedafter",
    "modifiedbefore",
    "path",
    "pathglobfilter",
    "paths",
    "recursivefilelookup",
    "serialization.format",
    "timezone",
    "__globpaths__",
}
# With these, which rows Spark gives depends on the columns that it reads.
_LENIENT_OPTIONS = ("ignoreCorruptFiles", "ignoreMissingFiles")
# With these, Spark may find a column by its number, or fill it in where a file lacks it.
_REDIRECTING_METADATA = ("parquet.field.id", "EXISTS_DEFAULT")
_SPARKS_OWN_COLUMNS = {"_metadata", "_tmp_metadata_row_index"}
_ARROW_TYPES: dict[st.DataType, Any] = {
    st.BooleanType(): pa.bool_(),
    st.ByteType(): pa.int8(),
    st.ShortType(): pa.int16(),
    st.IntegerType(): pa.int32(),
    st.LongType(): pa.int64(),
    st.FloatType(): pa.float32(),
    st.DoubleType(): pa.float64(),
    st.StringType(): pa.string(),
}


class VettedScan(NamedTuple):
    """A scan whose options are harmless, and the columns of it that a DataFrame has."""

    scan: internals.ParquetScan
    columns: list[StoredColumn]


class LocatedColumn(NamedTuple):
    """A column as it is stored, and the expression that tells a worker where each row lies."""

    stored: StoredColumn
    locator: Column


def locate_column(df: DataFrame, column: Column, *, at_any_cost: bool) -> LocatedColumn | str:
    """How workers can read `column` from the files, or the reason why they cannot.

    With `at_any_cost`, every footer is read, however many there are.
    """
    found = locate_all(df, [column], at_any_cost=at_any_cost)
    return found if isinstance(found, str) else LocatedColumn(found[0][0], found[1])


def locate_columns(
    df: DataFrame, columns: Mapping[str, Column | str], *, at_any_cost: bool
) -> tuple[dict[str, StoredColumn], Column] | None:
    """Those of `columns` that workers can read from the files, under their keys, and the locator.

    The result is None if there is no such column, or if any file is in doubt.
    """

    def readable(keys: list[str]) -> list[str]:
        """By halves, since each question takes many calls to the JVM."""
        if not isinstance(vetted_scan(df.select(*(columns[key] for key in keys))), str):
            return keys
        half = len(keys) // 2
        return readable(keys[:half]) + readable(keys[half:]) if half else []

    keys = [] if not columns or isinstance(vetted_scan(df.select()), str) else readable([*columns])
    if not keys:
        return None
    found = locate_all(df, [columns[key] for key in keys], at_any_cost=at_any_cost)
    return None if isinstance(found, str) else (dict(zip(keys, found[0], strict=True)), found[1])


def locate_all(
    df: DataFrame, columns: Sequence[Column | str], *, at_any_cost: bool
) -> tuple[list[StoredColumn], Column] | str:
    """`locate_column` for several columns, which workers read all or none of."""
    if df.isStreaming:
        return "the DataFrame is a stream"
    if isinstance(found := vetted_scan(df.select(*columns)), str):
        return found
    names = [*df.columns, *found.scan.schema.names, *found.scan.partition_columns]
    if _SPARKS_OWN_COLUMNS & {name.lower() for name in names}:
        return "a column hides Spark's own _metadata"
    try:
        locator = sf.struct(
            "_metadata.file_path",
            "_metadata.row_index",
            "_metadata.file_size",
            sf.expr("unix_millis(_metadata.file_modification_time)").alias("file_time"),
        )
        df.select(locator)
    except Exception:  # A platform may withhold the column, with an error of any type.
        return "Spark does not tell where the rows lie"
    try:
        for _ in vetted_files(found, at_any_cost=at_any_cost):
            pass
    except UnsuitableFileError as error:
        return str(error)
    return found.columns, locator


def vetted_scan(df: DataFrame) -> VettedScan | str:
    """The scan behind all columns of `df`, or the reason why pyarrow cannot stand in for it."""
    spark = df.sparkSession
    scan = internals.parquet_scan(df)
    if scan is None or not internals.has_plain_local_files(spark):
        return "the plan is not known to be such a scan"
    options = dict(scan.options)
    for name in _LENIENT_OPTIONS:
        session_wide = internals.setting(spark, f"spark.sql.files.{name}", hidden="true")
        if options.pop(name.lower(), session_wide).lower() != "false":
            return f"{name} is set"
    if unknown := options.keys() - _HARMLESS_OPTIONS:
        return f"the reader has the option {min(unknown)}"
    columns = []
    partition_columns = set(map(str.lower, scan.partition_columns))
    for name in df.columns:
        if name.lower() in partition_columns:  # Spark passes over what a file holds by that name.
            return f"the column {name!r} comes from the names of folders"
        fields = [field for field in scan.schema.fields if field.name.lower() == name.lower()]
        if len(fields) != 1:
            return f"the files do not have exactly one column {name!r}"
        if any(key in fields[0].metadata for key in _REDIRECTING_METADATA):
            return f"the column {name!r} has a field id or a default value"
        if (kind := arrow_type(fields[0].dataType)) is None:
            return f"the column {name!r} has the type {fields[0].dataType.simpleString()}"
        columns.append(StoredColumn(fields[0].name, kind))
    return VettedScan(scan, columns)


def vetted_files(found: VettedScan, *, at_any_cost: bool = False) -> Iterator[VettedFile]:
    """Open each file of a scan in turn. Raises `UnsuitableFileError` at the first doubt."""
    uris: Sequence[str] = found.scan.uris
    if len(uris) > MOST_FILES and not at_any_cost:
        raise UnsuitableFileError(f"the table has more than {MOST_FILES} files")
    footer_bytes = 0
    for uri in uris:
        with VettedFile(uri, found.columns) as file:
            yield file
        footer_bytes += file.footer_bytes
        if footer_bytes > MOST_FOOTER_BYTES and not at_any_cost:
            raise UnsuitableFileError(f"the footers have more than {MOST_FOOTER_BYTES} bytes")


def arrow_type(kind: st.DataType) -> Any:
    """The Arrow type of a column that both readers take alike under any settings, or None."""
    if isinstance(kind, VectorUDT):
        return pa.struct([(field.name, arrow_type(field.dataType)) for field in kind.sqlType()])
    if isinstance(kind, st.ArrayType):
        element = arrow_type(kind.elementType)
        return None if element is None else pa.list_(element)
    return _ARROW_TYPES.get(kind) if isinstance(kind, st.AtomicType) else None

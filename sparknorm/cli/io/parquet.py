"""Reading Parquet files as one table, whichever tool wrote each.

Spark takes the schema of one file for all, and gives nulls for a column that another file lacks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st
from pyspark.sql.pandas.functions import pandas_udf

from sparknorm.cli.job import config
from sparknorm.cli.job.sources import FileSource, check_columns
from sparknorm.errors import DataError
from sparknorm.spark.columns.sources import element_of, quoted, type_of
from sparknorm.spark.internals import has_plain_local_files
from sparknorm.spark.platform.hadoop_files import parquet_footers
from sparknorm.spark.storage.paths import files_of

# The type of each column of a file, by its name.
Columns = Mapping[str, pa.DataType]

_MICROS_A_TICK = {"s": 10**6, "ms": 10**3, "us": 1}


def read_parquet(
    files: FileSource, keeps_duration: Callable[[str], bool], *, stream: bool
) -> DataFrame:
    """Columns are matched by name. Where files hold different numbers, the widest type wins.

    Durations are intervals in the columns that `keeps_duration` chooses, and else bare counts.
    """
    df, columns = _merged(files, stream)
    for name, kind in columns.items():
        if pa.types.is_duration(kind) and keeps_duration(name):
            df = df.withColumn(name, _interval(df, name, kind.unit))
    return df


def _interval(df: DataFrame, name: str, unit: str) -> Column:
    ticks = quoted(name)
    if type_of(df, name) != st.LongType():  # The file told Spark the type.
        return ticks
    micros = _micros(ticks) if unit == "ns" else ticks * _MICROS_A_TICK[unit]
    return sf.expr("INTERVAL '0 00:00:00.000001' DAY TO SECOND") * micros


def _micros(nanos: Column) -> Column:
    return sf.call_function("div", nanos - sf.pmod(nanos, 1000), sf.lit(1000))


def _merged(files: FileSource, stream: bool) -> tuple[DataFrame, Columns]:
    # Given a schema, Spark opens no file, and adds the columns of partition folders.
    listing = files.batch(st.StructType([st.StructField("\x01", st.StringType())]))
    folders = listing.columns[1:]
    groups: dict[tuple[tuple[str, pa.DataType], ...], list[str]] = {}
    for url, columns in _columns_by_file(listing):
        groups.setdefault(tuple(columns.items()), []).append(url)
    stored = {urls[0]: dict(columns) for columns, urls in groups.items()}
    pairs = [pair for columns in groups for pair in columns]
    merged = dict(pairs) | {name: kind for name, kind in pairs if not pa.types.is_null(kind)}
    for url, columns in stored.items():
        _check_file(url, columns, merged, folders, files.source, stream=stream)
        if any(map(_counts_nanoseconds, columns.values())):
            files.spark.conf.set("spark.sql.legacy.parquet.nanosAsLong", "true")
    schema = None
    if len(groups) > 1:
        parts = {
            urls[0]: _part(files, urls, stored[urls[0]], merged, listing)
            for urls in groups.values()
        }
        typed = {url: _with_timestamps(part, stored[url]) for url, part in parts.items()}
        _check_types(typed, may_widen=not stream)
        fields = [field for part in parts.values() for field in part.schema]
        schema = st.StructType(list({field.name.lower(): field for field in fields}.values()))
        variants = {(field.name.lower(), field.dataType.simpleString()) for field in fields}
        has_untyped = any(pa.types.is_null(kind) for _, kind in pairs)
        if not stream and (len(variants) > len(schema) or has_untyped):
            df = reduce(lambda a, b: a.unionByName(b, allowMissingColumns=True), typed.values())
            names = {name.lower(): name for name in [*merged, *folders]}
            return df.select(*map(quoted, names.values())), merged
    df = files.batch(schema)
    if stream:
        df = files.stream(df.schema).where(_file_is_like(merged, folders, files.source))
    return _with_timestamps(df, merged), merged


def _columns_by_file(listing: DataFrame) -> Iterator[tuple[str, Columns]]:
    urls = [url for url in files_of(listing) if not url.rpartition("/")[2].startswith("_")]
    is_local = all(url.startswith("file:") for url in urls)
    if is_local and has_plain_local_files(listing.sparkSession):
        return ((url, _columns(url)) for url in urls)
    return ((url, _columns(url, end)) for url, end in parquet_footers(listing.sparkSession, urls))


def _columns(url: str, footer: bytes | None = None) -> Columns:
    """Those of a local file, or of the file that ends in `footer`."""
    source = url.removeprefix("file:") if footer is None else pa.BufferReader(b"PAR1" + footer)
    try:
        with pq.ParquetFile(source, coerce_int96_timestamp_unit="us") as file:
            schema = file.schema_arrow
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{url} is not a whole Parquet file ({error})") from None
    for field in schema:
        is_nested_nanos = field.type.num_fields and "timestamp[ns" in str(field.type)
        if pa.types.is_time(field.type) or pa.types.is_float16(field.type) or is_nested_nanos:
            raise DataError(
                f"{url}: Spark cannot read the column {field.name!r} of {field.type}; save it in "
                "another type, such as text, float32 or microseconds"
            )
    return dict(zip(schema.names, schema.types, strict=True))


def _counts_nanoseconds(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) and kind.unit == "ns")


def _check_file(
    url: str,
    columns: Columns,
    table: Columns,
    folders: Sequence[str],
    source: config.Input,
    *,
    stream: bool,
) -> None:
    """Spark reads durations and nanoseconds as bare counts, so it would mix their units."""
    check_columns(url, [*columns, *folders], [*table, *folders], source)
    for name, kind in columns.items():
        kinds = kind, table.get(name, kind)
        are_counts = any(
            pa.types.is_duration(k) or (stream and _counts_nanoseconds(k)) for k in kinds
        )
        if are_counts and kinds[0] != kinds[1] and pa.null() not in kinds:
            raise DataError(f"{url} holds the column {name!r} as {kind}, but others as {kinds[1]}")


def _file_is_like(table: Columns, folders: Sequence[str], source: config.Input) -> Column:
    """A condition that checks each file of a stream that the executors can open by its path."""

    def check(urls: pd.Series) -> pd.Series:
        for url in map(unquote, urls.unique()):
            if url.startswith("file:"):
                _check_file(url, _columns(url), table, folders, source, stream=True)
        return urls.notna()

    condition: Column = pandas_udf(check, "boolean")("_metadata.file_path")  # type: ignore[call-overload]
    return condition


def _part(
    files: FileSource, urls: Sequence[str], columns: Columns, table: Columns, listing: DataFrame
) -> DataFrame:
    """Files of one schema, without columns of nulls that get their type from other files."""
    left_out = {name for name, kind in columns.items() if kind == pa.null() != table[name]}
    left_out.update(listing.columns)
    fields = [field for field in files.only(urls[:1]).schema if field.name not in left_out]
    return files.only(urls, st.StructType([*fields, *listing.schema.fields[1:]]))


def _check_types(parts: Mapping[str, DataFrame], *, may_widen: bool) -> None:
    first: dict[str, tuple[str, st.DataType]] = {}
    for url, part in parts.items():
        for field in part.schema:
            other_url, other = first.setdefault(field.name.lower(), (url, field.dataType))
            own, others = field.dataType.simpleString(), other.simpleString()
            element, depth = element_of(field.dataType)
            other_element, other_depth = element_of(other)
            are_numbers = all(isinstance(kind, st.NumericType) for kind in (element, other_element))
            if own != others and not (may_widen and are_numbers and depth == other_depth):
                raise DataError(
                    f"{url} holds the column {field.name!r} as {own}, but {other_url} as {others}"
                )


def _with_timestamps(df: DataFrame, columns: Columns) -> DataFrame:
    """`df` with timestamps for counts of nanoseconds. Spark's finest unit is the microsecond."""
    for name in df.columns:
        if name in columns and _counts_nanoseconds(columns[name]):
            micros = _micros(quoted(name))
            since_1970 = sf.expr("INTERVAL '0.000001' SECOND") * micros
            local = sf.lit("1970-01-01").cast("timestamp_ntz") + since_1970
            df = df.withColumn(name, sf.timestamp_micros(micros) if columns[name].tz else local)
    return df

"""Reading a job's input through Spark, with its feature columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as st

from sparknorm.cli.csv.reading import CsvTyping, read_csv
from sparknorm.cli.io.parquet import read_parquet
from sparknorm.cli.job import config
from sparknorm.cli.job.choosing import chosen
from sparknorm.cli.job.sources import FileSource
from sparknorm.errors import DataError
from sparknorm.spark.columns.images import empty_images, folder_label, image_rows
from sparknorm.spark.columns.sources import element_of, is_number, quoted
from sparknorm.spark.storage.partitions import UNPARTITIONED, Partitioning

_ALL_NUMBERS = CsvTyping()


@dataclass(frozen=True)
class Table:
    """Rows, the exact names of the feature columns, and a bound on the rows if one is known."""

    df: DataFrame
    features: list[str]
    format: str
    most_rows: int | None = None


def read_table(
    spark: SparkSession,
    source: config.Input,
    path: str,
    *,
    csv_typing: CsvTyping = _ALL_NUMBERS,
    numbers: Sequence[str] = (),
    flags: Sequence[str] = (),
    stream: bool = False,
    to_learn_from: bool = False,
    partitioning: Partitioning = UNPARTITIONED,
    keeps_duration: Callable[[str], bool] = lambda name: False,
) -> Table:
    """In a CSV file the features, `numbers` and `flags` are parsed, and the rest stays text."""
    files = replace(FileSource.of(spark, source, path, stream=stream), partitioning=partitioning)
    folders = partitioning.columns if partitioning.stamps else ()
    as_text = csv_typing._replace(texts=[*csv_typing.texts, *folders])
    table = _table(files, as_text, numbers, flags, stream, to_learn_from, keeps_duration)
    df = table.df
    for name in folders:
        df = df.withColumn(folder_text(name), quoted(name))
        if (
            name in table.features
            and csv_typing.features == "number"
            and name not in csv_typing.texts
        ):
            df = df.withColumn(name, quoted(name).cast("double"))
    return replace(table, df=df)


def folder_text(name: str) -> str:
    """The column that keeps the text of a stamped partition, which a model may read as a number."""
    return f"\x01{name}"


def _table(
    files: FileSource,
    csv_typing: CsvTyping,
    numbers: Sequence[str],
    flags: Sequence[str],
    stream: bool,
    to_learn_from: bool,
    keeps_duration: Callable[[str], bool],
) -> Table:
    if files.format == "csv":
        df, features, most_rows = read_csv(
            files,
            csv_typing,
            numbers=numbers,
            flags=flags,
            stream=stream,
            to_learn_from=to_learn_from,
        )
        return Table(df, features, "csv", most_rows)
    if files.format == "images":
        labels = [folder_label(files.found).alias(csv_typing.label)] if csv_typing.label else []
        return Table(
            _images(files, stream).select("path", "content", *labels), ["content"], "images"
        )
    df = read_parquet(files, keeps_duration, stream=stream)
    reserved = [*filter(None, [csv_typing.label]), *numbers, *flags]
    by_default = ["*"] if csv_typing.features is None else _only_tensor(df)
    features = chosen(files.source.columns or by_default, df.columns, reserved)
    return Table(df, features, files.format)


def _images(files: FileSource, stream: bool) -> DataFrame:
    if not stream:
        return image_rows(files.spark, files.found, recursive=bool(files.recursive))
    df = files.batch()
    empty = [] if files.source.handle_invalid == "skip" else empty_images(df)
    if empty:
        raise DataError(
            f"{empty[0]} is empty, and a stream can give no row for it; remove it, or give "
            "--handle-invalid skip"
        )
    return files.stream(df.schema)


def _only_tensor(df: DataFrame) -> list[str]:
    tensors = [
        field.name
        for field in df.schema.fields
        if isinstance(field.dataType, VectorUDT)
        or (isinstance(field.dataType, st.ArrayType) and is_number(element_of(field.dataType)[0]))
    ]
    return tensors if len(tensors) == 1 else []

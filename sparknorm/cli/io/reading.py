"""Reading a job's input through Spark, with its feature columns."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as st

from sparknorm.cli.csv.reading import ByContent, read_csv
from sparknorm.cli.job import config
from sparknorm.cli.job.choosing import chosen
from sparknorm.cli.job.sources import FileSource
from sparknorm.spark.columns.images import folder_label
from sparknorm.spark.columns.sources import element_of, is_number

_NONE_BY_CONTENT = ByContent()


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
    by_content: ByContent = _NONE_BY_CONTENT,
    numbers: Sequence[str] = (),
    flags: Sequence[str] = (),
    stream: bool = False,
    to_learn_from: bool = False,
) -> Table:
    """In a CSV file the features, `numbers` and `flags` are parsed, and the rest stays text."""
    files = FileSource.of(spark, source, path)
    if files.format == "csv":
        df, features, most_rows = read_csv(
            files,
            source,
            by_content=by_content,
            numbers=numbers,
            flags=flags,
            stream=stream,
            to_learn_from=to_learn_from,
        )
        return Table(df, features, "csv", most_rows)
    df = files.batch()
    df = files.stream(df.schema) if stream else df
    if files.format == "images":
        labels = [folder_label(files.found).alias(by_content.label)] if by_content.label else []
        return Table(df.select("path", "content", *labels), ["content"], "images")
    reserved = [*filter(None, [by_content.label]), *numbers, *flags]
    features = chosen(source.columns or _only_tensor(df), df.columns, reserved)
    return Table(df, features, files.format)


def _only_tensor(df: DataFrame) -> list[str]:
    tensors = [
        field.name
        for field in df.schema.fields
        if isinstance(field.dataType, VectorUDT)
        or (isinstance(field.dataType, st.ArrayType) and is_number(element_of(field.dataType)[0]))
    ]
    return tensors if len(tensors) == 1 else []

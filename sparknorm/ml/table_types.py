"""Rows for some partitions of a Parquet table, in the types that its other partitions have.

Spark takes the types of one file for all, and cannot read a table whose files differ. They would
as soon as one null makes pandas save a day's integers as floats.
"""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.errors import SchemaError
from sparknorm.spark.columns.sources import matching, quoted
from sparknorm.spark.internals import escape_glob
from sparknorm.spark.storage.folders import Folder
from sparknorm.spark.storage.partitions import Partitioning, key_of
from sparknorm.spark.storage.paths import InputFiles


def in_types_of_table(df: DataFrame, path: str, partitioning: Partitioning) -> DataFrame:
    """`df`, cast for the table at `path`. A value that the cast would change fails the job."""
    spark = df.sparkSession
    if not partitioning.replaces_some or not Folder(spark, path).exists():
        return df
    staying = _staying_files(InputFiles.at(spark, path).files, partitioning)
    if not staying:
        return df
    for stored in spark.read.parquet(escape_glob(min(staying))).schema:
        for own in matching(df, stored.name):
            if own.dataType.simpleString() != stored.dataType.simpleString():
                df = df.withColumn(own.name, _cast(own, stored.dataType, path))
    return df


def _staying_files(urls: list[str], partitioning: Partitioning) -> list[str]:
    """The Parquet files of the partitions that are not known to be replaced."""
    replaced = set(map(key_of, partitioning.stamps))

    def stays(url: str) -> bool:
        folders = url.split("/")[-len(partitioning.columns) - 1 : -1]
        partition = "/" + "/".join(folders)
        return partitioning.fits(partition) and key_of(partition) not in replaced

    return [url for url in urls if url.endswith(".parquet") and stays(url)]


def _cast(own: st.StructField, kind: st.DataType, path: str) -> Column:
    column, old, new = quoted(own.name), own.dataType.simpleString(), kind.simpleString()
    refusal = (
        f"column {own.name!r} holds {old} values that do not fit the {new} of the other "
        f"partitions of {path}; convert the column, or write the whole table anew"
    )
    if isinstance(own.dataType, st.NullType):
        return column.cast(kind)
    if not isinstance(own.dataType, st.NumericType):
        raise SchemaError(refusal)
    # A file may hold a column of nothing but nulls as numbers, whatever its type elsewhere.
    is_kept, value = column.isNull(), sf.lit(None).cast(kind)
    if isinstance(kind, st.NumericType):
        name = own.name.replace("`", "``")
        is_kept = column.eqNullSafe(sf.expr(f"try_cast(try_cast(`{name}` AS {new}) AS {old})"))
        value = column.cast(kind)
    return sf.when(is_kept, value).otherwise(sf.raise_error(refusal))

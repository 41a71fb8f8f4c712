"""Deciding whether pyarrow can write a table so that Spark reads back what it would have written.

Only types and settings that are known to be safe are allowed.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import SparkSession
from pyspark.sql import types as st

from sparknorm.spark import internals
from sparknorm.spark.parquet.scan import arrow_type

_CODECS = {
    "none": "none",
    "uncompressed": "none",
    "snappy": "snappy",
    "gzip": "gzip",
    "zstd": "zstd",
}
_DATASOURCES = "org.apache.spark.sql.execution.datasources"
# Settings that only Spark's writer can honour, and the values with which they ask for nothing.
_SETTINGS = {
    "spark.sql.files.maxRecordsPerFile": ["0"],
    "spark.sql.parquet.writeLegacyFormat": ["false"],
    "spark.sql.parquet.output.committer.class": [
        "org.apache.parquet.hadoop.ParquetOutputCommitter"
    ],
    "spark.sql.sources.commitProtocolClass": [f"{_DATASOURCES}.SQLHadoopMapReduceCommitProtocol"],
}
# With other values, Spark's writer rounds times, or shifts or refuses those before 1900.
_TIME_SETTINGS = {
    "spark.sql.parquet.datetimeRebaseModeInWrite": ["CORRECTED"],
    "spark.sql.parquet.int96RebaseModeInWrite": ["CORRECTED"],
    "spark.sql.parquet.outputTimestampType": ["INT96", "TIMESTAMP_MICROS"],
}
# Parquet's own settings include encryption. The others concern permissions and `_SUCCESS`.
_HADOOP_SETTINGS = r"^(parquet\.|fs\.permissions\.|mapreduce\.fileoutputcommitter\.marksuccess)"
_HADOOP_DEFAULTS = {"fs.permissions.umask-mode": "022"}
_TIME_TYPES = st.DateType | st.TimestampType | st.TimestampNTZType
_OTHER_TYPES: dict[st.DataType, Any] = {
    st.BinaryType(): pa.binary(),
    st.DateType(): pa.date32(),
    st.TimestampType(): pa.timestamp("us", "UTC"),
    st.TimestampNTZType(): pa.timestamp("us"),
}


class FileFormat(NamedTuple):
    """How every file of a table is written."""

    # All fields are nullable, as Spark reads them. The metadata holds Spark's own schema.
    schema: Any
    codec: str


class _NeedsSparksWriterError(Exception):
    """Nothing is known of how a column's type would come back."""


def file_format(spark: SparkSession, schema: st.StructType) -> FileFormat | None:
    """The format for a table of this schema, or None if Spark's writer has to write it."""
    try:
        fields = list(_stored_type(schema))
    except _NeedsSparksWriterError:
        return None
    has_times = any(isinstance(kind, _TIME_TYPES) for kind in types_within(schema))
    for name, harmless in (_SETTINGS | (_TIME_SETTINGS if has_times else {})).items():
        if internals.setting(spark, name).lower() not in map(str.lower, harmless):
            return None
    codec = _CODECS.get(internals.setting(spark, "spark.sql.parquet.compression.codec").lower())
    hadoop = internals.hadoop_settings(spark, _HADOOP_SETTINGS)
    if codec is None or hadoop is None or hadoop.items() - _HADOOP_DEFAULTS.items():
        return None
    metadata = {
        "org.apache.spark.sql.parquet.row.metadata": schema.json(),
        # From this Spark's reader learns that dates are in the proleptic Gregorian calendar.
        "org.apache.spark.version": spark.version,
    }
    return FileFormat(pa.schema(fields, metadata), codec)


def types_within(kind: st.DataType) -> Iterator[st.DataType]:
    """The types of all elements, keys, values and fields, at any depth."""
    children = []
    if isinstance(kind, st.ArrayType):
        children = [kind.elementType]
    elif isinstance(kind, st.MapType):
        children = [kind.keyType, kind.valueType]
    elif isinstance(kind, st.StructType):
        children = [field.dataType for field in kind.fields]
    for child in children:
        yield child
        yield from types_within(child)


def _stored_type(kind: st.DataType) -> Any:
    if isinstance(kind, st.StructType):
        # Spark's writer refuses a struct that is empty or has a name twice.
        if not 0 < len({name.lower() for name in kind.names}) == len(kind.names):
            raise _NeedsSparksWriterError
        # It also stores field ids in the Parquet schema, and drops some of its private metadata.
        keys = (key for field in kind.fields for key in field.metadata)
        if any(key.startswith(("parquet.", "__")) for key in keys):
            raise _NeedsSparksWriterError
        return pa.struct([(field.name, _stored_type(field.dataType)) for field in kind.fields])
    if isinstance(kind, VectorUDT):
        return _stored_type(kind.sqlType())
    if isinstance(kind, st.ArrayType):
        return pa.list_(pa.field("element", _stored_type(kind.elementType)))
    if isinstance(kind, st.MapType) and isinstance(kind.keyType, st.AtomicType):
        return pa.map_(_stored_type(kind.keyType), _stored_type(kind.valueType))
    if isinstance(kind, st.DecimalType) and 0 <= kind.scale <= kind.precision:
        return pa.decimal128(kind.precision, kind.scale)
    if isinstance(kind, st.AtomicType) and kind in _OTHER_TYPES:
        return _OTHER_TYPES[kind]
    if (found := arrow_type(kind)) is None:
        raise _NeedsSparksWriterError
    return found

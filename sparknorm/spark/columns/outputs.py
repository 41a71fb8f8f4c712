"""The columns that workers give, as Spark's own types."""

import uuid
from collections.abc import Sequence
from itertools import repeat
from typing import Any

from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql.types import (
    ArrayType,
    BinaryType,
    DataType,
    DoubleType,
    FloatType,
    LongType,
    StringType,
)

from sparknorm.frames.outputs import VECTOR, Output

_SPARK_TYPES = {
    "float": FloatType(),
    "double": DoubleType(),
    "bigint": LongType(),
    "string": StringType(),
    "binary": BinaryType(),
}


def travel_type(output: Output) -> DataType:
    """The type that leaves Python. Spark reads an array faster if it can hold no nulls."""
    if output.kind == VECTOR:
        return VectorUDT()
    value = _SPARK_TYPES[output.element]
    return ArrayType(value, containsNull=False) if output.is_array else value


def from_travel_type(output: Output, arrived: Column) -> Column:
    """The column that the user gets, from one of `travel_type`."""
    return arrived if output.kind == VECTOR else arrived.cast(output.kind)


def from_array(output: Output, arrived: Column) -> Column:
    """The column that the user gets, from one of `as_array`'s type. A Vector costs a copy."""
    if output.kind == VECTOR:
        return sf.when(arrived.isNotNull(), array_to_vector(arrived))
    return from_travel_type(output, arrived)


def with_size(column: Column, output: Output, size: int | None) -> Column:
    """`column` under the output's name. A Vector carries its size, where MLlib looks for it."""
    if size is None or output.kind != VECTOR:
        return column.alias(output.name)
    return column.alias(output.name, metadata=_size_metadata(size))


def with_sizes(df: DataFrame, outputs: Sequence[Output], sizes: Sequence[int]) -> DataFrame:
    """`df` with the size on each Vector of `outputs`. Connect's `withColumns` would drop it."""
    plain = f"_{uuid.uuid4().hex}"  # `withMetadata` takes a dot in a name for a nested field.
    for output, size in zip(outputs, sizes, strict=True):
        if output.kind == VECTOR:
            df = df.withColumnRenamed(output.name, plain).withMetadata(plain, _size_metadata(size))
            df = df.withColumnRenamed(plain, output.name)
    return df


def _size_metadata(size: int) -> dict[str, Any]:
    return {"ml_attr": {"num_attrs": size}}


def as_struct(
    columns: Sequence[Column], outputs: Sequence[Output], sizes: Sequence[int] | None
) -> Column:
    """Several outputs as the fields of one column, which is null for an invalid row."""
    fields = map(with_size, columns, outputs, sizes or repeat(None))
    return sf.when(columns[0].isNotNull(), sf.struct(*fields))

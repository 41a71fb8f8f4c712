"""NumPy batches as Arrow columns on the executors, and as Spark's own types after that."""

import math
import uuid
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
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

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.signature import BYTES, INTEGER, TEXT, TensorType
from sparknorm.errors import ShapeError
from sparknorm.spark.reader import VECTOR_FIELDS

VECTOR = "vector"
TENSOR_TYPES = (VECTOR, "array<float>", "array<double>")
OUTPUT_TYPE = checks.one_of(*TENSOR_TYPES, "array")


# What a net gives if not floats: by `TensorType.kind`, the type of a single value.
_EXACT_TYPES = {INTEGER: "bigint", TEXT: "string", BYTES: "binary"}
_SPARK_TYPES = {
    "float": FloatType(),
    "double": DoubleType(),
    "bigint": LongType(),
    "string": StringType(),
    "binary": BinaryType(),
}
_NUMPY_TYPES = {"float": np.float32, "double": np.float64, "bigint": np.int64}


def column_type(kind: TensorType, for_floats: str) -> str:
    """The `Output.kind` for an output of this type."""
    if kind.kind not in _EXACT_TYPES:
        return for_floats
    return _EXACT_TYPES[kind.kind] if kind.shape == () else "array<bigint>"


class Output(NamedTuple):
    """A column to write. `kind` is "vector" or a Spark type, in which an array holds a row flat."""

    name: str
    kind: str

    @property
    def is_array(self) -> bool:
        return self.kind == VECTOR or self.kind.startswith("array<")

    @property
    def element(self) -> str:
        """Spark's name for the type of a single value."""
        return "double" if self.kind == VECTOR else self.kind.removeprefix("array<").rstrip(">")

    @property
    def dtype(self) -> type[Any]:
        return _NUMPY_TYPES.get(self.element, object)

    @property
    def as_array(self) -> "Output":
        """This output with an array in place of a Vector, for routes that cannot make one."""
        return self._replace(kind="array<double>") if self.kind == VECTOR else self

    def travel_type(self, *, contains_null: bool) -> DataType:
        """The type that leaves Python. Spark reads an array faster if it can hold no nulls."""
        if self.kind == VECTOR:
            return VectorUDT()
        value = _SPARK_TYPES[self.element]
        return ArrayType(value, contains_null) if self.is_array else value

    def encode(self, values: Array, valid: Array) -> Any:
        """An Arrow array with the next row of `values` where `valid` is true, and else null."""
        lengths = valid * math.prod(values.shape[1:])
        if self.is_array and values.dtype == object:
            if isinstance(values[0], str | bytes):
                raise ShapeError(f"the output {self.name!r} holds text; set inputShape to tell so")
            lengths[valid] = [row.size for row in values]
            values = np.concatenate(list(values), axis=None)
        flat = np.ascontiguousarray(values, self.dtype).reshape(-1)
        if not self.is_array:
            spread = np.zeros(len(valid), self.dtype)
            spread[valid] = flat
            text = {"string": pa.string(), "binary": pa.binary()}.get(self.kind)
            return pa.array(spread, text, mask=None if valid.all() else ~valid)
        offsets = np.concatenate(([0], np.cumsum(lengths)))
        nulls = None if valid.all() else pa.array(~valid)
        kind = _list_of(pa.from_numpy_dtype(self.dtype))
        rows = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), flat, kind, mask=nulls)
        return _dense_vectors(rows, nulls) if self.kind == VECTOR else rows

    def from_travel_type(self, arrived: Column) -> Column:
        """The column that the user gets, from one of `travel_type`."""
        return arrived if self.kind == VECTOR else arrived.cast(self.kind)

    def from_array(self, arrived: Column) -> Column:
        """The column that the user gets, from one of `as_array`'s type. A Vector costs a copy."""
        if self.kind == VECTOR:
            return sf.when(arrived.isNotNull(), array_to_vector(arrived))
        return self.from_travel_type(arrived)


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


def _list_of(kind: Any) -> Any:
    return pa.list_(pa.field("element", kind, nullable=False))


def _dense_vectors(rows: Any, nulls: Any) -> Any:
    """The struct behind Spark's Vector: type 1 is dense, and has neither size nor indices."""
    count = len(rows)
    parts = (
        pa.array(np.ones(count, np.int8)),
        pa.nulls(count, pa.int32()),
        pa.nulls(count, _list_of(pa.int32())),
        rows,
    )
    fields = [
        pa.field(name, part.type, nullable=name != "type")
        for name, part in zip(VECTOR_FIELDS, parts, strict=True)
    ]
    return pa.StructArray.from_arrays(parts, fields=fields, mask=nulls)

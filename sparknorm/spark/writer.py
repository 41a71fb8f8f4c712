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
from pyspark.sql.types import ArrayType, DataType, DoubleType, FloatType

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.spark.reader import VECTOR_FIELDS

VECTOR = "vector"
TENSOR_TYPES = (VECTOR, "array<float>", "array<double>")
OUTPUT_TYPE = checks.one_of(*TENSOR_TYPES, "array")


class Output(NamedTuple):
    """A column to write: one of `TENSOR_TYPES`, holding each row flat, or "float" or "double"."""

    name: str
    kind: str

    @property
    def dtype(self) -> type[np.floating]:
        return np.float32 if "float" in self.kind else np.float64

    @property
    def as_array(self) -> "Output":
        """This output with an array in place of a Vector, for routes that cannot make one."""
        return self._replace(kind="array<double>") if self.kind == VECTOR else self

    def travel_type(self, *, contains_null: bool) -> DataType:
        """The type that leaves Python. Spark reads an array faster if it can hold no nulls."""
        if self.kind == VECTOR:
            return VectorUDT()
        number = FloatType() if self.dtype is np.float32 else DoubleType()
        return ArrayType(number, contains_null) if self.kind in TENSOR_TYPES else number

    def encode(self, values: Array, valid: Array) -> Any:
        """An Arrow array with the next row of `values` where `valid` is true, and else null."""
        flat = np.ascontiguousarray(values, self.dtype).reshape(-1)
        if self.kind not in TENSOR_TYPES:
            spread = np.zeros(len(valid), self.dtype)
            spread[valid] = flat
            return pa.array(spread, mask=None if valid.all() else ~valid)
        offsets = np.concatenate(([0], np.cumsum(valid))) * math.prod(values.shape[1:])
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

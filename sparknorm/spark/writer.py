"""NumPy batches as Arrow columns, on the executors."""

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql.types import ArrayType, DataType, DoubleType, FloatType

from sparknorm.arrays import Array

VECTOR = "vector"
TENSOR_TYPES = (VECTOR, "array<float>", "array<double>")


class Output(NamedTuple):
    """A column to write: one of `TENSOR_TYPES`, holding each row flat, or "float" or "double"."""

    name: str
    kind: str

    @property
    def dtype(self) -> type[np.floating]:
        return np.float32 if "float" in self.kind else np.float64

    @property
    def spark_type(self) -> DataType:
        if self.kind == VECTOR:
            return VectorUDT()
        number = FloatType() if self.dtype is np.float32 else DoubleType()
        return ArrayType(number) if self.kind in TENSOR_TYPES else number

    def encode(self, values: Array, valid: Array) -> Any:
        """An entry for each of `valid`: the next row of `values`, or null."""
        flat = np.ascontiguousarray(values, self.dtype).reshape(-1)
        nulls = None if valid.all() else pa.array(~valid)
        if self.kind not in TENSOR_TYPES:
            spread = np.zeros(len(valid), self.dtype)
            spread[valid] = flat
            return pa.array(spread, mask=None if nulls is None else ~valid)
        offsets = np.concatenate(([0], np.cumsum(valid))) * math.prod(values.shape[1:])
        if self.kind != VECTOR:
            return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), flat, mask=nulls)
        parts = [
            pa.array(np.ones(len(valid), np.int8)),
            pa.nulls(len(valid), pa.int32()),
            pa.nulls(len(valid), _VECTOR_FIELDS[2].type),
            pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), flat, _VECTOR_FIELDS[3].type),
        ]
        return pa.StructArray.from_arrays(parts, fields=_VECTOR_FIELDS, mask=nulls)


_VECTOR_FIELDS = [
    pa.field("type", pa.int8(), nullable=False),
    pa.field("size", pa.int32()),
    pa.field("indices", pa.list_(pa.field("element", pa.int32(), nullable=False))),
    pa.field("values", pa.list_(pa.field("element", pa.float64(), nullable=False))),
]

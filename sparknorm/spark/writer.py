"""NumPy batches as Arrow columns on the executors, and as Spark's own types after that."""

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column
from pyspark.sql import functions as sf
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

    def travel_type(self, *, contains_null: bool) -> DataType:
        """What leaves Python. Spark reads an array faster than a Vector's struct, and faster
        still if it need not test each element for null.
        """
        number = FloatType() if self.dtype is np.float32 else DoubleType()
        return ArrayType(number, contains_null) if self.kind in TENSOR_TYPES else number

    def encode(self, values: Array, valid: Array) -> Any:
        """An entry for each of `valid`: the next row of `values`, or null."""
        flat = np.ascontiguousarray(values, self.dtype).reshape(-1)
        if self.kind not in TENSOR_TYPES:
            spread = np.zeros(len(valid), self.dtype)
            spread[valid] = flat
            return pa.array(spread, mask=None if valid.all() else ~valid)
        offsets = np.concatenate(([0], np.cumsum(valid))) * math.prod(values.shape[1:])
        nulls = None if valid.all() else pa.array(~valid)
        kind = pa.list_(pa.field("element", pa.from_numpy_dtype(self.dtype), nullable=False))
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), flat, kind, mask=nulls)

    def finished(self, arrived: Column) -> Column:
        """The column that the user gets, from one of `travel_type`."""
        if self.kind == VECTOR:
            return sf.when(arrived.isNotNull(), array_to_vector(arrived))
        return arrived.cast(self.kind)

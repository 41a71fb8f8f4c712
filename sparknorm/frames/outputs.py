"""A net's outputs as Arrow columns."""

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.signature import BYTES, INTEGER, TEXT, TensorType
from sparknorm.errors import ShapeError
from sparknorm.frames.reader import VECTOR_FIELDS

VECTOR = "vector"
TENSOR_TYPES = (VECTOR, "array<float>", "array<double>")
OUTPUT_TYPE = checks.one_of(*TENSOR_TYPES, "array")


# What a net gives if not floats: by `TensorType.kind`, the type of a single value.
_EXACT_TYPES = {INTEGER: "bigint", TEXT: "string", BYTES: "binary"}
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

    def encode(self, values: Array, valid: Array) -> pa.Array:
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


def _list_of(kind: pa.DataType) -> pa.DataType:
    return pa.list_(pa.field("element", kind, nullable=False))


def _dense_vectors(rows: pa.Array, nulls: pa.Array | None) -> pa.Array:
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

"""A pandas column as the Arrow column that Spark would send for it."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sparknorm.frames.reader import VECTOR_FIELDS

# In a struct from Spark, the end of the name of a field that holds JSON, and the name of a field
# that stands for the whole column.
JSON_SUFFIX = "_sparknorm_json"
ONLY_COLUMN = "_sparknorm_only"


def to_arrow(column: pd.Series | pd.DataFrame) -> pa.Array:
    """A series as an Arrow column. A Vector or a struct may come as a frame, or as objects."""
    if isinstance(column, pd.DataFrame):
        return _vectors(column) if list(column) == VECTOR_FIELDS else _struct(column)
    if isinstance(column.dtype, pd.StringDtype):
        return pa.array(column.to_numpy(object), pa.large_string(), from_pandas=True)
    if isinstance(column.array, pd.arrays.IntegerArray | pd.arrays.BooleanArray):
        return pa.array(column)  # With a null, NumPy would round integers to floats.
    if column.dtype != object:
        return pa.array(column.to_numpy())
    items = column.tolist()
    first = next((item for item in items if item is not None), None)
    if hasattr(first, "toArray"):  # Spark's Vectors, recognized without importing pyspark.
        return _vectors(pd.DataFrame(map(_vector_fields, items), columns=VECTOR_FIELDS))
    if isinstance(first, dict):
        return to_arrow(pd.DataFrame([item or dict.fromkeys(first) for item in items]))
    return _nested(items)


def _struct(frame: pd.DataFrame) -> pa.Array:
    fields = {}
    for name, column in frame.items():
        if not str(name).endswith(JSON_SUFFIX):
            fields[str(name)] = to_arrow(column)
        elif column.notna().all():
            values = [value for (value,) in json.loads(f"[{','.join(column)}]")]
            fields[str(name).removesuffix(JSON_SUFFIX)] = _with_timestamps(pa.array(values))
    if ONLY_COLUMN in fields:
        return fields[ONLY_COLUMN]
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def _with_timestamps(values: pa.Array) -> pa.Array:
    """Text in the JSON is a time in UTC. Arrow would not parse one in the year 10000."""
    if pa.types.is_list(values.type):
        items = _with_timestamps(values.values)
        return pa.ListArray.from_arrays(values.offsets, items, mask=values.is_null())
    if pa.types.is_string(values.type):
        return pa.array(np.array(values.to_pylist(), "datetime64[us]"))
    return values


def _vector_fields(vector: Any) -> tuple[object, ...]:
    if vector is None:
        return None, None, None, None
    if hasattr(vector, "indices"):
        return 0, vector.size, vector.indices, vector.values
    return 1, None, None, vector.toArray()


def _vectors(frame: pd.DataFrame) -> pa.StructArray:
    kinds = pa.int8(), pa.int32(), pa.list_(pa.int32()), pa.list_(pa.float64())
    parts = [pa.array(frame[name], kind) for name, kind in zip(VECTOR_FIELDS, kinds, strict=True)]
    return pa.StructArray.from_arrays(parts, VECTOR_FIELDS, mask=parts[0].is_null())


def _nested(items: Sequence[Any]) -> pa.Array:
    present = [item for item in items if item is not None]
    if not present or not isinstance(present[0], np.ndarray | list):
        return pa.array(items)
    offsets = np.cumsum([0, *(0 if item is None else len(item) for item in items)])
    if all(isinstance(item, np.ndarray) and item.dtype != object for item in present):
        values = pa.array(np.concatenate(present))
    else:
        values = _nested([inner for item in present for inner in item])
    nulls = pa.array([item is None for item in items])
    return pa.LargeListArray.from_arrays(offsets, values, mask=nulls)

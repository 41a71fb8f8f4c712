"""Between the series of a pandas UDF and the Arrow columns that the scorer takes and gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import Vector, VectorUDT

from sparknorm.frames.reader import VECTOR_FIELDS


def to_arrow(column: Any) -> Any:
    """A series as an Arrow column. A Vector or a struct may come as a frame, or as objects."""
    if isinstance(column, pd.DataFrame):
        names = [str(name) for name in column.columns]
        if names == VECTOR_FIELDS:
            return _vectors(column)
        return pa.StructArray.from_arrays([to_arrow(column[name]) for name in names], names)
    if isinstance(column.dtype, pd.StringDtype):
        return pa.array(column.to_numpy(object, na_value=None), pa.large_string())
    if column.dtype != object:
        return pa.array(column.to_numpy())
    items = column.tolist()
    first = next((item for item in items if item is not None), None)
    if isinstance(first, Vector):
        rows = [(None,) * 4 if item is None else VectorUDT().serialize(item) for item in items]
        return _vectors(pd.DataFrame(rows, columns=VECTOR_FIELDS))
    if isinstance(first, dict):
        return to_arrow(pd.DataFrame([item or dict.fromkeys(first) for item in items]))
    return _nested(items)


def to_series(array: Any) -> Any:
    """An Arrow column as a series. A column of numbers keeps NaN apart from null."""
    nulls = array.is_null().to_numpy(zero_copy_only=False)
    if pa.types.is_integer(array.type):
        return pd.Series(pd.arrays.IntegerArray(array.fill_null(0).to_numpy(), nulls))
    if not pa.types.is_floating(array.type):
        return array.to_pandas()
    return pd.Series(pd.arrays.FloatingArray(array.to_numpy(zero_copy_only=False), nulls))


def _vectors(frame: Any) -> Any:
    kinds = pa.int8(), pa.int32(), pa.list_(pa.int32()), pa.list_(pa.float64())
    parts = [pa.array(frame[name], kind) for name, kind in zip(VECTOR_FIELDS, kinds, strict=True)]
    return pa.StructArray.from_arrays(parts, VECTOR_FIELDS, mask=parts[0].is_null())


def _nested(items: Sequence[Any]) -> Any:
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

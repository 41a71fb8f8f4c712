"""What a pandas UDF receives, as the Arrow columns that the one reader takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.linalg import SparseVector, Vector


def to_arrow(column: Any) -> Any:
    if isinstance(column, pd.DataFrame):
        parts = [to_arrow(column[name]) for name in column.columns]
        return pa.StructArray.from_arrays(parts, [str(name) for name in column.columns])
    if column.dtype != object:
        return pa.array(column.to_numpy())
    return _objects(column.tolist())


def _objects(items: Sequence[Any]) -> Any:
    present = [item for item in items if item is not None]
    if present and isinstance(present[0], dict):  # mapInPandas gives a struct as dicts
        return to_arrow(pd.DataFrame(present))
    if not present or not isinstance(present[0], Vector | np.ndarray | list):
        return pa.array(items)
    nulls = pa.array([item is None for item in items], pa.bool_())
    if isinstance(present[0], Vector):
        sparse = [isinstance(item, SparseVector) for item in items]
        indices: list[Any] = [
            item.indices if flag else [] for item, flag in zip(items, sparse, strict=True)
        ]
        fields = {
            "type": pa.array(np.logical_not(sparse).astype(np.int8)),
            "size": pa.array([0 if item is None else len(item) for item in items], pa.int32()),
            "indices": pa.array(indices, pa.list_(pa.int32())),
            "values": _objects([np.empty(0) if item is None else item.values for item in items]),
        }
        return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=nulls)
    offsets = np.cumsum([0, *(0 if item is None else len(item) for item in items)])
    if isinstance(present[0], np.ndarray) and present[0].dtype != object:
        values = pa.array(np.concatenate(present))
    else:
        values = _objects([inner for item in present for inner in item])
    return pa.LargeListArray.from_arrays(offsets, values, mask=nulls)

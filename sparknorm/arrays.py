"""The array types that every layer of the package shares."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparknorm.errors import DataError

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT_TYPES = (np.dtype(np.float32), np.dtype(np.float64))


def as_float(values: ArrayLike) -> Array:
    """Keep float32 and float64 as they are; give other numbers the narrower one that holds them."""
    array = np.asarray(values)
    if array.dtype in FLOAT_TYPES:
        return array
    if array.dtype.kind not in "biuf":
        raise DataError(f"expected real numbers, got an array of {array.dtype}")
    return array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)


def is_frame(value: object) -> bool:
    """Whether this is a pandas frame or an Arrow table. Neither library is imported for that."""
    kinds = [("pandas", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch")]
    return any(
        isinstance(value, getattr(sys.modules.get(library), name, ())) for library, name in kinds
    )

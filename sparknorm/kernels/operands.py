"""Checks of the kernels' arguments. Compiled loops trust sizes and ids, and would read anywhere."""

from typing import Any, NamedTuple

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.errors import DataError, ShapeError


class PackedWeights(NamedTuple):
    """Weights of `shape` (out, in), with `values` in the order that one engine and CPU prefer."""

    values: Array
    shape: Shape


def checked(name: str, array: Array, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """`array`, contiguous. It must have this shape and type."""
    if array.shape != shape or array.dtype != dtype:
        raise ShapeError(f"{name} must be {dtype} {shape}, got {array.dtype} {array.shape}")
    return np.ascontiguousarray(array)


def checked_out(out: Array | None, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """The array that a result is to be written into, or a new one."""
    if out is None:
        return np.empty(shape, dtype)
    if checked("out", out, shape, dtype) is not out or not out.flags.writeable:
        raise ShapeError("out must be contiguous and writable")
    return out


def check_stacks(left: Array, right: Array, out: Array) -> None:
    """The factors and the result of a product for each place on the first of three axes."""
    (count, rows, depth), columns = left.shape, out.shape[-1]
    fits = right.shape == (count, depth, columns) and out.shape == (count, rows, columns)
    if not (fits and left.dtype == right.dtype == out.dtype and out.flags.writeable):
        raise ShapeError(f"cannot multiply {left.shape} by {right.shape} into {out.shape}")


def checked_bags(ids: Array, offsets: Array | None, table_rows: int) -> tuple[Array, Array]:
    """`ids` and `offsets` as new int64 vectors. Without offsets, each id is a bag."""
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ShapeError(f"ids must be a vector of integers, got {ids.dtype} {ids.shape}")
    if len(ids) and (ids.min() < 0 or ids.max() >= table_rows):
        outside = ids[(ids < 0) | (ids >= table_rows)][0]
        raise DataError(f"the id {outside} is not in the table; give 0 to {table_rows - 1}")
    if offsets is None:
        return ids.astype(np.int64), np.arange(len(ids) + 1, dtype=np.int64)
    offsets = offsets.astype(np.int64)
    if not len(offsets) or offsets[0] or offsets[-1] != len(ids) or (np.diff(offsets) < 0).any():
        raise ShapeError(f"the offsets of the bags must rise from 0 to {len(ids)}")
    return ids.astype(np.int64), offsets

"""Sums within each row, in an order that follows from the row's shape alone.

NumPy picks its order from the memory layout and from the number of rows, so with it a row's last
bits would depend on its neighbours.
"""

import math
from collections.abc import Sequence

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array


def sum_over(x: Array, axes: Sequence[int]) -> Array:
    """The sum over these rising axes, which are kept with size 1. It is rounded once."""
    if not axes:
        return x
    first, terms = axes[0], math.prod(x.shape[axis] for axis in axes)
    adjacent = np.moveaxis(x, axes, range(first, first + len(axes)))
    outer, inner = math.prod(x.shape[:first]), math.prod(adjacent.shape[first + len(axes) :])
    total = _along_the_middle(adjacent, outer, terms, inner)
    return total.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)]).astype(
        x.dtype
    )


def sums_by_channel(x: Array, axis: int) -> Array:
    """(rows, channels): each row's sum over all axes but `axis`. A single vector is one row."""
    if axis % x.ndim == 0:
        x, axis = x[None], 1
    last = np.moveaxis(x, axis, -1)
    if last.ndim == 2:
        return last
    return _along_the_middle(last, len(last), math.prod(last.shape[1:-1]), last.shape[-1])


def _along_the_middle(x: Array, outer: int, terms: int, inner: int) -> Array:
    if x.size == 0:
        return np.zeros((outer, inner))
    return kernels.active().sum_along(np.ascontiguousarray(x).reshape(outer, terms, inner))

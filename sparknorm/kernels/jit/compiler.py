"""The options that every Numba kernel is compiled with."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from sparknorm.arrays import Array

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile with IEEE arithmetic, in the order written."""
    return _compile(function, fastmath=False)


def reduction(function: F) -> F:
    """Compile so that sums may be regrouped into vector lanes. NaN and infinity still propagate.

    A subtraction that must come first belongs in a `kernel` that this one calls.
    """
    return _compile(function, fastmath={"reassoc", "contract"})


def inlined(function: F) -> F:
    """Compile a helper that must dissolve into its callers."""
    return cast(F, numba.njit(forceinline=True, error_model="numpy")(function))


def _compile(function: F, fastmath: bool | set[str]) -> F:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": fastmath}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Numba found no folder that it may write to.
        return cast(F, numba.njit(**options)(function))


def read_only(array: Array) -> Array:
    """Numba compiles again for read-only arrays, such as Arrow's, so pass every input as one."""
    view = array.view()
    view.setflags(write=False)
    return view

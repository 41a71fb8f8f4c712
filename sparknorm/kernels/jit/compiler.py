"""The options that every Numba kernel is compiled with."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic, register_jitable

from sparknorm.arrays import Array

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile with IEEE arithmetic, in the order written: nothing is regrouped or fused."""
    # Numba's disk cache watches only the kernel's own file, and would keep serving code built from
    # an earlier version of a helper in another file. The cache's file names come from this name.
    function.__qualname__ += f"_{_digest_of_helpers(inspect.getmodule(function))}"
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": False}
    options["no_cfunc_wrapper"] = True  # Nothing calls it, and it takes time to compile.
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Numba found no folder that it may write to.
        return cast(F, numba.njit(**options)(function))


@cache
def _digest_of_helpers(module: ModuleType) -> str:
    """A hash of the files in this package that `module` imports from, directly or not."""
    sources = {inspect.getmodule(value) for value in vars(module).values()} - {module}
    helpers = [source for source in sources if source and source.__package__ == __package__]
    texts = sorted(inspect.getsource(helper) + _digest_of_helpers(helper) for helper in helpers)
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:8]


def inlined(function: F) -> F:
    """Compile a helper that dissolves into the kernels that call it."""
    options = {"forceinline": True, "error_model": "numpy", "fastmath": False}
    return cast(F, register_jitable(**options)(function))


def instruction(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Define an operation by its LLVM code.

    `typer` gets Numba's typing context and the types of the arguments. It returns a signature,
    and a function that emits the code.
    """
    return cast(Callable[..., Any], intrinsic(typer))


def read_only(array: Array) -> Array:
    """Numba compiles again for read-only arrays, such as Arrow's, so pass every input as one."""
    view = array.view()
    view.setflags(write=False)
    return view

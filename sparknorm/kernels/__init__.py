"""Array maths: a NumPy reference, and Numba kernels behind the same methods."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from sparknorm.errors import ConfigError, SparknormWarning
from sparknorm.kernels.reference import NumpyKernels

ENGINES = ("auto", "numba", "numpy")

_requested: ContextVar[str] = ContextVar("sparknorm_engine", default="auto")
_REFERENCE = NumpyKernels()


@contextmanager
def engine(name: str) -> Iterator[None]:
    """Choose the kernels for this thread, and for Spark work that it defines within the block.

    `"auto"` is Numba, or NumPy with one warning where Numba is missing. `"numba"` makes that
    an error. `"numpy"` is the reference.
    """
    if name not in ENGINES:
        raise ConfigError(f"engine must be one of {', '.join(ENGINES)}, got {name!r}")
    token = _requested.set(name)
    try:
        yield
    finally:
        _requested.reset(token)


def requested_engine() -> str:
    return _requested.get()


def active() -> NumpyKernels:
    """The kernels of the chosen engine. Numba is imported by the first call that needs it."""
    name = _requested.get()
    if name == "numpy":
        return _REFERENCE
    return _compiled() if name == "numba" else _best_available()


@cache
def _compiled() -> NumpyKernels:
    try:
        from sparknorm.kernels.jit import NumbaKernels
    except ImportError as error:
        raise ConfigError(f"Numba cannot be imported ({error})") from error
    return NumbaKernels()


@cache
def _best_available() -> NumpyKernels:
    try:
        return _compiled()
    except ConfigError as error:
        warnings.warn(f"{error}; using the slower NumPy kernels", SparknormWarning, stacklevel=2)
        return _REFERENCE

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

    `"auto"` is Numba, or NumPy with one warning where Numba is missing or cannot compile the
    kernels. `"numba"` makes that an error. `"numpy"` is the reference, whose last bits may depend
    on the batch, the threads and the processor.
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
        from sparknorm.kernels.jit.probe import check_compiler

        check_compiler()
    # Numba and LLVM fail with errors of many types, and with messages of many lines.
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ConfigError(
            f"Numba is missing or cannot compile the kernels ({cause}); install a working Numba"
        ) from error
    return NumbaKernels()


@cache
def _best_available() -> NumpyKernels:
    try:
        return _compiled()
    except ConfigError as error:
        warnings.warn(
            f"{error}. Until then sparknorm is using the slower NumPy kernels, which do not "
            "promise the same bits for every partitioning, thread count and processor",
            SparknormWarning,
            stacklevel=2,
        )
        return _REFERENCE

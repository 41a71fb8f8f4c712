"""Getting work to the executors, and its errors back."""

import gc
import hashlib
import os
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from pyspark import cloudpickle
from pyspark.sql import Column
from pyspark.sql import functions as sf

import sparknorm
from sparknorm import errors
from sparknorm.spark.internals import full_text as full_text

T = TypeVar("T")

CACHED_JOBS = 4

_jobs: OrderedDict[str, Any] = OrderedDict()
_OUR_ERROR = re.compile(
    r"^\s*sparknorm\.errors\.(\w+): (.*)$|(sparknorm: .*?)(?: SQLSTATE.*)?$", re.M
)


def ship(job: T) -> Callable[[], T]:
    """A function for Spark's closures that gives `job`, decoded once in each Python worker.

    The function refers to nothing in this package, so it still loads, and can say what is wrong,
    on an executor that lacks sparknorm or has another version.
    """
    payload: bytes = cloudpickle.dumps(job)  # type: ignore[no-untyped-call]
    key, version = hashlib.sha256(payload).hexdigest(), sparknorm.__version__

    def receive() -> Any:
        import importlib
        import socket

        try:
            found = f"version {importlib.import_module('sparknorm').__version__}"
        except ImportError as error:
            found = f"none that imports ({error})"
        if found != f"version {version}":
            raise RuntimeError(
                f"sparknorm: the driver has version {version}, but the executor on "
                f"{socket.gethostname()} has {found}. Install the same one there, or ship it "
                "with --py-files"
            )
        return importlib.import_module("sparknorm.spark.shipping").unpack(key, payload)

    return receive


def unpack(key: str, payload: bytes) -> Any:
    # Spark sets OMP_NUM_THREADS to spark.task.cpus unless the user chose a value. BLAS and our
    # kernels read it, but Numba's own pool, which a user's layer may start, does not.
    if "numba" not in sys.modules and os.environ.get("OMP_NUM_THREADS", "").isdigit():
        os.environ.setdefault("NUMBA_NUM_THREADS", os.environ["OMP_NUM_THREADS"])
    _spare_from_collection(len(sys.modules))
    if key not in _jobs:
        # Freeing a large block makes glibc keep smaller ones, instead of handing each
        # activation back to the system and faulting its pages in again for the next batch.
        np.empty(31 << 20, np.uint8)
        # These bytes came inside Spark's own closure, which Spark has already unpickled.
        _jobs[key] = cloudpickle.loads(payload)
    _jobs.move_to_end(key)
    while len(_jobs) > CACHED_JOBS:
        _jobs.popitem(last=False)
    return _jobs[key]


@lru_cache(maxsize=1)
def _spare_from_collection(imported_modules: int) -> None:
    """Runs again only after new imports.

    Spark collects garbage after every task, and walking the objects of pandas and Numba takes a
    tenth of a second. A frozen object is still freed when its last reference goes.
    """
    gc.freeze()


def remote_cause(error: BaseException) -> errors.SparknormError | None:
    """The error of ours that a task raised, out of the stack traces that Spark wraps it in."""
    found = list(_OUR_ERROR.finditer(full_text(error)))
    if not found:
        return None
    name, message, plain = found[-1].groups()
    if plain:
        return errors.SparknormError(plain.removeprefix("sparknorm: "))
    return error_named(name, message)


def sql_error(*parts: str | Column) -> Column:
    """An expression that fails the job with a DataError that `remote_cause` finds."""
    columns = [
        sf.lit(part) if isinstance(part, str) else sf.substring(part, 1, 200) for part in parts
    ]
    return sf.raise_error(
        sf.concat(sf.lit("\nsparknorm.errors.DataError: "), *columns, sf.lit("\n"))
    )


def error_named(name: str, message: str) -> errors.SparknormError:
    kind: type[Exception] = getattr(errors, name) if name in errors.__all__ else Exception
    return (
        kind(message) if issubclass(kind, errors.SparknormError) else errors.SparknormError(message)
    )


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise a task's error on the driver as the type that it was."""
    try:
        yield
    except errors.SparknormError:
        raise
    except Exception as error:
        if (cause := remote_cause(error)) is None:
            raise
        raise cause from None

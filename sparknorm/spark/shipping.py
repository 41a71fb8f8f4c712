"""Getting work to the executors, inside Spark's own closures."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

from pyspark import cloudpickle

import sparknorm

T = TypeVar("T")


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
        return importlib.import_module("sparknorm.spark.python_worker").unpack(key, payload)

    return receive

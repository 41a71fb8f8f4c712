"""What lasts from task to task in one of Spark's Python workers: its set-up and decoded jobs."""

import gc
import os
import sys
from collections import OrderedDict
from functools import lru_cache
from typing import Any

import numpy as np
from pyspark import cloudpickle

CACHED_JOBS = 4

_jobs: OrderedDict[str, Any] = OrderedDict()


def unpack(key: str, payload: bytes) -> Any:
    """The job that `shipping.ship` pickled. The most recently used jobs are kept under `key`."""
    _limit_numba_threads()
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


def _limit_numba_threads() -> None:
    """Give Numba's own pool, which a user's layer may start, the task's number of threads.

    Spark sets OMP_NUM_THREADS to spark.task.cpus unless the user chose a value. BLAS and our
    kernels read that variable, but Numba does not.
    """
    if "numba" not in sys.modules and os.environ.get("OMP_NUM_THREADS", "").isdigit():
        os.environ.setdefault("NUMBA_NUM_THREADS", os.environ["OMP_NUM_THREADS"])


@lru_cache(maxsize=1)
def _spare_from_collection(imported_modules: int) -> None:
    """Hide all existing objects from the garbage collector, again whenever the imports change.

    Spark collects garbage after every task, and walking the objects of pandas and Numba takes a
    tenth of a second. A frozen object is still freed when its last reference goes.
    """
    gc.freeze()

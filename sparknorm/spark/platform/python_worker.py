"""What lasts from task to task in one of Spark's Python workers: its set-up and decoded jobs."""

import gc
import io
import os
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import IO, Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from sparknorm.spark import internals

# A worker keeps the job that it ran last, and earlier ones within both of these limits.
CACHED_JOBS = 4
CACHED_BYTES = 1 << 30
_BYTES_WORTH_COLLECTING = 16 << 20

# By its key, the size and the content of each pickle that `shipping.ship` made for a job.
Parcels: TypeAlias = Mapping[str, tuple[int, Any]]


class _Decoded(NamedTuple):
    job: Any
    sizes: dict[str, int]


_jobs: OrderedDict[str, _Decoded] = OrderedDict()
_modules: WeakValueDictionary[str, Any] = WeakValueDictionary()


def unpack(key: str, parcels: Parcels) -> Any:
    """The job in the parcel `key`. The other parcels hold its modules."""
    _limit_numba_threads()
    _spare_from_collection(len(sys.modules))
    if key not in _jobs:
        # Freeing a large block makes glibc keep smaller ones, instead of handing each
        # activation back to the system and faulting its pages in again for the next batch.
        np.empty(31 << 20, np.uint8)
        sizes = {name: size for name, (size, _) in parcels.items()}
        # Holding the modules that are here already keeps them while older jobs make room.
        modules = {name: _modules.get(name) for name in parcels.keys() - {key}}
        _make_room(sizes)
        for name, module in modules.items():
            if module is None:
                modules[name] = _modules[name] = _unpickled(parcels[name][1], {})
        _jobs[key] = _Decoded(_unpickled(parcels[key][1], modules), sizes)
        if sum(sizes.values()) > _BYTES_WORTH_COLLECTING:
            gc.collect()  # A module copies the arrays from which it is built.
    _jobs.move_to_end(key)
    return _jobs[key].job


def _make_room(sizes: dict[str, int]) -> None:
    """Drop the jobs that were used longest ago, until one with parcels of these sizes fits."""
    while _jobs:
        held = {name: size for each in _jobs.values() for name, size in each.sizes.items()}
        if len(_jobs) < CACHED_JOBS and sum((held | sizes).values()) <= CACHED_BYTES:
            return
        if sum(_jobs.popitem(last=False)[1].sizes.values()) > _BYTES_WORTH_COLLECTING:
            gc.unfreeze()
            gc.collect()
            gc.freeze()


def _unpickled(content: Any, modules: Mapping[str, Any]) -> Any:
    """These bytes came from the driver by Spark's own means, like the closure that names them."""
    with _opened(content) as file:
        return _Unpickler(file, modules).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], modules: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._modules = modules

    def persistent_load(self, key: str) -> Any:
        return self._modules[key]


def _opened(content: bytes | list[Any] | str) -> IO[bytes]:
    if isinstance(content, bytes):
        return io.BytesIO(content)
    if isinstance(content, str):
        return internals.artifact_path(content).open("rb")
    return io.BufferedReader(_Joined(map(internals.broadcast_value, content)))


class _Joined(io.RawIOBase):
    """Parts as one file, with only one of them in memory."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts = parts
        self._part = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._part.readinto(buffer)):
            self._part = io.BytesIO(next(self._parts, b""))
            count = self._part.readinto(buffer)
        return count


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

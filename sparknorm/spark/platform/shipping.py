"""Getting work to the executors, so that a net travels once to each however often it is used.

A job is pickled apart from the modules within it, and each pickle is a parcel that is named by its
content. A small parcel rides in Spark's closure, which every task receives. A large one goes ahead,
and the closure only says where a worker will find it.
"""

import hashlib
import io
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pyspark import cloudpickle
from pyspark.sql import SparkSession

import sparknorm
from sparknorm.core.module import Module
from sparknorm.spark import internals

T = TypeVar("T")

# Spark itself broadcasts a closure of over 1 MiB, and keeps that file until the session ends.
MOST_BYTES_IN_CLOSURE = 256 << 10
# An artifact also stays until the session ends, so it has to be worth that.
MOST_BYTES_IN_CONNECT_CLOSURE = 4 << 20
# The JVM holds a whole broadcast in its heap while it makes or fetches it.
BROADCAST_BYTES = 32 << 20


def ship(job: T, spark: SparkSession | None = None) -> Callable[[], T]:
    """A function for Spark's closures that gives `job`, decoded once in each Python worker.

    Jobs with equal modules share one copy there, so a job must not change its modules. `spark` is
    the session that will run it, by default the active one.

    The function refers to nothing in this package, so it still loads, and can say what is wrong,
    on an executor that lacks sparknorm or has another version.
    """
    spark = spark or internals.active_session()
    pickler = _JobPickler(job, spark)
    pickler.dump(job)  # type: ignore[no-untyped-call]
    key, version = pickler.pickled.key, sparknorm.__version__
    parcels = pickler.parcels | {key: (pickler.pickled.size, _sent(pickler.pickled, spark).content)}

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
        worker = importlib.import_module("sparknorm.spark.platform.python_worker")
        return worker.unpack(key, parcels)

    return receive


class _Pickled:
    """A file for a pickler. It keeps views of large arrays, not copies."""

    def __init__(self) -> None:
        self.pieces: list[memoryview] = []
        self.size = 0
        self._digest = hashlib.sha256()

    def write(self, data: Any) -> None:
        self.pieces.append(piece := memoryview(data.raw() if hasattr(data, "raw") else data))
        self.size += piece.nbytes
        self._digest.update(piece)

    @property
    def key(self) -> str:
        return self._digest.hexdigest()


class _JobPickler(cloudpickle.CloudPickler):
    """Sends each module within a job as a parcel of its own, and pickles its key instead."""

    def __init__(self, job: object, spark: SparkSession | None) -> None:
        self.pickled = _Pickled()
        self.parcels: dict[str, tuple[int, Any]] = {}
        self._job, self._spark = job, spark
        super().__init__(self.pickled, protocol=5)  # type: ignore[no-untyped-call]

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, Module) or value is self._job:
            return None
        cloudpickle.dump(value, pickled := _Pickled(), protocol=5)  # type: ignore[no-untyped-call]
        parcel = _sent(pickled, self._spark)
        _keep_while_it_lives(value, parcel)
        self.parcels[pickled.key] = pickled.size, parcel.content
        return pickled.key


@dataclass
class _Parcel:
    """The bytes themselves, a list of broadcasts of their parts, or the name of an artifact."""

    content: bytes | list[Any] | str


# Spark removes a broadcast once neither Python nor a plan refers to it. So a parcel is held, for
# the next call, only by the last module that it was made from, under that module's id.
_last_of_module: dict[int, _Parcel | None] = {}
_broadcast: weakref.WeakValueDictionary[tuple[str, str], _Parcel] = weakref.WeakValueDictionary()
_artifacts: weakref.WeakKeyDictionary[SparkSession, set[str]] = weakref.WeakKeyDictionary()
_sending = threading.Lock()


def _keep_while_it_lives(module: Module, parcel: _Parcel) -> None:
    if id(module) not in _last_of_module:
        weakref.finalize(module, _last_of_module.pop, id(module), None)
    _last_of_module[id(module)] = parcel if isinstance(parcel.content, list) else None


def _sent(pickled: _Pickled, spark: SparkSession | None) -> _Parcel:
    if spark is not None and pickled.size > MOST_BYTES_IN_CLOSURE:
        with _sending:
            if (context := internals.classic_context(spark)) is not None:
                return _as_broadcasts(pickled, context)
            if internals.is_connect(spark) and pickled.size > MOST_BYTES_IN_CONNECT_CLOSURE:
                return _as_artifact(pickled, spark)
    return _Parcel(b"".join(pickled.pieces))


def _as_broadcasts(pickled: _Pickled, context: Any) -> _Parcel:
    name = context.applicationId, pickled.key
    if (parcel := _broadcast.get(name)) is None:
        parts = _in_parts(pickled.pieces, BROADCAST_BYTES)
        parcel = _broadcast[name] = _Parcel([internals.broadcast(context, p) for p in parts])
    return parcel


def _in_parts(pieces: Iterable[memoryview], size: int) -> Iterator[bytes]:
    """The same bytes, `size` at a time."""
    part = io.BytesIO()
    for piece in pieces:
        while piece:
            piece = piece[part.write(piece[: size - part.tell()]) :]
            if part.tell() == size:
                yield part.getvalue()
                part = io.BytesIO()
    if part.tell():
        yield part.getvalue()


def _as_artifact(pickled: _Pickled, spark: SparkSession) -> _Parcel:
    """Spark Connect has no broadcasts, but it copies a session's files to every executor."""
    name, added = f"sparknorm-{pickled.key}", _artifacts.setdefault(spark, set())
    if name not in added:
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, name)).open("wb") as file:
                file.writelines(pickled.pieces)
            spark.addArtifact(str(path), file=True)
        added.add(name)
    return _Parcel(name)

"""onnxruntime sessions: one for each model in a process."""

import hashlib
import mmap
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import FormatError
from sparknorm.foreign.base import imported
from sparknorm.kernels.threads import thread_count

_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider", "CPUExecutionProvider")
_ONLY_FATAL_LOGS = 4  # Every error also arrives as an exception.
# Each mapping holds a file descriptor, which a small model is not worth.
_LEAST_MAPPED_BYTES = 1 << 20


def new_session(model: str | bytes) -> Any:
    """A session on the first provider that is installed, with this process's share of threads."""
    onnxruntime = imported("onnxruntime", "onnx", "running an ONNX model")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    options.log_severity_level = _ONLY_FATAL_LOGS
    providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
    try:
        return onnxruntime.InferenceSession(model, options, providers)
    except Exception as error:  # Its errors have no common base.
        raise FormatError(f"onnxruntime cannot run this model: {one_line(error)}") from None


def one_line(error: Exception) -> str:
    return f"{' '.join(str(error).split()):.400}"


def file_name(index: int) -> str:
    """The name under which a model finds its files of weights. It is itself the first file."""
    return f"weights_{index}" if index else "model.onnx"


class Session:
    """A running model.

    onnxruntime makes its own copy of the weights. `content` is therefore a mapping of a deleted
    file, which takes no memory until the model is saved or sent on.
    """

    def __init__(self, content: Array, file_sizes: Sequence[int]) -> None:
        self.threads = thread_count()
        with tempfile.TemporaryDirectory(prefix="sparknorm", ignore_cleanup_errors=True) as folder:
            for index, part in enumerate(np.split(content, np.cumsum(file_sizes)[:-1])):
                part.tofile(Path(folder, file_name(index)))
            self.run = new_session(str(Path(folder, file_name(0)))).run
        self.content = content if content.nbytes < _LEAST_MAPPED_BYTES else _mapped(content)


def _mapped(content: Array) -> Array:
    with tempfile.TemporaryFile() as file:
        file.write(content.data)
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


_open: weakref.WeakValueDictionary[object, Session] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def session_for(content: Array, file_sizes: Sequence[int]) -> Session:
    """The session of these files, shared by all modules that hold them."""
    key = hashlib.sha256(content.data).digest(), thread_count()
    with _opening:
        if (session := _open.get(key)) is None:
            session = _open[key] = Session(content, file_sizes)
    return session

"""ONNX models in and out, with a free batch axis. Needs the `onnx` extra."""

try:
    import onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ONNX support needs the onnx package: pip install 'sparknorm[onnx]'", name=error.name
    ) from error

from sparknorm.formats.onnx.builder import Builder, Wire
from sparknorm.formats.onnx.reader import input_shape, load
from sparknorm.formats.onnx.rules import reads, writes
from sparknorm.formats.onnx.values import Trace
from sparknorm.formats.onnx.wrapping import wrap
from sparknorm.formats.onnx.writer import save

__all__ = ["Builder", "Trace", "Wire", "input_shape", "load", "reads", "save", "wrap", "writes"]

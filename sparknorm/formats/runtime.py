"""Running a module's inference in onnxruntime, on its GPU provider where one is installed."""

from collections.abc import Callable

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core.context import Value
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError
from sparknorm.kernels.threads import thread_count

_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider", "CPUExecutionProvider")


def compile_with_onnxruntime(module: Module, input_shape: Shape) -> Callable[[Array], Value]:
    """`module.predict` in float32, for rows of one shape."""
    try:
        import onnxruntime
    except ImportError as error:
        raise ConfigError("the onnxruntime engine needs the extra sparknorm[onnx]") from error
    from sparknorm.formats.onnx import serialize

    module = module.astype(np.float32)
    like = module.predict(np.empty((0, *input_shape), np.float32))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
    session = onnxruntime.InferenceSession(serialize(module, input_shape), options, providers)
    feed = session.get_inputs()[0].name

    def predict(x: Array) -> Value:
        outputs = session.run(None, {feed: np.ascontiguousarray(x, np.float32)})
        return dict(zip(like, outputs, strict=True)) if isinstance(like, dict) else outputs[0]

    return predict

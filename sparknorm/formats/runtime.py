"""Running a module's inference in onnxruntime, on its GPU provider where one is installed."""

from collections.abc import Callable

import numpy as np

from sparknorm.core.context import Value, arrays_in
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError
from sparknorm.kernels.threads import thread_count

_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider", "CPUExecutionProvider")


def compile_with_onnxruntime(module: Module, input_types: Value) -> Callable[[Value], Value]:
    """`module.predict` in float32, for rows of one `TensorType`, or a tuple for several inputs."""
    try:
        import onnxruntime
    except ImportError as error:
        raise ConfigError("the onnxruntime engine needs the extra sparknorm[onnx]") from error
    from sparknorm.formats.onnx import serialize

    input_shape = arrays_in(input_types)
    if any(kind.varies for kind in input_shape):
        raise ConfigError("the onnxruntime engine needs rows of one length; set inputShape")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
    session = onnxruntime.InferenceSession(serialize(module, input_shape), options, providers)
    feeds = [
        (put.name, kind.no_rows().dtype)
        for put, kind in zip(session.get_inputs(), input_shape, strict=True)
    ]
    names = [put.name for put in session.get_outputs()]

    def predict(x: Value) -> Value:
        pairs = zip(feeds, arrays_in(x), strict=True)
        fed = {name: np.ascontiguousarray(part, dtype) for (name, dtype), part in pairs}
        outputs = session.run(None, fed)
        return dict(zip(names, outputs, strict=True)) if len(names) > 1 else outputs[0]

    return predict

"""Running a module's inference in onnxruntime, on its GPU provider where one is installed."""

from collections.abc import Callable

import numpy as np

from sparknorm.core.context import Value, arrays_in
from sparknorm.core.inference import Predictor
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError
from sparknorm.foreign import DecodeImage
from sparknorm.foreign.base import imported
from sparknorm.foreign.sessions import new_session
from sparknorm.nn import Sequential


def compile_with_onnxruntime(module: Module, input_types: Value) -> Callable[[Value], Value]:
    """`module.predict` in float32, for rows of one `TensorType`, or a tuple for several inputs."""
    if any(layer.never_learns for layer in module.modules().values()):
        return _in_parts(module)
    imported("onnxruntime", "onnx", "the onnxruntime engine")
    from sparknorm.formats.onnx.writer import serialize

    input_shape = arrays_in(input_types)
    if any(kind.varies for kind in input_shape):
        raise ConfigError("the onnxruntime engine needs rows of one length; set inputShape")
    session = new_session(serialize(module, input_shape))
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


def _in_parts(module: Module) -> Callable[[Value], Value]:
    """Wrapped models run in onnxruntime already. What follows a decoder of images can, too."""
    if isinstance(module, Sequential) and isinstance(decoder := module[0], DecodeImage):
        decode = Predictor(decoder)
        rest = compile_with_onnxruntime(module[1:], decoder.output_type(decoder.input_type))
        return lambda x: rest(decode(x))
    return Predictor(module)

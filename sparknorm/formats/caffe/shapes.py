"""The shapes of the blobs within a net, held to Caffe's limits."""

import math
from collections.abc import Mapping, Sequence

from sparknorm.arrays import Shape
from sparknorm.core import checks
from sparknorm.core.context import arrays_in
from sparknorm.core.layer import Layer
from sparknorm.core.signature import FLOAT, TensorType
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import in_form_for, output_types
from sparknorm.errors import ConfigError, ShapeError

# Caffe's own limits on a blob.
MAX_ROW_VALUES = 2**31 - 1
MAX_AXES = 32

InputShapes = Sequence[int] | Mapping[str, Sequence[int]] | None


def row_shapes(input_shape: InputShapes, inputs: Sequence[str]) -> dict[str, Shape]:
    """The caller's row shapes by input. A bare shape is that of the first."""
    if input_shape is None:
        return {}
    by_name = input_shape if isinstance(input_shape, Mapping) else {inputs[0]: input_shape}
    if unknown := by_name.keys() - set(inputs):
        name = unknown.pop()
        raise ConfigError(f"input_shape: no input {name!r}; {checks.suggestion(name, inputs)}")
    sizes = checks.mapping(checks.sequence(checks.integer(1)))
    return dict(checks.checked("Caffe", "input_shape", sizes, by_name))


def output_shapes(module: Layer, shapes: Sequence[Shape | None]) -> list[Shape] | None:
    """The shapes of the outputs, with the batch axis, or None if that of an input is unknown."""
    known = [_within_limits(shape) for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    x = in_form_for(module, (TensorType(FLOAT, shape[1:]) for shape in known))
    y = output_types(trace(module, x), x)
    return [_within_limits((known[0][0], *part.batch_shape[1:])) for part in arrays_in(y)]


def _within_limits(shape: Shape) -> Shape:
    if len(shape) > MAX_AXES or math.prod(shape[1:]) > MAX_ROW_VALUES:
        raise ShapeError(
            f"a blob may have at most {MAX_AXES} axes and {MAX_ROW_VALUES:,} values in a row, "
            f"got shape {shape!s:.200}"
        )
    return shape

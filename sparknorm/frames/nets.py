"""What the driver reads from a net's graph to give its output columns a schema."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from sparknorm import nn
from sparknorm.arrays import Shape
from sparknorm.core.context import Value, arrays_in, map_arrays
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, TensorType
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import named_outputs, output_of_no_rows, output_types
from sparknorm.errors import ConfigError
from sparknorm.frames.scorer import Head


def checked_module(module: object) -> Module:
    """Return `module` if it is a net, and otherwise say what is wrong."""
    if not isinstance(module, Module):
        raise ConfigError(f"expected a sparknorm module, got {module!r:.80}")
    return module


def output_kinds(module: Module, candidates: Sequence[Value]) -> dict[str, TensorType]:
    """The type of each output by name, for the first of these input types that the net takes.

    A user's layer that takes floats and does not declare its output counts as giving floats.
    """
    graph = trace(module, candidates[0])
    found = map_arrays(lambda _: TensorType(), graph.outputs)
    takes_floats = all(kind.kind == FLOAT for kind in arrays_in(candidates[0]))
    is_declared = all(op.module.has_type_rule for op in graph.operations)
    for inputs in candidates if is_declared or not takes_floats else ():
        # The shape may be a guess, which a user's layer can refuse with an error of any type.
        with suppress(Exception):
            if len(arrays_in(types := output_types(graph, inputs))) == len(arrays_in(found)):
                found = types
                break
    return named_outputs(found)


def works_column_by_column(module: Module) -> bool:
    """Whether each output value is known to depend only on the input value in its place."""
    return all(op.module.works_value_by_value for op in trace(module).operations)


def output_sizes(module: Module, head: Head, candidates: Sequence[Value]) -> Sequence[int] | None:
    """The values in a row of each output column, if all input types that the net takes agree."""
    found = set()
    for inputs in candidates:
        with suppress(Exception):  # As in `output_kinds`.
            arrays = head(output_of_no_rows(module, inputs))
            if all(array.dtype != object for array in arrays):
                found.add(tuple(math.prod(array.shape[1:]) for array in arrays))
    return found.pop() if len(found) == 1 else None


def likely_flat_shapes(module: Module) -> list[Shape]:
    """Shapes to try for flat rows of unknown length.

    They are the first width that a layer declares, and two others. A net that takes those too,
    with outputs of other sizes, has no fixed size.
    """
    width = next(filter(None, _declared_widths(module)), None)
    return [] if width is None else [(width,), (width + 1,), (2 * width,)]


def _declared_widths(module: Module) -> Iterator[int]:
    for layer in module.modules().values():
        if isinstance(layer, nn.Linear):
            yield layer.in_features
        elif isinstance(layer, nn.BatchNorm | nn.Scale | nn.LayerNorm | nn.RMSNorm | nn.GroupNorm):
            yield layer.num_features
        elif isinstance(layer, nn.Reshape) and min(layer.shape, default=0) > 0:
            yield math.prod(layer.shape)

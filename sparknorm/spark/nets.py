"""What the driver needs to know about a net to give its output columns a schema."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Shape
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError
from sparknorm.spark.scoring import Head

# Each value that one of these gives depends on the value in the same place, and on no other.
_ELEMENTWISE = (
    nn.BatchNorm,
    nn.Clip,
    nn.Dropout,
    nn.HardSigmoid,
    nn.HardSwish,
    nn.Identity,
    nn.LeakyReLU,
    nn.Log,
    nn.MulConstant,
    nn.Power,
    nn.PReLU,
    nn.ReLU,
    nn.Scale,
    nn.Sequential,
    nn.Sigmoid,
    nn.Tanh,
)


def checked_module(module: object) -> Module:
    """Return `module` if it is a net that takes one tensor, and otherwise say what is wrong."""
    if not isinstance(module, Module):
        raise ConfigError(f"expected a sparknorm module, got {module!r:.80}")
    if module.takes_several:
        raise ConfigError(f"{module.label} takes several inputs, but a row gives one tensor")
    return module


def output_names(module: Module) -> Sequence[str]:
    """The names of a graph's outputs, or "output" for the only one of any other net."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[-1]
    return module.output_names if isinstance(module, nn.Graph) else ["output"]


def works_column_by_column(module: Module) -> bool:
    """Whether each output value is known to depend only on the input value in its place."""
    # A subclass may have maths of its own, so only the exact types count.
    return all(type(layer) in _ELEMENTWISE for layer in module.modules().values())


def output_sizes(module: Module, head: Head, shapes: Sequence[Shape]) -> Sequence[int] | None:
    """The values in a row of each output column, if all `shapes` that the net takes agree."""
    found = set()
    for shape in shapes:
        # The shape may be a guess, which a user's layer can refuse with an error of any type.
        with suppress(Exception):
            arrays = head(module.predict(np.empty((0, *shape), np.float32)))
            found.add(tuple(math.prod(array.shape[1:]) for array in arrays))
    return found.pop() if len(found) == 1 else None


def likely_flat_shapes(module: Module) -> list[Shape]:
    """Shapes to try for flat rows of unknown length.

    They are the first width that a layer declares, and two others. A net that takes those too,
    with outputs of other sizes, has no fixed size.
    """
    width = next(_declared_widths(module), None)
    return [] if width is None else [(width,), (width + 1,), (2 * width,)]


def _declared_widths(module: Module) -> Iterator[int]:
    for layer in module.modules().values():
        if isinstance(layer, nn.Linear):
            yield layer.in_features
        elif isinstance(layer, nn.BatchNorm | nn.Scale):
            yield layer.num_features
        elif isinstance(layer, nn.Reshape) and min(layer.shape, default=0) > 0:
            yield math.prod(layer.shape)

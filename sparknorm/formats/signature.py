"""The names and shapes of a module's inputs, which exported models must declare."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Shape
from sparknorm.core import checks
from sparknorm.core.context import Value
from sparknorm.errors import ConfigError

InputShape: TypeAlias = Sequence[int] | Sequence[Sequence[int]] | Mapping[str, Sequence[int]]


def input_rows(net: nn.Module, input_shape: InputShape) -> dict[str, Shape]:
    """The shape of one row of each input, by name and in order."""
    names = net.inputs if isinstance(net, nn.Graph) else None
    shapes: Any = input_shape
    if isinstance(input_shape, Mapping):
        names = names or tuple(input_shape)
        if set(names) != set(input_shape):
            raise ConfigError(f"{net.label}: input_shape needs the keys {', '.join(names)}")
        shapes = [input_shape[name] for name in names]
    elif not (isinstance(shapes, list | tuple) and shapes and isinstance(shapes[0], list | tuple)):
        shapes = [input_shape]
    if names is None:
        names = tuple(f"input_{i}" for i in range(len(shapes))) if net.takes_several else ("input",)
    if len(shapes) != len(names) or (len(names) > 1 and not net.takes_several):
        raise ConfigError(
            f"{net.label}: input_shape must give one row's shape for each input, "
            f"not {len(shapes)} of them"
        )
    row = checks.sequence(checks.integer(1))
    return {
        name: checks.checked(net.label, "input_shape", row, shape)
        for name, shape in zip(names, shapes, strict=True)
    }


def empty_output(net: nn.Module, rows: Mapping[str, Shape]) -> Value:
    """What `net` gives for a batch of no rows. Raises ShapeError if the shapes do not fit it."""
    empty = tuple(np.empty((0, *row), np.float32) for row in rows.values())
    return net.predict(empty if net.takes_several else empty[0])


def output_names(count: int) -> tuple[str, ...]:
    """For outputs that have no names of their own."""
    return ("output",) if count == 1 else tuple(f"output_{index}" for index in range(count))

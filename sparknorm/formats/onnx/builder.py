"""Collects the nodes and weights of an ONNX graph under unique names."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from sparknorm.arrays import Shape
from sparknorm.core.signature import TensorType
from sparknorm.internal import internal

# The first in which AveragePool has dilations. A layer that needs a later one raises it.
LEAST_OPSET = 19


@dataclass(frozen=True)
class Wire:
    """A value of the graph: its name there, and its type."""

    name: str
    type: TensorType

    @property
    def shape(self) -> Shape:
        """The shape of a batch, with 0 for the number of rows."""
        return self.type.batch_shape

    @property
    def rank(self) -> int:
        return len(self.shape)


class Builder:
    """The graph that export rules add to. `output_shapes` are those of the current layer."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.output_shapes: list[Shape] = []
        self.opset = LEAST_OPSET
        self._layer = ""
        self._values = set(reserved)
        self._node_names: set[str] = set()

    def require_opset(self, version: int) -> None:
        """Write the model in this opset at least, for an operator that earlier ones lack."""
        self.opset = max(self.opset, version)

    @internal
    def enter(self, layer: str, output_shapes: list[Shape]) -> None:
        """Start the nodes of another layer."""
        self._layer, self.output_shapes = layer, output_shapes

    def node(self, operator: str, *inputs: str | Wire, **attributes: Any) -> str:
        """Add a node that reads these wires or named values, and return the name of its output."""
        reads = [x.name if isinstance(x, Wire) else x for x in inputs]
        output = _unique(f"{self._layer}/{operator}", self._values)
        name = _unique(self._layer, self._node_names)
        self.nodes.append(helper.make_node(operator, reads, [output], name, **attributes))
        return output

    def constant(self, role: str, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        """Add a stored tensor, and return its name."""
        name = _unique(f"{self._layer}.{role}", self._values)
        self.initializers.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def integers(self, role: str, values: Iterable[int]) -> str:
        return self.constant(role, list(values), np.int64)

    @internal
    def publish(self, name: str, y: Wire) -> None:
        """Give an output its name."""
        if name != y.name:
            self.nodes.append(helper.make_node("Identity", [y.name], [name]))


def _unique(name: str, taken: set[str]) -> str:
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    taken.add(candidate)
    return candidate

"""Collects the nodes and weights of an ONNX graph under unique names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from sparknorm.arrays import Shape
from sparknorm.core.signature import TensorType
from sparknorm.errors import FormatError
from sparknorm.internal import internal

# The first in which AveragePool has dilations. A layer that needs a later one raises it.
LEAST_OPSET = 19
# ONNX's own operators for tables, in the first version whose LabelEncoder takes doubles.
ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 4
# The operators that must name more results than the first, which is the one that is used.
_RESULT_COUNTS = {"StringSplit": 2, "TopK": 2}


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
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.output_shapes: list[Shape] = []
        self.opset = LEAST_OPSET
        self._layer = ""
        self._values = dict.fromkeys(reserved, 0)
        self._node_names: dict[str, int] = {}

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
        count = _RESULT_COUNTS.get(operator, 1)
        results = [_unique(f"{self._layer}/{operator}", self._values) for _ in range(count)]
        name = _unique(self._layer, self._node_names)
        self.nodes.append(helper.make_node(operator, reads, results, name, **attributes))
        return results[0]

    def constant(self, role: str, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        """Add a stored tensor, and return its name."""
        name = self.fresh_name(role)
        self.initializers.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    @internal
    def fresh_name(self, role: str) -> str:
        """A name for a value that no node gives, such as an input of a loop's body."""
        return _unique(f"{self._layer}.{role}", self._values)

    def integers(self, role: str, values: Iterable[int]) -> str:
        return self.constant(role, list(values), np.int64)

    @internal
    def declare_input(self, name: str, dtype: DTypeLike, shape: Sequence[int | None]) -> None:
        """Add an input of the graph. In `shape`, 0 is the number of rows and None is free."""
        self.inputs.append(_declaration(name, dtype, shape))

    @internal
    def declare_output(
        self, name: str, value: str, dtype: DTypeLike, shape: Sequence[int | None]
    ) -> None:
        """Make the named `value` an output of the graph, under this name."""
        if name != value:
            if any(name == given.name for given in self.inputs):
                raise FormatError(f"ONNX cannot have both an input and an output named {name!r}")
            self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(_declaration(name, dtype, shape))


def _declaration(name: str, dtype: DTypeLike, shape: Sequence[int | None]) -> ValueInfoProto:
    sizes = [f"{name}_length_{i}" if n is None else n or "batch" for i, n in enumerate(shape)]
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes
    )


def _unique(name: str, taken: dict[str, int]) -> str:
    """`taken` has the last number that each name was given, as a wide table repeats one often."""
    candidate = name
    while candidate in taken:
        taken[name] += 1
        candidate = f"{name}_{taken[name]}"
    taken[candidate] = 0
    return candidate

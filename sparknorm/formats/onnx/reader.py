"""From an ONNX file to a Graph."""

import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    defs,
    helper,
)

from sparknorm import nn
from sparknorm.arrays import Shape
from sparknorm.core.signature import FLOAT, INTEGER
from sparknorm.core.type_inference import named_inputs
from sparknorm.errors import FormatError
from sparknorm.files import AnyPath, PathLike, located
from sparknorm.formats import guards
from sparknorm.formats.onnx import (  # noqa: F401 (they register their rules)
    read_arithmetic,
    read_layers,
    read_row_norms,
    read_shapes,
)
from sparknorm.formats.onnx.rules import OPERATORS
from sparknorm.formats.onnx.surgery import inputs_of, nodes_in
from sparknorm.formats.onnx.tensors import FLOATS, INTEGERS, TensorReader
from sparknorm.formats.onnx.values import (
    MAX_ROW_VALUES,
    PROBES,
    Operand,
    Tensor,
    Trace,
    scalar,
    tensor,
)

MIN_OPSET = 7
KIND = "an ONNX model"
WRAP_HINT = "For inference, onnx.wrap runs any model that onnxruntime does."
_STANDARD_DOMAINS = ("", "ai.onnx")


def load(path: PathLike) -> nn.Graph:
    """Read an ONNX model as a Graph in evaluation mode that takes a batch of any size.

    The first axis of each input is the batch. BatchNormalization stays a layer, so it can be
    refitted or fine-tuned. External data must lie in the model's folder.

    Raises:
        FormatError: For a damaged or oversized file, or with a list of all that is unsupported.
    """
    return from_model(read_model(path), path)


def read_model(path: PathLike) -> ModelProto:
    with guards.reading(path, KIND):
        model = guards.parse(ModelProto, guards.read_file(path))
        if not model.graph.output:
            raise ValueError("it has no graph with an output")
        return model


def from_model(model: ModelProto, path: PathLike) -> nn.Graph:
    """`load` for a model that is already parsed."""
    with guards.reading(path, KIND), np.errstate(all="ignore"):
        budget = guards.Budget()
        budget.earn(located(path).stat().st_size)
        try:
            return _Reader(model, located(path), budget).read()
        except FormatError as error:
            if isinstance(error, guards.FatalError):
                raise
            raise FormatError(f"{error}\n{WRAP_HINT}") from None


def input_shape(path: PathLike) -> Shape | None:
    """The declared shape of one row, or None if a size is free or there are several inputs."""
    infos = inputs_of(read_model(path).graph)
    shapes = [
        _declared(i) if i.type.tensor_type.elem_type != TensorProto.STRING else () for i in infos
    ]
    return shapes[0][1:] if len(shapes) == 1 and shapes[0] and all(shapes[0][1:]) else None


def _declared(info: ValueInfoProto) -> Shape:
    """The shape that the file declares, with 0 for a free size."""
    return tuple(max(dim.dim_value, 0) for dim in info.type.tensor_type.shape.dim)


def _probe_size(axis: int, probe: int) -> int:
    """A size to try for a free axis. It is a multiple of the usual strides of image nets."""
    return (160 + 32 * axis) * (probe + 1) if axis else 11 + 2 * probe


def _values_read(node: NodeProto) -> Sequence[str]:
    """The node's inputs, except those of which it needs only the shape or the type."""
    return node.input[: {"Shape": 0, "CastLike": 1}.get(node.op_type)]


class _Reader:
    def __init__(self, model: ModelProto, path: AnyPath, budget: guards.Budget) -> None:
        opsets = [
            entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS
        ]
        opset, newest = max(opsets, default=0), defs.onnx_opset_version()
        if not MIN_OPSET <= opset <= newest:
            raise FormatError(
                f"its opset is {opset}, but with this onnx package {MIN_OPSET} to {newest} are read"
            )
        nodes = list(nodes_in(model.graph))
        if len(nodes) > guards.MAX_LAYERS:
            raise FormatError(f"{len(nodes):,} nodes are over the limit of {guards.MAX_LAYERS:,}")
        self.graph = model.graph
        self.opsets = {entry.domain: entry.version for entry in model.opset_import} | {"": opset}
        self.trace = Trace(opset, budget)
        self.stored = TensorReader(path, budget)
        self.readers = Counter(name for node in nodes for name in _values_read(node))
        self.readers.update(info.name for info in model.graph.output)
        # None stands for the output of a node with a problem.
        self.values: MutableMapping[str, Operand | None] = {}
        self.problems: dict[str, list[str]] = defaultdict(list)

    def read(self) -> nn.Graph:
        inputs = [self._input(info) for info in inputs_of(self.graph)]
        if not inputs or len({tuple(shape[0] for shape in x.shapes) for x in inputs}) > 1:
            raise FormatError("it needs at least one input, and the same batch size on all")
        self._run(self.graph)
        results = [self.values.get(info.name) for info in self.graph.output]
        for y in _needed(self.trace.tensors, [y for y in results if isinstance(y, Tensor)]):
            if y.problem:
                self.problems[f"{y.operator}: {y.problem}"].append(y.name)
        guards.refuse(self.problems)
        outputs: list[Tensor] = []
        for info in self.graph.output:
            outputs.append(self._output(info.name, [*inputs, *outputs]))
        return _assemble(inputs, self.trace.tensors, outputs).evaluate()

    def _input(self, info: ValueInfoProto) -> Tensor:
        declared = _declared(info)
        element = info.type.tensor_type.elem_type
        if element not in (*FLOATS, *INTEGERS) or not declared:
            raise FormatError(f"the input {info.name!r} must be numbers with a declared batch axis")
        shapes = tuple(
            tuple(size or _probe_size(axis, probe) for axis, size in enumerate(declared))
            for probe in PROBES
        )
        if len(declared) > 32 or math.prod(filter(None, declared[1:])) > MAX_ROW_VALUES:
            raise FormatError(f"the input {info.name!r} is over the limit of 2^31 values a row")
        x = Tensor(shapes, self.trace.origins(shapes), name=info.name)
        x.kind = FLOAT if element in FLOATS else INTEGER
        self._define(info.name, x)
        return x

    def _output(self, name: str, taken: list[Tensor]) -> Tensor:
        value = self._value(name)
        try:
            y = tensor(value)
        except FormatError as error:
            raise FormatError(f"the output {name!r}: {error}") from None
        if y.kind != FLOAT:
            raise FormatError(f"the output {name!r} holds integers, but layers give floats")
        if y.name != name and y in taken:
            y = self.trace.add(nn.Identity(), y)
        y.name = name
        return y

    def _define(self, name: str, value: Operand | None) -> None:
        if name in self.values:
            raise ValueError(f"the value {name!r} is defined twice")
        self.values[name] = value
        if isinstance(value, Tensor):
            value.readers += self.readers[name]

    def _value(self, name: str) -> Operand | None:
        if name not in self.values:
            raise ValueError(f"the value {name!r} is read before it is defined")
        return self.values[name]

    def _run(self, graph: GraphProto) -> None:
        if graph.sparse_initializer:
            raise FormatError("sparse initializers are not supported")
        for initializer in graph.initializer:
            self._define(initializer.name, self.stored.read(initializer))
        for node in graph.node:
            inputs = [self._value(name) if name else None for name in node.input]
            blocked = any(name and self.values[name] is None for name in node.input)
            try:
                results = self._convert(node, inputs, blocked)
            except guards.FatalError:
                raise
            except guards.DAMAGE as error:
                self._report(node, f"{node.op_type}: {error}")
                results = []
            for index, name in enumerate(node.output):
                if results and index >= len(results) and name and self.readers[name]:
                    self._report(node, f"{node.op_type}: only its first output is supported")
                if name:
                    self._define(name, results[index] if index < len(results) else None)

    def _report(self, node: NodeProto, problem: str) -> None:
        self.problems[problem].append(node.name or "".join(node.output[:1]))

    def _convert(self, node: NodeProto, inputs: list[Any], blocked: bool) -> list[Operand | None]:
        """The node's outputs, or none. A `blocked` node's attributes are still checked."""
        domain = "" if node.domain in _STANDARD_DOMAINS else node.domain
        name = f"{domain}.{node.op_type}" if domain else node.op_type
        if name == "If":
            return [] if blocked else self._branch(node, inputs[0])
        if name not in OPERATORS:
            self._report(node, f"the operator {name}")
            return []
        operator, attributes = OPERATORS[name], self._attributes(node, domain)
        refused = [
            key for key, value in attributes.items() if not operator.supports(key.lower(), value)
        ]
        for key in refused:
            self._report(node, f"the attribute {key}={attributes[key]!r:.40} of {node.op_type}")
        if blocked or refused:
            return []
        options = {k.lower(): v for k, v in attributes.items() if k.lower() in operator.parameters}
        first = len(self.trace.tensors)
        result = operator.convert(self.trace, *inputs, **options)
        for made in self.trace.tensors[first:]:
            made.name = node.output[0] if made is result else f"{node.output[0]}/step"
            if made is result and made.layer is not None:
                made.layer.name = made.layer.name or node.name or node.output[0]
        return [result]

    def _branch(self, node: NodeProto, condition: Operand) -> list[Operand | None]:
        """Read the branch that an If takes. PyTorch writes one where it squeezes an axis."""
        if not isinstance(condition, np.ndarray):
            raise FormatError("its condition must be a constant, and not depend on a free size")
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        branch = branches["then_branch" if scalar(condition) else "else_branch"]
        outer = self.values
        self.values = ChainMap({}, outer)
        try:
            self._run(branch)
            return [self._value(info.name) for info in branch.output]
        finally:
            self.values = outer

    def _attributes(self, node: NodeProto, domain: str) -> dict[str, Any]:
        if not node.output or not node.output[0]:
            raise FormatError("it has no output")
        opset = self.opsets.get(domain, 1)
        if domain and not defs.has(node.op_type, domain):  # only its rule knows a custom operator
            return {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        if not defs.has(node.op_type, opset, domain):
            raise FormatError(f"it does not exist in opset {opset}")
        schema = defs.get_schema(node.op_type, opset, domain)
        required = node.input[: schema.min_input]
        if not schema.min_input <= len(node.input) <= schema.max_input or not all(required):
            raise FormatError("it has the wrong number of inputs")
        values = {}
        for attribute in node.attribute:
            declared: Any = schema.attributes.get(attribute.name)
            if declared is None or attribute.type != int(declared.type):
                raise FormatError(f"its attribute {attribute.name} is not as ONNX defines it")
            values[attribute.name] = self._attribute(attribute)
        return values

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self.stored.read(attribute.t)
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.FLOAT:
                return scalar(np.array(attribute.f, np.float32))
        return helper.get_attribute_value(attribute)


def _needed(traced: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    needed = set(outputs)
    for y in reversed(traced):
        if y in needed:
            needed.update(y.sources)
    return [y for y in traced if y in needed]


def _assemble(inputs: list[Tensor], traced: list[Tensor], outputs: list[Tensor]) -> nn.Graph:
    """A Graph of the layers that the outputs need."""
    steps = _needed(traced, outputs)
    fixed = {*inputs, *outputs}
    taken = {y.name for y in fixed}
    for index, y in enumerate(steps):
        while y not in fixed and y.name in taken:
            y.name += f"_{index}"
        taken.add(y.name)
    net = nn.Graph([x.name for x in inputs], list(dict.fromkeys(y.name for y in outputs)))
    net.extend((y.layer, [x.name for x in y.sources], y.name) for y in steps if y.layer is not None)
    if inputs[1:] or inputs[0].kind != FLOAT:
        # Spark's columns are flat, and `inputShape` can describe only one input of floats.
        types = named_inputs(net, {x.name: x.row for x in inputs})
        net.input_types = {x.name: types[x.name] for x in inputs if None not in x.row[1:]}
    return net

"""From a module's graph to the content of an ONNX file."""

from collections.abc import Sequence

from onnx import checker, helper

from sparknorm import nn
from sparknorm.core.context import Value, arrays_in, map_arrays
from sparknorm.core.graph import Operation
from sparknorm.core.inference import require_sizes
from sparknorm.core.signature import FLOAT, TABLE, TensorType
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import (
    TRIAL_LENGTHS,
    InputTypes,
    in_form_for,
    result_type,
    table_columns,
)
from sparknorm.errors import FormatError
from sparknorm.formats import guards
from sparknorm.formats.onnx import write_layers  # noqa: F401 (it registers its rules)
from sparknorm.formats.onnx.builder import ML_DOMAIN, ML_OPSET, Builder, Wire
from sparknorm.formats.onnx.rules import rule_of
from sparknorm.formats.signature import exported_signature


class Export:
    """The writing of one net, for rows of this `input_shape`."""

    def __init__(self, net: nn.Module, input_shape: InputTypes | None) -> None:
        for layer in net.modules().values():
            require_sizes(layer)
        self.net, self._columns = net, table_columns(net) or ()
        self.signature = net.signature() if self._columns else exported_signature(net, input_shape)
        self.graph = trace(net, in_form_for(net, self.signature.inputs))
        self._paths = {id(layer): path for path, layer in net.modules().items()}

    def content(self) -> bytes:
        self._check_exportable()
        # A rule sees only fixed lengths. If it writes the same for two of them, any length works.
        has_free_length = any(kind.varies for kind in self.signature.inputs.values())
        builder, *others = map(self._built, TRIAL_LENGTHS[: 1 + has_free_length])
        if any((b.nodes, b.initializers) != (builder.nodes, builder.initializers) for b in others):
            raise FormatError(
                f"the ONNX form of {self.net.label} needs fixed lengths in input_shape"
            )
        opsets = [helper.make_opsetid("", builder.opset)]
        other_opsets = [
            helper.make_opsetid(domain, ML_OPSET if domain == ML_DOMAIN and self._columns else 1)
            for domain in sorted({node.domain for node in builder.nodes} - {""})
        ]
        name = self.net.name or type(self.net).__name__
        model = helper.make_model(
            helper.make_graph(
                builder.nodes, name, builder.inputs, builder.outputs, builder.initializers
            ),
            opset_imports=[*opsets, *other_opsets],
            ir_version=helper.find_min_ir_version_for(opsets),
            producer_name="sparknorm",
        )
        return _checked(model.SerializeToString())

    def declare_outputs(self, builder: Builder, results: Value) -> None:
        for (name, kind), y in zip(self.signature.outputs.items(), arrays_in(results), strict=True):
            builder.declare_output(name, y.name, *_declared(kind))

    def _check_exportable(self) -> None:
        paths = self._paths
        refused = {
            layer.label + (f" at {paths[id(layer)]}" if paths.get(id(layer)) else ""): None
            for layer in (op.module for op in self.graph.operations)
            if not rule_of(layer)
        }
        if refused:
            raise FormatError(
                f"ONNX export does not support:{guards.listing(list(refused))}\n"
                "A rule under @onnx.writes(YourLayer) says how to export a layer."
            )
        values = sum(array.size for array in self.net.parameters().values())
        if values * 4 > guards.MAX_FILE_BYTES - 2**24:
            raise FormatError("the weights do not fit the 2 GiB of an ONNX file")

    def _built(self, length: int) -> Builder:
        """The nodes for inputs in which every free length is `length`."""
        inputs, outputs = self.signature
        builder = Builder(reserved=[*inputs, *self._columns, *outputs])
        for name, kind in inputs.items():
            if kind.kind != TABLE:  # An encoder declares the columns that it reads.
                builder.declare_input(name, *_declared(kind))
        wires = (Wire(name, kind.with_length(length)) for name, kind in inputs.items())
        results = self.graph.walk(
            in_form_for(self.net, wires), lambda op, x: self._written(builder, op, x)
        )
        self.declare_outputs(builder, results)
        return builder

    def _written(self, builder: Builder, op: Operation, x: Value) -> Value:
        result = result_type(op, map_arrays(lambda w: w.type, x))
        layer, types = op.module, arrays_in(result)
        name = layer.name or self._paths.get(id(layer)) or type(layer).__name__
        builder.enter(name, [kind.batch_shape for kind in types])
        rule = rule_of(layer)
        assert rule is not None
        names = rule(builder, layer, *arrays_in(x))
        listed = names if isinstance(names, list | tuple) else [names]
        if len(listed) != len(types) or not all(isinstance(name, str) for name in listed):
            raise FormatError(
                f"the export rule of {layer.label} must return the name of each of its outputs, "
                f"as `out.node` gives it, but returned {names!r}"
            )
        if len(listed) == 1 and not isinstance(result, tuple | dict):
            return Wire(listed[0], types[0])
        return tuple(map(Wire, listed, types))


def _declared(kind: TensorType) -> tuple[str, Sequence[int | None]]:
    return "float32" if kind.kind == FLOAT else "int64", (kind.first_axis, *(kind.shape or ()))


def _checked(content: bytes) -> bytes:
    """Run ONNX's checker, since a user's rule may name something that does not exist."""
    try:
        checker.check_model(content)
    except checker.ValidationError as error:
        reason = " ".join(str(error).split())
        raise FormatError(f"an export rule wrote a node that ONNX rejects: {reason}") from None
    return content

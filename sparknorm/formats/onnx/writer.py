"""From a module's graph to an ONNX file."""

from collections.abc import Mapping

from onnx import TensorProto, ValueInfoProto, checker, helper

from sparknorm import nn
from sparknorm.core.context import Value, arrays_in, map_arrays
from sparknorm.core.graph import Operation, OperationGraph
from sparknorm.core.inference import require_sizes
from sparknorm.core.signature import FLOAT, Signature, TensorType
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import TRIAL_LENGTHS, InputTypes, in_form_for, result_type
from sparknorm.errors import ConfigError, FormatError
from sparknorm.files import PathLike, write_atomically
from sparknorm.formats import guards
from sparknorm.formats.onnx import write_layers  # noqa: F401 (it registers its rules)
from sparknorm.formats.onnx.builder import Builder, Wire
from sparknorm.formats.onnx.rules import rule_of
from sparknorm.formats.signature import exported_signature


def save(net: nn.Module, path: PathLike, input_shape: InputTypes | None = None) -> None:
    """Write what `net.predict` computes as a float32 ONNX model with a free batch axis.

    `input_shape` is the shape of one row, with None for a free length. For several inputs give a
    list of shapes, or a dict. It may be left out where `net.signature()` knows all shapes.

    Raises:
        FormatError: With a list of the layers that ONNX cannot express. Nothing is written.
    """
    write_atomically(path, serialize(net, input_shape))


def serialize(net: nn.Module, input_shape: InputTypes | None = None) -> bytes:
    """The content of the file that `save` writes."""
    if not isinstance(net, nn.Module):
        raise ConfigError(
            f"expected a net, got a {type(net).__name__}; of a fit's result, export its .module"
        )
    for layer in net.modules().values():
        require_sizes(layer)
    signature = exported_signature(net, input_shape)
    graph = trace(net, in_form_for(net, signature.inputs))
    paths = {id(layer): path for path, layer in net.modules().items()}
    _check_exportable(net, graph, paths)
    # A rule sees only fixed lengths. If it writes the same for two of them, any length works.
    has_free_length = any(kind.varies for kind in signature.inputs.values())
    builder, *others = (
        _built(net, graph, signature, paths, length)
        for length in TRIAL_LENGTHS[: 1 + has_free_length]
    )
    if any((b.nodes, b.initializers) != (builder.nodes, builder.initializers) for b in others):
        raise FormatError(f"the ONNX form of {net.label} needs fixed lengths in input_shape")
    opsets = [helper.make_opsetid("", builder.opset)]
    other_domains = sorted({node.domain for node in builder.nodes} - {""})
    content = helper.make_graph(
        builder.nodes,
        net.name or type(net).__name__,
        [_declaration(name, kind) for name, kind in signature.inputs.items()],
        [_declaration(name, kind) for name, kind in signature.outputs.items()],
        builder.initializers,
    )
    model = helper.make_model(
        content,
        opset_imports=[*opsets, *(helper.make_opsetid(domain, 1) for domain in other_domains)],
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="sparknorm",
    )
    return _checked(model.SerializeToString())


def _checked(content: bytes) -> bytes:
    """Run ONNX's checker, since a user's rule may name something that does not exist."""
    try:
        checker.check_model(content)
    except checker.ValidationError as error:
        reason = " ".join(str(error).split())
        raise FormatError(f"an export rule wrote a node that ONNX rejects: {reason}") from None
    return content


def _check_exportable(net: nn.Module, graph: OperationGraph, paths: Mapping[int, str]) -> None:
    refused = {
        op.module.label + (f" at {paths[id(op.module)]}" if paths.get(id(op.module)) else ""): None
        for op in graph.operations
        if not rule_of(op.module)
    }
    if refused:
        raise FormatError(
            f"ONNX export does not support:{guards.listing(list(refused))}\n"
            "A rule under @onnx.writes(YourLayer) says how to export a layer."
        )
    if sum(array.size for array in net.parameters().values()) * 4 > guards.MAX_FILE_BYTES - 2**24:
        raise FormatError("the weights do not fit the 2 GiB of an ONNX file")


def _built(
    net: nn.Module,
    graph: OperationGraph,
    signature: Signature,
    paths: Mapping[int, str],
    length: int,
) -> Builder:
    """The nodes for inputs in which every free length is `length`."""
    builder = Builder(reserved=[*signature.inputs, *signature.outputs])

    def write(op: Operation, x: Value) -> Value:
        result = result_type(op, map_arrays(lambda w: w.type, x))
        layer, types = op.module, arrays_in(result)
        name = layer.name or paths.get(id(layer)) or type(layer).__name__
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

    inputs = (Wire(name, kind.with_length(length)) for name, kind in signature.inputs.items())
    results = graph.walk(in_form_for(net, inputs), write)
    for name, y in zip(signature.outputs, arrays_in(results), strict=True):
        builder.publish(name, y)
    return builder


def _declaration(name: str, kind: TensorType) -> ValueInfoProto:
    sizes = enumerate((kind.first_axis, *(kind.shape or ())))
    shape = [f"{name}_length_{axis}" if size is None else size or "batch" for axis, size in sizes]
    element = TensorProto.FLOAT if kind.kind == FLOAT else TensorProto.INT64
    return helper.make_tensor_value_info(name, element, shape)

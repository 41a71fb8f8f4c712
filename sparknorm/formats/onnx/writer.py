"""From a module to an ONNX file."""

from typing import TypeAlias

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from sparknorm import nn
from sparknorm.core.context import arrays_in
from sparknorm.core.tree import join
from sparknorm.errors import FormatError
from sparknorm.files import PathLike, write_atomically
from sparknorm.formats import guards
from sparknorm.formats.onnx.builder import Builder, Wire
from sparknorm.formats.onnx.write_layers import writer_of
from sparknorm.formats.signature import InputShape, input_rows, output_names
from sparknorm.kernels import engine

OPSET = 19  # the first in which AveragePool has dilations
IR_VERSION = 9

Wires: TypeAlias = Wire | tuple[Wire, ...] | dict[str, Wire]


def save(net: nn.Module, path: PathLike, input_shape: InputShape) -> None:
    """Write what `net.predict` computes as a float32 ONNX model with a free batch axis.

    `input_shape` is the shape of one row. For several inputs give a list of shapes, or a dict.

    Raises:
        FormatError: With a list of the layers that ONNX cannot express. Nothing is written.
    """
    write_atomically(path, serialize(net, input_shape))


def serialize(net: nn.Module, input_shape: InputShape) -> bytes:
    """The content of the file that `save` writes."""
    _check_exportable(net)
    inputs = [Wire(name, (0, *row)) for name, row in input_rows(net, input_shape).items()]
    builder = Builder(reserved=[x.name for x in inputs] + list(_graph_outputs(net)))
    with engine("numpy"):
        result = _write(builder, net, "", tuple(inputs) if net.takes_several else inputs[0])
    if not isinstance(result, dict):
        names = _graph_outputs(net) or output_names(len(_listed(result)))
        result = dict(zip(names, _listed(result), strict=True))
    outputs = [builder.publish(name, y) for name, y in result.items()]
    graph = helper.make_graph(
        builder.nodes,
        net.name or type(net).__name__,
        [_declaration(x) for x in inputs],
        [_declaration(y) for y in outputs],
        builder.initializers,
    )
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="sparknorm",
    )
    return model.SerializeToString()


def _check_exportable(net: nn.Module) -> None:
    refused = [
        module.label + (f" at {path}" if path else "")
        for path, module in net.modules().items()
        if type(module).apply not in (nn.Sequential.apply, nn.Graph.apply) and not writer_of(module)
    ]
    if refused:
        raise FormatError(f"ONNX export does not support:{guards.listing(refused)}")
    if sum(array.size for array in net.parameters().values()) * 4 > guards.MAX_FILE_BYTES - 2**24:
        raise FormatError("the weights do not fit the 2 GiB of an ONNX file")


def _graph_outputs(net: nn.Module) -> tuple[str, ...]:
    return net.output_names if isinstance(net, nn.Graph) else ()


def _listed(wires: Wires) -> tuple[Wire, ...]:
    if isinstance(wires, Wire):
        return (wires,)
    return tuple(wires.values()) if isinstance(wires, dict) else wires


def _write(builder: Builder, module: nn.Module, path: str, x: Wires) -> Wires:
    if isinstance(module, nn.Sequential):
        for index, layer in enumerate(module):
            x = _write(builder, layer, join(path, str(index)), x)
        return x
    if isinstance(module, nn.Graph):
        values = (
            dict(x) if isinstance(x, dict) else dict(zip(module.inputs, _listed(x), strict=True))
        )
        for index, (layer, reads, writes) in enumerate(module.nodes()):
            given = tuple(values[name] for name in reads)
            y = _write(
                builder, layer, join(path, str(index)), given if layer.takes_several else given[0]
            )
            values.update(zip(writes, _listed(y), strict=True))
        outputs = {name: values[name] for name in module.output_names}
        return outputs if len(outputs) > 1 else _listed(outputs)[0]
    wires = _listed(x)
    empty = tuple(np.empty(wire.shape, np.float32) for wire in wires)
    shapes = [
        y.shape for y in arrays_in(module.predict(empty if module.takes_several else empty[0]))
    ]
    builder.enter(module.name or path or type(module).__name__, shapes)
    write = writer_of(module)
    assert write is not None
    names = write(builder, module, *wires)
    return Wire(names, shapes[0]) if isinstance(names, str) else tuple(map(Wire, names, shapes))


def _declaration(wire: Wire) -> ValueInfoProto:
    shape = [size or "batch" for size in wire.shape]
    return helper.make_tensor_value_info(wire.name, TensorProto.FLOAT, shape)

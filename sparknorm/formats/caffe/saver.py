"""From any module to a prototxt and a caffemodel."""

from collections.abc import Iterator, Sequence
from typing import Any

from sparknorm import nn
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.graph import Operation, OperationGraph, numbers_in
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import in_form_for
from sparknorm.errors import ConfigError
from sparknorm.files import AnyPath, PathLike, check_writable, located, write_atomically
from sparknorm.formats.caffe import caffemodel as binary
from sparknorm.formats.caffe.draft import Blob, Draft, LayerWriter
from sparknorm.formats.caffe.exporters import EXPORTERS
from sparknorm.formats.caffe.message import listing
from sparknorm.formats.caffe.prototxt import to_text
from sparknorm.formats.caffe.shapes import InputShapes, given_shapes, output_shapes
from sparknorm.formats.caffe.site import UnsupportedError
from sparknorm.formats.caffe.topology import Names


def save(
    net: nn.Module, prototxt: PathLike, caffemodel: PathLike, input_shape: InputShapes = None
) -> None:
    """Write a net for deployment, with float32 weights. Nothing is written if a layer cannot be.

    `input_shape` is the shape of one row, or a dict of them by input. Without it the Input layer
    has no shape, which OpenCV and `load` accept but Caffe itself does not.
    """
    inputs = list(net.inputs) if isinstance(net, nn.Graph) else ["data"]
    outputs = list(net.output_names) if isinstance(net, nn.Graph) else []
    rows = given_shapes(input_shape, inputs)
    sources = [Blob(name, (1, *rows[name]) if name in rows else None) for name in inputs]
    graph = trace(net, x := in_form_for(net, sources))
    writer = _Writer(net, graph, Draft(Names(inputs + outputs), Names(inputs)))
    results = arrays_in(graph.walk(x, writer.write))
    if writer.unsupported:
        raise listing("Caffe cannot express these layers:", writer.unsupported)
    layers = list(_layers(writer.draft, sources, results, outputs))
    text = to_text({"name": net.name, "layer": layers})
    arrays = {layer.name: layer.arrays for layer in writer.draft.layers}
    weights = binary.to_bytes([(x["name"], x["type"], arrays.get(x["name"], ())) for x in layers])
    _check_targets(located(prototxt), located(caffemodel))
    write_atomically(caffemodel, weights)
    write_atomically(prototxt, text.encode())


class _Writer:
    """Writes each operation of a graph, and gathers all that Caffe cannot express."""

    def __init__(self, net: nn.Module, graph: OperationGraph, draft: Draft) -> None:
        self.draft = draft
        self.unsupported: list[str] = []
        self._paths = {id(module): path for path, module in net.modules().items()}
        self._uses = graph.uses()

    def write(self, op: Operation, x: Value) -> Value:
        module, blobs = op.module, arrays_in(x)
        path = self._paths.get(id(module), "")
        shared = f"shared_{path}" if self._uses[id(module)] > 1 else None
        out, shapes = LayerWriter(self.draft, module, blobs, shared), None
        try:
            # By exact class: a subclass may compute anything.
            if type(module) not in EXPORTERS:
                raise UnsupportedError("Caffe has no such layer")
            shapes = output_shapes(module, [blob.shape for blob in blobs])
            EXPORTERS[type(module)](module, out)
        except UnsupportedError as reason:
            self.unsupported.append(f"{module.label}{f' at {path}' if path else ''}: {reason}")
            out.tops = [""] * len(numbers_in(op.outputs))
        results = tuple(Blob(top, shapes[i] if shapes else None) for i, top in enumerate(out.tops))
        return results[0] if isinstance(op.outputs, int) else results


def _layers(
    draft: Draft, sources: Sequence[Blob], results: Sequence[Blob], outputs: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """The prototxt's layers. Readers take unread blobs as the outputs, so ours are made so."""
    for source in sources:
        declared = source.shape and {"shape": {"dim": source.shape}}
        yield {"name": source.name, "type": "Input", "top": source.name, "input_param": declared}
    taken = {source.name for source in sources}.union(*(layer.bottoms for layer in draft.layers))
    renamed: dict[str, str] = {}
    copies = []
    for index, blob in enumerate(result.name for result in results):
        name = outputs[index] if outputs else blob
        if blob in taken:
            top = name if name != blob else draft.blob_names.fresh(f"{blob}_out")
            copy = {"name": draft.layer_names.fresh(top), "type": "Power"}
            copies.append(copy | {"bottom": renamed.get(blob, blob), "top": top})
        else:
            renamed[blob] = name
            taken.add(blob)
    for layer in draft.layers:
        tops = [renamed.get(top, top) for top in layer.tops]
        yield {
            "name": layer.name,
            "type": layer.type,
            "bottom": layer.bottoms,
            "top": tops,
        } | layer.fields
    yield from copies


def _check_targets(*paths: AnyPath) -> None:
    """Find what would fail the second write before the first has replaced anything."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise ConfigError(f"the prototxt and the caffemodel need two paths, got {paths[0]} twice")
    for path in paths:
        check_writable(path)

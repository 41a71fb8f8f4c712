"""From any module to a prototxt and a caffemodel."""

from collections.abc import Iterator, Sequence
from typing import Any

from sparknorm import nn
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.graph import Operation
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import in_form_for
from sparknorm.errors import ConfigError
from sparknorm.files import PathLike, check_writable, located, write_atomically
from sparknorm.formats.caffe import caffemodel as binary
from sparknorm.formats.caffe.draft import Blob, Draft, LayerWriter
from sparknorm.formats.caffe.exporters import EXPORTERS
from sparknorm.formats.caffe.layer_reader import UnsupportedError
from sparknorm.formats.caffe.message import listing
from sparknorm.formats.caffe.prototxt import to_text
from sparknorm.formats.caffe.shapes import InputShapes, output_shapes, row_shapes
from sparknorm.formats.caffe.topology import UniqueNames


def save(
    net: nn.Module, prototxt: PathLike, caffemodel: PathLike, input_shape: InputShapes = None
) -> None:
    """Write a net for deployment, with float32 weights. Nothing is written if a layer cannot be.

    `input_shape` is the shape of one row, or a dict of them by input. Without it the Input layer
    has no shape, which OpenCV and `load` accept but Caffe itself does not.
    """
    inputs = list(net.inputs) if isinstance(net, nn.Graph) else ["data"]
    outputs = list(net.output_names) if isinstance(net, nn.Graph) else []
    rows = row_shapes(input_shape, inputs)
    sources = [Blob(name, (1, *rows[name]) if name in rows else None) for name in inputs]
    draft = Draft(UniqueNames(inputs + outputs), UniqueNames(inputs))
    results = _write_layers(net, sources, draft)
    layers = list(_layers(draft, sources, results, outputs))
    text = to_text({"name": net.name, "layer": layers})
    weights = binary.to_bytes(
        [(x["name"], x["type"], draft.arrays.get(x["name"], ())) for x in layers]
    )
    # Whatever would fail the second write must show before the first has replaced anything.
    if located(prototxt).resolve() == located(caffemodel).resolve():
        raise ConfigError(f"the prototxt and the caffemodel need two paths, got {prototxt} twice")
    check_writable(located(prototxt))
    check_writable(located(caffemodel))
    write_atomically(caffemodel, weights)
    write_atomically(prototxt, text.encode())


def _write_layers(net: nn.Module, sources: Sequence[Blob], draft: Draft) -> list[Blob]:
    """Add each operation to the draft and return the outputs, or list all that Caffe lacks."""
    inputs = in_form_for(net, sources)
    graph = trace(net, inputs)
    paths = {id(module): path for path, module in net.modules().items()}
    uses, unsupported = graph.uses(), []

    def write(op: Operation, x: Value) -> Value:
        module, blobs = op.module, arrays_in(x)
        path = paths.get(id(module), "")
        shared = f"shared_{path}" if uses[id(module)] > 1 else None
        out, shapes = LayerWriter(draft, module, blobs, shared), None
        try:
            # By exact class: a subclass may compute anything.
            if type(module) not in EXPORTERS:
                raise UnsupportedError("Caffe has no such layer")
            shapes = output_shapes(module, [blob.shape for blob in blobs])
            EXPORTERS[type(module)](module, out)
        except UnsupportedError as reason:
            unsupported.append(f"{module.label}{f' at {path}' if path else ''}: {reason}")
            out.tops = [""] * len(arrays_in(op.outputs))
        results = tuple(Blob(top, shapes[i] if shapes else None) for i, top in enumerate(out.tops))
        return results[0] if isinstance(op.outputs, int) else results

    outputs = arrays_in(graph.walk(inputs, write))
    if unsupported:
        raise listing("Caffe cannot express these layers:", unsupported)
    return outputs


def _layers(
    draft: Draft, sources: Sequence[Blob], results: Sequence[Blob], outputs: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """The prototxt's layers. Readers take unread blobs as the outputs, so ours are made so."""
    for source in sources:
        declared = source.shape and {"shape": {"dim": source.shape}}
        yield {"name": source.name, "type": "Input", "top": source.name, "input_param": declared}
    taken = {source.name for source in sources}.union(*(layer["bottom"] for layer in draft.layers))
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
        yield layer | {"top": [renamed.get(top, top) for top in layer["top"]]}
    yield from copies

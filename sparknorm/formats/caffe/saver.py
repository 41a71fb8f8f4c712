"""From any module to a prototxt and a caffemodel."""

import errno
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sparknorm import nn
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.files import PathLike, write_atomically
from sparknorm.formats.caffe import caffemodel as binary
from sparknorm.formats.caffe.draft import Blob, Draft, Pen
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
    writer = _Writer(net, Draft(Names(inputs + outputs), Names(inputs)))
    results = writer.visit(net, sources)
    if writer.unsupported:
        raise listing("Caffe cannot express these layers:", writer.unsupported)
    layers = list(_layers(writer.draft, sources, results, outputs))
    text = to_text({"name": net.name, "layer": layers})
    arrays = {layer.name: layer.arrays for layer in writer.draft.layers}
    weights = binary.to_bytes([(x["name"], x["type"], arrays.get(x["name"], ())) for x in layers])
    _check_targets(Path(prototxt), Path(caffemodel))
    write_atomically(caffemodel, weights)
    write_atomically(prototxt, text.encode())


class _Writer:
    def __init__(self, net: nn.Module, draft: Draft) -> None:
        self.draft = draft
        self.unsupported: list[str] = []
        self._paths = {id(module): path for path, module in net.modules().items()}
        self._uses = Counter(map(id, _leaves(net)))

    def visit(self, module: nn.Module, blobs: list[Blob], results: int = 1) -> list[Blob]:
        """`results` is how many outputs to assume of a layer that cannot be written."""
        if type(module) is nn.Sequential:
            for layer in module:
                blobs = self.visit(layer, blobs, results if layer is module.layers[-1] else 1)
            return blobs
        if type(module) is nn.Graph:
            values = dict(zip(module.inputs, self._fitted(blobs, len(module.inputs)), strict=True))
            for layer, reads, writes in module.nodes():
                made = self.visit(layer, [values[name] for name in reads], len(writes))
                values.update(zip(writes, self._fitted(made, len(writes)), strict=True))
            return [values[name] for name in module.output_names]
        path = self._paths[id(module)]
        pen = Pen(
            self.draft, module, blobs, f"shared_{path}" if self._uses[id(module)] > 1 else None
        )
        shapes = None
        try:
            # By exact class: a subclass may compute anything.
            if type(module) not in EXPORTERS:
                raise UnsupportedError("Caffe has no such layer")
            shapes = output_shapes(module, [blob.shape for blob in blobs])
            EXPORTERS[type(module)](module, pen)
        except UnsupportedError as reason:
            self.unsupported.append(f"{module.label}{f' at {path}' if path else ''}: {reason}")
            pen.tops = [""] * (len(shapes) if shapes else results)
        return [Blob(top, shapes[i] if shapes else None) for i, top in enumerate(pen.tops)]

    def _fitted(self, blobs: list[Blob], count: int) -> list[Blob]:
        if len(blobs) != count and not self.unsupported:
            raise ShapeError(f"a graph expected {count} values, got {len(blobs)}")
        return blobs if len(blobs) == count else [Blob("", None)] * count


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    """Each layer as often as it runs."""
    if isinstance(module, nn.Sequential | nn.Graph):
        for layer in module:
            yield from _leaves(layer)
    else:
        yield module


def _layers(
    draft: Draft, sources: Sequence[Blob], results: Sequence[Blob], outputs: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """The prototxt's layers. Readers take unread blobs as the outputs, so ours are made so."""
    for name, shape in sources:
        declared = shape and {"shape": {"dim": shape}}
        yield {"name": name, "type": "Input", "top": name, "input_param": declared}
    taken = {name for name, _ in sources}.union(*(layer.bottoms for layer in draft.layers))
    renamed: dict[str, str] = {}
    copies = []
    for index, (blob, _) in enumerate(results):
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


def _check_targets(*paths: Path) -> None:
    """Find what would fail the second write before the first has replaced anything."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise ConfigError(f"the prototxt and the caffemodel need two paths, got {paths[0]} twice")
    for path in paths:
        folder = path.resolve().parent
        for failed, code in (
            (path.is_dir(), errno.EISDIR),
            (not folder.is_dir(), errno.ENOENT),
            (not os.access(folder, os.W_OK), errno.EACCES),
        ):
            if failed:
                raise OSError(code, os.strerror(code), str(path))

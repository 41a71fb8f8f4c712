"""From a prototxt and a caffemodel to a Graph."""

import warnings
from collections.abc import Mapping, Sequence

from sparknorm import nn
from sparknorm.arrays import Shape
from sparknorm.core import checks
from sparknorm.errors import ConfigError, FormatError, SparknormWarning
from sparknorm.files import PathLike
from sparknorm.formats.caffe import caffemodel as binary
from sparknorm.formats.caffe.converters import convert
from sparknorm.formats.caffe.definition import PHASES, Definition, InputBlob, Layer
from sparknorm.formats.caffe.layer_reader import (
    LayerReader,
    UnknownShapeError,
    UnsupportedError,
    WeightBudget,
)
from sparknorm.formats.caffe.message import Message, enum, flag, listing, refuse_unread
from sparknorm.formats.caffe.shapes import InputShapes, output_shapes, row_shapes
from sparknorm.formats.caffe.topology import Topology, WiredLayer

_TRANSFORMS = ("scale", "mean_value", "mean_file", "crop_size")


def load(
    prototxt: PathLike,
    caffemodel: PathLike | None = None,
    *,
    phase: str = "TEST",
    outputs: str | Sequence[str] | None = None,
    input_shape: InputShapes = None,
) -> nn.Graph:
    """The net of one phase, without its label inputs, losses and accuracy layers.

    Args:
        caffemodel: Weights, matched by layer name. Without it they come from the fillers. In
            phase "TRAIN" so do those of a layer that it lacks, with a warning.
        phase: "TEST", "TRAIN" or MyCaffe's "RUN". Only "TRAIN" gives a graph in training mode.
        outputs: Names of blobs or layers. Layers that they do not depend on are left out. The
            default is what the losses read in phase "TRAIN", and otherwise what no layer reads.
        input_shape: The shape of one row, or a dict of them by input. It overrides the
            prototxt's, and is needed where neither that nor the caffemodel gives the sizes.
    """
    definition = Definition(prototxt, phase)
    topology = Topology(definition)
    if outputs is None:
        wanted = {value: value for value in topology.default_outputs()}
    else:
        names = [outputs] if isinstance(outputs, str) else outputs
        names = checks.checked("caffe.load", "outputs", checks.sequence(checks.text), names)
        wanted = {name: topology.find(name) for name in names}
    if not wanted:
        raise definition.root.error(f"the net has no outputs in phase {phase}")
    inputs, nodes = topology.needed_for(list(wanted.values()))
    builder = _GraphBuilder(topology, None if caffemodel is None else binary.read(caffemodel))
    builder.start([definition.inputs[name] for name in inputs], input_shape)
    for node in nodes:
        builder.add(node)
    builder.report([node.layer.message for node in nodes])
    for name in inputs:
        _warn_of_transforms(definition.inputs[name].layer)
    graph = builder.graph(inputs, wanted)
    return graph if phase == "TRAIN" else graph.evaluate()


class _GraphBuilder:
    def __init__(self, topology: Topology, weights: binary.Weights | None) -> None:
        self._topology = topology
        self._definition = topology.definition
        self._training = self._definition.phase == "TRAIN"
        self._weights = weights
        self._budget = WeightBudget()
        self._shapes: dict[str, Shape | None] = {}
        self._steps: list[tuple[nn.Module, list[str], list[str]]] = []
        self._owners: dict[str, tuple[nn.Module, list[str]]] = {}
        self._unsupported: list[str] = []
        self._filled: list[str] = []
        self._lacks_shape: UnknownShapeError | None = None

    def start(self, inputs: Sequence[InputBlob], input_shape: InputShapes) -> None:
        rows = row_shapes(input_shape, [name for name, *_ in inputs]) if inputs else {}
        for name, declared, _ in inputs:
            batch = declared[0] if declared else 1
            self._shapes[name] = (batch, *rows[name]) if name in rows else declared or None

    def add(self, node: WiredLayer) -> None:
        layer = node.layer
        try:
            self._add(node)
        except UnsupportedError as reason:
            self._unsupported.append(f"{layer.message.place()}: {layer.label}: {reason}")
        except UnknownShapeError as error:
            # An unsupported layer may be why, and is then the better thing to report.
            self._lacks_shape = self._lacks_shape or error
        except FormatError:
            raise
        except ValueError as error:
            # A module's own message starts with its label, which is not Caffe's.
            problem = str(error).split(f" {layer.name!r}: ", 1)[-1]
            raise layer.message.error(f"{layer.label}: {problem}") from None

    def _add(self, node: WiredLayer) -> None:
        layer, reads, writes = node
        shapes = [self._shapes.get(value) for value in reads]
        self._check_training_switches(layer)
        reader = LayerReader(layer, shapes, self._weights, self._budget)
        modules = [self._shared_or_own(module, reader) for module in convert(reader)]
        is_split = layer.type == "Split"
        for module in modules[:-1]:
            between = [self._topology.names.fresh(f"{layer.name}@{type(module).__name__}")]
            self._append(module, reads, between)
            reads = between
        self._append(modules[-1], reads, writes[:1] if is_split else writes)
        for value in writes[1:] if is_split else ():
            self._append(nn.Identity(), reads, [value])

    def _append(self, module: nn.Module, reads: list[str], writes: list[str]) -> None:
        if shapes := output_shapes(module, [self._shapes.get(value) for value in reads]):
            self._shapes.update(zip(writes, shapes, strict=True))
        self._steps.append((module, reads, writes))

    def _check_training_switches(self, layer: Layer) -> None:
        layer.message.ignore("loss_weight")  # `load_criterion` answers for it
        if not all(layer.message.all("propagate_down", flag)) and self._training:
            raise UnsupportedError("propagate_down: false is not supported")
        own = layer.message.get("phase", enum(*PHASES), self._definition.phase)
        if layer.type in ("BatchNorm", "Dropout") and (own == "TRAIN") != self._training:
            raise UnsupportedError(f"it cannot run in a phase of its own, {own}")

    def _shared_or_own(self, module: nn.Module, reader: LayerReader) -> nn.Module:
        """The module, or the earlier one whose weights it shares."""
        if not (module.parameters() or isinstance(module, nn.BatchNorm)):
            return module
        names = [spec.name for spec in reader.specs]
        for name in filter(None, names):
            if name in self._owners:
                owner, its_names = self._owners[name]
                whole = all(names) and len(names) >= len(module.parameters())
                if not whole or names != its_names or _settings(owner) != _settings(module):
                    raise UnsupportedError(
                        f"it shares {name!r} with {owner.label}, which needs the same settings "
                        "and all blobs shared"
                    )
                return owner
        self._owners.update((name, (module, names)) for name in filter(None, names))
        if self._weights and reader.blobs is None:
            self._filled.append(reader.name)
        return module

    def report(self, messages: Sequence[Message]) -> None:
        if self._unsupported:
            heading = "these layers cannot be run; choose outputs before them to cut the net:"
            raise listing(heading, self._unsupported)
        if self._lacks_shape:
            raise ConfigError(str(self._lacks_shape))
        refuse_unread(messages)
        if self._weights and self._filled:
            problem = f"{self._weights.path} has no weights for {', '.join(self._filled)}"
            if not self._training:
                raise FormatError(f"{problem}; only phase TRAIN starts new layers from fillers")
            warnings.warn(f"{problem}, which start from fillers", SparknormWarning, stacklevel=3)

    def graph(self, inputs: Sequence[str], outputs: Mapping[str, str]) -> nn.Graph:
        """The finished Graph. `outputs` maps each name that was asked for to its value."""
        names = []
        for name, value in outputs.items():
            # An input that is overwritten in place keeps its name, so its last version cannot.
            names.append(value if name in self._definition.inputs else name)
            if names[-1] != value:
                self._steps.append((nn.Identity(), [value], [name]))
        title = self._definition.root.get("name", str, None)
        return nn.Graph(inputs, names, name=title).extend(self._steps)


def _settings(module: nn.Module) -> object:
    """The settings on which layers that share weights must agree."""
    return {k: v for k, v in module.describe().items() if k not in ("name", "multipliers")}


def _warn_of_transforms(layer: Layer | None) -> None:
    if layer is None:
        return
    blocks = (layer.message.child(key) for key in ("transform_param", "data_param"))
    found = [
        f"{key}: {value}"
        for block in blocks
        for key in _TRANSFORMS
        for value in block.all(key, str)
    ]
    if found:
        warnings.warn(
            f"{layer.message.place()}: the graph starts after {layer.label}, so apply its "
            f"transforms to the rows yourself ({', '.join(found)})",
            SparknormWarning,
            stacklevel=3,
        )

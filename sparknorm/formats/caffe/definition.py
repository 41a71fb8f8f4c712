"""A net's prototxt as a list of layers, whatever its age, and the inputs that it declares."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sparknorm.arrays import Shape
from sparknorm.core import checks
from sparknorm.files import PathLike
from sparknorm.formats.caffe import prototxt
from sparknorm.formats.caffe.message import (
    Message,
    enum,
    flag,
    integer,
    number,
    positive,
    refuse_unread,
)

PHASES = ("TRAIN", "TEST", "RUN")

# The other V1 names are the modern ones in capitals, with underscores between the words.
_V1_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
_PRECISIONS = ("forward_type", "backward_type", "forward_math", "backward_math")
_NET_HINTS = ("name", "force_backward", "debug_info", "reduce_buckets", "global_grad_scale")
_MEASURES = ("Accuracy", "DetectionEvaluate", "Silence")


class ParamSpec(NamedTuple):
    lr_mult: float = 1.0
    decay_mult: float = 1.0
    name: str = ""  # blobs with the same name are shared


@dataclass(eq=False)
class Layer:
    name: str
    type: str
    bottoms: list[str]
    tops: list[str]
    message: Message

    @property
    def label(self) -> str:
        return f"{self.type} {self.name!r}"

    @property
    def is_data(self) -> bool:
        return not self.bottoms and (self.type in ("Input", "Python") or self.type.endswith("Data"))

    @property
    def is_loss(self) -> bool:
        return "Loss" in self.type or (self.type == "Python" and "loss_weight" in self.message)

    @property
    def is_sink(self) -> bool:
        """Whether it judges or discards the net's results, rather than computing them."""
        return self.is_loss or self.type in _MEASURES

    @property
    def loss_weight(self) -> float:
        weights = self.message.all("loss_weight", number)
        return weights[0] if weights else float(self.is_loss)

    def param_specs(self) -> list[ParamSpec]:
        message = self.message
        if message.name == "layers":
            message.ignore("blob_share_mode")
            rates, decays = message.all("blobs_lr", number), message.all("weight_decay", number)
            names = message.all("param", str)
            count = max(len(rates), len(decays), len(names))
            columns = (rates + [1.0] * count, decays + [1.0] * count, names + [""] * count)
            return [ParamSpec(*spec) for spec in zip(*columns, strict=False)][:count]
        specs = []
        for block in message.children("param"):
            block.ignore("share_mode")
            lr_mult, decay_mult = (block.get(key, number, 1.0) for key in ("lr_mult", "decay_mult"))
            specs.append(ParamSpec(lr_mult, decay_mult, block.get("name", str, "")))
        return specs


class InputBlob(NamedTuple):
    """An input of the net. `shape` has the batch axis, and `input:` fields have no `layer`."""

    name: str
    shape: Shape | None
    layer: Layer | None


class Definition:
    """The layers of one phase, and the blobs that come from outside."""

    def __init__(self, path: PathLike, phase: str) -> None:
        self.phase: str = checks.checked("Caffe", "phase", checks.one_of(*PHASES), phase)
        self.root = root = prototxt.read(path)
        if "layer" in root and "layers" in root:
            raise root.error("a net cannot mix 'layer' with the V1 form 'layers'", "layers")
        if "base_lr" in root:
            raise root.error("this is a solver, not a net", "base_lr")
        every = [_layer(block) for block in root.children("layer") + root.children("layers")]
        state = root.child("state")
        state.ignore("phase")
        self._level, self._stages = state.get("level", integer, 0), set(state.all("stage", str))
        included = {layer: self._includes(layer.message) for layer in every}
        self.layers = [layer for layer in every if included[layer] and not layer.is_data]
        self.inputs = {found.name: found for found in _net_inputs(root)}
        # A phase without a data layer of its own, such as RUN, borrows another's.
        for layer in sorted(every, key=lambda layer: not included[layer]):
            for found in _layer_inputs(layer) if layer.is_data else ():
                self.inputs.setdefault(found.name, found)
        root.ignore("layer", "layers", *_NET_HINTS, *(f"default_{key}" for key in _PRECISIONS))
        refuse_unread([root])
        if not every:
            raise root.error("the net has no layers")

    def _includes(self, layer: Message) -> bool:
        include, exclude = (
            [self._meets(rule) for rule in layer.children(key)] for key in ("include", "exclude")
        )
        if include and exclude:
            raise layer.error("a layer has either include or exclude rules, not both", "exclude")
        return any(include) if include else not any(exclude)

    def _meets(self, rule: Message) -> bool:
        conditions = [
            rule.get("phase", enum(*PHASES, "ALL", "NONE"), "ALL") in ("ALL", self.phase),
            rule.get("min_level", integer, self._level) <= self._level,
            rule.get("max_level", integer, self._level) >= self._level,
            self._stages.issuperset(rule.all("stage", str)),
            self._stages.isdisjoint(rule.all("not_stage", str)),
        ]
        refuse_unread([rule])
        return all(conditions)

    def batch_size(self) -> int | None:
        for _, shape, layer in self.inputs.values():
            if shape:
                return shape[0]
            if layer is None:
                continue
            for key in [key for key in layer.message.entries if key.endswith("data_param")]:
                if size := layer.message.child(key).get("batch_size", positive, None):
                    return size
        return None


def input_shape(prototxt: PathLike) -> Shape | None:
    """The shape that a net declares for one row of its first input, without the batch axis.

    None where only the data would tell, as with a Data layer.
    """
    first = next(iter(Definition(prototxt, "TEST").inputs.values()), None)
    return first.shape[1:] if first and first.shape else None


def _layer(block: Message) -> Layer:
    if "layer" in block and block.name == "layers":
        raise block.error(
            "the V0 format (a layer block within layers) is not supported; convert it with "
            "Caffe's upgrade_net_proto_text"
        )
    block.ignore(*_PRECISIONS)
    name, tops, bottoms = (
        block.get("name", str, ""),
        block.all("top", str),
        block.all("bottom", str),
    )
    kind = block.require("type", str)
    if block.name == "layers" and kind.isupper():
        kind = _V1_TYPES.get(kind, kind.title().replace("_", ""))
    return Layer(name or next(iter(tops), kind), kind, bottoms, tops, block)


def _shapes(owner: Message, name: str) -> list[Shape]:
    blocks = owner.children(name)
    shapes = [tuple(block.all("dim", positive)) for block in blocks]
    refuse_unread(blocks)
    return shapes


def _net_inputs(root: Message) -> Iterator[InputBlob]:
    names, dims = root.all("input", str), root.all("input_dim", positive)
    shapes = _shapes(root, "input_shape") + [tuple(dims[i : i + 4]) for i in range(0, len(dims), 4)]
    if len(dims) % 4 or len(shapes) not in (0, len(names)):
        raise root.error("each input needs one input_shape, or four input_dim fields", "input")
    return (InputBlob(name, shapes[i] if shapes else None, None) for i, name in enumerate(names))


def _layer_inputs(layer: Layer) -> Iterator[InputBlob]:
    shapes: list[Shape] = []
    if layer.type in ("Input", "DummyData"):
        block = layer.message.child("input_param" if layer.type == "Input" else "dummy_data_param")
        shapes = _shapes(block, "shape")
        if len(shapes) == 1:
            shapes *= len(layer.tops)
    elif layer.type == "MemoryData":
        block = layer.message.child("memory_data_param")
        keys = ("batch_size", "channels", "height", "width")
        shapes = [tuple(block.require(key, positive) for key in keys)]
    elif layer.type == "ImageData":
        block = layer.message.child("image_data_param")
        crop = layer.message.child("transform_param").get("crop_size", integer, 0)
        sizes = [crop or block.get(key, integer, 0) for key in ("new_height", "new_width")]
        channels = 3 if block.get("is_color", flag, True) else 1
        shapes = (
            [(block.get("batch_size", positive, 1), channels, *sizes)] if min(sizes) > 0 else []
        )
    for i, top in enumerate(layer.tops):
        yield InputBlob(top, shapes[i] if i < len(shapes) else None, layer)

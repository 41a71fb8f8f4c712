"""Loss layers as criteria."""

from collections.abc import Callable

from sparknorm import nn
from sparknorm.errors import ConfigError
from sparknorm.files import PathLike
from sparknorm.formats.caffe.definition import Definition
from sparknorm.formats.caffe.layer_reader import UnsupportedError
from sparknorm.formats.caffe.message import (
    Message,
    enum,
    flag,
    integer,
    listing,
    number,
    refuse_unread,
)
from sparknorm.formats.caffe.topology import Topology, WiredLayer

# A criterion, and the factor that turns its loss into Caffe's.
Scaled = tuple[nn.Criterion, float]


def _reduction(layer: Message, default: str) -> str:
    """Whether a row's loss is the "mean" or the "sum" over its places."""
    block = layer.child("loss_param")
    if "ignore_label" in block:
        raise UnsupportedError("ignore_label is not supported; filter those rows out instead")
    legacy = {True: "VALID", False: "BATCH_SIZE", None: default}[block.get("normalize", flag, None)]
    mode = block.get("normalization", enum("FULL", "VALID", "BATCH_SIZE", "NONE"), legacy)
    if mode == "NONE":
        raise UnsupportedError("normalization: NONE is not supported; losses are means over rows")
    return "sum" if mode == "BATCH_SIZE" else "mean"


def _softmax(layer: Message) -> Scaled:
    block = layer.child("softmax_param")
    block.ignore("engine")
    if block.get("axis", integer, 1) != 1:
        raise UnsupportedError("its classes must be on axis 1")
    if _reduction(layer, "VALID") != "mean":
        raise UnsupportedError("only the normalizations VALID and FULL are supported")
    return nn.CrossEntropy(), 1.0


def _smooth_l1(layer: Message) -> Scaled:
    block = layer.child("smooth_l1_loss_param")
    sigma = block.get("sigma", number, 1.0)
    if not 1e-9 <= sigma <= 1e9:
        raise block.error("sigma must be from 1e-9 to 1e9", "sigma")
    return nn.SmoothL1("sum", beta=sigma**-2), 1.0


_LOSSES: dict[str, Callable[[Message], Scaled]] = {
    "EuclideanLoss": lambda layer: (nn.MSE("sum"), 0.5),
    "SigmoidCrossEntropyLoss": lambda layer: (
        nn.BinaryCrossEntropy(_reduction(layer, "BATCH_SIZE")),
        1.0,
    ),
    "SmoothL1Loss": _smooth_l1,
    "SoftmaxWithLoss": _softmax,
}


def load_criterion(prototxt: PathLike) -> nn.Criterion:
    """The loss of phase TRAIN, for the outputs of `load(prototxt, phase="TRAIN")`.

    Several losses, or one with a weight, give a `MultiCriterion`. They must share one target.
    """
    topology = Topology(Definition(prototxt, "TRAIN"))
    losses = topology.losses()
    weighted = losses + [node for node in topology.nodes if node.layer.loss_weight]
    if not weighted:
        raise topology.definition.root.error("the net has no loss layer in phase TRAIN")
    criteria: dict[str, nn.Criterion] = {}
    weights: dict[str, float] = {}
    problems = []
    for node in weighted:
        try:
            criterion, factor = _criterion(node, weighted[0])
            output = node.reads[0]
            if output in criteria:
                raise UnsupportedError(f"another loss already reads {output!r}")
            criteria[output], weights[output] = criterion, factor * node.layer.loss_weight
        except (UnsupportedError, ConfigError) as reason:
            problems.append(f"{node.layer.message.place()}: {node.layer.label}: {reason}")
    if problems:
        raise listing("these losses cannot become a criterion:", problems)
    refuse_unread(node.layer.message for node in losses)
    if list(weights.values()) == [1.0]:
        return next(iter(criteria.values()))
    return nn.MultiCriterion(criteria, weights)


def _criterion(node: WiredLayer, first: WiredLayer) -> Scaled:
    layer = node.layer
    if layer.type not in _LOSSES:
        raise UnsupportedError(f"the supported losses are {', '.join(_LOSSES)}")
    if len(node.reads) != 2:
        raise UnsupportedError("it needs two bottoms: the output and the target")
    if node.reads[1:] != first.reads[1:2]:
        raise UnsupportedError(f"its target is not that of {first.layer.label}")
    if layer.loss_weight < 0 or not all(layer.message.all("propagate_down", flag)[:1]):
        raise UnsupportedError("it needs a positive loss_weight, and to propagate to its output")
    layer.message.ignore("phase")
    return _LOSSES[layer.type](layer.message)

"""Cutting a net before its head."""

from sparknorm import nn
from sparknorm.core.graph import Operation, numbers_in
from sparknorm.core.layer import Layer
from sparknorm.core.tracing import trace
from sparknorm.errors import ConfigError
from sparknorm.foreign import OnnxModel, Tokenized
from sparknorm.foreign.features import FEATURES, SQUASHES, gives_features
from sparknorm.nn.containers.parts import part_of


def without_head(net: nn.Module) -> nn.Module:
    """A copy of `net` that gives what its last fully connected layer reads, without class names.

    That layer may lie within a wrapped model. A softmax or a sigmoid after it goes too.

    Raises:
        ConfigError: If the net does not end in such a layer.
    """
    if (trunk := trunk_of(net)) is None:
        raise ConfigError(f"{net.label} does not end in a fully connected layer, so it has no head")
    return trunk


def trunk_of(net: nn.Module) -> nn.Module | None:
    """As `without_head`, or None."""
    trunk = _cut(net.clone())
    if trunk is None:
        return None
    for layer in trunk.modules().values():
        layer.class_names = None
    if not gives_features(trunk):
        trunk.name = FEATURES
    return trunk


def _cut(net: nn.Module) -> nn.Module | None:
    if isinstance(net, OnnxModel):
        from sparknorm.formats.onnx import wrapping

        return wrapping.without_head(net)
    if isinstance(net, Tokenized):
        if (inner := _cut(net.net)) is not None:
            net.net = inner
        return None if inner is None else net
    if isinstance(net, nn.Sequential):
        layers = list(net)
        # The head of a default ensemble is its members' last layer, their mean and a Scale.
        if list(map(type, layers[-3:])) == [nn.EnsembleLinear, nn.EnsembleMean, nn.Scale]:
            return nn.Sequential(*layers[:-3])
        while layers and _follows_a_head(layers[-1]):
            layers.pop()
        if layers and not isinstance(last := layers.pop(), nn.Linear):
            return None if (rest := _cut(last)) is None else nn.Sequential(*layers, rest)
        return nn.Sequential(*layers) if any(not _follows_a_head(m) for m in net) else None
    graph = trace(net, training=True)
    head: Operation | None = graph.writers.get(numbers_in(graph.outputs)[0])
    while head is not None and _follows_a_head(head.module):
        head = graph.writers.get(numbers_in(head.inputs)[0])
    if head is None or not isinstance(head.module, nn.Linear):
        return None
    return part_of(graph, numbers_in(graph.inputs), head.inputs, net.input_names)


def _follows_a_head(layer: Layer) -> bool:
    return isinstance(layer, SQUASHES) or (layer.moves_values and not layer.takes_several)

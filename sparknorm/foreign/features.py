"""Telling a net that gives features from one that gives class scores."""

from sparknorm import nn
from sparknorm.foreign.text import PoolTokens, Tokenized

# The name of a net that gives features, where its layers do not show that. A pooling does not,
# since some classifiers end in one.
FEATURES = "features"

_RECTIFIERS = (nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.GELU)
SQUASHES = (nn.Softmax, nn.LogSoftmax, nn.Sigmoid)


def gives_features(net: nn.Module) -> bool:
    """Whether the net ends in an embedder, a bare image model, or a layer that precedes a head."""
    if net.name == FEATURES or isinstance(net, _RECTIFIERS):
        return True
    if isinstance(net, Tokenized):
        inner = net.modules().values()
        return any(isinstance(layer, PoolTokens) or layer.name == FEATURES for layer in inner)
    if isinstance(net, nn.Sequential):
        for layer in reversed(net.layers):
            if gives_features(layer):
                return True
            if isinstance(layer, SQUASHES) or not (layer.keeps_shape or layer.moves_values):
                break
    return False

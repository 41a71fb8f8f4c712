"""ResNet-18 as a sparknorm graph, with the weight names of torchvision and timm."""

from collections.abc import Mapping

import numpy as np

from sparknorm import nn

WIDTHS = (64, 128, 256, 512)
CLASSES = 1000


def build(weights: Mapping[str, np.ndarray] | None = None, *, embeddings: bool = False) -> nn.Graph:
    """A net from standardized (N, 3, H, W) images to class scores, in evaluation mode.

    Without `weights` they are random. With `embeddings` the classifier is left out, and the net
    gives its 512 pooled features, scaled to unit length.
    """
    net = nn.Graph("image", name="resnet18")

    def stored(key: str) -> np.ndarray | None:
        return None if weights is None else weights[key]

    def convolve(x: str, conv: str, bn: str, shape: tuple[int, int, int], stride: int) -> str:
        inputs, outputs, size = shape
        weight = nn.init.Kaiming("out") if weights is None else weights[f"{conv}.weight"]
        filters = nn.Convolution(
            inputs, outputs, size, stride, size // 2, bias=False, weight_init=weight, name=conv
        )
        norm = nn.BatchNorm(
            outputs, weight_init=stored(f"{bn}.weight"), bias_init=stored(f"{bn}.bias"), name=bn
        )
        if weights is not None:
            norm.running_mean = weights[f"{bn}.running_mean"]
            norm.running_var = weights[f"{bn}.running_var"]
        net.add(filters, x).add(norm)
        return bn

    def relu(name: str) -> str:
        net.add(nn.ReLU(name=name))
        return name

    def block(x: str, name: str, inputs: int, width: int) -> str:
        stride = 1 if inputs == width else 2
        shortcut = x
        if stride > 1:
            shortcut = convolve(
                x, f"{name}.downsample.0", f"{name}.downsample.1", (inputs, width, 1), stride
            )
        convolve(x, f"{name}.conv1", f"{name}.bn1", (inputs, width, 3), stride)
        y = convolve(relu(f"{name}.act1"), f"{name}.conv2", f"{name}.bn2", (width, width, 3), 1)
        net.add(nn.Add(name=f"{name}.add"), [y, shortcut])
        return relu(f"{name}.act2")

    convolve("image", "conv1", "bn1", (3, WIDTHS[0], 7), 2)
    relu("act1")
    net.add(nn.MaxPool(3, 2, 1, name="maxpool"))
    x, channels = "maxpool", WIDTHS[0]
    for stage, width in enumerate(WIDTHS, 1):
        for index in range(2):
            x, channels = block(x, f"layer{stage}.{index}", channels, width), width
    net.add(nn.GlobalAvgPool(keepdims=False, name="global_pool"))
    if embeddings:
        return net.add(nn.Normalize(name="embedding")).evaluate()
    classifier = nn.Linear(
        channels, CLASSES, weight_init=stored("fc.weight"), bias_init=stored("fc.bias"), name="fc"
    )
    return net.add(classifier).evaluate()

"""ResNet-18 with random weights, whose layers have the names that torchvision gives them."""

from sparknorm import nn

WIDTHS = (64, 128, 256, 512)
CLASSES = 1000


def build():
    net = nn.Graph("image", name="resnet18")

    def convolve(x, conv, bn, shape, stride):
        inputs, outputs, size = shape
        weight = nn.init.Kaiming("out")
        filters = nn.Convolution(
            inputs, outputs, size, stride, size // 2, bias=False, weight_init=weight, name=conv
        )
        net.add(filters, x).add(nn.BatchNorm(outputs, name=bn))
        return bn

    def relu(name):
        net.add(nn.ReLU(name=name))
        return name

    def block(x, name, inputs, width):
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
    return net.add(nn.Linear(channels, CLASSES, name="fc")).evaluate()

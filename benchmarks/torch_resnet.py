"""ResNet-18 in PyTorch, tuned for the CPU: batch norm folded, channels last, frozen for oneDNN."""

import warnings

import torch
from torch.nn import functional


class ResNet18(torch.nn.Module):
    """Takes the weights of a graph from `benchmarks.resnet18.build`."""

    def __init__(self, net):
        super().__init__()
        self.units = torch.nn.ModuleDict()
        layers = list(net)
        for conv, norm in zip(layers, layers[1:], strict=False):  # noqa: RUF007
            if type(conv).__name__ == "Convolution":
                geometry = conv.kernel_size, conv.stride, conv.padding[:2]
                unit = torch.nn.Conv2d(conv.in_channels, conv.out_channels, *geometry)
                scale = norm.weight / (norm.running_var + norm.eps) ** 0.5
                unit.weight.data = torch.tensor(conv.weight * scale[:, None, None, None]).float()
                unit.bias.data = torch.tensor(norm.bias - norm.running_mean * scale).float()
                self.units[conv.name.replace(".", "_")] = unit
        self.fc = torch.nn.Linear(512, 1000)
        self.fc.weight.data, self.fc.bias.data = map(
            torch.tensor, (net["fc"].weight, net["fc"].bias)
        )

    def forward(self, x):
        x = x.contiguous(memory_format=torch.channels_last)
        x = functional.max_pool2d(self.units["conv1"](x).relu_(), 3, 2, 1)
        for block in (f"layer{stage}_{index}" for stage in range(1, 5) for index in range(2)):
            y = self.units[f"{block}_conv2"](self.units[f"{block}_conv1"](x).relu_())
            if f"{block}_downsample_0" in self.units:
                x = self.units[f"{block}_downsample_0"](x)
            x = y.add_(x).relu_()
        return self.fc(x.mean((2, 3)))


def tuned(model):
    model = model.eval().to(memory_format=torch.channels_last)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return torch.jit.optimize_for_inference(torch.jit.trace(model, torch.zeros(1, 3, 224, 224)))

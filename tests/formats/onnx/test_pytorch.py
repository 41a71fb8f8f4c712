"""What both of PyTorch's exporters write, compared with PyTorch itself."""

import math

import numpy as np
import pytest
import torch
from torch import nn as tnn
from torch.nn import functional

from sparknorm import nn
from sparknorm.formats import onnx
from sparknorm.nn.norms.clamped_normalize import ClampedNormalize
from sparknorm.testing import check_module
from tests.formats.onnx.models import assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)


class Function(tnn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, tnn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def unit(inputs, outputs, size, activation=tnn.Identity, stride=1, groups=1):
    convolution = tnn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return tnn.Sequential(convolution, tnn.BatchNorm2d(outputs), activation())


def residual(body, shortcut=None):
    return Function(lambda x, f, g: f(x) + g(x), tnn.Sequential(*body), shortcut or tnn.Identity())


def mlp():
    layers = (tnn.Linear(6, 8), tnn.BatchNorm1d(8), tnn.PReLU(8), tnn.Dropout(0.2))
    last = (tnn.Linear(8, 8, bias=False), tnn.SiLU(), tnn.Linear(8, 3), tnn.LogSoftmax(1))
    return tnn.Sequential(*layers, *last), (6,)


def resnet():
    stem = (
        Function(lambda x: (x - MEAN) / 0.25),
        unit(3, 4, 7, tnn.ReLU, 2),
        tnn.MaxPool2d(3, 2, 1),
    )
    first = residual([unit(4, 4, 3, tnn.ReLU), unit(4, 4, 3)])
    second = residual([unit(4, 8, 3, tnn.ReLU, 2), unit(8, 8, 3)], unit(4, 8, 1, stride=2))
    head = (
        tnn.AdaptiveAvgPool2d(1),
        tnn.Flatten(),
        tnn.Linear(8, 5),
        Function(functional.normalize),
    )
    return tnn.Sequential(*stem, first, tnn.ReLU(), second, tnn.ReLU(), *head), (3, 32, 32)


def mobilenet():
    v2 = residual([unit(4, 8, 1, tnn.ReLU6), unit(8, 8, 3, tnn.ReLU6, groups=8), unit(8, 4, 1)])
    gate = (tnn.AdaptiveAvgPool2d(1), tnn.Conv2d(8, 2, 1), tnn.ReLU(), tnn.Conv2d(2, 8, 1))
    excite = Function(lambda x, f: x * f(x), tnn.Sequential(*gate, tnn.Hardsigmoid()))
    v3 = (unit(4, 8, 1, tnn.Hardswish), unit(8, 8, 5, tnn.Hardswish, 2, 8), excite, unit(8, 6, 1))
    head = (Function(lambda x: x.mean([2, 3])), tnn.Dropout(0.2), tnn.Linear(6, 3))
    return tnn.Sequential(unit(3, 4, 3, tnn.Hardswish, 2), v2, *v3, *head), (3, 16, 16)


def shape_arithmetic():
    def forward(x, linear):
        n, c, h, w = x.shape
        tokens = linear(x.view(n, c, h * w).transpose(1, 2))
        pooled = functional.adaptive_avg_pool2d(x, 1)
        flat = pooled.view(x.size(0), -1) + pooled.view(-1, 4) + pooled.squeeze(-1).squeeze(-1)
        shuffled = x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w)
        return tokens.flatten(1), flat.unsqueeze(2), functional.pad(shuffled, (1, 0, 2, 1))

    return Function(forward, tnn.Linear(4, 2)), (4, 3, 5)


def normalizations():
    def forward(x):
        options = ({}, {"p": 1, "dim": -1, "eps": 1e-3}, {"p": 3}, {"p": math.inf, "dim": 2})
        return tuple(functional.normalize(x, **chosen) for chosen in options)

    return Function(forward), (4, 3)


MEAN = torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1)
FREE = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
EXPORTERS = {
    "script": {"dynamo": False, **FREE},
    "script_fixed_batch": {"dynamo": False, "opset_version": 11},
    "script_unfolded": {"dynamo": False, "do_constant_folding": False, **FREE},
    "dynamo": {"dynamo": True, "dynamic_shapes": ({0: "batch"},), "verbose": False},
    "dynamo_unfolded": {"dynamo": True, "optimize": False, "verbose": False},
}
EACH_EXPORTER = pytest.mark.parametrize(
    "exporter",
    [pytest.param(key, marks=[pytest.mark.slow] * ("dynamo" in key)) for key in EXPORTERS],
)


def exported(build, options, folder):
    torch.manual_seed(0)
    reference, row = build()
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter += torch.rand_like(parameter) * 0.2
        reference(torch.randn(8, *row))  # moves the running statistics
    torch.onnx.export(reference.eval(), (torch.randn(2, *row),), folder / "net.onnx", **options)
    return onnx.load(folder / "net.onnx"), reference, row


def output_of(reference, x):
    y = reference(torch.from_numpy(x))
    return [part.detach().numpy() for part in (y if isinstance(y, tuple) else (y,))]


def count(modules, kinds):
    return sum(isinstance(module, kinds) for module in modules)


@EACH_EXPORTER
@pytest.mark.parametrize("build", [mlp, resnet, mobilenet, shape_arithmetic])
def test_an_export_matches_pytorch_at_any_batch_size(build, exporter, tmp_path, rng):
    net, reference, row = exported(build, EXPORTERS[exporter], tmp_path)
    assert onnx.input_shape(tmp_path / "net.onnx") == row
    for rows in (1, 5):
        x = rng.normal(size=(rows, *row)).astype("f4")
        assert_same(net.predict(x), output_of(reference, x))
    if exporter.endswith("unfolded"):
        assert count(net, nn.BatchNorm) == count(
            reference.modules(), tnn.BatchNorm1d | tnn.BatchNorm2d
        )


@EACH_EXPORTER
def test_normalize_is_exact_near_zero(exporter, tmp_path, rng):
    net, reference, row = exported(normalizations, EXPORTERS[exporter], tmp_path)
    scales = np.array([0, 1e-13, 1e-12, 1e-11, 1e-6, 1e-4, 1])[:, None, None]
    x = (rng.normal(size=(7, *row)) * scales).astype("f4")
    assert [type(layer) for layer in net] == [ClampedNormalize] * 4
    for got, wanted in zip(net.predict(x).values(), output_of(reference, x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)


def merged_pixels():
    return Function(lambda x: x.view(x.size(0), x.size(1), x.size(2) * x.size(3))), (3, 4, 5)


@pytest.mark.parametrize("build", [resnet, merged_pixels])
def test_free_height_and_width(build, tmp_path, rng):
    options = EXPORTERS["script"] | {"dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
    net, reference, _ = exported(build, options, tmp_path)
    x = rng.normal(size=(3, 3, 41, 23)).astype("f4")
    assert_same(net.predict(x), output_of(reference, x))
    assert onnx.input_shape(tmp_path / "net.onnx") is None


def test_an_imported_net_trains_as_in_pytorch(tmp_path, rng):
    net, reference, row = exported(resnet, EXPORTERS["script_unfolded"], tmp_path)
    x, g = rng.normal(size=(6, *row)).astype("f4"), rng.normal(size=(6, 5)).astype("f4")
    y = reference.train()(torch.from_numpy(x))
    y.backward(torch.from_numpy(g))
    assert_same(net.training().forward(x), y.detach().numpy(), 1e-4)
    net.backward(x, g)
    first, theirs = next(m for m in net if isinstance(m, nn.BatchNorm)), reference[1][1]
    assert_same(first.grad_weight, theirs.weight.grad.numpy(), 1e-3)
    assert_same(first.running_var, theirs.running_var.numpy(), 1e-4)


@pytest.mark.parametrize(("p", "axis"), [(2, 1), (1, -1), (3, 2), (math.inf, 1)])
def test_the_clamped_layer_and_its_gradient(p, axis, rng):
    layer = ClampedNormalize(p, 0.1, axis)
    x = rng.normal(size=(4, 3, 5)) * np.array([1, 1e-3, 2, 0])[:, None, None]
    check_module(layer, x.astype("f4"))
    g, leaf = rng.normal(size=x.shape), torch.tensor(x, requires_grad=True)
    y = functional.normalize(leaf, p, axis, 0.1)
    y.backward(torch.from_numpy(g))
    assert_same(layer.forward(x), y.detach().numpy(), 1e-12)
    assert_same(layer.backward(x, g), leaf.grad.numpy(), 1e-12)

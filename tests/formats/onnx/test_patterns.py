"""Layers that exporters spell in several nodes, near misses of them, and users' own rules."""

import math

import onnx as onnx_package
import pytest
import torch
from torch import nn as tnn

from sparknorm import nn
from sparknorm.errors import FormatError
from sparknorm.formats import onnx
from sparknorm.formats.onnx import rules
from tests.formats.onnx.models import assert_same, run, written
from tests.formats.onnx.test_pytorch import Function, pytestmark  # noqa: F401

EXPORTERS = [
    *(pytest.param({"dynamo": False, "opset_version": n}, id=f"script{n}") for n in (11, 17, 20)),
    *(
        pytest.param(
            {"dynamo": True, "opset_version": n, "optimize": optimize, "verbose": False},
            id=f"dynamo{n}_{optimize}",
            marks=pytest.mark.slow,
        )
        for n, optimize in [(18, True), (18, False), (21, True), (23, False)]
    ),
]


class HandWrittenRMSNorm(tnn.Module):
    def __init__(self):
        super().__init__()
        self.weight = tnn.Parameter(torch.ones(6))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3))


def gpt_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3))))


def channels_first_norm(x):
    mean = x.mean(1, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)


class Tabular(tnn.Module):
    def __init__(self):
        super().__init__()
        self.shop, self.words = tnn.Embedding(7, 2), tnn.Embedding(7, 3)
        self.head = tnn.Sequential(tnn.Linear(10, 4), tnn.LayerNorm(4), tnn.GELU())

    def forward(self, ids, words, x):
        parts = [self.shop(ids[:, 0]), self.words(words).mean(1), x, ids[:, 1:].float()]
        return self.head(torch.cat(parts, 1))


def loaded(reference, inputs, options, folder, free):
    torch.manual_seed(0)
    for parameter in reference.parameters():
        parameter.data += torch.rand_like(parameter)
    names = [f"x{index}" for index in range(len(inputs))]
    if options["dynamo"]:
        sizes = {"dynamic_shapes": tuple(dict.fromkeys(f, torch.export.Dim.DYNAMIC) for f in free)}
    else:
        sizes = {"dynamic_axes": dict(zip(names, free, strict=True))}
    path = folder / "net.onnx"
    torch.onnx.export(reference.eval(), inputs, path, input_names=names, **sizes, **options)
    return onnx.load(path)


@pytest.mark.parametrize("options", EXPORTERS)
def test_each_layer_is_read_as_one_and_trains_as_in_pytorch(options, tmp_path):
    pairs = [
        (tnn.GroupNorm(2, 4), nn.GroupNorm),
        (tnn.GELU(), nn.GELU),
        (tnn.LayerNorm(6, eps=0.01), nn.LayerNorm),
        (tnn.GELU("tanh"), nn.GELU),
        (HandWrittenRMSNorm(), nn.RMSNorm),
        (Function(gpt_gelu), nn.GELU),
        (tnn.InstanceNorm2d(4, affine=True), nn.GroupNorm),
        *[(tnn.RMSNorm(6, 1e-4), nn.RMSNorm)] * options["dynamo"],
    ]
    reference = tnn.Sequential(*(theirs for theirs, _ in pairs))
    net = loaded(reference, (torch.randn(2, 4, 3, 6),), options, tmp_path, [[0, 2]])
    assert [type(layer) for layer in net] == [ours for _, ours in pairs]
    x, g = torch.randn(2, 5, 4, 7, 6)
    (y := reference(x)).backward(g)
    assert_same(net.training().forward(x.numpy()), y.detach().numpy(), 1e-4)
    net.backward(x.numpy(), g.numpy())
    assert_same(net.gradients(), [p.grad.numpy() for p in reference.parameters()], 1e-3)


@pytest.mark.parametrize("options", EXPORTERS)
def test_norms_over_other_axes(options, tmp_path):
    reference = tnn.Sequential(
        tnn.LayerNorm((3, 6)),
        Function(channels_first_norm),
        tnn.LayerNorm(6, bias=False),
        Function(lambda x: x.mean((1, 2))),
    )
    net = loaded(reference, (torch.randn(2, 4, 3, 6),), options, tmp_path, [[0]])
    assert sum(isinstance(layer, nn.LayerNorm) for layer in net) == 3
    x = torch.randn(5, 4, 3, 6)
    assert_same(net.predict(x.numpy()), reference(x).detach().numpy(), 1e-4)


@pytest.mark.parametrize("options", EXPORTERS)
def test_ids_of_any_length_beside_floats(options, tmp_path):
    def inputs(rows, length):
        return torch.randint(7, (rows, 2)), torch.randint(7, (rows, length)), torch.randn(rows, 4)

    net = loaded(reference := Tabular(), inputs(2, 3), options, tmp_path, [[0], [0, 1], [0]])
    assert net.signature().inputs["x1"] == nn.TensorType("integer", (None,))
    assert [layer.pooling for layer in net if isinstance(layer, nn.Embedding)] == [None, "mean"]
    x = inputs(5, 9)
    assert_same(net.predict(tuple(part.numpy() for part in x)), reference(*x).detach().numpy())


def parsed(body, folder, element="float"):
    model = onnx_package.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 1, "com.example" : 1]>
        test ({element}[N, 4] x) => (float[] y)
        <float one = {{1}}, float half = {{0.5}}, float root = {{1.4142135}}, int64 two = {{2}}>
        {{ {body} }}""")
    return written(folder, model)


@pytest.mark.parametrize(
    ("body", "element", "message"),
    [
        ("e = Erf(x)  p = Add(e, one)  q = Mul(x, p)  y = Mul(q, half)", "float", "part of a GELU"),
        ("m = ReduceMean<axes = [1]>(x)  y = Sub(x, m)", "float", "part of a normalization"),
        ("i = Cast<to = 7>(x)  y = Cast<to = 1>(i)", "float", "only to look up an embedding"),
        ("i = Div(x, two)  y = Cast<to = 1>(i)", "int64", "takes floats"),
        ("y = Cast<to = 7>(x)", "float", "holds integers"),
    ],
)
def test_a_near_miss_is_refused(body, element, message, tmp_path):
    with pytest.raises(FormatError, match=message):
        onnx.load(parsed(body, tmp_path, element))


@pytest.mark.parametrize(
    "body",
    [
        "s = Div(x, root)  t = Tanh(s)  p = Add(t, one)  q = Mul(x, p)  y = Mul(q, half)",
        "y = ai.onnx.ml.Scaler<offset = [1.0, 2.0, 3.0, 4.0], scale = [0.5, 0.1, 2.0, 1.0]>(x)",
    ],
    ids=["not a GELU", "scikit-learn's scaler"],
)
def test_it_matches_onnxruntime(body, tmp_path, rng):
    path, x = parsed(body, tmp_path), rng.normal(size=(3, 4)).astype("f4")
    assert_same(onnx.load(path).predict(x), run(path, x))


def test_a_users_layer_goes_out_and_comes_back_by_their_rules(tmp_path, monkeypatch):
    class Stretch(nn.Module):
        factor: float = nn.config()

        def apply(self, x, ctx):
            return x * self.factor, lambda g: g * self.factor

    @onnx.writes(Stretch)
    def write(out, layer, x):
        return out.node("Stretch", x.name, domain="com.example", factor=layer.factor)

    monkeypatch.setitem(rules.OPERATORS, "com.example.Stretch", None)  # so that it is removed

    @onnx.reads("com.example.Stretch")
    def read(trace, x, *, factor):
        return trace.add(Stretch(factor), x)

    net = nn.Sequential(nn.Linear(4, 3, name="fc"), Stretch(0.1, name="stretch"))
    onnx.save(net, tmp_path / "net.onnx")
    onnx_package.checker.check_model(tmp_path / "net.onnx")
    assert onnx.load(tmp_path / "net.onnx").layers == net.layers
    with pytest.raises(FormatError, match="the attribute other=1 of Stretch"):
        onnx.load(parsed("y = com.example.Stretch<factor = 2.0, other = 1>(x)", tmp_path))

"""What is read from a net's one graph: fusion, export, and the meaning of its output."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sparknorm import nn
from sparknorm.core.context import InferenceContext
from sparknorm.core.inference import plan_of
from sparknorm.core.tracing import trace
from sparknorm.errors import ConfigError, SparknormWarning
from sparknorm.formats import caffe, onnx
from sparknorm.kernels.convolution import Filters
from sparknorm.nn import Meaning
from sparknorm.nn.criteria import classification
from tests.formats.onnx.models import run


class Residual(nn.Module):
    body: nn.Module = nn.child()

    def apply(self, x, ctx):
        y, backward = ctx.call(self.body, x)
        return x + y, lambda g: g + backward(g)


class Peeking(Residual):
    def apply(self, x, ctx):
        return ctx.call(self.body, x) if x.shape[1] > 2 else (x, lambda g: g)


def body():
    return nn.Sequential(nn.MulConstant(2), nn.BatchNorm(3), nn.ReLU())


def test_a_users_composite_is_fused_and_exported(tmp_path, rng):
    net, x = Residual(body()), rng.normal(size=(4, 3)).astype("f4")
    fused = [type(step.run).__name__ for step in plan_of(trace(net)).instructions.values()]
    assert fused.count("Pointwise") == 1
    expected = InferenceContext().call(net, x)[0]
    assert_allclose(net.predict(x), expected, rtol=1e-6)
    onnx.save(net, tmp_path / "net.onnx", (3,))
    assert_allclose(run(tmp_path / "net.onnx", x)[0], expected, rtol=1e-6)
    caffe.save(net, *(files := (tmp_path / "a.prototxt", tmp_path / "a.caffemodel")), (3,))
    assert_allclose(caffe.load(*files).predict(x), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("channels", "size", "groups", "shortcut"),
    [
        (32, 3, 1, nn.Identity),  # Winograd's method.
        (70, 1, 1, nn.Identity),
        (18, 3, 2, nn.Identity),
        (6, 3, 6, nn.Identity),  # Depthwise, which takes no epilogue.
        (6, 3, 1, lambda: nn.MaxPool((7, 5))),  # Nor does an addend that is broadcast.
    ],
)
def test_a_fused_convolution_has_the_bits_of_separate_passes(
    channels, size, groups, shortcut, dtype, rng, monkeypatch
):
    def unit():
        norm = nn.BatchNorm(channels)
        norm.running_mean, norm.bias = rng.normal(size=(2, channels))
        filters = nn.Convolution(
            channels, channels, size, padding="same", groups=groups, bias=False
        )
        return [filters, norm]

    body, other = [*unit(), nn.ReLU(), *unit()], shortcut()
    net = nn.Graph("x").add(nn.Sequential(*body), "x", "body").add(other, "x", "other")
    net = net.add(nn.Add(), ["other", "body"], "sum").add(nn.ReLU(), "sum", "y")
    steps = [type(step.run).__name__ for step in plan_of(trace(net)).instructions.values()]
    assert steps.count("FusedConvolution") == 2
    assert not {"Pointwise", "Addition"} & set(steps)
    x = rng.normal(size=(3, channels, 7, 5)).astype(dtype)
    fused = net.predict(x)
    assert_allclose(fused, InferenceContext().call(net, x)[0], atol=1e-5)
    assert net.predict(x[:0]).shape == (0, *x.shape[1:])
    monkeypatch.setattr(Filters, "takes_epilogue", False)
    assert net.predict(x).tobytes() == fused.tobytes()


def test_a_layer_that_looks_at_its_input_stays_one_operation(rng):
    net, x = Peeking(body()), rng.normal(size=(4, 2))
    assert [op.module for op in trace(net).operations] == [net]
    assert_array_equal(net.predict(x), x)


def test_users_add_an_onnx_rule(tmp_path):
    class Negative(nn.Module):
        def apply(self, x, ctx):
            return -x, lambda g: -g

    onnx.writes(Negative)(lambda out, layer, x: out.node("Neg", x.name))
    onnx.save(Negative(), tmp_path / "net.onnx", (None,))
    assert run(tmp_path / "net.onnx", np.ones((1, 2), "f4"))[0].tolist() == [[-1, -1]]


def reused_sigmoid():
    sigmoid = nn.Sigmoid()
    return [sigmoid, nn.Linear(4, 1), sigmoid]


def average_of_softmaxes():
    graph = nn.Graph("x").add(nn.Softmax(), "x", "a").add(nn.Softmax(), "x", "b")
    return [graph.add(nn.Add([0.5, 0.5]), ["a", "b"])]


@pytest.mark.parametrize(
    ("layers", "criterion"),
    [
        ([nn.Linear(4, 1), nn.Sigmoid(), nn.Reshape(())], nn.BinaryCrossEntropy(from_logits=False)),
        (reused_sigmoid(), nn.BinaryCrossEntropy(from_logits=False)),
        ([nn.Reshape((1, 2, 2)), nn.Convolution(1, 1, 2)], nn.BinaryCrossEntropy()),
        ([nn.Sigmoid(), nn.Linear(4, 3)], nn.CrossEntropy()),
        ([nn.Linear(4, 1), nn.Linear(1, 3), nn.Identity()], nn.CrossEntropy()),
        ([nn.LogSoftmax(), nn.Dropout(), nn.Flatten()], nn.NegativeLogLikelihood()),
        ([nn.Softmax(), nn.Log()], nn.NegativeLogLikelihood()),
        ([nn.Linear(4, 3), nn.Sigmoid()], nn.ProbabilityCrossEntropy()),
        (average_of_softmaxes(), nn.ProbabilityCrossEntropy()),
    ],
)
def test_the_default_loss_follows_from_the_whole_net(layers, criterion):
    net = nn.Sequential(*layers)
    classification.check_default_is_trainable(net)
    output = net.predict(np.ones((1, 4)))
    assert classification.criterion_for(classification.output_meaning(net), output) == criterion


def test_what_would_be_misread_is_refused_or_warned_of():
    with pytest.raises(ConfigError, match="ends in Softmax"):
        classification.check_default_is_trainable(nn.Sequential(nn.Softmax(), nn.Flatten()))
    scaled = nn.Sequential(nn.Sigmoid(), nn.MulConstant(100))
    with pytest.raises(ConfigError, match="could be scores or probabilities"):
        classification.check_reading(scaled, classification.output_meaning(scaled), None)
    with pytest.warns(SparknormWarning, match="squashes again"):
        classification.check_reading(nn.Sigmoid(), Meaning.PROBABILITIES, nn.CrossEntropy())


def test_the_loss_on_probabilities_is_cross_entropy_after_a_softmax(rng):
    scores, labels, softmax = rng.normal(size=(6, 3)), rng.integers(0, 3, 6), nn.Softmax()
    criterion, probabilities = nn.ProbabilityCrossEntropy(), softmax.forward(scores)
    expected = nn.CrossEntropy().forward(scores, labels)
    assert criterion.forward(probabilities, labels) == pytest.approx(expected)
    gradient = softmax.backward(scores, criterion.backward(probabilities, labels))
    assert_allclose(gradient, nn.CrossEntropy().backward(scores, labels), atol=1e-15)

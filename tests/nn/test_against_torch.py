"""Outputs and all gradients against PyTorch, in float64."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from sparknorm import nn

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def assert_matches(module, theirs, shape):
    """`theirs` takes the input and then the module's parameters."""
    rng = np.random.default_rng(0)
    module, x = module.astype(np.float64), rng.normal(size=shape) * 2
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, *module.parameters().values())]
    expected = theirs(*leaves)
    g = rng.normal(size=expected.shape)
    expected.backward(torch.tensor(g))
    y = module.forward(x)
    assert y.shape == expected.shape
    assert_allclose(y, expected.detach(), atol=1e-10)
    for ours, leaf in zip(
        (module.backward(x, g), *module.gradients().values()), leaves, strict=True
    ):
        assert_allclose(ours, leaf.grad, atol=1e-9)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


CHANNELS = st.sampled_from([(3, 4, 1), (4, 6, 2), (5, 5, 5), (2, 4, 2)])


@given(CHANNELS, pairs(1, 3), pairs(1, 3), pairs(0, 3), pairs(1, 2), pairs(5, 8))
def test_convolution(engine, channels, kernel, stride, padding, dilation, size):
    inputs, outputs, groups = channels
    layer = nn.Convolution(inputs, outputs, kernel, stride, padding, dilation, groups)
    assert_matches(
        layer,
        lambda *a: functional.conv2d(*a, stride, padding, dilation, groups),
        (2, inputs, *size),
    )


@given(st.sampled_from([(32, 48), (64, 32)]), pairs(0, 2), pairs(3, 18), st.integers(1, 9))
def test_wide_3x3_convolution(engine, channels, padding, size, rows):
    layer = nn.Convolution(*channels, 3, padding=padding)
    assert_matches(
        layer, lambda *a: functional.conv2d(*a, padding=padding), (rows, channels[0], *size)
    )


@pytest.mark.parametrize(("inputs", "stride"), [(64, 1), (64, 2), (3, 1)])
def test_fast_convolutions_round_little_in_float32(inputs, stride, rng):
    layer = nn.Convolution(inputs, 64, 3, stride, (1, 2), bias=False)
    x = np.maximum(rng.standard_normal((3, inputs, 21, 18), np.float32), 0)
    exact = functional.conv2d(
        *(torch.tensor(a).double() for a in (x, layer.weight)), None, stride, (1, 2)
    ).numpy()
    assert np.std(layer.predict(x) - exact) < 1e-6 * exact.std()
    assert (layer.predict(x)[1:2] == layer.predict(x[1:2])).all()


def test_convolution_over_many_tiles(engine):
    assert_matches(
        nn.Convolution(8, 3, 5, padding=2),
        lambda *a: functional.conv2d(*a, padding=2),
        (5, 8, 31, 29),
    )


@given(CHANNELS, pairs(2, 4), pairs(1, 3), pairs(0, 1), pairs(1, 2))
def test_deconvolution(engine, channels, kernel, stride, padding, dilation):
    inputs, outputs, groups = channels
    layer = nn.Deconvolution(inputs, outputs, kernel, stride, padding, dilation, groups)
    assert_matches(
        layer,
        lambda *a: functional.conv_transpose2d(*a, stride, padding, 0, groups, dilation),
        (2, inputs, 4, 3),
    )


@given(pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(4, 9), st.booleans(), st.booleans())
def test_pooling(engine, kernel, stride, padding, size, ceil, with_padding):
    assume(all(2 * p <= k for p, k in zip(padding, kernel, strict=True)))
    geometry, rounding = (kernel, stride, padding), "ceil" if ceil else "floor"
    layer = nn.MaxPool(*geometry, rounding=rounding)
    assert_matches(layer, lambda x: functional.max_pool2d(x, *geometry, 1, ceil), (2, 3, *size))
    layer = nn.AvgPool(*geometry, rounding=rounding, count_include_pad=with_padding)
    assert_matches(
        layer, lambda x: functional.avg_pool2d(x, *geometry, ceil, with_padding), (2, 3, *size)
    )


def test_the_first_maximum_gets_the_gradient(engine):
    pool, x = nn.MaxPool(2), np.ones((1, 1, 2, 2))
    assert pool.backward(x, pool.forward(x)).ravel().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("shape", [(700, 3), (5, 3, 1100), (2, 3, 4, 5), (2, 3, 2, 3, 2)])
def test_batch_norm_with_relu(engine, shape):
    layer = nn.BatchNorm(3, fuse_relu=True, weight_init=[0.5, -1, 2], bias_init=0.3)
    assert_matches(
        layer, lambda x, w, b: functional.batch_norm(x, None, None, w, b, True).relu(), shape
    )


def residual(x, weight, bias):
    return torch.cat([x + functional.conv2d(x, weight, bias), x], 1)


SIMPLE = {
    "linear": (nn.Linear(5, 2), functional.linear),
    "relu": (nn.ReLU(), functional.relu),
    "leaky": (nn.LeakyReLU(0.2), lambda x: functional.leaky_relu(x, 0.2)),
    "prelu": (nn.PReLU(3), functional.prelu),
    "relu6": (nn.Clip(0, 6), functional.relu6),
    "sigmoid": (nn.Sigmoid(), torch.sigmoid),
    "hard_swish": (nn.HardSwish(), functional.hardswish),
    "tanh": (nn.Tanh(), torch.tanh),
    "softmax": (nn.Softmax(), lambda x: x.softmax(1)),
    "log_softmax": (nn.LogSoftmax(-1), lambda x: x.log_softmax(-1)),
    "normalize": (nn.Normalize(3, eps=0), lambda x: functional.normalize(x, 3)),
    "flatten": (nn.Flatten(), lambda x: x.flatten(1)),
    "reshape": (nn.Reshape([6, -1]), lambda x: x.reshape(2, 6, -1)),
    "global_avg": (nn.GlobalAvgPool(), lambda x: functional.adaptive_avg_pool2d(x, 1)),
    "global_max": (nn.GlobalMaxPool(), lambda x: functional.adaptive_max_pool2d(x, 1)),
    "graph": (
        nn.Graph("x")
        .add(nn.Convolution(3, 3, 1), outputs="h")
        .add(nn.Add(), ["x", "h"], "sum")
        .add(nn.Concat(), ["sum", "x"]),
        residual,
    ),
}


@pytest.mark.parametrize("name", SIMPLE)
def test_simple_layer(name):
    assert_matches(*SIMPLE[name], (2, 3, 4, 5))


CRITERIA = {
    "cross_entropy": (
        nn.CrossEntropy(),
        lambda y, t: functional.cross_entropy(y, t.long(), reduction="none"),
    ),
    "nll": (
        nn.NegativeLogLikelihood(),
        lambda y, t: functional.nll_loss(y, t.long(), reduction="none"),
    ),
    "logits": (
        nn.BinaryCrossEntropy(),
        lambda y, t: functional.binary_cross_entropy_with_logits(y, t, reduction="none"),
    ),
    "bce": (
        nn.BinaryCrossEntropy(from_logits=False),
        lambda y, t: functional.binary_cross_entropy(y, t, reduction="none"),
    ),
    "mse": (nn.MSE(), lambda y, t: functional.mse_loss(y, t, reduction="none")),
    "smooth_l1": (
        nn.SmoothL1(beta=0.3),
        lambda y, t: functional.smooth_l1_loss(y, t, reduction="none", beta=0.3),
    ),
}


@pytest.mark.parametrize("shape", [(6, 4), (6, 4, 3)])
@pytest.mark.parametrize("name", CRITERIA)
def test_criterion_with_row_weights(name, shape, rng):
    criterion, theirs = CRITERIA[name]
    output, weights = rng.uniform(0.01, 0.99, shape), rng.uniform(0, 2, 6)
    target = (
        rng.integers(0, 4, (6, *shape[2:]))
        if name in ("cross_entropy", "nll")
        else rng.random(shape)
    )
    leaf = torch.tensor(output, requires_grad=True)
    loss = theirs(leaf, torch.tensor(target)).reshape(6, -1).mean(1) @ torch.tensor(
        weights / weights.sum()
    )
    loss.backward()
    assert criterion.forward(output, target, weights) == pytest.approx(loss.item(), rel=1e-12)
    assert_allclose(criterion.backward(output, target, weights), leaf.grad, atol=1e-12)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: nn.LayerNorm(21), lambda: torch.nn.LayerNorm(21)),
        (lambda: nn.RMSNorm(21), lambda: torch.nn.RMSNorm(21, eps=1e-6)),
        (lambda: nn.GroupNorm(2, 6), lambda: torch.nn.GroupNorm(2, 6)),
        (nn.GELU, torch.nn.GELU),
        (lambda: nn.GELU("tanh"), lambda: torch.nn.GELU("tanh")),
        (lambda: nn.Embedding(7, 3), lambda: torch.nn.Embedding(7, 3)),
        (lambda: nn.Embedding(7, 3, "mean"), lambda: torch.nn.EmbeddingBag(7, 3, mode="mean")),
    ],
)
def test_row_norms_gelu_and_embeddings(ours, theirs, engine, rng):
    ours, theirs = ours().astype("f8"), theirs().double()
    for name, values in ours.parameters().items():
        values += rng.normal(size=values.shape)
        getattr(theirs, name).data = torch.tensor(values)
    takes_ids = isinstance(ours, nn.Embedding)
    x = rng.integers(0, 7, (4, 5)) if takes_ids else 2 * rng.normal(size=(4, 6, 2, 21)) + 1
    expected = theirs(their_x := torch.tensor(x, requires_grad=not takes_ids))
    assert_allclose(ours.forward(x), expected.detach(), atol=1e-12)
    expected.backward(torch.tensor(g := rng.normal(size=expected.shape)))
    assert_allclose(ours.backward(x, g), 0 if takes_ids else their_x.grad, atol=1e-12)
    for name, gradient in ours.gradients().items():
        assert_allclose(gradient, getattr(theirs, name).grad, atol=1e-12)

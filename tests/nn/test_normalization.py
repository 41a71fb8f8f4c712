"""MulConstant, BatchNorm and Normalize beyond the generic contract."""

import math
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sparknorm
from sparknorm import kernels, nn
from sparknorm.core.inference import plan_of
from sparknorm.core.tracing import trace
from sparknorm.errors import ConfigError, ShapeError, SparknormWarning
from sparknorm.moments import Moments
from sparknorm.nn.norms import statistics
from sparknorm.testing import run_on_threads


@pytest.mark.parametrize("constant", [2.5, 0.0])
def test_inplace_overwrites_then_restores(constant):
    layer, x, g = nn.MulConstant(constant, inplace=True), np.array([1.0, -2]), np.array([3.0, 4])
    assert layer.forward(x) is x
    assert x.tolist() == [constant, -2 * constant]
    assert layer.backward(x, g) is g
    assert (x.tolist(), g.tolist()) == ([1, -2], [3 * constant, 4 * constant])
    layer.clearState()
    assert x.tolist() == [1, -2]


def test_inplace_spares_what_it_must_not_write():
    layer, integers, floats = (
        nn.MulConstant(0.5, inplace=True),
        np.array([1, 3]),
        np.array([1.0, 3]),
    )
    assert layer.forward(integers).tolist() == layer.predict(floats).tolist() == [0.5, 1.5]
    nn.Sequential(layer).forward(floats)
    assert integers.tolist() == floats.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("use_global_stats", "training", "uses_batch"),
    [(None, True, True), (None, False, False), (True, True, False), (False, False, True)],
)
def test_three_states_of_use_global_stats(use_global_stats, training, uses_batch):
    layer, x = nn.BatchNorm(1, eps=0, use_global_stats=use_global_stats), np.array([[1.0], [5.0]])
    y = (layer if training else layer.evaluate()).forward(x)
    assert y.tolist() == ([[-1], [1]] if uses_batch else x.tolist())
    moved = (0.3, 0.9 + 0.8) if training and uses_batch else (0, 1)
    assert (layer.running_mean[0], layer.running_var[0]) == pytest.approx(moved)
    assert (layer.batch_mean, layer.batch_var) == ((3, 4) if uses_batch else (None, None))
    assert_allclose(layer.predict(x), (x - moved[0]) / math.sqrt(moved[1]))


def test_one_value_a_channel_uses_the_biased_variance(engine):
    layer = nn.BatchNorm(2)
    assert layer.forward([[3.0, 4.0]]).tolist() == [[0, 0]]
    assert layer.running_var.tolist() == [0.9, 0.9]


@pytest.mark.parametrize("shape", [(0, 2), (0, 2, 3), (3, 2, 0, 4)])
def test_an_empty_input_changes_nothing(engine, shape):
    layer, x = nn.BatchNorm(2), np.empty(shape, np.float32)
    assert layer.forward(x).shape == layer.backward(x, x).shape == shape
    assert layer == nn.BatchNorm(2)
    assert not layer.grad_weight.any()


def test_a_failed_forward_leaves_the_statistics_alone():
    net = nn.Sequential(nn.BatchNorm(2), nn.Linear(3, 1))
    with pytest.raises(ShapeError, match="expected 3 features"):
        net.forward(np.ones((4, 2)))
    assert net[0] == nn.BatchNorm(2)


@pytest.mark.parametrize("sizes", [(0, 1, 7, 1000), (1, 1, 1, 1), (0, 0, 3, 0)])
def test_shards_equal_one_process(engine, sizes, rng):
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm(4, fuse_relu=True), nn.BatchNorm(4)).astype(
        "f8"
    )
    x, g = rng.normal(5, 2, (sum(sizes), 3)), rng.normal(size=(sum(sizes), 4))
    xs, gs = (np.split(array, np.cumsum(sizes)[:-1]) for array in (x, g))

    def shard(collective):
        copy, rank = net.clone(), collective.rank
        return copy, copy.forward(xs[rank], collective), copy.backward(xs[rank], gs[rank])

    copies, ys, dxs = zip(*run_on_threads(4, shard), strict=True)
    assert_allclose(np.concatenate(ys), net.forward(x), atol=1e-11)
    assert_allclose(np.concatenate(dxs), net.backward(x, g), atol=1e-9)
    for name, gradient in net.gradients().items():
        assert_allclose(sum(copy.gradients()[name] for copy in copies), gradient, atol=1e-9)
    assert all(copy == copies[0] for copy in copies)
    assert_allclose(copies[0][1].running_var, net[1].running_var, rtol=1e-13)


@given(st.integers(0, 99), st.sampled_from([0, 1e4, 1e9, -1e12]), st.lists(st.integers(0, 600)))
def test_merged_moments_are_exact_under_any_split(engine, seed, mean, cuts):
    x = mean + np.random.default_rng(seed).normal(size=(600, 1))
    parts = [kernels.active().moments(part[:, :, None]) for part in np.split(x, sorted(cuts))]
    merged = reduce(Moments.merge, parts)
    exact = [Fraction(value) for value in x[:, 0]]
    center = sum(exact) / 600
    assert merged.mean[0] == pytest.approx(float(center), rel=1e-15, abs=1e-15)
    assert merged.m2[0] == pytest.approx(float(sum((v - center) ** 2 for v in exact)), rel=1e-13)


@pytest.mark.parametrize("shape", [(3000, 2), (3, 2, 1000)])
def test_training_in_float32_when_the_mean_dwarfs_the_deviation(engine, shape, rng):
    x, g = rng.normal(1e4, 1e-2, shape).astype("f4"), rng.normal(size=shape).astype("f4")
    narrow, wide = nn.BatchNorm(2, eps=0), nn.BatchNorm(2, eps=0).astype("f8")
    assert_allclose(narrow.forward(x), wide.forward(x.astype("f8")), atol=2e-6)
    assert_allclose(narrow.backward(x, g), wide.backward(x.astype("f8"), g), atol=2e-4)
    assert_allclose(narrow.grad_weight, wide.grad_weight, rtol=1e-4)


def test_the_plan_is_one_pass_that_keeps_the_digits(engine, rng):
    x = rng.normal(1e4, 1e-2, (50, 8)).astype("f4")
    exact = 0.3 * x.astype("f8")
    net = nn.Sequential(
        nn.MulConstant(0.3), nn.BatchNorm(8, eps=0), nn.MulConstant(-2), nn.Normalize()
    )
    net[1].running_mean, net[1].running_var = exact.mean(0), exact.var(0)
    (step,) = plan_of(trace(net)).instructions.values()
    assert len(step.run.folded(x.shape)) == 1
    scaled = -2 * (exact - exact.mean(0)) / exact.std(0)
    assert_allclose(
        net.predict(x), scaled / np.linalg.norm(scaled, axis=1, keepdims=True), atol=3e-7
    )


POINTWISE = [
    lambda: nn.MulConstant(0),
    lambda: nn.MulConstant(-1e-35),
    lambda: nn.Power(1, 3, -2),
    lambda: nn.BatchNorm(3, weight_init=[0, -1, 2], bias_init=0.5),
    lambda: nn.BatchNorm(3, channel_axis=-1, bias_init=[1, 0, -1], fuse_relu=True),
    lambda: nn.Scale(3, weight_init=[1, 2, 3], bias_init=-1),
    nn.ReLU,
    lambda: nn.Normalize(scale=2),
    lambda: nn.Normalize(1, across_spatial=True),
]


@given(st.lists(st.sampled_from(POINTWISE), max_size=6), st.sampled_from([(4, 3), (2, 3, 3)]))
def test_any_folded_chain_equals_its_layers(engine, builders, shape):
    net = nn.Sequential(*(build() for build in builders)).evaluate()
    x = np.random.default_rng(0).normal(size=shape)
    assert_allclose(net.predict(x), net.forward(x), atol=1e-9)


def test_nan_propagates(engine):
    x = np.array([[1, np.nan], [2, 3], [4, 5]], np.float32)
    net = nn.Sequential(nn.BatchNorm(2, fuse_relu=True), nn.Normalize())
    assert np.isnan(net.predict(x)).tolist() == [[True, True], [False, False], [False, False]]
    assert np.isnan(net[0].forward(x)).tolist() == [[False, True]] * 3
    assert np.isnan(nn.MaxPool(2).predict(x[None, None])).all()


@pytest.mark.parametrize("p", [1, 2, 50, math.inf])
def test_normalize_at_the_ends_of_float32(engine, p):
    x = np.array([[0, 0], [0, 3e37], [-2e-38, 0]], np.float32)
    layer = nn.Normalize(p, eps=0)
    assert_allclose(layer.forward(x), [[0, 0], [0, 1], [-1, 0]], rtol=1e-6)
    assert np.isfinite(layer.backward(x, np.ones_like(x))).all()


def test_normalize_names_a_wrong_scale_and_describes_itself():
    layer = nn.Normalize(eps=1e-6, across_spatial=True, scale=[1, 2], name="norm")
    with pytest.raises(ShapeError, match="'norm': scale has 2 values, but the input has 3"):
        layer.predict(np.ones((1, 3, 2)))
    with pytest.raises(ShapeError, match=r"6 in shape \(2, 3\)"):
        nn.Normalize(scale=np.ones((2, 3)))
    described = nn.Sequential(nn.ReLU(name="relu"), layer).describe()["layers"][1]
    wanted = {
        "name": "norm",
        "input": "relu",
        "scale": [1, 2],
        "epsilon": 1e-6,
        "region": "across spatial",
    }
    assert described.items() >= wanted.items()


def test_threads_give_the_same_result(rng):
    x, g = rng.normal(size=(2, 5000, 256)).astype("f4")
    results = []
    for count in (1, 2):
        with sparknorm.threads(count):
            layer = nn.BatchNorm(256, fuse_relu=True)
            results.append((layer.forward(x), layer.backward(x, g), layer.grad_bias))
    for one, two in zip(*results, strict=True):
        assert_allclose(one, two, rtol=1e-4, atol=1e-5)


def test_statistics_take_one_pass_for_each_depth(rng):
    x, passes = rng.normal(3, 2, (40, 2)), []
    graph = (
        nn.Graph("x").add(nn.BatchNorm(2, name="left"), "x").add(nn.BatchNorm(2, name="right"), "x")
    )
    graph.add(nn.Add(), ["left", "right"]).add(nn.BatchNorm(2, name="top"))
    graph.add(nn.BatchNorm(2, name="frozen").freeze()).add(nn.BatchNorm(2, use_global_stats=True))

    def scan(net, pending):
        passes.append(statistics.observe(net, pending, np.split(x, [3, 4])))
        return passes[-1]

    fitted = statistics.fit_by_depth(graph, scan, ddof=0)
    assert [list(found) for found in passes] == [["0", "1"], ["3"]]
    assert_allclose(fitted["top"].running_var, 4, rtol=1e-5)
    assert_array_equal(fitted["frozen"].running_var, [1, 1])
    with pytest.warns(SparknormWarning, match="no statistics to fit"):
        statistics.fit_by_depth(nn.ReLU(), scan, 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.BatchNorm(0), "num_features must be at least 1"),
        (lambda: nn.BatchNorm(2, momentum=2, name="a"), "'a': momentum must be at most 1"),
        (lambda: nn.BatchNorm(2, affine=False, bias_init=1), "need affine=True"),
        (lambda: nn.BatchNorm(2, channel_axis=0), "channel_axis must be"),
        (lambda: nn.Normalize(0), "p must be above 0"),
        (lambda: nn.MulConstant("2"), "constant must be a number"),
        (lambda: nn.Convolution(3, 4, 3, groups=2), "2 groups do not divide 3"),
        (lambda: nn.Sequential(nn.ReLU), "expected a module"),
        (lambda: nn.Graph("x").add(nn.ReLU(), "xx"), "did you mean 'x'"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ConfigError, match=message):
        build()

import math
import subprocess
import sys

import numpy as np
import onnx as onnx_package
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparknorm import nn
from sparknorm.core.context import map_arrays
from sparknorm.core.tracing import trace
from sparknorm.errors import ConfigError, FormatError, ShapeError
from sparknorm.formats import onnx
from sparknorm.formats.caffe.exporters import EXPORTERS
from sparknorm.formats.onnx.rules import rule_of
from sparknorm.nn.norms.clamped_normalize import ClampedNormalize
from tests.formats.onnx.models import assert_same, listed, run
from tests.nn.layer_table import TABLE


def check_export(net, x, folder, tolerance=1e-5):
    """The file is valid, and onnxruntime and our own import agree with `net` at any batch size."""
    path, inputs = folder / "net.onnx", listed(x)
    shapes = [part.shape[1:] for part in inputs]
    onnx.save(net, path, input_shape=shapes if isinstance(x, tuple) else shapes[0])
    onnx_package.checker.check_model(path, full_check=True)
    loaded = onnx.load(path)
    for rows in (slice(None), slice(1)):
        parts = tuple(part[rows] for part in inputs)
        batch = parts if isinstance(x, tuple) else parts[0]
        exact = net.predict(map_arrays(lambda part: part.astype(float), batch))
        assert_same(run(path, *parts), map_arrays(lambda y: y.astype("f4"), exact), tolerance)
        assert_same(loaded.predict(batch), net.predict(batch), tolerance)
    return loaded


@pytest.mark.parametrize("name", TABLE)
def test_every_module_runs_in_onnxruntime_and_loads_back_or_is_refused_by_name(name, tmp_path):
    net, x = TABLE[name].sample()
    if without_rule := [op.module for op in trace(net, x).operations if not rule_of(op.module)]:
        with pytest.raises(FormatError, match=f"  - {without_rule[0].label}"):
            check_export(net, x, tmp_path)
    else:
        check_export(net, x, tmp_path)


def test_the_layers_that_must_export_have_a_rule():
    promised = {*EXPORTERS, nn.Embedding, nn.GELU, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm}
    assert {kind for kind in promised if not rule_of(object.__new__(kind))} == {nn.DetectionOutput}


def test_a_round_trip_keeps_layers_names_and_weights(tmp_path, rng):
    net = nn.Sequential(
        nn.Convolution(3, 4, 3, padding=1, name="conv"),
        nn.BatchNorm(4, eps=1e-3, momentum=0.01, name="bn"),
        nn.MaxPool(3, 2, 1, name="pool"),
        nn.Flatten(name="flat"),
        nn.Dropout(0.2, name="drop"),
        nn.Linear(64, 2, name="fc"),
    )
    loaded = check_export(net, rng.normal(size=(3, 3, 8, 8)).astype("f4"), tmp_path)
    assert loaded.layers == net.layers
    assert onnx.input_shape(tmp_path / "net.onnx") == (3, 8, 8)


def test_a_graph_keeps_the_names_of_its_inputs_and_outputs(tmp_path):
    net, _ = TABLE["two_in_two_out"].sample()
    onnx.save(net, tmp_path / "net.onnx", input_shape={"b": (2,), "a": (4,)})
    loaded = onnx.load(tmp_path / "net.onnx")
    assert (loaded.inputs, loaded.output_names) == (("a", "b"), ("joined", "score"))
    assert onnx.input_shape(tmp_path / "net.onnx") is None


@settings(max_examples=100)
@given(
    size=st.tuples(st.integers(3, 8), st.integers(3, 8)),
    kernel=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    stride=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    padding=st.just("same") | st.tuples(*[st.integers(0, 2)] * 4),
    rounding=st.sampled_from(["floor", "ceil", "caffe"]),
    kind=st.sampled_from([{}, {"count_include_pad": True}, {"count_include_pad": False}]),
)
def test_any_pooling_geometry(size, kernel, stride, padding, rounding, kind, tmp_path):
    fits = padding == "same" or all(pad < k for pad, k in zip(padding, kernel * 2, strict=True))
    assume(fits or kind.get("count_include_pad"))
    pool = (nn.AvgPool if kind else nn.MaxPool)(kernel, stride, padding, rounding=rounding, **kind)
    check_export(pool, np.random.default_rng(0).normal(size=(2, 2, *size)).astype("f4"), tmp_path)


@pytest.mark.parametrize("p", [0.5, 1, 2, 40, math.inf])
@pytest.mark.parametrize("eps", [0, 1e-10])
@pytest.mark.parametrize("kind", [nn.Normalize, ClampedNormalize])
def test_normalizing_zero_tiny_and_large_rows(kind, p, eps, tmp_path, rng):
    x = rng.normal(size=(5, 4)) * np.array([0, 1e-12, 1e-5, 1, 1e4])[:, None]
    representable = p < 40 or eps  # (1e-12)^40 underflows even float64
    check_export(kind(p, eps), x[:: 1 if representable else 2].astype("f4"), tmp_path)


def test_batch_norm_with_a_far_mean_and_a_constant_channel(tmp_path, rng):
    net = nn.BatchNorm(2, eps=0, bias_init=0.5)
    net.running_mean, net.running_var = [1e4 + 1e-4, 3], [1e-4, 0]
    x = (np.array([1e4, 3]) + rng.normal(size=(6, 2)) * 1e-2).astype("f4")
    check_export(net, x, tmp_path)


def test_layers_without_an_onnx_form_are_listed_and_nothing_is_written(tmp_path):
    class Doubled(nn.ReLU):
        def apply(self, x, ctx):
            return x * 2, lambda g: g * 2

    net = nn.Sequential(Doubled(name="first"), nn.Sequential(nn.Tanh(), Doubled()))
    with pytest.raises(FormatError, match=r"Doubled 'first' at 0\n.*Doubled at 1\.1"):
        onnx.save(net, tmp_path / "net.onnx", input_shape=(4,))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        ((5,), ShapeError, "expected 4 features"),
        ((2.5, 4), ConfigError, "input_shape must be an integer"),
        (4, ConfigError, "input_shape must be"),
        ([(4,), (4,)], ConfigError, "for each input"),
    ],
)
def test_a_wrong_input_shape_is_named(shape, error, message, tmp_path):
    with pytest.raises(error, match=message):
        onnx.save(nn.Linear(4, 2), tmp_path / "net.onnx", input_shape=shape)


def test_a_missing_package_names_the_extra():
    code = "import sys; sys.modules['onnx'] = None; from sparknorm.formats import onnx"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'sparknorm[onnx]'" in result.stderr


class Negative(nn.Module):
    keeps_shape = True

    def apply(self, x, ctx):
        return -x, lambda g: -g


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda out, layer, x: out.node("Negate", x.name), "ONNX rejects: .*Negate"),
        (lambda out, layer, x: out.node("Neg", x.name, axis=1), "ONNX rejects: .*axis"),
        (lambda out, layer, x: out.node("Neg", "elsewhere"), "ONNX rejects: .*elsewhere"),
        (lambda out, layer, x: None, "rule of Negative must return the name"),
    ],
)
def test_a_faulty_rule_writes_no_file(tmp_path, rule, message):
    onnx.writes(Negative)(rule)
    with pytest.raises(FormatError, match=message):
        onnx.save(Negative(), tmp_path / "net.onnx", (2,))
    assert not list(tmp_path.iterdir())


def test_a_rule_may_pass_a_wire_for_its_name(tmp_path):
    onnx.writes(Negative)(lambda out, layer, x: out.node("Neg", x))
    onnx.save(Negative(), tmp_path / "net.onnx", (2,))
    assert onnx.wrap(tmp_path / "net.onnx").predict([[1.0, -2.0]]).tolist() == [[-1, 2]]


def test_only_a_net_is_exported(tmp_path):
    with pytest.raises(ConfigError, match="expected a net, got a dict"):
        onnx.save({}, tmp_path / "net.onnx")

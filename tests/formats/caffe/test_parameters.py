import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from sparknorm import nn
from sparknorm.errors import ConfigError, FormatError
from sparknorm.formats.caffe import BatchNormParameter, FillerParameter
from tests.formats.caffe.support import DATA, varint

NUMBERS = st.floats(-9, 9)
FILLERS = st.builds(
    FillerParameter,
    st.sampled_from(["constant", "uniform", "gaussian", "xavier", "msra", "sequence"]),
    value=NUMBERS,
    max=NUMBERS,
    std=st.floats(0, 9),
    variance_norm=st.sampled_from(["FAN_IN", "FAN_OUT", "AVERAGE"]),
)
COMMON = {
    "use_global_stats": st.none() | st.booleans(),
    "moving_average_fraction": st.floats(0, 1),
    "eps": st.floats(0, 1),
    "engine": st.sampled_from(["DEFAULT", "CAFFE", "CUDNN"]),
}
PARAMETERS = st.builds(BatchNormParameter, **COMMON) | st.builds(
    BatchNormParameter,
    scale_bias=st.just(True),
    scale_filler=FILLERS,
    bias_filler=FILLERS,
    **COMMON,
)


def test_defaults_are_mycaffes_and_are_not_written():
    one, zero = FillerParameter("constant", 1), FillerParameter("constant", 0)
    assert BatchNormParameter() == BatchNormParameter(
        None, 0.999, 1e-5, False, one, zero, "DEFAULT"
    )
    assert BatchNormParameter().to_text() == ""
    assert BatchNormParameter().to_bytes() == b"\x10layer_param {\n}\n"
    assert BatchNormParameter(use_global_stats=False).to_text() == "use_global_stats: false\n"


def test_fillers_are_written_only_with_scale_bias():
    parameter = BatchNormParameter(scale_filler=FillerParameter("gaussian", std=0.5))
    assert parameter.to_text() == ""
    assert parameter.copy(scale_bias=True).to_text() == (
        'scale_bias: true\nscale_filler {\n  type: "gaussian"\n  std: 0.5\n}\n'
    )


@given(PARAMETERS)
def test_round_trips(parameter):
    copies = [
        BatchNormParameter.from_text(parameter.to_text()),
        BatchNormParameter.from_bytes(parameter.to_bytes()),
        parameter.copy(),
        copy.deepcopy(parameter),
        pickle.loads(pickle.dumps(parameter)),
    ]
    assert {parameter, *copies} == {parameter}
    assert parameter.copy(eps=2) != parameter


def test_mycaffes_own_spelling_with_a_two_byte_length():
    text = (
        b"layer_param \r\n{\r\n   engine: CUDNN\r\n   use_global_stats: False\r\n   eps: 1E-03\r\n"
        b'   scale_bias: True\r\n   bias_filler \r\n   {\r\n      type: "constant"\r\n'
        b"      value: 2\r\n   }\r\n}\r\n"
    )
    assert len(text) > 127
    assert BatchNormParameter.from_bytes(varint(len(text)) + text) == BatchNormParameter(
        False, eps=1e-3, scale_bias=True, bias_filler=FillerParameter(value=2), engine="CUDNN"
    )


def test_bad_parameters():
    content = BatchNormParameter(eps=1).to_bytes()
    for damaged in (b"", content[:-1], content + b"\x08\x01", b"\x01\xff"):
        with pytest.raises(FormatError, match="expected a length"):
            BatchNormParameter.from_bytes(damaged)
    with pytest.raises(FormatError, match=r"1:20: unknown .* 'esp' .* did you mean 'eps'"):
        BatchNormParameter.from_text("batch_norm_param { esp: 1 }")
    with pytest.raises(FormatError, match="moving_average_fraction must be at most 1"):
        BatchNormParameter.from_text("moving_average_fraction: 2")
    with pytest.raises(ConfigError, match="engine must be one of"):
        BatchNormParameter(engine="MKL")


def test_the_engine():
    assert BatchNormParameter().uses_cudnn
    assert BatchNormParameter().reference_engine_reason is None
    reference = BatchNormParameter(engine="CAFFE", scale_bias=True)
    assert not reference.uses_cudnn
    assert "CAFFE" in reference.reference_engine_reason
    assert reference.to_module(2) == nn.BatchNorm(2, 1e-5, 0.001, False, bias_corrected=True)


@pytest.mark.parametrize(
    "module",
    [
        nn.BatchNorm(3),
        nn.BatchNorm(3, 1e-3, 0.05, affine=False, use_global_stats=True),
        nn.BatchNorm(3, affine=False, bias_corrected=True),
        nn.BatchNorm(3, use_global_stats=False, weight_init=2, bias_init=nn.init.Uniform(1, 1)),
    ],
)
def test_a_module_survives_the_parameter(module):
    assert BatchNormParameter.from_module(module).to_module(3) == module


def test_training_reproduces_caffes_moving_average():
    with np.load(DATA / "bn_train.caffe.npz") as recorded:
        layer = BatchNormParameter(moving_average_fraction=float(recorded["maf"])).to_module(3)
        for x in recorded["xs"]:
            y = layer.forward(x)
        assert_allclose(y, recorded["y_last"], atol=1e-5)
        assert_allclose(layer.backward(x, recorded["dy"]), recorded["dx"], atol=1e-5)
        assert_allclose(layer.average_weight, recorded["blob2"], rtol=1e-6)
        assert_allclose(layer.running_mean * layer.average_weight, recorded["blob0"], rtol=1e-5)
        assert_allclose(layer.running_var * layer.average_weight, recorded["blob1"], rtol=1e-5)


@pytest.mark.parametrize(
    ("filler", "mean", "variance"),
    [
        (FillerParameter(value=3), 3, 0),
        (FillerParameter("uniform", min=1, max=4), 2.5, 0.75),
        (FillerParameter("gaussian", mean=-1, std=2), -1, 4),
        (FillerParameter("gaussian", sparse=20), 0, 20 / 80),
        (FillerParameter("xavier"), 0, 1 / 360),
        (FillerParameter("xavier", variance_norm="AVERAGE"), 0, 1 / 540),
        (FillerParameter("msra", variance_norm="FAN_OUT"), 0, 2 / 720),
    ],
)
def test_random_fillers_have_caffes_moments(filler, mean, variance):
    values = filler.fill((80, 40, 3, 3))
    assert values.mean() == pytest.approx(mean, abs=0.03 * variance**0.5)
    assert values.var() == pytest.approx(variance, rel=0.05)


def test_patterned_fillers():
    assert_allclose(FillerParameter("sequence", 2).fill((2, 2)), [[2, 2.01], [2.02, 2.03]])
    ball = FillerParameter("positive_unitball").fill((4, 3, 2))
    assert ball.min() > 0
    assert_allclose(ball.sum(axis=(1, 2)), 1, rtol=1e-6)
    for tent in ([0.25, 0.75, 0.75, 0.25], [0.5, 1, 0.5]):
        kernels = FillerParameter("bilinear").fill((2, 1, len(tent), len(tent)))
        assert_allclose(kernels[1, 0], np.outer(tent, tent))
    with pytest.raises(ConfigError, match="square"):
        FillerParameter("bilinear").fill((2, 3))
    with pytest.raises(ConfigError, match="cannot be sparse"):
        FillerParameter("xavier", sparse=3)

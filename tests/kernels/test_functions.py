"""The elementary functions, against libm in a wider type and against torch."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from sparknorm import kernels
from tests.kernels.support import COMPILED, REFERENCE, assert_same_bits, both_types

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": lambda x: np.array([math.erf(value) for value in x]),
}
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2, np.inf, -np.inf, np.nan, 5e-324, 1e-45, 709.7, -745, 88.7]


def values_of_every_size(rng, dtype):
    largest = np.log10(np.finfo(dtype).max)
    wide = 10 ** rng.uniform(-largest - 6, largest, 2000) * rng.choice([-1, 1], 2000)
    near = [rng.normal(size=3000) * scale + mean for mean, scale in [(0, 2), (1, 0.01), (0, 300)]]
    return np.concatenate([SPECIAL, wide, *near]).astype(dtype)


def assert_within_ulps(actual, exact, ulps):
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    assert_array_equal(actual[~finite], rounded[~finite])
    assert_array_equal(np.signbit(actual[finite]), np.signbit(rounded[finite]))
    error = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert error.max() <= ulps


@both_types
@pytest.mark.parametrize("name", EXACT)
@np.errstate(all="ignore")
def test_accuracy(name, dtype, rng):
    x = values_of_every_size(rng, dtype)
    y, exact = getattr(COMPILED, name)(x), EXACT[name](x.astype(np.longdouble))
    assert y.dtype == dtype
    assert_within_ulps(y, exact, 0.501 if dtype is np.float32 else 4)
    assert_within_ulps(getattr(REFERENCE, name)(x), exact, 8)


@both_types
@np.errstate(all="ignore")
def test_power(dtype, rng):
    x = values_of_every_size(rng, dtype)
    for exponent in (0, 1, 2, -1, 3, -2, 1 / 3, -0.75, 7.5, 40, np.inf, -np.inf):
        exact = np.power(x.astype(np.longdouble), np.longdouble(exponent))
        assert_within_ulps(COMPILED.power(x, exponent), exact, 0.501 if dtype is np.float32 else 3)
        assert_within_ulps(REFERENCE.power(x, exponent), exact, 4)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_matches_torch(engine, approximate, rng):
    x, g = rng.normal(size=(2, 500)) * 4
    x[:3] = 0, 1e30, -1e30
    peer = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.gelu(peer, approximate="tanh" if approximate else "none")
    y.backward(torch.tensor(g))
    assert_allclose(kernels.active().gelu(x, approximate), y.detach(), rtol=1e-14, atol=1e-14)
    assert_allclose(kernels.active().gelu_gradient(x, g, approximate), peer.grad, atol=1e-13)


def test_the_layout_is_kept_and_does_not_show(rng):
    x, g = rng.normal(size=(2, 3, 5, 7, 4))
    last = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    assert COMPILED.tanh(last).strides == last.strides
    assert_same_bits(COMPILED.gelu_gradient(last, g), COMPILED.gelu_gradient(x, g))
    for part in np.s_[::-1], np.s_[:, ::2], np.s_[:0], np.s_[1, 2, 3, 1, ...], np.s_[0, 0, :, 0]:
        assert_same_bits(COMPILED.tanh(x[part]), COMPILED.tanh(x)[part])

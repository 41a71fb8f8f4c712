"""Every algorithm for convolution and pooling: right, and blind to the other images."""

import numpy as np
import pytest
import torch

import sparknorm
from sparknorm.kernels import threads
from sparknorm.kernels.convolution import Filters
from sparknorm.kernels.window import Window
from tests.kernels.support import (
    COMPILED,
    CONVOLUTIONS,
    assert_any_workers_agree,
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    both_types,
    convolution_case,
    uneven_edges,
)


@pytest.fixture(autouse=True)
def _compiled():
    with sparknorm.engine("numba"):
        yield


@both_types
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, dtype, rng):
    weight, groups, window, x, g = convolution_case(name, dtype, rng)
    filters, edges = Filters(weight, groups), uneven_edges(rng, len(x), 4)
    y = assert_rows_are_independent(lambda x: filters.convolve(x, window), x)
    dx = assert_rows_are_independent(
        lambda g: filters.transposed(g, window, (len(g), *x.shape[1:])), g
    )
    by_weight = assert_any_workers_agree(
        lambda rows, edges: filters.weight_gradient(x[rows], g[rows], window, edges), edges
    )

    peer_x, peer_weight = (torch.tensor(a).double().requires_grad_() for a in (x, weight))
    geometry = window.stride_h, window.top, window.dilation_h, groups
    peer_y = torch.conv2d(peer_x.permute(0, 3, 1, 2), peer_weight, None, *geometry)
    peer_y = peer_y.permute(0, 2, 3, 1)
    peer_y.backward(torch.tensor(g).double())
    assert_close(y, peer_y.detach(), 50)
    assert_close(dx, peer_x.grad, 50)
    assert_close(by_weight, peer_weight.grad, 50)
    assert by_weight.dtype == dtype


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_threads_do_not_show_in_a_convolution(name, rng, monkeypatch):
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 64)
    weight, groups, window, x, g = convolution_case(name, np.float32, rng)

    def results(count):
        filters = Filters(weight, groups)
        with sparknorm.threads(count):
            y, dx = filters.convolve(x, window), filters.transposed(g, window, x.shape)
            return y, dx, filters.weight_gradient(x, g, window)

    for actual, expected in zip(results(5), results(1), strict=True):
        assert_same_bits(actual, expected)


def test_pooling_ignores_the_other_images(rng):
    window = Window(3, 3, 2, 2, 1, 1, 1, 1, 4, 4)
    x, g = rng.standard_normal((6, 7, 7, 19), np.float32), rng.random((6, 4, 4, 19), np.float32)
    y = assert_rows_are_independent(lambda x: COMPILED.max_pool(x, window), x)
    assert_rows_are_independent(
        lambda *arrays: COMPILED.max_pool_gradient(*arrays, window), x, y, g
    )

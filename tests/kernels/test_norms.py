"""Division by a norm: the stated arithmetic, in every layout."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import sparknorm
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.norms import Norm
from tests.kernels.support import (
    COMPILED,
    assert_any_workers_agree,
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    both_types,
    uneven_edges,
)


@both_types
@pytest.mark.parametrize("width", [1, 5, 16, 45])
def test_the_fused_kernel_rounds_like_plain_operations(width, dtype, rng):
    x = rng.standard_normal((40, width), dtype)
    x[:3] *= np.array([[0], [np.finfo(dtype).tiny], [np.finfo(dtype).max / 100]], dtype)
    rectifying = Affine.of(*rng.normal(size=(3, width)), relu=True)
    for exact, eps, weight in (Affine.of(), 0.0, np.ones(width)), (rectifying, 0.1, x[-1]):
        affine, weight = exact.rounded(width, dtype), weight.astype(dtype)
        mapped = (x - affine.center) * affine.scale + affine.shift
        mapped = np.where(affine.relu & (mapped < 0), 0, mapped)
        assert_same_bits(COMPILED.affine(x[..., None], affine)[..., 0], mapped)
        fused = COMPILED.affine_l2(x[..., None], affine, eps, weight)[..., 0]
        assert_same_bits(fused, COMPILED.unit_rows(mapped, 2, eps, weight))


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_the_ends_of_float64(engine, p):
    row = np.array([3.0, -4.0])
    y = Norm(p, 0.0, False, np.ones(1)).apply(np.outer([1e-320, 1e-200, 1e200, 3e307], row))
    assert_allclose(y, np.tile(row / np.linalg.norm(row, p), (4, 1)), rtol=1e-3)


@pytest.mark.parametrize("across_spatial", [False, True])
@pytest.mark.parametrize("weights", [1, 19])
@pytest.mark.parametrize("p", [1, 2, 2.5, math.inf])
def test_norms_ignore_rows_and_layout(p, weights, across_spatial, rng):
    x, g = rng.standard_normal((2, 9, 19, 3, 2))
    norm = Norm(p, 0.0, across_spatial, rng.uniform(1, 2, weights))
    last = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    with sparknorm.engine("numba"):
        y = assert_rows_are_independent(norm.apply, x)
        dx = assert_rows_are_independent(lambda x, g: norm.gradients(x, g)[0], x, g)
        by_weight = assert_any_workers_agree(
            lambda rows, edges: norm.gradients(x[rows], g[rows], edges)[1], uneven_edges(rng, 9, 4)
        )
        assert_same_bits(norm.apply(last), y)
        assert_same_bits(norm.gradients(last, g)[0], dx)

    peer_x, peer_weight = (torch.tensor(a, requires_grad=True) for a in (x, norm.weight))
    length = torch.linalg.vector_norm(peer_x, p, (1, 2, 3) if across_spatial else 1, keepdim=True)
    peer_y = peer_x / length * peer_weight[:, None, None]
    peer_y.backward(torch.tensor(g))
    assert_close(y, peer_y.detach())
    assert_close(dx, peer_x.grad)
    assert_close(by_weight, peer_weight.grad, 200)

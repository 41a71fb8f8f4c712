"""The loops that a training step calls on its own buffers give the bits of the engine."""

import numpy as np

import sparknorm
from sparknorm import nn
from sparknorm.kernels.jit import batch_norm, batch_sums, linear, normalization, product
from sparknorm.kernels.jit.compiler import read_only
from sparknorm.kernels.jit.tree import stack_height
from tests.kernels.support import COMPILED, assert_same_bits


def test_linear(rng):
    x, g, weight = (rng.standard_normal(s, np.float32) for s in [(50, 70), (50, 19), (19, 70)])
    rows, edges, scratch = 41, np.array([0, 10, 10, 35, 41]), product.new_scratch(x.dtype)
    panels = np.empty(product.panels_size(19, 70, x.dtype), np.float32)
    y, dx, by_weight, bias = np.zeros_like(g), np.zeros_like(x), np.empty_like(weight), g[0]
    product.pack_transposed(read_only(weight), panels)
    linear.forward(x, rows, panels, y, scratch)
    linear.add_bias(y, rows, bias)
    linear.input_gradient(g, rows, weight, dx, scratch)
    linear.weight_gradient(g, x, edges, by_weight, scratch)
    assert_same_bits(y[:rows], COMPILED.linear(x[:rows], COMPILED.pack_weights(weight)) + bias)
    assert_same_bits(dx[:rows], COMPILED.linear_input_gradient(g[:rows], weight))
    assert_same_bits(by_weight, COMPILED.linear_weight_gradient(g[:rows], x[:rows], edges))
    assert not y[rows:].any()
    assert not dx[rows:].any()


def test_batch_norm_with_relu(rng):
    x, g = read_only(rng.standard_normal((2, 30, 21), np.float32) + 100)
    layer, edges, height = nn.BatchNorm(21, fuse_relu=True), np.array([0, 30]), stack_height(1, 30)
    layer.weight, layer.bias = rng.standard_normal((2, 21), np.float32)
    moments, sums = np.empty((height, 1 + 3 * 21)), np.empty((height, 2, 21))
    exact, rounded = np.empty((3, 21)), np.empty((5, 21), np.float32)
    (y, dx), (by_weight, by_bias) = np.empty((2, 30, 21), np.float32), np.empty((2, 21), np.float32)

    batch_sums.moments(x, edges, moments)
    batch_norm.prepare(moments[0], layer.eps, layer.weight, layer.bias, exact, rounded)
    normalization.affine_rows(x, *rounded[:3], True, y)
    batch_sums.affine_sums(x, g, *rounded[:3], True, edges, sums)
    batch_norm.prepare_gradient(sums[0], moments[0, 0], exact, rounded, by_weight, by_bias)
    normalization.gradient_rows(x, g, *rounded[:3], True, *rounded[3:], dx)

    with sparknorm.engine("numba"):
        assert_same_bits(y, layer.forward(x))
        assert_same_bits(dx, layer.backward(x, g))
    unit = (x - x.mean(axis=0, dtype=np.float64)) / np.sqrt(x.var(0, np.float64) + layer.eps)
    np.testing.assert_allclose(by_weight, (g * (y > 0) * unit).sum(axis=0), rtol=1e-5, atol=1e-3)
    np.testing.assert_allclose(by_bias, (g * (y > 0)).sum(axis=0), rtol=1e-5)

"""Kernels whose result for a row must not depend on the other rows."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from sparknorm import kernels
from sparknorm.errors import DataError, ShapeError
from tests.kernels.support import (
    COMPILED,
    REFERENCE,
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    both_types,
)


def sum_in_the_stated_order(x):
    partials = np.zeros((16, len(x), x.shape[2]))
    for i in range(x.shape[1]):
        partials[i % 16] += x[:, i]
    for half in (8, 4, 2, 1):
        partials = partials[:half] + partials[half:]
    return partials[0]


@both_types
@pytest.mark.parametrize("size", [0, 1, 3, 11, 16, 37, 300])
def test_sum_along_has_one_order_in_every_layout(size, dtype, rng):
    for inner in (1, 5, 150):
        x = np.exp(rng.normal(size=(3, size, inner)) * 9).astype(dtype)
        assert_same_bits(COMPILED.sum_along(x), sum_in_the_stated_order(x))
        assert_close(REFERENCE.sum_along(x), sum_in_the_stated_order(x))


@both_types
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(7, 1, 1), (13, 40, 10), (20, 17, 29), (271, 800, 131)]
)
def test_linear(rows, inputs, outputs, dtype, rng):
    x, g = (rng.standard_normal((rows, width), dtype) for width in (inputs, outputs))
    weight = rng.standard_normal((outputs, inputs), dtype)
    packed = COMPILED.pack_weights(weight)
    y = assert_rows_are_independent(lambda x: COMPILED.linear(x, packed), x)
    dx = assert_rows_are_independent(lambda g: COMPILED.linear_input_gradient(g, weight), g)
    assert_close(y, x.astype(np.float64) @ weight.T)
    assert_close(dx, g.astype(np.float64) @ weight)
    assert_close(y, REFERENCE.linear(x, REFERENCE.pack_weights(weight)))
    assert_close(dx, REFERENCE.linear_input_gradient(g, weight))
    assert_same_bits(COMPILED.linear(np.asfortranarray(x), packed), y)
    # Fewer columns fall into tiles of another width.
    assert_same_bits(COMPILED.linear(x, COMPILED.pack_weights(weight[-3:])), y[:, -3:])


@both_types
@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize("size", [5, 16, 70])
def test_standardize_matches_torch(engine, size, centered, dtype, rng):
    x, g = rng.standard_normal((2, 9, size), dtype) + 1
    peer = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    layer = torch.nn.functional.layer_norm if centered else torch.nn.functional.rms_norm
    y = layer(peer, (size,), eps=1e-3)
    y.backward(torch.tensor(g, dtype=torch.float64))
    unit, inverse = kernels.active().standardize(x, 1e-3, centered)
    assert_close(unit, y.detach())
    assert_close(kernels.active().standardize_gradient(unit, g, inverse, centered), peer.grad)
    assert_rows_are_independent(lambda x: COMPILED.standardize(x, 1e-3, centered)[0], x)


def test_standardize_keeps_the_digits_and_gives_zero_for_a_constant_row(engine):
    unit, inverse = kernels.active().standardize(np.array([[-1, 1], [3, 3]]) + 1e15, 0.0, True)
    assert_array_equal(unit, [[-1, 1], [0, 0]])
    assert_array_equal(inverse, [1, 0])


@pytest.mark.parametrize("mean", [False, True])
def test_embedding_matches_torch(engine, mean, rng):
    table, g = rng.standard_normal((6, 19), np.float32), rng.standard_normal((4, 19), np.float32)
    ids, offsets = np.array([4, 1, 1, 0, 4, 4, 2]), np.array([0, 3, 3, 4, 7])
    peer = torch.tensor(table, requires_grad=True)
    y = torch.nn.functional.embedding_bag(
        torch.tensor(ids), peer, torch.tensor(offsets[:-1]), mode="mean" if mean else "sum"
    )
    y.backward(torch.tensor(g))
    active = kernels.active()
    assert_close(active.embed(table, ids, offsets, mean), y.detach())
    assert_close(active.embed_gradient(g, ids, offsets, mean, None, np.ones_like(table)), peer.grad)
    assert_same_bits(active.embed(table, ids, None, mean), table[ids])


def test_arguments_that_would_lead_outside_an_array_are_refused(engine):
    active, table = kernels.active(), np.ones((3, 2), np.float32)
    for wrong in (-1, 3):
        with pytest.raises(DataError, match=f"the id {wrong} is not in the table"):
            active.embed(table, np.array([0, wrong]))
    with pytest.raises(ShapeError, match="must rise from 0 to 2"):
        active.embed(table, np.array([0, 1]), np.array([0, 5, 2]))
    with pytest.raises(ShapeError, match=r"x must be float32 \(2, 2\)"):
        active.linear(table.T, active.pack_weights(table))
    with pytest.raises(ShapeError, match="contiguous"):
        active.linear_weight_gradient(table, table, None, np.ones((2, 2), np.float32).T)
    with pytest.raises(ShapeError, match="power of two"):
        active.sum_rows(table, np.array([0, 1, 2, 3]))
    with pytest.raises(ShapeError, match="must rise from 0 to 3"):
        active.sum_rows(table, np.array([0, 4, 3]))

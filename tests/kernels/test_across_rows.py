"""Sums across rows: the same bits for any workers, threads and layout, and accurate."""

import numpy as np
import pytest

import sparknorm
from sparknorm.kernels import threads
from sparknorm.kernels.affine import Affine
from sparknorm.moments import Moments
from tests.kernels.support import (
    COMPILED,
    REFERENCE,
    assert_any_workers_agree,
    assert_close,
    assert_same_bits,
    both_types,
    uneven_edges,
)

batches = pytest.mark.parametrize(("rows", "shards"), [(0, 2), (5, 16), (256, 8), (1500, 2)])


def merge(left, right):
    return Moments.unpack(left).merge(Moments.unpack(right)).pack()


def random_affine(rng, channels, dtype):
    return Affine.of(*rng.normal(size=(3, channels)), relu=True).rounded(channels, dtype)


@both_types
@batches
def test_weight_and_bias_gradients(rows, shards, dtype, rng):
    edges = uneven_edges(rng, rows, shards)
    for outputs, inputs in (10, 3), (13, 90), (280, 20):
        g, x = (rng.standard_normal((rows, width), dtype) for width in (outputs, inputs))

        def of_weight(part, edges, g=g, x=x):
            return COMPILED.linear_weight_gradient(g[part], x[part], edges)

        def of_bias(part, edges, g=g):
            return COMPILED.sum_rows(g[part], edges)

        assert_close(assert_any_workers_agree(of_weight, edges), g.T.astype(np.float64) @ x)
        assert_close(assert_any_workers_agree(of_bias, edges), g.sum(axis=0, dtype=np.float64))


@both_types
@batches
@pytest.mark.parametrize(("channels", "inner"), [(37, 1), (3, 2), (21, 49)])
def test_batch_norm_sums(channels, inner, rows, shards, dtype, rng):
    x, g = rng.standard_normal((2, rows, channels, inner), dtype) + 0.5
    edges, affine = uneven_edges(rng, rows, shards), random_affine(rng, channels, dtype)
    packed = assert_any_workers_agree(lambda at, e: COMPILED.moments(x[at], e).pack(), edges, merge)
    sums = assert_any_workers_agree(
        lambda at, e: COMPILED.affine_sums(x[at], g[at], affine, e), edges
    )
    moments, expected = Moments.unpack(packed), REFERENCE.moments(x)
    assert moments.count == rows * inner
    assert_close(moments.mean, expected.mean, 200)
    assert_close(moments.m2, expected.m2, 200)
    assert_close(sums.astype(dtype), REFERENCE.affine_sums(x, g, affine), 200)

    x_last, g_last = (array.transpose(0, 2, 1).reshape(-1, channels, 1) for array in (x, g))
    assert_same_bits(COMPILED.moments(x_last, edges * inner).pack(), packed)
    assert_same_bits(COMPILED.affine_sums(x_last, g_last, affine, edges * inner), sums)


@batches
@pytest.mark.parametrize("mean", [False, True])
def test_embedding_gradient(mean, rows, shards, rng):
    offsets = np.concatenate([[0], np.cumsum(rng.integers(0, 4, rows))])
    ids, g = rng.zipf(1.5, offsets[-1]) % 50, rng.standard_normal((rows, 19), np.float32)

    def gradient(part, edges, engine=COMPILED):
        own, out = offsets[part.start : part.stop + 1], np.ones((50, 19), np.float32)
        return engine.embed_gradient(g[part], ids[own[0] : own[-1]], own - own[0], mean, edges, out)

    whole = assert_any_workers_agree(gradient, uneven_edges(rng, rows, shards))
    assert_close(whole, gradient(slice(0, rows), None, REFERENCE))


@pytest.mark.parametrize("shards", [1, 4, 64])
def test_threads_do_not_show(shards, rng, monkeypatch):
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 64)
    x, g = rng.standard_normal((2, 2777, 20), np.float32)
    edges, affine = uneven_edges(rng, len(x), shards), random_affine(rng, 20, np.float32)

    def results(count):
        with sparknorm.threads(count):
            return [
                COMPILED.linear(x, COMPILED.pack_weights(g[:9])),
                COMPILED.linear_weight_gradient(g, x, edges),
                COMPILED.sum_rows(x, edges),
                COMPILED.moments(x[..., None], edges).pack(),
                COMPILED.moments(x.reshape(-1, 4, 5), edges).pack(),
                COMPILED.affine_sums(x[..., None], g[..., None], affine, edges),
                COMPILED.standardize(x, 0.0, True)[0],
            ]

    alone = results(1)
    for count in (2, 3, 7):
        for actual, expected in zip(results(count), alone, strict=True):
            assert_same_bits(actual, expected)

"""Sums over rows of different lengths keep their bits on any workers, or are refused."""

import numpy as np
import pytest

from sparknorm import nn
from sparknorm.errors import ConfigError, DataError, ShapeError
from sparknorm.testing import check_module
from sparknorm.testing.module_checks import MODULE_CHECKS
from sparknorm.testing.same_bits import SAME_BITS_CHECKS
from tests.nn.layer_table import TABLE, encoder


class Stacked(nn.Module):
    """A matrix for each of two groups of features."""

    weight: np.ndarray = nn.parameter(lambda layer: (2, 3, 3), initial=0.5)

    def apply(self, x, ctx):
        def pullback(g):
            ctx.accumulate_product(self, "weight", x.transpose(1, 2, 0), g.swapaxes(0, 1))
            return (g[:, :, None] * self.weight).sum(3).astype(g.dtype)

        terms = (x[:, :, i, None] * self.weight[:, i].astype(x.dtype) for i in range(3))
        return sum(terms), pullback


def test_a_stack_of_products_has_the_same_bits_on_any_workers(rng):
    check_module(Stacked(), rng.normal(size=(4, 2, 3)), same_bits=True)


def test_an_uneven_sum_needs_the_offsets_of_its_rows():
    ctx = nn.Context(shard_edges=np.array([0, 1, 3]))
    with pytest.raises(ShapeError, match="over_tokens"):
        ctx.shard_edges(7)
    assert ctx.over_tokens(np.array([0, 4, 5, 7])).shard_edges(7).tolist() == [0, 4, 7]


@pytest.mark.parametrize("check", ["gradients", "shards", "prediction_bits", "training_bits"])
def test_an_encoder_keeps_the_contract_on_rows_of_different_lengths(check, rng):
    ids = np.array([rng.integers(9, size=length) for length in (3, 1, 10, 2)], object)
    (MODULE_CHECKS | SAME_BITS_CHECKS)[check](TABLE["encoder"].sample()[0], (ids, ids % 2))


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_inference_has_the_bits_of_the_forward_pass(pooling, rng):
    net = encoder(pooling=[pooling]).evaluate()
    ids = [rng.integers(9, size=length) for length in rng.integers(1, 13, 90)]
    assert net.predict(ids).tobytes() == net.forward(ids).tobytes()
    assert net.predict(ids[:1]).tobytes() == net.forward(ids)[:1].tobytes()


@pytest.mark.parametrize(
    ("ids", "message"),
    [([[1], []], "without any token"), ([[1] * 13], "too few positions"), ([[9]], "out of range")],
)
def test_rows_that_an_encoder_cannot_read_are_refused(ids, message):
    with pytest.raises(DataError, match=message):
        encoder().predict(ids)


def test_an_encoder_cannot_use_one_block_twice():
    with pytest.raises(ConfigError, match="cannot share"):
        nn.TransformerEncoder(
            nn.Embedding(2, 4), nn.Embedding(2, 4), [nn.EncoderBlock(4, 1, 4)] * 2
        )

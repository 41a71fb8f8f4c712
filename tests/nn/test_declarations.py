"""Fields, constructors, open sizes and signatures."""

import inspect
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparknorm
from sparknorm import nn, optim
from sparknorm.errors import ConfigError, DataError, ShapeError
from sparknorm.nn import TensorType
from tests.nn.layer_table import ids_beside_floats


class Gain(nn.Module):
    keeps_shape = True

    num_features: int = nn.size(1)
    offset: float = nn.config(default=0.0)
    weight: np.ndarray = nn.parameter(lambda m: (m.num_features,), initial=2.0)

    def apply(self, x, ctx):
        def pullback(g):
            ctx.accumulate_sum(self, "weight", g * x)
            return g * self.weight.astype(g.dtype)

        return x * self.weight.astype(x.dtype) + self.offset, pullback


def test_the_constructor_comes_from_the_fields():
    assert list(inspect.signature(Gain).parameters) == ["num_features", "offset", "name"]
    assert Gain(3, offset=1, name="g").predict(np.ones((1, 3))).tolist() == [[3, 3, 3]]
    with pytest.raises(TypeError, match="Gain: missing a required argument: 'num_features'"):
        Gain()


def test_a_written_constructor_still_works():
    class Shifted(nn.Linear):
        shift = nn.config()

        def __init__(self, width, shift):
            super().__init__(width, width, name="shifted")
            self.shift = shift

    class Plain(nn.Module):
        factor = nn.config()
        weight = nn.parameter()

        def __init__(self, factor):
            super().__init__()
            self.factor, self.weight = factor, np.ones(2)

    assert (Shifted(3, 0.5).clone().shift, Shifted(3, 0.5).weight.shape) == (0.5, (3, 3))
    assert Plain(2).clone() == Plain(2) != Plain(3)


def test_a_fit_takes_open_sizes_from_the_data(rng):
    x, y = rng.normal(size=(40, 2, 5, 5)), rng.integers(0, 2, 40)
    layers = nn.Convolution(None, 4, 3), nn.GroupNorm(2, None), nn.Flatten(), Gain(None)
    net = nn.Sequential(*layers, nn.BatchNorm(None), nn.LayerNorm(None), nn.Linear(None, 2))
    options = {"optimizer": optim.SGD(), "criterion": nn.CrossEntropy(), "max_epochs": 1}
    fitted = optim.fit(net, x, y, **options).module
    assert (fitted[0].in_channels, fitted[-1].weight.shape) == (2, (2, 36))
    assert fitted == optim.fit(pickle.loads(pickle.dumps(net)), x, y, **options, num_workers=2)[0]
    with pytest.raises(ConfigError, match="in_channels is None, so it waits for data"):
        net.predict(x)
    assert net.sized((2, 5, 5)).predict(x).shape == (40, 2)


def test_a_fit_makes_room_for_the_largest_id():
    ids = np.array([0, 3, 11, 2] * 5)
    net = nn.Sequential(nn.Embedding(None, 2), nn.Linear(None, 1))
    options = {"optimizer": optim.SGD(), "criterion": nn.MSE(), "num_workers": 2}
    assert optim.fit(net, ids, ids / 11, **options).module[0].num_embeddings == 12
    with pytest.raises(DataError, match="the ids reach 100,000,000,011"):
        optim.fit(net, ids + 10**11, ids / 11, **options)


def test_a_signature_needs_no_rows(monkeypatch):
    monkeypatch.setattr(nn.Linear, "apply", None)
    inputs, outputs = ids_beside_floats().signature({"ids": (None,), "numbers": (4,)})
    assert inputs == {"ids": TensorType("integer", (None,)), "numbers": TensorType("float", (4,))}
    assert list(outputs.values()) == [TensorType("float", (2,))]
    assert nn.Linear(3, 2).signature().inputs == {"input": TensorType("float", (3,))}
    assert nn.Linear(3, 2).signature((None, 3)).outputs["output"].shape == (None, 2)
    with pytest.raises(ShapeError, match="expected 3 features"):
        nn.Linear(3, 2).signature((4,))


def test_integers_keep_all_64_bits():
    net = nn.Graph("id", input_types={"id": "integer"}).add(nn.Flatten())
    assert net.predict([[2**63 - 1, -(2**53) - 1]]).tolist() == [[2**63 - 1, -(2**53) - 1]]
    for ids in ([1.5], [2.0**60], [3], [-1]):
        with pytest.raises(DataError, match=r"exact integers|out of range"):
            nn.Embedding(3, 2).predict(np.array(ids))


def test_rows_of_different_lengths_are_never_padded(rng):
    bags = nn.Embedding(5, 2, "mean")
    expected = [bags.weight[[1, 4, 4]].mean(axis=0), np.zeros(2), bags.weight[0]]
    assert_allclose(bags.predict([[1, 4, 4], [], [0]]), expected, rtol=1e-6)
    net = nn.Graph(input_types={"input": (None, 3)}).add(nn.Linear(3, 2)).add(nn.Softmax(1))
    rows = [rng.normal(size=(length, 3)) for length in (2, 5, 2)]
    for row, y in zip(rows, net.predict(rows), strict=True):
        assert_array_equal(y, net.predict(row[None])[0])


def scaled_by(factor):
    class Scaled(nn.Module):
        def apply(self, x, ctx):
            return x * factor, lambda g: g * factor

    return Scaled


def test_classes_of_one_name_keep_their_maths(tmp_path):
    net = nn.Sequential(scaled_by(2)(), scaled_by(5)())
    net.save(tmp_path / "net")
    for copy in (net.clone(), sparknorm.load(tmp_path / "net")):
        assert copy.predict(np.ones((1, 1))).item() == 10
    assert net[0] != net[1]


def test_a_users_criterion_does_not_replace_its_namesake():
    @dataclass(frozen=True)
    class MSE(nn.Criterion):
        pass

    assert type(nn.Criterion.parse(nn.MSE().to_json())) is nn.MSE
    assert type(nn.Criterion.parse(MSE().to_json())) is MSE

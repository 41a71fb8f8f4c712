"""A frozen trunk runs once for each row."""

import numpy as np
import pytest

from sparknorm import nn, optim
from sparknorm.optim.fitting.trunk import split_trunk

SEEN = []
OPTIONS = {"optimizer": optim.SGD(0.1), "criterion": nn.MSE(), "max_epochs": 3}


class Counting(nn.Module):
    def apply(self, x, ctx):
        SEEN.append(len(x))
        return x, lambda g: g


class Noisy(nn.Module):
    def apply(self, x, ctx):
        return x + ctx.is_training(self), lambda g: g


def test_the_head_learns_what_it_would_from_stored_features(rng):
    trunk = nn.Sequential(nn.Linear(4, 6), Counting(), nn.BatchNorm(6), nn.ReLU()).freeze()
    head = nn.Sequential(nn.BatchNorm(6), nn.Linear(6, 1))
    x, y = rng.normal(size=(50, 4)).astype("f4"), rng.normal(size=(50, 1))
    SEEN.clear()
    trained = optim.fit(net := nn.Sequential(trunk, head), x, y, **OPTIONS).module
    assert sum(SEEN) == len(x)
    assert trained == nn.Sequential(trunk, optim.fit(head, trunk.predict(x), y, **OPTIONS).module)
    assert trained != net


@pytest.mark.parametrize(
    "layer", [nn.Dropout(), Noisy(), nn.BatchNorm(4, use_global_stats=False)], ids=repr
)
def test_the_trunk_ends_where_training_differs_from_inference(layer):
    net = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 4)).freeze().add(nn.Linear(4, 1))
    split = split_trunk(net, nn.TensorType("float", (4,)))
    assert (len(split.trunk), len(split.rest)) == (1, 3)


def test_an_input_may_pass_by_the_trunk(rng):
    net = nn.Graph(["a", "b"]).add(nn.Linear(4, 2).freeze(), "a", "features")
    net.add(nn.Concat(), ["features", "b"]).add(nn.Linear(None, 1))
    a, b = rng.normal(size=(200, 4)), rng.normal(size=(200, 1))
    y = net[0].predict(a)[:, :1] - 2 * b
    trained = optim.fit(net, (a, b), y, **OPTIONS | {"max_epochs": 200}).module
    np.testing.assert_allclose(trained[2].weight, [[1, 0, -2]], atol=0.01)

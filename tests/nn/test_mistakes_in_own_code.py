"""A slip in a user's layer, criterion or optimizer is named, and never gives wrong numbers."""

from dataclasses import dataclass

import numpy as np
import pytest

from sparknorm import nn, optim
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.testing import check_module

X = np.random.default_rng(0).normal(size=(6, 3))


def fit(*layers, **options):
    options = {"optimizer": optim.SGD(), "criterion": nn.MSE(), "max_epochs": 1} | options
    return optim.fit(nn.Sequential(*layers, nn.Linear(3, 1)), X, X[:, 0], **options)


class OutputAlone(nn.Module):
    keeps_shape = True

    def apply(self, x, ctx):
        return 2 * x


@pytest.mark.parametrize("rows", [2, 6])
@pytest.mark.parametrize("method", ["predict", "forward"])
def test_an_output_without_a_pullback_is_not_taken_for_a_pair(method, rows):
    with pytest.raises(ConfigError, match="OutputAlone: apply must return the output and its"):
        getattr(OutputAlone(), method)(X[:rows])


def test_a_fit_names_the_layer_without_a_pullback():
    with pytest.raises(ConfigError, match="OutputAlone: apply must return"):
        fit(OutputAlone())


class Projection(nn.Module):
    slip: str = nn.config()
    width: int | None = nn.size(axis=1)
    weight: np.ndarray = nn.parameter(lambda layer: (layer.width, 3), initial=0.5)

    def apply(self, x, ctx):
        def pullback(g):
            if self.slip == "summed":
                ctx.accumulate_sum(self, "weight", x.T @ g)
            elif self.slip != "forgotten":
                left = x if self.slip == "untransposed" else x.T
                ctx.accumulate_product(self, "weight", left, g)
            return g @ self.weight.T

        return x @ self.weight, pullback


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ("summed", r"shape \(rows, 3, 3\), but got \(3, 3\)"),
        ("untransposed", r"shape of weight, \(3, 3\), but got \(6, 3\) and \(6, 3\)"),
    ],
)
def test_a_gradient_of_the_wrong_shape_is_explained(slip, message):
    with pytest.raises(ShapeError, match=message):
        fit(Projection(slip, 3))


def test_check_module_names_the_wrong_gradient_and_the_open_size():
    with pytest.raises(AssertionError, match="the gradient of weight"):
        check_module(Projection("forgotten", 3), X)
    with pytest.raises(ConfigError, match="width is None"):
        check_module(Projection("", None), X)


@dataclass(frozen=True)
class Squares(nn.Criterion):
    slip: str = ""

    def apply(self, output, target):
        error = output - (target if self.slip == "broadcast" else target[:, None])
        return (error**2).sum(axis=None if self.slip == "total" else 1), 2 * error


@pytest.mark.parametrize("slip", ["broadcast", "total"])
def test_a_criterion_gives_a_loss_for_each_row_and_a_gradient_like_the_output(slip):
    with pytest.raises(ShapeError, match=r"output of \(6, 1\) and a target of \(6,\)"):
        fit(criterion=Squares(slip))


@dataclass(frozen=True)
class Returning(optim.Optimizer):
    in_place: bool = False

    def update(self, weight, gradient, state, at):
        return np.subtract(weight, at.rate * gradient, out=weight if self.in_place else None)


def test_an_optimizer_may_not_return_new_weights():
    with pytest.raises(ConfigError, match="Returning: update must change the weights in place"):
        fit(optimizer=Returning())
    history = fit(optimizer=Returning(in_place=True), max_epochs=2).history
    assert history[1]["loss"] < history[0]["loss"]

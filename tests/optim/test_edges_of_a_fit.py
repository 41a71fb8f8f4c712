"""Inputs and habits that must not change a fit without a word."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparknorm
from sparknorm import nn, optim
from sparknorm.errors import ConfigError, FormatError, ShapeError, SparknormWarning
from sparknorm.nn.norms import statistics
from sparknorm.optim.data.shard import Rows, RowTypes, Shard
from tests.optim.support import blobs, mlp
from tests.optim.test_fit import X, Y, fit

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize(("rows", "steps"), [(10, 1), (21, 1), (30, 1), (31, 2), (41, 2), (60, 3)])
def test_a_rest_of_at_most_half_a_batch_joins_the_batch_before(rows, steps):
    assert fit(mlp(), X[:rows], Y[:rows], max_epochs=1).history[0]["step"] == steps


def test_a_checkpoint_in_format_1_keeps_its_short_last_batch(tmp_path):
    shutil.copy(DATA / "format1_short_rest/checkpoint.safetensors", tmp_path)
    net, (x, y) = sparknorm.load(DATA / "format1_short_rest/start.safetensors"), blobs(41)
    fit(net, x, y, max_epochs=2, checkpoint_dir=tmp_path)
    module, history = fit(net, x, y, max_epochs=3, checkpoint_dir=tmp_path)
    assert [record["step"] for record in history] == [3, 6, 9]
    assert_allclose(module.predict(x), np.load(DATA / "format1_short_rest/resumed.npy"), atol=1e-6)


def test_a_checkpoint_in_format_1_of_a_net_with_a_frozen_trunk_resumes(tmp_path):
    shutil.copy(DATA / "format1_frozen_trunk/checkpoint.safetensors", tmp_path)
    net, (x, y) = sparknorm.load(DATA / "format1_frozen_trunk/start.safetensors"), blobs(40)
    fit(net, x, y, max_epochs=2, checkpoint_dir=tmp_path)
    module = fit(net, x, y, max_epochs=3, checkpoint_dir=tmp_path).module
    expected = np.load(DATA / "format1_frozen_trunk/resumed.npy")
    assert_allclose(module.predict(x), expected, atol=1e-6)


def test_a_checkpoint_in_format_2_resumes(tmp_path):
    shutil.copy(DATA / "format2/checkpoint.safetensors", tmp_path)
    net, reports = sparknorm.load(DATA / "format1_short_rest/start.safetensors"), []
    resumed = fit(
        net, *blobs(41), max_epochs=3, checkpoint_dir=tmp_path, on_progress=reports.append
    )
    assert reports[0]["epoch"] == 2
    expected = fit(net, *blobs(41), max_epochs=3).module
    assert_allclose(resumed.module.predict(X), expected.predict(X), atol=1e-6)


def test_an_empty_checkpoint_is_damage(tmp_path):
    (tmp_path / "checkpoint.safetensors").touch()
    with pytest.raises(FormatError, match="damaged"):
        fit(mlp(), checkpoint_dir=tmp_path, num_workers=2)


@pytest.mark.parametrize("cut", [3, 12, 29])
def test_a_fit_cut_within_an_epoch_resumes_to_the_unbroken_run(cut, tmp_path, rng):
    options = {"y": rng.integers(0, 3, 200), "is_validation": np.arange(200) < 50, "patience": 2}
    net = mlp()
    unbroken = fit(net, **options, max_epochs=30)
    first = fit(net, **options, max_steps=cut, checkpoint_dir=tmp_path)
    assert fit(net, **options, max_steps=cut, checkpoint_dir=tmp_path).module == first.module
    resumed = fit(net, **options, max_epochs=30, checkpoint_dir=tmp_path)
    assert (resumed.module, len(resumed.history)) == (unbroken.module, len(unbroken.history))


def test_weights_that_the_user_changes_train_on():
    trainer = optim.Trainer(nn.Sequential(nn.Linear(4, 3)), optim.SGD(0.1, 0.9), nn.CrossEntropy())
    trainer.step(X, Y)
    layer = trainer.module[0]
    layer.weight *= 0.5
    layer.bias = np.zeros(3)
    before = layer.clone()
    trainer.step(X, Y)
    assert (layer.weight != before.weight).all()
    assert layer.bias.all()


def test_a_step_updates_every_batch_norm_whatever_the_mode():
    net = nn.Sequential(nn.BatchNorm(4), nn.ReLU(), nn.BatchNorm(4), nn.Linear(4, 3))
    trainers = [optim.Trainer(net, optim.SGD(), nn.CrossEntropy()) for _ in range(2)]
    trainers[0].module.evaluate()
    for trainer in trainers:
        trainer.step(X, Y)
    assert trainers[0].module == trainers[1].module
    assert trainers[0].module[2].running_mean.all()


def test_a_pandas_frame_fits_like_its_array():
    net = mlp()
    assert fit(net, pd.DataFrame(X), pd.Series(Y)).module == fit(net).module


def test_eps_that_swamps_a_variance_is_warned_of(rng):
    x = rng.normal(size=(50, 3)) * [1, 1e-3, 0]
    with pytest.warns(SparknormWarning, match=r"1 of 3 channels, so channel 1 .* of 0\.\d"):
        statistics.fit_by_depth(nn.BatchNorm(3), lambda *a: statistics.observe(*a, [x]), 1)


def test_users_add_an_optimizer_and_a_schedule():
    @dataclass(frozen=True)
    class Halving(optim.Schedule):
        def decay(self, position, total):
            return 0.5**position

    @dataclass(frozen=True)
    class Signs(optim.Optimizer):
        def update(self, weight, gradient, state, at):
            weight -= at.rate * np.sign(gradient)

    net = nn.Linear(1, 1, bias=False, weight_init=0.0)
    trainer = optim.Trainer(net, Signs(1.0, schedule=Halving()), nn.MSE())
    for _ in range(3):
        trainer.step([[1.0]], [9.0])
    assert trainer.module.weight.item() == 1.75


@pytest.mark.parametrize("budget", [0, 300, 1 << 20])
def test_a_shard_gives_back_rows_of_every_type(budget):
    kinds = [("text",), ("bytes",), ("integer", (None,)), ("float", (None, 2)), ("integer", ())]
    types = tuple(nn.TensorType(*kind) for kind in kinds)
    rows = [
        ("é" * i, b"\0" * i, np.arange(i) + 2**62, np.full((i, 2), i, "f4"), 2**63 - 1 - i)
        for i in range(9)
    ]
    x = tuple(kind.batch(list(part)) for kind, part in zip(types, zip(*rows), strict=True))  # noqa: B905
    shard = Shard(RowTypes(np.dtype("f4"), types, ()), 8, budget)
    shard.append(Rows(x, np.zeros(9), np.ones(9)), np.arange(9))
    for index in (8, 0, 3):
        for part, expected in zip(shard.take(np.array([index])).x, rows[index], strict=True):
            assert np.shape(part[0]) == np.shape(expected)
            assert np.all(part[0] == expected)
    shard.close()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "missing .*'optimizer'"),
        ({"optimizer": "sgd", "epochs": 1}, TypeError, "got an unexpected .*'epochs'"),
        ({"optimizer": "sgd", "batch_size": 0}, ConfigError, "batch_size must be at least 1"),
    ],
)
def test_an_error_about_an_option_names_fit(options, error, message):
    with pytest.raises(error, match=f"^fit: {message}"):
        optim.fit(nn.Linear(1, 1), np.ones((4, 1)), np.ones(4), criterion=nn.MSE(), **options)


def test_a_column_of_weights_is_refused():
    net, column, loss = nn.Linear(1, 1), np.ones((4, 1)), nn.MSE()
    for call in (
        lambda: loss.forward(column, column, column),
        lambda: loss.backward(column, column, column),
        lambda: optim.Trainer(net, optim.SGD(), loss).step(column, column, column),
        lambda: optim.fit(net, column, column, weights=column, optimizer="sgd", criterion=loss),
    ):
        with pytest.raises(ShapeError, match="weights must be a vector"):
            call()

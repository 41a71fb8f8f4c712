import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sparknorm
from sparknorm import nn, optim
from sparknorm.collective import ALONE, run_on_threads
from sparknorm.errors import ConfigError, DataError, FormatError, TrainingError
from sparknorm.optim.data.order import RowOrder, permuted
from sparknorm.optim.data.shard import Rows, RowTypes, Shard
from tests.optim.support import assert_same_weights, blobs, mlp

X, Y = blobs(200)
FORMAT_1 = Path(__file__).parents[1] / "data/format1"


def fit(net, x=X, y=Y, **options):
    defaults = {"optimizer": optim.Adam(0.01), "criterion": nn.CrossEntropy(), "batch_size": 20}
    return optim.fit(net, x, y, **defaults | options)


@pytest.mark.parametrize("workers", [2, 4, 7])
def test_100_steps_ignore_the_workers_and_the_order_of_rows(workers, rng):
    net, order, weights = mlp(), rng.permutation(200), rng.uniform(0, 2, 200)
    sgd = optim.SGD(0.05, 0.9, clip_norm=1)
    one = fit(net, weights=weights, optimizer=sgd)
    many = fit(net, X[order], Y[order], weights=weights[order], optimizer=sgd, num_workers=workers)
    assert one.history[-1]["step"] == 100
    assert one.history[-1]["loss"] < one.history[0]["loss"] / 2
    assert many.module == one.module


def test_the_seed_matters_and_the_engine_does_not():
    net = mlp()
    with sparknorm.engine("numpy"):
        reference = fit(net, optimizer=optim.SGD(0.1)).module
    assert_same_weights(fit(net, optimizer=optim.SGD(0.1)).module, reference, 1e-12)
    assert (
        abs(fit(net, optimizer=optim.SGD(0.1), seed=1).module[0].weight - reference[0].weight).max()
        > 1e-3
    )


@given(st.integers(1, 3000), st.integers(0, 2**63))
def test_the_permutation_is_one(count, key):
    found = permuted(np.arange(count), count, np.array([key], np.uint64))
    assert_array_equal(np.sort(found), np.arange(count))


def test_duplicates_scatter_over_batches_and_each_row_comes_once():
    order = RowOrder(np.array([0, 20_000, 0, 0, 0, 20_000, 0, 0]), ALONE, 400)  # two repeated rows
    epochs = [[batch[:2] for batch in order.batches(0, epoch)] for epoch in (0, 1)]
    rows, keys = map(np.concatenate, zip(*epochs[0], strict=True))
    assert_array_equal(np.sort(rows), np.arange(40_000))
    assert len(set(keys)) == 40_000
    shares = np.array([(batch < 20_000).mean() for batch, _ in epochs[0]])
    assert shares.std() == pytest.approx(0.5 / 20, rel=0.25)  # as for independent draws
    assert len(np.intersect1d(epochs[0][0][0], epochs[1][0][0])) < 20


@pytest.mark.parametrize("workers", [2, 3, 16])
def test_all_reduce_sends_under_twice_the_vector(workers):
    def work(collective):
        values = np.arange(10_000.0) * (collective.rank + 1)
        collective.all_reduce(values)
        return values, collective.bytes_sent

    for values, sent in run_on_threads(workers, work):
        assert_array_equal(values, np.arange(10_000) * workers * (workers + 1) / 2)
        assert sent < 2 * values.nbytes


def test_a_shard_spills_and_its_memory_stays_flat(tmp_path):
    def peak_bytes(chunks):
        shard = Shard(
            RowTypes(np.dtype("f4"), nn.TensorType("float", (100,)), ()), 8, 1 << 20, str(tmp_path)
        )
        tracemalloc.start()
        for start in range(0, 1000 * chunks, 1000):
            ids = np.arange(start, start + 1000)
            shard.append(Rows(np.tile(ids[:, None], 100), ids, np.ones(1000)), ids)
        wanted = np.array([len(shard) - 1, 0, 3000, 17])
        x, target, _ = shard.take(wanted)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        shard.close()
        assert target.tolist() == x[:, -1].tolist() == wanted.tolist()
        return peak

    assert peak_bytes(50) < 1.1 * peak_bytes(5)


def test_frozen_layers_keep_weights_and_statistics_while_others_get_exact_ones():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4)).freeze().add(mlp()).astype("f8")
    trained = fit(net, precise_statistics=True, num_workers=2).module
    assert trained[:2] == net[:2]
    hidden = trained[2][0].predict(trained[:2].predict(X))
    assert_allclose(trained[2][1].running_var, hidden.var(axis=0, ddof=1), rtol=1e-12)
    with pytest.raises(ConfigError, match="nothing to train"):
        fit(net.freeze())


def test_early_stopping_returns_the_best_epoch(rng):
    labels, held_out = rng.integers(0, 3, 200), np.arange(200) < 50  # only noise to learn
    net = mlp()
    module, history = fit(net, y=labels, is_validation=held_out, patience=2, max_epochs=99)
    losses = [record["validation_loss"] for record in history]
    assert np.argmin(losses) == len(losses) - 3
    assert nn.CrossEntropy().forward(module.predict(X[:50]), labels[:50]) == pytest.approx(
        min(losses)
    )


def test_a_graph_with_two_heads_trains_both():
    graph = (
        nn.Graph("x").add(nn.Linear(4, 3, name="aux"), "x").add(nn.Linear(4, 3, name="main"), "x")
    )
    both = nn.MultiCriterion({"aux": nn.CrossEntropy(), "main": nn.CrossEntropy()}, {"aux": 0.3})
    outputs = fit(graph, criterion=both, max_epochs=20).module.predict(X)
    assert min((scores.argmax(1) == Y).mean() for scores in outputs.values()) > 0.9


def test_a_diverging_loss_names_the_step():
    with pytest.raises(TrainingError, match=r"the loss became (nan|inf) at step \d+"):
        fit(nn.Linear(4, 1), criterion=nn.MSE(), optimizer=optim.SGD(1e4), num_workers=2)


def test_bad_arrays_are_named():
    with pytest.raises(DataError, match=r"label 0\.5 is out of range"):
        fit(mlp(), y=np.full(200, 0.5))
    with pytest.raises(DataError, match="x holds NaN"):
        fit(mlp(), x=X * np.nan)
    with pytest.raises(DataError, match="no rows"):
        fit(mlp(), X[:0], Y[:0])


class Killed(BaseException):
    pass


def test_a_killed_fit_resumes_on_other_workers_to_the_same_weights(tmp_path, monkeypatch):
    net, step = mlp(), optim.Trainer.run_step
    options = {
        "optimizer": optim.SGD(0.1, 0.9, schedule=optim.Cosine()),
        "is_validation": Y + X[:, 3] > 3,
        "patience": 20,
    }
    unbroken = fit(net, **options)
    options |= {"checkpoint_dir": tmp_path, "checkpoint_interval": 4}

    def dying(trainer, *batch):
        if trainer.steps == 26:
            raise Killed
        return step(trainer, *batch)

    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(optim.Trainer, "run_step", dying)
        fit(net, **options)
    reports = []
    resumed = fit(net, **options, num_workers=3, on_progress=reports.append)
    assert reports[0]["epoch"] == 3
    assert resumed.module == unbroken.module
    assert_allclose([h["loss"] for h in resumed.history], [h["loss"] for h in unbroken.history])


def test_a_finished_fit_can_be_extended(tmp_path):
    net = mlp()
    fit(net, max_steps=13, checkpoint_dir=tmp_path)
    extended = fit(net, max_epochs=3, checkpoint_dir=tmp_path)
    assert extended.module == fit(net, max_epochs=3).module
    assert [h["step"] for h in extended.history] == [10, 20, 30]


def test_a_checkpoint_of_another_configuration_is_refused(tmp_path):
    net = mlp()
    fit(net, max_epochs=2, checkpoint_dir=tmp_path)
    changes = {
        "optimizer": {"optimizer": optim.Adam(0.02)},
        "batch_size": {"batch_size": 21},
        "seed": {"seed": 1},
        "the data": {"x": X + 1e-9},
        "the number of steps": {"max_epochs": 1},
        "the initial weights": {"net": mlp()},
        "the layers": {"net": net.clone().add(nn.Identity())},
    }
    for what, change in changes.items():
        with pytest.raises(ConfigError, match=f"another configuration: it differs in {what}"):
            fit(**{"net": net, "checkpoint_dir": tmp_path} | change)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(FormatError, match="damaged"):
        fit(net, checkpoint_dir=tmp_path)


def test_a_checkpoint_in_format_1_resumes(tmp_path):
    shutil.copy(FORMAT_1 / "checkpoint.safetensors", tmp_path)
    recorded, reports = np.load(FORMAT_1 / "expected.npz"), []
    net = sparknorm.load(FORMAT_1 / "checkpoint_start.safetensors")
    data = recorded["rows"], recorded["labels"]
    result = fit(net, *data, max_epochs=4, checkpoint_dir=tmp_path, on_progress=reports.append)
    assert reports[0]["epoch"] == 3
    assert_allclose(result.module.predict(data[0]), recorded["resumed"], atol=1e-6)

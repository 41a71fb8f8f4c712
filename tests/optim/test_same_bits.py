"""One fingerprint, however the work is split. Everything here is held by equality."""

import importlib
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import sparknorm
from sparknorm import nn, optim
from sparknorm.arrays import FLOAT_TYPES
from sparknorm.collective import run_on_threads
from sparknorm.core.context import arrays_in
from sparknorm.optim.data.virtual_shards import owners, shard_count
from sparknorm.testing.same_bits import trained_fingerprint
from tests.nn.layer_table import TABLE, ids_beside_floats
from tests.optim.whole_fits import FITS, GOLDEN_DEFAULT_FIT, TRAINABLE, default_fit, outcome

WORKERS = [2, 3, 4, 7]
BACKWARDS = slice(None, None, -1)


@pytest.fixture
def eager_threads(monkeypatch):
    """Kernels split even these small arrays, so large products also leave the compiled step."""
    for name in "sparknorm.kernels.threads", "sparknorm.kernels.jit":
        monkeypatch.setattr(importlib.import_module(name), "BYTES_PER_THREAD", 512)


def test_a_default_fit_gives_the_golden_bits():
    assert default_fit() == GOLDEN_DEFAULT_FIT


def test_the_fits_cover_every_criterion_optimizer_and_schedule():
    used = {type(part) for c, _, o in FITS for part in (c, o, o.schedule)}
    bases = nn.Criterion, optim.Optimizer, optim.Schedule
    exported = [getattr(package, name) for package in (nn, optim) for name in package.__all__]
    built_in = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, bases)}
    assert built_in - used == set(bases)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("index", range(len(FITS)))
def test_a_fit_ignores_workers_threads_row_order_and_a_resume(
    index, dtype, eager_threads, tmp_path
):
    with sparknorm.threads(1):
        expected = outcome(index, dtype)
        for workers in WORKERS[index % 2 :: 2]:
            assert outcome(index, dtype, shuffle=workers, num_workers=workers) == expected
    with sparknorm.threads(3):
        outcome(index, dtype, checkpoint_dir=tmp_path, max_steps=2, num_workers=WORKERS[index % 4])
        assert outcome(index, dtype, checkpoint_dir=tmp_path, num_workers=1 + index % 2) == expected


@pytest.mark.parametrize(("index", "name"), list(enumerate(TRAINABLE)))
def test_each_layer_ignores_workers_and_row_order(index, name):
    """`check_module` compares one worker with three, and the slow test takes every case."""
    case = *TABLE[name].sample(), FLOAT_TYPES[index % 2]
    found = trained_fingerprint(*case, BACKWARDS, num_workers=(2, 4, 7)[index % 3])
    assert found == trained_fingerprint(*case)


@dataclass(frozen=True)
class Shrinking(nn.Criterion):
    def main_output(self, output):
        return arrays_in(output)[0]

    def apply(self, output, target):
        return np.zeros(len(target)), output


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("name", TRAINABLE)
def test_each_layer_ignores_workers_threads_and_a_resume(name, dtype, eager_threads, tmp_path):
    fit = partial(trained_fingerprint, *TABLE[name].sample(), dtype)
    with_adam = partial(fit, optimizer=optim.Adam(), criterion=Shrinking())
    with sparknorm.threads(1):
        expected, unbroken = fit(), with_adam()
    with sparknorm.threads(3):
        assert {fit(BACKWARDS, num_workers=workers) for workers in [1, *WORKERS]} == {expected}
        with_adam(checkpoint_dir=tmp_path, max_steps=1, num_workers=2)
        assert with_adam(checkpoint_dir=tmp_path, num_workers=3) == unbroken


def test_lists_of_ids_beside_floats_resume_on_other_workers(tmp_path, rng):
    lists = [rng.integers(0, 9, length) for length in rng.integers(0, 5, 90)]
    x, y = {"numbers": rng.normal(size=(90, 4)), "ids": lists}, [int(0 in ids) for ids in lists]
    net = ids_beside_floats()
    options = {"optimizer": optim.Adam(0.05), "criterion": nn.CrossEntropy(), "batch_size": 16}
    unbroken = optim.fit(net, x, y, **options)
    assert unbroken.history[-1]["loss"] < unbroken.history[0]["loss"] / 2
    optim.fit(net, x, y, **options, checkpoint_dir=tmp_path, max_steps=9, num_workers=2)
    resumed = optim.fit(net, x, y, **options, checkpoint_dir=tmp_path, num_workers=7)
    assert resumed.module.fingerprint() == unbroken.module.fingerprint()


def test_shards_follow_from_the_batch_size_and_workers_own_subtrees():
    assert [shard_count(size) for size in (1, 256, 511, 512, 10**6)] == [8, 8, 8, 16, 1024]
    assert owners(3, 8) == [0, 0, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize("workers", [3, 7, 32])
def test_short_and_long_sums_take_one_tree_and_short_ones_little_traffic(workers):
    def work(collective):
        long = np.random.default_rng(collective.rank).normal(size=20_000).astype("f4")
        short = long[:100].copy()
        collective.all_reduce(short)
        sent = collective.bytes_sent
        collective.all_reduce(long)
        return short.tobytes(), long[:100].tobytes(), sent

    short, long, sent = zip(*run_on_threads(workers, work), strict=True)
    assert len({*short, *long}) == 1
    assert max(sent) <= 2 * 400 * np.ceil(np.log2(workers))


def test_a_steps_traffic_grows_with_the_logarithm_of_the_workers():
    """The net is all BatchNorm, so it sends moments, their gradients' sums, and little else."""
    net = nn.Sequential(nn.BatchNorm(8), nn.ReLU(), nn.BatchNorm(8))

    def work(collective):
        trainer = optim.Trainer(net, optim.SGD(), nn.CrossEntropy(), collective)
        trainer.step(np.ones((2, 8)), np.zeros(2))
        return collective.bytes_sent

    two, sixteen, uneven = (max(run_on_threads(workers, work)) for workers in (2, 16, 13))
    assert sixteen == 4 * two
    assert uneven <= 2 * sixteen

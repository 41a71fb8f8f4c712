"""One fingerprint, however the work is split. Everything here is held by equality."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparknorm
from sparknorm import nn, optim
from sparknorm.collective import run_on_threads
from sparknorm.optim.virtual_shards import owners, shard_count
from tests.nn.layer_table import ids_beside_floats

OPTIMIZERS = [
    optim.Adam(0.01),
    optim.AdamW(0.01, schedule=optim.Cosine(warmup=2), clip_norm=0.5),
    optim.SGD(0.05, 0.9, nesterov=True, clip_value=0.1),
]
CRITERIA = [
    (nn.CrossEntropy(), [nn.Linear(None, 3)]),
    (nn.NegativeLogLikelihood(), [nn.Linear(None, 3), nn.LogSoftmax()]),
    (nn.ProbabilityCrossEntropy(), [nn.Linear(None, 3), nn.Sigmoid()]),
    (nn.BinaryCrossEntropy(), [nn.Linear(None, 1)]),
    (nn.BinaryCrossEntropy(from_logits=False), [nn.Linear(None, 1), nn.Sigmoid()]),
    (nn.MSE(), [nn.Linear(None, 1)]),
    (nn.SmoothL1(), [nn.Linear(None, 1)]),
]


def timeless(history):
    return [{k: v for k, v in record.items() if "second" not in k} for record in history]


@settings(max_examples=25)
@given(
    seed=st.integers(0, 99),
    workers=st.sampled_from([2, 3, 4, 7]),
    dtype=st.sampled_from(["f4", "f8"]),
    batch_size=st.sampled_from([5, 64, 600]),
    optimizer=st.sampled_from(OPTIMIZERS),
    loss=st.sampled_from(CRITERIA),
)
def test_a_fit_ignores_workers_threads_and_row_order(
    seed, workers, dtype, batch_size, optimizer, loss
):
    rng, (criterion, head) = np.random.default_rng(seed), loss
    hidden = nn.Linear(5, 19), nn.BatchNorm(19), nn.ReLU(), nn.Dropout(0.1)
    net = nn.Sequential(*hidden, *head).astype(dtype)
    x, y = rng.normal(size=(700, 5)), rng.integers(0, 2, 700)
    weights, held_out = rng.uniform(0, 2, 700), rng.random(700) < 0.1

    def fit(rows, num_workers):
        return optim.fit(
            net,
            x[rows],
            y[rows],
            weights=weights[rows],
            is_validation=held_out[rows],
            optimizer=optimizer,
            criterion=criterion,
            batch_size=batch_size,
            max_steps=6,
            num_workers=num_workers,
        )

    with sparknorm.threads(1):
        one = fit(slice(None), 1)
    with sparknorm.threads(3):
        many = fit(rng.permutation(700), workers)
    assert many.module.fingerprint() == one.module.fingerprint()
    assert timeless(many.history) == timeless(one.history)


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

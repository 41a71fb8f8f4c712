"""The compiled step gives the bits of the plain path, which runs layer by layer."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import sparknorm
from sparknorm import errors, nn, optim
from sparknorm.kernels.jit import native_calls, program
from sparknorm.optim.step import graph_step as step

LAYERS = {
    "linear": lambda: nn.Linear(None, 21),
    "wide": lambda: nn.Linear(None, 270, bias=False),
    "frozen": lambda: nn.Linear(None, 7).freeze(),
    "norm": lambda: nn.BatchNorm(None),
    "norm with relu": lambda: nn.BatchNorm(None, momentum=0.3, fuse_relu=True, channel_axis=-1),
    "bare norm": lambda: nn.BatchNorm(None, eps=0.01, affine=False),
    "relu": nn.ReLU,
    "leaky": lambda: nn.LeakyReLU(0.3),
    "gelu": nn.GELU,
    "gelu by tanh": lambda: nn.GELU("tanh"),
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "dropout": lambda: nn.Dropout(0.2),
    "no dropout": lambda: nn.Dropout(0),
    # These take the plain path, and so cut a chain.
    "frozen norm": lambda: nn.BatchNorm(None).freeze(),
    "layer norm": lambda: nn.LayerNorm(None),
    "swish": nn.HardSwish,
}
# With the number of outputs, and of targets.
CRITERIA = [
    (nn.CrossEntropy(), 3, 1),
    (nn.CrossEntropy(), 37, 1),
    (nn.MSE(), 3, 3),
    (nn.MSE("sum"), 19, 19),
    (nn.SmoothL1(beta=0.3), 3, 3),
    (nn.BinaryCrossEntropy(), 1, 1),
]


@contextmanager
def plain_path():
    with (
        mock.patch.object(step, "with_chains", lambda graph, buffers: graph),
        mock.patch.object(step.CompiledCriterion, "__call__", return_value=None),
    ):
        yield


def outcome(net, x, y, **options):
    module, history = optim.fit(net, x, y, optimizer=optim.Adam(0.01), **options)
    return module.fingerprint(), [record["loss"] for record in history]


@settings(max_examples=60, phases=[Phase.generate])
@given(
    names=st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=6),
    loss=st.sampled_from(CRITERIA),
    dtype=st.sampled_from(["f4", "f8"]),
    batch_size=st.sampled_from([3, 50, 400]),
    workers=st.sampled_from([1, 1, 3]),
)
def test_any_stack_of_layers_trains_to_the_bits_of_the_plain_path(
    names, loss, dtype, batch_size, workers
):
    rng, (criterion, outputs, targets) = np.random.default_rng(0), loss
    net = nn.Sequential(*(LAYERS[name]() for name in names), nn.Linear(None, outputs))
    net = net.sized((5,)).astype(dtype)
    x, y = rng.normal(1, 3, (450, 5)), rng.integers(0, 2, (450, targets))
    options = {"criterion": criterion, "batch_size": batch_size, "max_steps": 4}
    options |= {"num_workers": workers, "weights": rng.uniform(0, 2, 450)}
    with plain_path():
        expected = outcome(net, x, y, **options)
    assert outcome(net, x, y, **options) == expected


def test_chains_in_the_branches_of_a_graph_and_around_a_shared_layer(rng):
    shared, net = nn.Linear(6, 6), nn.Graph("x")
    net.add(nn.Linear(4, 6)).add(nn.BatchNorm(6), outputs="h")
    net.add(nn.ReLU()).add(nn.Dropout(0.1)).add(nn.Linear(6, 6)).add(shared).add(nn.Dropout(0.3))
    net.add(shared, outputs="branch").add(nn.Add(), ["h", "branch"]).add(nn.Linear(6, 2))
    x, y = rng.normal(size=(90, 4)), rng.integers(0, 2, 90)
    options = {"criterion": nn.CrossEntropy(), "batch_size": 32, "max_epochs": 2}
    with plain_path():
        expected = outcome(net, x, y, **options)
    assert outcome(net, x, y, **options) == expected


def mlp():
    return nn.Sequential(nn.Linear(4, 9), nn.BatchNorm(9), nn.GELU(), nn.Linear(9, 2))


def test_a_trainer_follows_batches_that_grow_or_are_empty_and_a_change_of_engine(rng):
    batches = [(rng.normal(size=(n, 4)), rng.integers(0, 2, n)) for n in (5, 0, 900, 1, 40)]
    net = mlp()

    def states():
        trainer = optim.Trainer(net, optim.SGD(0.1, 0.9), nn.CrossEntropy())
        for index, batch in enumerate(batches):
            with sparknorm.engine("numpy" if index == 3 else "numba"):
                loss = trainer.step(*batch)
            norm = trainer.module[1]
            yield loss, trainer.module.fingerprint(), [*norm.batch_mean, *norm.batch_var]

    with plain_path():
        expected = list(states())
    assert list(states()) == expected


def test_one_worker_runs_an_mlp_in_two_calls_whatever_its_depth(rng):
    hidden = [layer for _ in range(5) for layer in (nn.Linear(4, 4), nn.ReLU())]
    trainer = optim.Trainer(nn.Sequential(*hidden, mlp()), optim.SGD(0.1), nn.CrossEntropy())
    with mock.patch.object(program, "run_calls", wraps=native_calls.run_calls) as run_calls:
        trainer.step(rng.normal(size=(8, 4)), np.zeros(8))
    assert run_calls.call_count == len(["the gradients", "the running statistics"])


def test_a_step_that_diverges_leaves_the_running_statistics_alone():
    trainer = optim.Trainer(mlp(), optim.SGD(0.1), nn.CrossEntropy())
    before = trainer.module.fingerprint()
    with pytest.raises(errors.TrainingError, match="the loss became nan"):
        trainer.step(np.full((8, 4), np.nan), np.zeros(8))
    assert trainer.module.fingerprint() == before

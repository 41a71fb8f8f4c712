import numpy as np
import pytest
from numpy.testing import assert_allclose

from sparknorm import nn, optim
from sparknorm.errors import ConfigError
from sparknorm.optim.rules import portable
from tests.optim.support import blobs

X, Y = blobs(32)

AGAINST_TORCH = {
    "sgd": (optim.SGD(0.1), "SGD", {"lr": 0.1}),
    "momentum": (
        optim.SGD(0.1, 0.9, weight_decay=0.01),
        "SGD",
        {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    ),
    "nesterov": (
        optim.SGD(0.1, 0.8, nesterov=True),
        "SGD",
        {"lr": 0.1, "momentum": 0.8, "nesterov": True},
    ),
    "adam": (
        optim.Adam(0.01, eps=1e-3, weight_decay=0.1),
        "Adam",
        {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1},
    ),
    "adamw": (optim.AdamW(0.01, betas=(0.8, 0.9)), "AdamW", {"lr": 0.01, "betas": (0.8, 0.9)}),
    "clipped": (optim.SGD(0.1, clip_norm=0.2, clip_value=0.1), "SGD", {"lr": 0.1}),
}


@pytest.mark.parametrize("name", AGAINST_TORCH)
def test_training_matches_torch(name, engine):
    torch = pytest.importorskip("torch")
    ours, kind, options = AGAINST_TORCH[name]
    ours = optim.Optimizer.parse(ours.to_json() | {"schedule": optim.Step(3, 0.5)})
    net = nn.Sequential(
        nn.Linear(4, 5, bias=False), nn.BatchNorm(5), nn.ReLU(), nn.Linear(5, 3)
    ).astype("f8")
    layers = (
        torch.nn.Linear(4, 5, bias=False),
        torch.nn.BatchNorm1d(5),
        torch.nn.ReLU(),
        torch.nn.Linear(5, 3),
    )
    theirs = torch.nn.Sequential(*layers).double()
    theirs.load_state_dict({k: torch.tensor(v) for k, v in net.parameters().items()}, strict=False)
    optimizer = getattr(torch.optim, kind)(theirs.parameters(), **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    trainer = optim.Trainer(net, ours, nn.CrossEntropy())
    for _ in range(8):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(X)), torch.tensor(Y))
        loss.backward()
        if ours.clip_norm:
            torch.nn.utils.clip_grad_value_(theirs.parameters(), 0.1)
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.2)
        optimizer.step()
        schedule.step()
        trainer.step(X, Y)
    # PyTorch adds 1e-6 to the norm that it clips by.
    tolerance = 1e-6 if ours.clip_norm else 1e-12
    for key, value in trainer.module.parameters().items():
        assert_allclose(value, theirs.state_dict()[key], atol=tolerance)
    assert_allclose(trainer.module[1].running_var, theirs[1].running_var, atol=tolerance)


def test_caffes_rule_with_multipliers(engine):
    layer = nn.Linear(1, 1, weight_init=1, bias_init=1).astype("f8")
    layer.set_multipliers("bias", lr_mult=2, decay_mult=0)
    sgd = optim.SGD(0.1, 0.9, rule="caffe", weight_decay=0.5, schedule=optim.MultiStep([2], 0.1))
    trainer = optim.Trainer(layer, sgd, nn.MSE())
    w, v = np.ones(2), np.zeros(2)
    for rate in (0.1, 0.1, 0.01, 0.01):
        assert trainer.step([[1.0]], [0.0]) == pytest.approx(w.sum() ** 2)
        v = 0.9 * v + rate * np.array([1, 2]) * (2 * w.sum() + 0.5 * np.array([1, 0]) * w)
        w = w - v
    assert_allclose([trainer.module.weight.item(), trainer.module.bias.item()], w)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (optim.Constant(warmup=4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (optim.Step(1, 0.5, unit="epoch"), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (optim.MultiStep([1, 4]), [1, 0.1, 0.1, 0.1, 0.01, 0.01]),
        (optim.Polynomial(2, length=4, final=0.2), [1, 0.65, 0.4, 0.25, 0.2, 0.2]),
        (optim.Cosine(warmup=2), [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
        (optim.Inverse(1, 2), [1, 1 / 4, 1 / 9, 1 / 16, 1 / 25, 1 / 36]),
    ],
)
def test_schedule(schedule, factors):
    assert [schedule.factor(step, 6, 2) for step in range(6)] == pytest.approx(factors, abs=1e-6)
    assert optim.Schedule.parse(schedule.to_json()) == schedule


def test_settings_are_checked():
    with pytest.raises(ConfigError, match="lr must be at least 0"):
        optim.SGD(-1)
    with pytest.raises(ConfigError, match="did you mean 'momentum'"):
        optim.Optimizer.parse({"type": "sgd", "momentun": 0.9})
    with pytest.raises(ConfigError, match="needs total_steps"):
        optim.Cosine().factor(0)


def test_the_portable_functions_are_within_a_few_roundings_of_the_c_librarys(rng):
    for base, exponent in [(0.0, 0), (0.0, 2.5), (0.999, 10**7), *rng.uniform(0, 9, (50, 2))]:
        assert portable.power(base, exponent) == pytest.approx(base**exponent, rel=1e-14, abs=0)
    for progress in np.linspace(0, 1, 101):
        expected = (1 + np.cos(np.pi * progress)) / 2
        assert portable.falling_cosine(progress) == pytest.approx(expected, abs=1e-15)
    assert [portable.falling_cosine(0), portable.falling_cosine(1)] == [1, 0]

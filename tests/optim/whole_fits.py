"""Short fits with every criterion, optimizer and schedule. As a script, it prints their bits."""

import json

import numpy as np

import sparknorm
from sparknorm import nn, optim
from sparknorm.arrays import FLOAT_TYPES
from sparknorm.testing.same_bits import trained_fingerprint
from tests.nn.layer_table import TABLE

TRAINABLE = [name for name, row in TABLE.items() if row.differentiable]
# It changes only when the order of some arithmetic does, and then so do users' models.
GOLDEN_DEFAULT_FIT = "ea050557647c3d6f5050ac703cdbeee5c26abff2e19b6db48eef8e3e1ce21fdc"

# The criterion, what follows the net's last Linear, and the optimizer.
FITS = [
    (nn.CrossEntropy(), [], optim.AdamW(0.01, schedule=optim.Cosine(length=9), clip_norm=0.5)),
    (nn.NegativeLogLikelihood(), [nn.LogSoftmax()], optim.Adam(0.01, weight_decay=0.1)),
    (nn.ProbabilityCrossEntropy(), [nn.Sigmoid()], optim.SGD(schedule=optim.Step(2, 0.3))),
    (nn.BinaryCrossEntropy(), [], optim.SGD(0.05, 0.9, nesterov=True, clip_value=0.1)),
    (
        nn.BinaryCrossEntropy(from_logits=False),
        [nn.Sigmoid()],
        optim.Adam(rule="caffe", schedule=optim.Inverse(0.1, 0.75)),
    ),
    (nn.MSE(), [], optim.SGD(0.01, 0.9, rule="caffe", schedule=optim.MultiStep((1, 3), 0.7))),
    (nn.SmoothL1(), [], optim.Adam(schedule=optim.Polynomial(0.9, length=9))),
    (
        nn.MultiCriterion({"y": nn.CrossEntropy()}, {"y": 0.3}),
        [],
        optim.Adam(schedule=optim.Constant(warmup=3)),
    ),
    (nn.Poisson(), [], optim.Adam()),
    (nn.Quantiles([0.1, 0.9]), [], optim.Adam()),
]


def table():
    """Drawn without libm, so the same everywhere."""
    rng = np.random.default_rng(0)
    x = rng.random((700, 5)) * 4 - 1
    return x, x[:, 0] > x[:, 1], rng.random(700) * 2, rng.random(700) < 0.03


def net(outputs):
    hidden = nn.Linear(None, 19), nn.BatchNorm(None), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*hidden, nn.Linear(None, 33), nn.GELU(), nn.Linear(None, outputs))


def default_fit():
    x, y, _, _ = table()
    fit = optim.fit(net(2), x, y, optimizer=optim.Adam(), criterion=nn.CrossEntropy())
    return fit.module.fingerprint()


def outcome(index, dtype, shuffle=0, max_steps=4, **options):
    """The fingerprint and the history of one of the `FITS`."""
    criterion, ending, optimizer = FITS[index]
    sparknorm.seed(0)
    module = nn.Sequential(*net(1 if hasattr(criterion, "reduction") else 3), *ending)
    order = np.random.default_rng(shuffle).permutation(700)
    x, y, weights, held_out = (column[order] for column in table())
    module, history = optim.fit(
        module.sized((5,)).astype(dtype),
        x,
        y,
        weights=weights,
        is_validation=held_out,
        optimizer=optimizer,
        criterion=criterion,
        batch_size=(5, 64, 600)[index % 3],
        max_steps=max_steps,
        **options,
    )
    return [module.fingerprint(), [[r["loss"], r["validation_loss"]] for r in history]]


def fingerprints():
    found = {"default": default_fit()}
    for dtype in FLOAT_TYPES:
        found |= {f"{index} {dtype}": outcome(index, dtype) for index in range(len(FITS))}
        for name in TRAINABLE:
            found[f"{name} {dtype}"] = trained_fingerprint(*TABLE[name].sample(), dtype)
    return found


if __name__ == "__main__":
    print(json.dumps(fingerprints()))

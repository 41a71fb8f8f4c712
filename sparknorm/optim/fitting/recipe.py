"""The net and the training options for a table, where the user gives neither."""

import math
from typing import Any, NamedTuple

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.optim.rules.optimizers import AdamW
from sparknorm.optim.rules.schedules import Cosine

# The name of a default regressor's last layer.
LABEL_UNITS = "label_units"
# Below this, a tenth of the rows is too few to tell a better epoch from a luckier one.
_FEWEST_ROWS_TO_VALIDATE = 1000
_MOST_VALIDATION_ROWS = 50_000
_FEWEST_STEPS = 200
_RATE, _DECAY_OF_A_FIT = 3e-3, 5.0


class DefaultNet(NamedTuple):
    """The default net, and the fields of `FitSettings` that go with it."""

    net: nn.Sequential
    options: dict[str, Any]


def default_net(encoder: nn.TableEncoder, outputs: int, *, classifies: bool) -> DefaultNet:
    """Two batch-norm layers after a fitted `encoder`. A fit draws their weights from its seed.

    Labels are noisier than quantities, so a classifier gets more dropout and fewer steps.
    """
    rows = encoder.codings[0].rows
    width = 128 if rows < 200_000 and outputs <= 64 else 256
    layers: list[nn.Module] = [encoder]
    # Dropout just before a regressor's output would be noise in its predictions.
    for rate in (0.2, 0.2) if classifies else (min(1000 / rows, 0.2), 0):
        layers += [nn.Linear(None, width, bias=False), nn.BatchNorm(None), nn.ReLU()]
        layers += [nn.Dropout(rate)] if rate else []
    net = nn.Sequential(*layers, nn.Linear(None, outputs))
    return DefaultNet(net, _options(rows, 1500 if classifies and outputs <= 2 else 3600))


def _options(rows: int, wanted_steps: int) -> dict[str, Any]:
    batch_size = min(max(1 << (2 * math.isqrt(rows)).bit_length() - 1, 32), 4096)
    batches = math.ceil(rows / batch_size)
    fewest = max(math.ceil(_FEWEST_STEPS / batches), 8 if rows < 5_000_000 else 4)
    epochs = max(min(wanted_steps // batches, 30), fewest)
    # Over a fit of any length, decay takes about the same share of the initial weights.
    decay = min(_DECAY_OF_A_FIT / (_RATE * epochs * batches), 2.0)
    validates = rows >= _FEWEST_ROWS_TO_VALIDATE
    return {
        "optimizer": AdamW(_RATE, weight_decay=decay, schedule=Cosine()),
        "batch_size": batch_size,
        "max_epochs": epochs,
        # At a high rate the validation loss is noisy, so a fit stops only once the rate is low.
        "patience": epochs * 4 // 5,
        "validation_fraction": min(0.1, _MOST_VALIDATION_ROWS / rows) if validates else None,
    }


class TargetScale:
    """A regressor trains on (label - mean) / divisor, and `restoring` undoes that in the model."""

    def __init__(self, mean: Array, deviation: Array) -> None:
        # Float32 would round away a deviation that is small beside its mean, or overflow.
        is_varied = deviation > 0
        fits = (np.abs(mean) < 1e3 * deviation) & (deviation > 1e-30) & (deviation < 1e30)
        self._dtype = np.float32 if fits[is_varied].all() and is_varied.any() else np.float64
        self.mean: Array = mean.astype(self._dtype)
        self._deviation = deviation.astype(self._dtype)
        self.divisor = np.where(is_varied, self._deviation, 1)

    def restoring(self, net: nn.Sequential) -> nn.Sequential:
        """`net` with a last, frozen layer that gives the label's units."""
        units = nn.Scale(len(self.mean), name=LABEL_UNITS).astype(self._dtype).freeze()
        units.weight, units.bias = self._deviation, self.mean
        whole = nn.Sequential(*net, units)
        return (whole if self._dtype is np.float32 else whole.astype(np.float64)).evaluate()

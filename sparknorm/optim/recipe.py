"""The net and the training options for a table, where the user gives neither."""

import math
from typing import Any

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.optim.optimizers import AdamW
from sparknorm.optim.schedules import Cosine

# Below this, a tenth of the rows is too few to tell a better epoch from a luckier one.
_FEWEST_ROWS_TO_VALIDATE = 1000
_MOST_VALIDATION_ROWS = 50_000


def default_net(encoder: nn.TableEncoder, outputs: int) -> nn.Sequential:
    """Two batch-norm layers after a fitted `encoder`. A fit draws their weights from its seed."""
    rows = encoder.codings[0].rows
    width = 128 if rows < 200_000 and outputs <= 64 else 256
    layers: list[nn.Module] = [encoder]
    for _ in range(2):
        layers += [
            nn.Linear(None, width, bias=False),
            nn.BatchNorm(None),
            nn.ReLU(),
            nn.Dropout(0.1),
        ]
    return nn.Sequential(*layers, nn.Linear(None, outputs))


def default_options(encoder: nn.TableEncoder) -> dict[str, Any]:
    """Fields of `FitSettings`, which follow from the number of rows alone."""
    rows = encoder.codings[0].rows
    batch_size = min(max(1 << (math.isqrt(rows) * 2).bit_length() - 1, 32), 4096)
    epochs = 20
    validates = rows >= _FEWEST_ROWS_TO_VALIDATE
    return {
        "optimizer": AdamW(3e-3, weight_decay=0.05, schedule=Cosine()),
        "batch_size": batch_size,
        "max_epochs": epochs,
        "patience": epochs // 2,
        "validation_fraction": min(0.1, _MOST_VALIDATION_ROWS / rows) if validates else None,
    }


class TargetScale:
    """A regressor trains on (label - mean) / divisor, and `restoring` undoes that in the model."""

    def __init__(self, mean: Array, deviation: Array) -> None:
        # Float32 would round away a deviation that is small beside its mean, or overflow.
        is_varied = deviation > 0
        fits = (np.abs(mean) < 1e3 * deviation) & (deviation > 1e-30) & (deviation < 1e30)
        self._dtype = np.float32 if fits[is_varied].all() and is_varied.any() else np.float64
        self.mean, self._deviation = mean.astype(self._dtype), deviation.astype(self._dtype)
        self.divisor = np.where(is_varied, self._deviation, 1)

    def restoring(self, net: nn.Sequential) -> nn.Sequential:
        """`net` with a last, frozen layer that gives the label's units."""
        units = nn.Scale(len(self.mean), name="label_units").astype(self._dtype).freeze()
        units.weight, units.bias = self._deviation, self.mean
        whole = nn.Sequential(*net, units)
        return (whole if self._dtype is np.float32 else whole.astype(np.float64)).evaluate()

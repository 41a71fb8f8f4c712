"""The criteria for a compiled step. The roundings are those of `nn.criteria`."""

from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit import functions
from sparknorm.kernels.jit.compiler import kernel
from sparknorm.kernels.jit.slopes import decay_and_sigmoid

_ZERO, _ONE, _TWO = np.float32(0), np.float32(1), np.float32(2)

# Each value's loss and gradient, for flat vectors. Targets are float64.


@kernel
def squared_error(output: Array, target: Array, losses: Array, g: Array) -> None:
    for i in range(len(output)):
        error = output[i] - output.dtype.type(target[i])
        losses[i], g[i] = error * error, _TWO * error


@kernel
def smooth_l1(output: Array, target: Array, beta: Any, losses: Array, g: Array) -> None:
    for i in range(len(output)):
        error = output[i] - output.dtype.type(target[i])
        ratio = error / beta
        slope = _ONE if ratio > 1 else -_ONE if ratio < -1 else ratio
        losses[i], g[i] = slope * (error - slope * (beta / _TWO)), slope


@kernel
def logistic(output: Array, target: Array, losses: Array, g: Array) -> None:
    for i in range(len(output)):
        logit, wanted = output[i], output.dtype.type(target[i])
        small, probability = decay_and_sigmoid(output, i)
        tail = output.dtype.type(functions.log1p(np.float64(small)))
        losses[i] = (_ZERO if logit < 0 else logit) + tail - logit * wanted
        g[i] = probability - wanted


# The steps of cross-entropy that lie between its exponentials, sums and logarithms.


@kernel
def subtract_maximum(x: Array) -> None:
    for n in range(x.shape[0]):
        largest = x[n, 0]
        for c in range(1, x.shape[1]):
            largest = max(largest, x[n, c])
        for c in range(x.shape[1]):
            x[n, c] -= largest


@kernel
def subtract_logarithm(x: Array, sums: Array) -> None:
    """Subtract from each row the logarithm of its entry of the float64 `sums`, which is lost."""
    for n in range(len(sums)):
        sums[n] = functions.log(np.float64(x.dtype.type(sums[n])))
    for n in range(len(sums)):
        logarithm = x.dtype.type(sums[n])
        for c in range(x.shape[1]):
            x[n, c] -= logarithm


@kernel
def pick_labels(log_probabilities: Array, labels: Array, losses: Array, g: Array) -> None:
    """`g` holds the probabilities. A label that is no class gives the loss NaN."""
    for n in range(len(labels)):
        if 0 <= labels[n] < g.shape[1]:
            losses[n] = -log_probabilities[n, int(labels[n])]
            g[n, int(labels[n])] -= _ONE
        else:
            losses[n] = np.nan


@kernel
def weigh(losses: Array, count: Any, weights: Array, by_row: Array, g: Array) -> None:
    """Divide the rows' float64 `losses` and `g` by `count`, and multiply them by the weights.

    `by_row` gets each row's loss and weight.
    """
    for n in range(len(losses)):
        weight = g.dtype.type(weights[n])
        by_row[n, 0], by_row[n, 1] = g.dtype.type(losses[n]) / count * weights[n], weight
        for c in range(g.shape[1]):
            g[n, c] = (g[n, c] if count == 1 else g[n, c] / count) * weight

"""Loops over flat vectors: the ReLU, the bias and optimizer steps."""

from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel
from sparknorm.kernels.jit.vector import GROUP, load_group, store_group, where_positive


@kernel
def relu_gradient(y: Array, g: Array, dx: Array) -> None:
    """`dx` may be `y`."""
    for i in range(0, len(y), GROUP):
        count = len(y) - i
        store_group(dx, i, count, where_positive(load_group(y, i, count), load_group(g, i, count)))


@kernel
def copy(source: Array, target: Array) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@kernel
def add_bias(y: Array, bias: Array) -> None:
    """y += bias, for rows y."""
    width = len(bias)
    for n in range(len(y)):
        for j in range(0, width, GROUP):
            at, count = n * width + j, width - j
            store_group(y, at, count, load_group(y, at, count) + load_group(bias, j, count))


@inlined
def _flushed(value: Any) -> Any:
    """The state of a dead unit decays into subnormal numbers, which are many times slower."""
    return np.float32(0) if abs(value) < np.float32(1e-36) else value


@kernel
def sgd_step(weight: Array, gradient: Array, velocity: Array, rates: Array, nesterov: bool) -> None:
    gradient_scale, decay, momentum, inner_rate, outer_rate = rates
    for i in range(len(weight)):
        step = inner_rate * (gradient[i] * gradient_scale + decay * weight[i])
        moving = _flushed(momentum * velocity[i] + step)
        velocity[i] = moving
        weight[i] -= outer_rate * (step + momentum * moving if nesterov else moving)


@kernel
def adam_step(weight: Array, gradient: Array, mean: Array, square: Array, rates: Array) -> None:
    gradient_scale, decay, shrink, beta1, rest1, beta2, rest2, rate, eps = rates
    for i in range(len(weight)):
        step = gradient[i] * gradient_scale + decay * weight[i]
        first = _flushed(beta1 * mean[i] + rest1 * step)
        second = _flushed(beta2 * square[i] + rest2 * step * step)
        mean[i], square[i] = first, second
        weight[i] = weight[i] * shrink - rate * first / (np.sqrt(second) + eps)

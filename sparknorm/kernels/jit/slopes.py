"""Activations for a compiled step, on flat vectors. The roundings are those of the layers.

The forward pass leaves each value's slope, so that the backward pass is one `times`.
"""

from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit import functions
from sparknorm.kernels.jit.compiler import inlined, kernel

_ZERO, _ONE = np.float32(0), np.float32(1)


@kernel
def times(x: Array, factors: Array, y: Array) -> None:
    for i in range(len(x)):
        y[i] = x[i] * factors[i]


@kernel
def relu(x: Array, y: Array) -> None:
    for i in range(len(x)):
        y[i] = _ZERO if x[i] < 0 else x[i]


@kernel
def leaky_relu(x: Array, negative_slope: Any, y: Array, slopes: Array) -> None:
    for i in range(len(x)):
        slope = _ONE if x[i] > 0 else negative_slope
        y[i], slopes[i] = x[i] * slope, slope


@kernel
def tanh(x: Array, y: Array, slopes: Array) -> None:
    for i in range(len(x)):
        value = x.dtype.type(functions.tanh(np.float64(x[i])))
        y[i], slopes[i] = value, _ONE - value * value


@kernel
def exact_gelu(x: Array, y: Array, slopes: Array) -> None:
    """`slopes` are float64."""
    for i in range(len(x)):
        value = np.float64(x[i])
        gate, slope = functions.exact_gate(value)
        y[i], slopes[i] = value * gate, gate + value * slope


@kernel
def approximate_gelu(x: Array, y: Array, slopes: Array) -> None:
    """`slopes` are float64."""
    for i in range(len(x)):
        value = np.float64(x[i])
        gate, slope = functions.approximate_gate(value)
        y[i], slopes[i] = value * gate, gate + value * slope


@inlined
def decay_and_sigmoid(x: Array, i: int) -> Any:
    """exp(-|x[i]|) and the sigmoid of x[i], in the type of x."""
    small = x.dtype.type(functions.exp(-np.float64(abs(x[i]))))
    return small, (_ONE if x[i] >= 0 else small) / (_ONE + small)


@kernel
def sigmoid(x: Array, y: Array, copy_of_y: Array) -> None:
    for i in range(len(x)):
        y[i] = copy_of_y[i] = decay_and_sigmoid(x, i)[1]


@kernel
def sigmoid_gradient(g: Array, y: Array, dx: Array) -> None:
    for i in range(len(g)):
        dx[i] = g[i] * y[i] * (_ONE - y[i])

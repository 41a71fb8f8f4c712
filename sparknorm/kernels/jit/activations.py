"""Loops that apply the functions of `functions` to flat vectors, rounding once to their type."""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit import functions
from sparknorm.kernels.jit.compiler import kernel


@kernel
def exp(x: Array, y: Array) -> None:
    for i in range(len(x)):
        y[i] = functions.exp(np.float64(x[i]))


@kernel
def log(x: Array, y: Array) -> None:
    for i in range(len(x)):
        y[i] = functions.log(np.float64(x[i]))


@kernel
def log1p(x: Array, y: Array) -> None:
    for i in range(len(x)):
        y[i] = functions.log1p(np.float64(x[i]))


@kernel
def tanh(x: Array, y: Array) -> None:
    for i in range(len(x)):
        y[i] = functions.tanh(np.float64(x[i]))


@kernel
def erf(x: Array, y: Array) -> None:
    for i in range(len(x)):
        y[i] = functions.erf(np.float64(x[i]))


@kernel
def power(x: Array, exponent: float, y: Array) -> None:
    for i in range(len(x)):
        y[i] = functions.power(np.float64(x[i]), exponent)


@kernel
def exact_gelu(x: Array, y: Array) -> None:
    for i in range(len(x)):
        y[i] = x[i] * functions.exact_gate(np.float64(x[i]))[0]


@kernel
def exact_gelu_gradient(x: Array, g: Array, dx: Array) -> None:
    for i in range(len(x)):
        gate, slope = functions.exact_gate(np.float64(x[i]))
        dx[i] = g[i] * (gate + x[i] * slope)


@kernel
def approximate_gelu(x: Array, y: Array) -> None:
    for i in range(len(x)):
        y[i] = x[i] * functions.approximate_gate(np.float64(x[i]))[0]


@kernel
def approximate_gelu_gradient(x: Array, g: Array, dx: Array) -> None:
    for i in range(len(x)):
        gate, slope = functions.approximate_gate(np.float64(x[i]))
        dx[i] = g[i] * (gate + x[i] * slope)

"""A matrix product in 8-bit integers, with a scale for each row and for each output.

Integer sums are exact in any order, so every processor and both engines give the same bits.

A few large values would set the scale of a whole row, and leave few bits for the others. So both
factors first go through a Hadamard transform, which spreads each value over its block of 128 and
cancels in the product.
"""

from functools import cached_property

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.errors import FormatError
from sparknorm.kernels.operands import checked

BLOCK = 128
LARGEST = np.float32(127)
# It stands in for the largest magnitude of a row of zeros.
LEAST_PEAK = np.float32(1e-30)
# AVX2 adds two neighbouring products of an unsigned byte and a weight in 16 bits.
_LARGEST_PAIR = 128


def padded(width: int) -> int:
    return width + -width % BLOCK


def rotated(x: Array) -> Array:
    """The Hadamard transform of each block of a matrix's columns, with zeros after the last."""
    y = np.zeros((len(x), padded(x.shape[1])), np.float32)
    y[:, : x.shape[1]] = x
    for stage in range(BLOCK.bit_length() - 1):
        low, high = y.reshape(-1, 2, 1 << stage).swapaxes(0, 1)
        low[:], high[:] = low + high, low - high
    return y


def quantized_weights(weight: Array) -> tuple[Array, Array]:
    """The int8 matrix that stands for (out, in) weights, and the scale of each output."""
    values = rotated(weight) / np.float32(BLOCK)
    pairs = np.abs(values[:, ::2] + values[:, 1::2])
    peaks = np.maximum(np.abs(values).max(axis=1), pairs.max(axis=1))
    scales = np.maximum(peaks, LEAST_PEAK) / LARGEST
    return np.rint(values / scales[:, None]).astype(np.int8), scales


class Int8Product:
    """x @ weight.T + bias in float32, from the results of `quantized_weights`."""

    def __init__(self, weight: Array, scales: Array, bias: Array) -> None:
        pairs = np.add(weight[:, ::2], weight[:, 1::2], dtype=np.int16)
        if np.abs(pairs).max() > _LARGEST_PAIR:
            raise FormatError(f"two neighbouring int8 weights add up to more than {_LARGEST_PAIR}")
        self._weight, self._scales, self._bias = weight, scales, bias

    @cached_property
    def _packed(self) -> tuple[Array, Array, Array, Array]:
        from sparknorm.kernels.jit import int8

        return int8.packed(self._weight, self._scales, self._bias)

    def __call__(self, x: Array) -> Array:
        if missing := padded(x.shape[1]) - x.shape[1]:
            x = np.pad(x, [(0, 0), (0, missing)])
        x = checked("x", x, (len(x), self._weight.shape[1]), np.dtype(np.float32))
        if kernels.active().name == "numba":
            from sparknorm.kernels.jit import int8

            return int8.product(x, self._packed, len(self._weight))
        values = rotated(x)
        peaks = np.maximum(np.abs(values).max(axis=1, keepdims=True), LEAST_PEAK)
        # float64 holds these sums exactly, and has a fast product.
        sums = np.rint(values * (LARGEST / peaks)).astype(np.float64) @ self._weight.T.astype(float)
        return np.asarray(sums.astype(np.float32) * (peaks / LARGEST) * self._scales + self._bias)

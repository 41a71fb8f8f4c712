"""exp, log, tanh, erf and powers, from operations that IEEE 754 defines to the last bit.

NumPy and libm choose their code by processor and version, and the choices round differently.
These functions of one float64 are within a few roundings of the exact value, so a float32 result
is rounded correctly but for rare ties. They do not branch, which lets loops over them vectorize.
"""

import math
from typing import Any

import numpy as np

from sparknorm.kernels.jit.compiler import inlined
from sparknorm.kernels.jit.vector import bits_of, choose, fma, from_bits, polynomial

# The first part has only 32 bits, so that its product with a binary exponent is exact.
_LN2_HIGH = float.fromhex("0x1.62e42fee00000p-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_LOG2_E = 1.4426950408889634
# Adding this rounds a number to an integer, which is then in the last bits of the sum.
_ROUNDER = 1.5 * 2**52
_ROUNDER_BITS = 0x4338000000000000
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_SMALLEST_NORMAL = float(np.finfo(np.float64).tiny)
_SQRT_HALF = math.sqrt(0.5)
_GAUSS_PEAK = 1 / math.sqrt(2 * math.pi)
_GELU_SLOPE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715

# Taylor series of (exp(r) - 1 - r) / r², of (2 atanh(s) - 2s) / s³ in s², and of erf(x) / x in x².
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(2, 14))
_LOG_SERIES = tuple(2 / n for n in range(3, 25, 2))
_ERF_SERIES = tuple(
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)
)
# exp(a²) erfc(a) / t with t = 4 / (a + 4), in powers of 1 - 2t: mpmath's `chebyfit` on [-1, 0.75].
_ERFC_FIT = (
    0.27399891525012277, -0.2441371822702205, 0.19330217556631132, -0.135213457828308,
    0.0827128969693933, -0.04350273431005013, 0.019095378729629117, -0.006592513333278706,
    0.001528013889375186, -7.023973952789697e-05, -0.00011376302125718655, 4.420336948109079e-05,
    -9.09342023654446e-07, -4.71592064316985e-06, 1.1748155194913865e-06, 3.578543304308493e-07,
    -2.130569977339063e-07, -2.166866699985898e-08, 3.184635173762259e-08, 2.5740993736038563e-09,
    -3.7259917892483226e-09, -8.067829460360013e-10,
)  # fmt: skip


@inlined
def _clamped(x: float, limit: float) -> Any:
    """x within ±limit. NaN stays."""
    return choose(x > limit, limit, choose(x < -limit, -limit, x))


@inlined
def _power_of_two(exponent: int) -> Any:
    return from_bits((exponent + 1023) << 52)


@inlined
def _exp_parts(high: float, low: float) -> Any:
    """(k, p) with exp(high + low) = 2^k (1 + p)."""
    shifted = fma(high, _LOG2_E, _ROUNDER)
    k = shifted - _ROUNDER
    r = fma(k, -_LN2_HIGH, high) + fma(k, -_LN2_LOW, low)
    return bits_of(shifted) - _ROUNDER_BITS, fma(r * r, polynomial(r, _EXP_SERIES), r)


@inlined
def _exp_of_sum(high: float, low: float) -> Any:
    k, p = _exp_parts(_clamped(high, 750.0), choose(abs(high) < 750, low, 0.0))
    # Two factors reach the subnormal numbers and infinity, which one could not.
    return (1 + p) * _power_of_two(k >> 1) * _power_of_two(k - (k >> 1))


@inlined
def exp(x: float) -> Any:
    return _exp_of_sum(x, 0.0)


@inlined
def tanh(x: float) -> Any:
    k, p = _exp_parts(_clamped(2 * abs(x), 40.0), 0.0)
    scale = _power_of_two(k)
    exp_minus_one = fma(scale, p, scale - 1)
    return math.copysign(exp_minus_one / (exp_minus_one + 2), x)


@inlined
def _log_parts(x: float) -> Any:
    """(high, low) whose sum is log(x) to about 58 bits, from x = 2^k (1 + s) / (1 - s)."""
    is_subnormal = x < _SMALLEST_NORMAL
    bits = bits_of(choose(is_subnormal, x * float(1 << 54), x))
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    k = from_bits(exponent + _ROUNDER_BITS) - choose(is_subnormal, _ROUNDER + 54, _ROUNDER)
    f = from_bits(bits - (exponent << 52)) - 1
    inverse = 1 / (2 + f)
    twice_s = 2 * f * inverse
    s, square = 0.5 * twice_s, 0.25 * twice_s * twice_s
    s_error = fma(-s, f, f - twice_s) * inverse
    tail = fma(s * square, polynomial(square, _LOG_SERIES), s_error * fma(2.0, square, 2.0))
    high = fma(k, _LN2_HIGH, twice_s)
    low = (fma(k, _LN2_HIGH, -high) + twice_s) + fma(k, _LN2_LOW, tail)
    total = high + low
    is_ordinary = (x > 0) & (x < np.inf)
    special = choose(x == 0, -np.inf, choose(x < 0, np.nan, x))
    return choose(is_ordinary, total, special), choose(is_ordinary, (high - total) + low, 0.0)


@inlined
def log(x: float) -> Any:
    return _log_parts(x)[0]


@inlined
def log1p(x: float) -> Any:
    rounded = 1 + x
    high, low = _log_parts(rounded)
    corrected = high + (low + (x - (rounded - 1)) / rounded)
    return choose(rounded == 1, x, choose(abs(high) < np.inf, corrected, high))


@inlined
def power(x: float, exponent: float) -> Any:
    """x ** exponent, with the special cases of C's `pow`."""
    high, low = _log_parts(abs(x))
    product = choose((high == 0) | (exponent == 0), 0.0, exponent * high)
    error = fma(exponent, low, fma(exponent, high, -product))
    magnitude = _exp_of_sum(product, choose(product == 0, 0.0, error))
    is_whole = np.floor(exponent) == exponent
    is_odd = is_whole & (np.floor(0.5 * exponent) != 0.5 * exponent)
    is_undefined = (x < 0) & (x > -np.inf) & (not is_whole)
    return choose(is_undefined, np.nan, choose(is_odd, math.copysign(magnitude, x), magnitude))


@inlined
def _gaussian(x: float, rate: float) -> Any:
    """exp(-rate x²) for a rate that is a power of two, without the rounding of the square."""
    square = x * x
    return _exp_of_sum(-rate * square, -rate * fma(x, x, -square))


@inlined
def _scaled_erfc(a: float) -> Any:
    """exp(a²) erfc(a), for a >= 0."""
    t = 4 / (a + 4)
    return t * polynomial(fma(-2.0, t, 1.0), _ERFC_FIT)


@inlined
def erf(x: float) -> Any:
    far = math.copysign(fma(-_gaussian(x, 1.0), _scaled_erfc(abs(x)), 1.0), x)
    return choose(abs(x) < 0.5, x * polynomial(x * x, _ERF_SERIES), far)


@inlined
def exact_gate(x: float) -> Any:
    """GELU is x times a gate. This is the normal distribution function, and its derivative."""
    bell = _gaussian(x, 0.5)
    tail = 0.5 * bell * _scaled_erfc(abs(x) * _SQRT_HALF)
    return choose(x < 0, tail, 1 - tail), bell * _GAUSS_PEAK


@inlined
def approximate_gate(x: float) -> Any:
    """(1 + tanh(sqrt(2 / pi) (x + 0.044715 x³))) / 2 as a sigmoid, and its derivative."""
    square = _clamped(x * x, 1600.0)
    decay = exp(-_GELU_SLOPE * abs(x) * fma(_GELU_CUBIC, square, 1.0))
    upper = 1 / (1 + decay)
    lower = decay * upper
    slope = upper * lower * _GELU_SLOPE * fma(3 * _GELU_CUBIC, square, 1.0)
    return choose(x < 0, lower, upper), slope

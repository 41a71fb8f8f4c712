"""Functions of one number with the same bits on every system.

`math.pow`, `math.cos` and `**` come from the C library, whose last bit varies between versions.
"""

import decimal
import math

_DIGITS = decimal.Context(25, decimal.ROUND_HALF_EVEN, -999, 999, traps=[])
_SINE_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10)]


def power(base: float, exponent: float) -> float:
    """base ** exponent, for a base that is not negative."""
    if exponent == 0:
        return 1.0
    operands = (_DIGITS.create_decimal_from_float(float(number)) for number in (base, exponent))
    return float(_DIGITS.power(*operands))


def falling_cosine(progress: float) -> float:
    """(1 + cos(pi * progress)) / 2, for a progress from 0 to 1."""
    angle, series = math.pi / 2 * min(progress, 1 - progress), 0.0
    for coefficient in reversed(_SINE_SERIES):
        series = series * (angle * angle) + coefficient
    sine = angle * series
    return sine * sine if progress > 0.5 else 1 - sine * sine

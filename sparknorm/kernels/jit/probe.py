"""A small kernel that tells whether this Numba can compile ours.

They lean on Numba's extension interface and on LLVM's intrinsics, which a new release may change.
"""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel
from sparknorm.kernels.jit.vector import (
    address,
    fma,
    lane_sum,
    load_group,
    local_memory,
    prefetch,
    store_group,
    widened,
)


@inlined
def _copied(x: Array, target: Array) -> None:
    prefetch(x, 0)
    store_group(target, 0, len(x), load_group(address(x, 0), 0, len(x)))


@kernel
def _sum_of_terms(x: Array) -> float:
    copy = local_memory(x)
    _copied(x, copy)
    values = widened(load_group(copy, 0, len(x)))
    total: float = lane_sum(fma(values, values, 2 * values))
    return total


def check_compiler() -> None:
    """Raise whatever Numba raises, or an error if the compiled code is wrong."""
    if _sum_of_terms(np.array([1, 2, 3], np.float32)) != 26:
        raise ArithmeticError("a compiled loop gave a wrong result")

"""Widening positions among bins into a ramp for each bin."""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import kernel


@kernel
def ramps(codes: Array, places: Array, scales: Array, starts: Array, out: Array) -> None:
    for n in range(len(codes)):
        row, target = codes[n], out[n]
        for i in range(len(places)):
            target[i] = row[np.uint64(places[i])]
        for i in range(len(places)):
            target[i] = min(max(target[i] * scales[i] - starts[i], np.float32(0)), np.float32(1))

"""The per-channel steps between the passes of batch norm, for training from fixed buffers.

Forward is `batch_sums.moments`, `prepare` and `normalization.affine_rows`. Backward is
`batch_sums.affine_sums`, `prepare_gradient` and `normalization.gradient_rows`. Workers exchange
the result of the first step of each. Nothing here allocates, and the roundings are the layer's.

`rounded` is (5, channels) in the type of the data: the center, scale and shift of the map, and the
slope and base of its gradient. `exact` is float64 (3, channels): the inverse deviation, the scale,
and what rounding took from the center.
"""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import kernel


@kernel
def prepare(
    moments: Array, eps: float, weight: Array, bias: Array, exact: Array, rounded: Array
) -> None:
    """Fill `exact` and the map in `rounded`, from the packed moments of the whole batch."""
    channels, count = len(weight), max(moments[0], 1.0)
    for c in range(channels):
        center, offset = moments[1 + c], moments[1 + channels + c]
        spread = moments[1 + 2 * channels + c] / count + eps
        inverse_deviation = 0.0 if spread == 0 else 1 / np.sqrt(spread)
        mean, scale = center + offset, inverse_deviation * weight[c]
        rounded[0, c], rounded[1, c] = mean, scale
        rounded[2, c] = bias[c] + (rounded[0, c] - mean) * scale
        exact[0, c], exact[1, c] = inverse_deviation, scale
        exact[2, c] = (center - rounded[0, c]) + offset


@kernel
def prepare_gradient(
    sums: Array, count: float, exact: Array, rounded: Array, by_weight: Array, by_bias: Array
) -> None:
    """Write the slope, the base and the parameters' gradients, from the whole batch's sums."""
    for c in range(len(by_weight)):
        inverse_deviation, share, residual = exact[0, c], exact[1, c] / count, exact[2, c]
        along_unit = (sums[1, c] - residual * sums[0, c]) * inverse_deviation
        by_weight[c], by_bias[c] = along_unit, sums[0, c]
        slope = along_unit * share * inverse_deviation
        rounded[3, c], rounded[4, c] = slope, sums[0, c] * share - slope * residual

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
from sparknorm.kernels.jit.batch_sums import merge_moments
from sparknorm.kernels.jit.compiler import kernel
from sparknorm.kernels.jit.vector import address


@kernel
def merge(left: Array, right: Array, merged: Array) -> None:
    """`Moments.merge` of packed moments. `merged` must not be `right`."""
    for i in range(len(left)):
        merged[i] = left[i]
    merge_moments(address(merged, 0), address(right, 0), len(left) // 3)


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
    sums: Array, moments: Array, exact: Array, rounded: Array, by_weight: Array, by_bias: Array
) -> None:
    """Write the slope, the base and the parameters' gradients, from the whole batch's sums."""
    count = moments[0]
    for c in range(len(by_weight)):
        inverse_deviation, share, residual = exact[0, c], exact[1, c] / count, exact[2, c]
        along_unit = (sums[1, c] - residual * sums[0, c]) * inverse_deviation
        by_weight[c], by_bias[c] = along_unit + 0.0, sums[0, c]  # The layer gives no -0.
        slope = along_unit * share * inverse_deviation
        rounded[3, c], rounded[4, c] = slope, sums[0, c] * share - slope * residual


@kernel
def record(
    moments: Array, momentum: float, batch: Array, running_mean: Array, running_var: Array
) -> None:
    """`BatchNorm.record_batch`. The two rows of `batch` get the mean and the variance."""
    channels, count = len(running_mean), moments[0]
    unbiased = count / max(count - 1, 1.0)
    for c in range(channels if count else 0):
        batch[0, c] = mean = moments[1 + c] + moments[1 + channels + c]
        batch[1, c] = variance = moments[1 + 2 * channels + c] / count
        running_mean[c] = running_mean[c] * (1 - momentum) + mean * momentum
        running_var[c] = running_var[c] * (1 - momentum) + variance * (momentum * unbiased)

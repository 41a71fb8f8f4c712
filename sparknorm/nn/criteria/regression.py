"""Losses for counts and amounts, and for the quantiles of a label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Value
from sparknorm.core.records import setting
from sparknorm.errors import DataError, ShapeError
from sparknorm.internal import internal
from sparknorm.nn.criteria.losses import MSE, Criterion, ElementwiseLoss
from sparknorm.nn.layers.sums import sum_over

# These keep a rate, its logarithm and their slopes finite in float32.
_LEAST_RATE, LARGEST_LOG = 1e-30, 60.0


def quantile_levels(value: object) -> tuple[float, ...]:
    """The check of the levels of quantiles."""
    levels = checks.sequence(checks.number(0, 1, above=True, below=True))(value)
    if not levels or list(levels) != sorted(set(levels)):
        raise checks.ExpectedError("a rising list of numbers between 0 and 1")
    return tuple(levels)


@dataclass(frozen=True)
class Poisson(ElementwiseLoss):
    """rate - t - t log(rate / t), for counts and amounts, which are never below 0.

    The rate is exp(output), or without `from_log` the output itself. It is what a model predicts.
    """

    from_log: bool = setting(checks.flag, True)

    def check_targets(self, output: Value, target: Array) -> None:
        super().check_targets(output, target)
        if (target < 0).any():
            raise DataError("a label is below 0, but the Poisson loss is for counts and amounts")

    def estimates(self, output: Value) -> Array:
        values = self.main_output(output)
        if self.from_log:
            return kernels.active().exp(np.minimum(values, LARGEST_LOG))
        return np.maximum(values, 0)

    def _each(self, output: Array, target: Array) -> tuple[Array, Array]:
        log, rate = kernels.active().log, np.maximum(self.estimates(output), _LEAST_RATE)
        log_rate = output if self.from_log else log(rate)
        losses = rate - target - target * (log_rate - log(np.maximum(target, _LEAST_RATE)))
        return losses, rate - target if self.from_log else 1 - target / rate


@dataclass(frozen=True)
class Quantiles(Criterion):
    """`criterion` on a row's first output, plus the mean pinball loss of the others.

    The net gives an estimate of the label, and then one quantile for each of the `levels`. A fit
    with validation rows sets `offsets`, by which each quantile moves to hold its share of them.
    The loss is that of the moved quantiles.
    """

    levels: Sequence[float] = setting(quantile_levels)
    criterion: Criterion = setting(Criterion.parse, MSE())
    offsets: Sequence[float] | None = setting(
        checks.optional(checks.sequence(checks.number())), None
    )

    def check_targets(self, output: Value, target: Array) -> None:
        shape, count = self.main_output(output).shape[1:], len(self.levels)
        if shape != (1 + count,):
            raise ShapeError(
                f"{count} quantiles need a net that gives {1 + count} values a row, for the "
                f"prediction and then each quantile, but it gives {shape}"
            )
        self.criterion.check_targets(output[:, :1], target)

    def estimates(self, output: Value) -> Array:
        return self.criterion.estimates(output[:, :1])

    @internal
    def uncalibrated(self, output: Array) -> Array:
        """The quantiles as the net gives them."""
        return self.criterion.estimates(np.ascontiguousarray(output[:, 1:]))

    def quantiles(self, output: Array) -> Array:
        """The calibrated quantiles. They are sorted, so that they never cross."""
        values = self.uncalibrated(output).astype(np.float64) + np.asarray(self.offsets or 0.0)
        floor = 0 if isinstance(self.criterion, Poisson) else -np.inf
        return np.sort(np.maximum(values, floor), axis=1)

    def apply(self, output: Array, target: Array) -> tuple[Array, Array]:
        losses, gradient = self.criterion.apply(np.ascontiguousarray(output[:, :1]), target)
        quantiles = self.uncalibrated(output)
        errors = quantiles - target.reshape(-1, 1).astype(output.dtype)
        if self.offsets:
            errors += np.array(self.offsets, output.dtype)
        slopes = ((errors > 0) - np.array(self.levels)).astype(output.dtype) / len(self.levels)
        pinball = sum_over(errors * slopes, [1]).reshape(-1)
        if isinstance(self.criterion, Poisson) and self.criterion.from_log:
            slopes = slopes * quantiles
        return losses + pinball, np.hstack([gradient, slopes])

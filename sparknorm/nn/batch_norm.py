"""Batch normalization over the global batch."""

from typing import Any

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.collective import Collective
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import buffer, config, parameter, transient
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.layout import ChannelLayout
from sparknorm.moments import Moments, merge_in_order
from sparknorm.nn.init import Constant, Initializer, as_initializer, initial_values
from sparknorm.plan import PlanBuilder, Pointwise, Slot, Stage


class BatchNorm(Module):
    """y = weight * (x - mean) / sqrt(variance + eps) + bias for each channel of a 2-D to 5-D input.

    Training uses the mean and biased variance of the whole batch, across all shards, and leaves
    them in `batch_mean` and `batch_var`. The running statistics move by `momentum` towards the
    mean and the unbiased variance. `predict` and Spark transforms always use the stored ones.

    Args:
        use_global_stats: None follows the mode. True always uses the stored statistics and
            leaves them alone. False always uses the batch's.
        fuse_relu: Clip the output at 0.
        channel_axis: 1 for channels first, -1 for channels last.
        bias_corrected: Keep Caffe's moving average, which starts from the first batch instead
            of from mean 0 and variance 1. `average_weight` is its total weight so far.
    """

    num_features: int = config(checks.integer(1))
    eps: float = config(checks.number(0), 1e-5)
    momentum: float = config(checks.number(0, 1), 0.1)
    affine: bool = config(checks.flag, True)
    use_global_stats: bool | None = config(checks.optional(checks.flag), None)
    fuse_relu: bool = config(checks.flag, False)
    channel_axis: int = config(checks.integer(-4), 1)
    weight_init: Initializer | None = config(as_initializer, None)
    bias_init: Initializer | None = config(as_initializer, None)
    bias_corrected: bool = config(checks.flag, False)
    weight: Array | None = parameter(lambda m: (m.num_features,) if m.affine else None)
    bias: Array | None = parameter(lambda m: (m.num_features,) if m.affine else None)
    running_mean: Array = buffer(lambda m: (m.num_features,))
    running_var: Array = buffer(lambda m: (m.num_features,))
    average_weight: Array | None = buffer(lambda m: (1,) if m.bias_corrected else None)
    batch_mean: Array | None = transient()
    batch_var: Array | None = transient()

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        use_global_stats: bool | None = None,
        fuse_relu: bool = False,
        channel_axis: int = 1,
        weight_init: Any = None,
        bias_init: Any = None,
        *,
        bias_corrected: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.use_global_stats = use_global_stats
        self.fuse_relu = fuse_relu
        self.channel_axis = channel_axis
        self.weight_init = weight_init
        self.bias_init = bias_init
        self.bias_corrected = bias_corrected
        if affine:
            self.weight = initial_values(weight_init, (num_features,), Constant(1))
            self.bias = initial_values(bias_init, (num_features,), Constant(0))
        elif weight_init is not None or bias_init is not None:
            raise ConfigError(f"{self.label}: weight_init and bias_init need affine=True")
        self.running_mean = np.zeros(num_features)
        self.running_var = np.ones(num_features)
        self.average_weight = np.zeros(1) if bias_corrected else None
        self.validate()

    def validate(self) -> None:
        if not 0 < abs(self.channel_axis) <= 4:
            raise ConfigError(
                f"{self.label}: channel_axis must be 1 (channels first) or -1 (channels last), "
                f"got {self.channel_axis}"
            )

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        self._check(x.shape)
        layout = ChannelLayout.of(x, self.channel_axis)
        grouped = layout.view(x)
        count = 0  # of the values per channel that the statistics depend on
        if ctx.uses_batch_statistics(self, self.use_global_stats):
            batch = self._global_moments(grouped, ctx.collective)
            count, center, offset = batch.count, batch.center, batch.offset
            mean, variance = batch.mean, batch.variance()
            if count:
                ctx.defer(lambda: self._record(count, mean, variance))
        else:
            ctx.observe(self, x)
            center, offset = self.running_mean, np.zeros(1)
            mean, variance = self.running_mean, self.running_var
        inverse_deviation = self._inverse_deviation(variance)
        exact = self._line(mean, inverse_deviation)
        line = exact.rounded(self.num_features, x.dtype)
        residual = (center - line.center) + offset
        engine = kernels.active()

        def pullback(g: Array) -> Array:
            g = layout.view(g)
            sums = engine.affine_sums(grouped, g, line)
            sums[1] = (sums[1] - residual * sums[0]) * inverse_deviation
            if self.affine:
                # Local sums only: the trainer adds the shards' gradients up.
                ctx.accumulate(self, "bias", sums[0])
                ctx.accumulate(self, "weight", sums[1])
            if count:
                ctx.collective.all_reduce(sums.reshape(-1))
                sums *= exact.scale / count
                slope = sums[1] * inverse_deviation
                base = sums[0] - slope * residual
            else:
                slope = base = np.zeros(self.num_features)
            dx = engine.affine_gradient(
                grouped, g, line, slope.astype(x.dtype), base.astype(x.dtype)
            )
            return layout.restore(dx)

        return layout.restore(engine.affine(grouped, line)), pullback

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        line = self._line(self.running_mean, self._inverse_deviation(self.running_var))
        return plan.add(Pointwise([Stage(line, self.channel_axis)], checks=[self._check]), x)

    def _check(self, shape: Shape) -> None:
        if not 2 <= len(shape) <= 5 or abs(self.channel_axis) >= len(shape):
            raise ShapeError(
                f"{self.label}: expected a 2-D to 5-D batch with channels on axis "
                f"{self.channel_axis}, got shape {shape}"
            )
        if shape[self.channel_axis] != self.num_features:
            raise ShapeError(
                f"{self.label}: expected {self.num_features} channels on axis {self.channel_axis}, "
                f"got {shape[self.channel_axis]} in shape {shape}"
            )

    def _inverse_deviation(self, variance: Array) -> Array:
        # With eps 0 a constant channel gives its bias, as in Spark's StandardScaler.
        spread = variance + self.eps
        return np.asarray(
            1 / np.sqrt(spread if self.eps else np.where(spread == 0, np.inf, spread))
        )

    def _line(self, mean: Array, inverse_deviation: Array) -> Affine:
        if self.weight is None or self.bias is None:
            return Affine(mean, inverse_deviation, np.zeros(1), self.fuse_relu)
        return Affine(mean, inverse_deviation * self.weight, self.bias, self.fuse_relu)

    def _moments(self, x: Array) -> Moments:
        """Of one shard, in any layout."""
        return self._global_moments(ChannelLayout.of(x, self.channel_axis).view(x))

    def _global_moments(self, grouped: Array, collective: Collective | None = None) -> Moments:
        local = (
            kernels.active().moments(grouped) if grouped.size else Moments.empty(self.num_features)
        )
        if collective is None or collective.size == 1:
            return local
        return merge_in_order(map(Moments.unpack, collective.all_gather(local.pack())))

    def _record(self, count: int, mean: Array, variance: Array) -> None:
        vars(self).update(batch_mean=mean, batch_var=variance)
        if self.frozen or not self.is_training:
            return
        share = self.momentum
        if self.average_weight is not None:
            self.average_weight[0] = (1 - self.momentum) * self.average_weight[0] + 1
            share = 1 / self.average_weight[0]
        unbiased = count / max(count - 1, 1)
        self.running_mean[:] = self.running_mean * (1 - share) + mean * share
        self.running_var[:] = self.running_var * (1 - share) + variance * (share * unbiased)

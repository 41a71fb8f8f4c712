"""Batch normalization over the global batch."""

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.collective import Collective
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import InitialValues, Size, buffer, config, parameter, size, transient
from sparknorm.core.initializers import as_initializer
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.internal import internal
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.layout import ChannelLayout
from sparknorm.moments import Moments, merge_packed
from sparknorm.plan import ChannelMap, Instructions, Pointwise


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

    keeps_shape = works_value_by_value = True

    num_features: Size = size(lambda m: m.channel_axis)
    eps: float = config(checks.number(0), default=1e-5)
    momentum: float = config(checks.number(0, 1), default=0.1)
    affine: bool = config(checks.flag, default=True)
    use_global_stats: bool | None = config(checks.optional(checks.flag), default=None)
    fuse_relu: bool = config(checks.flag, default=False)
    channel_axis: int = config(checks.integer(-4), default=1)
    weight_init: InitialValues = config(as_initializer, default=None)
    bias_init: InitialValues = config(as_initializer, default=None)
    bias_corrected: bool = config(checks.flag, default=False, kw_only=True)
    weight: Array | None = parameter(lambda m: (m.num_features,) if m.affine else None, initial=1)
    bias: Array | None = parameter(lambda m: (m.num_features,) if m.affine else None, initial=0)
    running_mean: Array = buffer(lambda m: (m.num_features,), initial=0)
    running_var: Array = buffer(lambda m: (m.num_features,), initial=1)
    average_weight: Array | None = buffer(lambda m: (1,) if m.bias_corrected else None, initial=0)
    batch_mean: Array | None = transient()
    batch_var: Array | None = transient()

    def __post_init__(self) -> None:
        if not self.affine and (self.weight_init or self.bias_init):
            raise ConfigError(f"{self.label}: weight_init and bias_init need affine=True")

    def validate(self) -> None:
        if not 0 < abs(self.channel_axis) <= 4:
            raise ConfigError(
                f"{self.label}: channel_axis must be 1 (channels first) or -1 (channels last), "
                f"got {self.channel_axis}"
            )

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return self.normalize(x, ctx, self.fuse_relu)

    @internal
    def normalize(self, x: Array, ctx: Context, relu: bool) -> tuple[Array, Pullback]:
        """`apply`, with a ReLU in the same pass over memory if `relu` is set.

        With x̂ = (x - mean) / deviation, and g the gradient that the ReLU lets through, the
        backward pass is

            d bias = sum(g)        d weight = sum(g * x̂)
            dx = weight / deviation * (g - mean(g) - x̂ * mean(g * x̂))

        where sums and means run over the channel's values in all shards. The last two terms are
        the path through the batch's mean and variance, so stored statistics do not have them.
        """
        self.check_shape(x.shape)
        layout = ChannelLayout.of(x, self.channel_axis)
        grouped, engine = layout.view(x), kernels.active()
        edges = ctx.shard_edges(len(grouped))
        count = 0  # of the values per channel that the statistics depend on
        if ctx.uses_batch_statistics(self, self.use_global_stats):
            local = engine.moments(grouped, edges) if x.size else Moments.empty(self.num_features)
            batch = _merged_across(ctx.collective, local)
            count, center, offset = batch.count, batch.center, batch.offset
            mean, variance = batch.mean, batch.variance()
            if count:
                learns = ctx.is_training(self) and not self.frozen
                ctx.defer(lambda: self.record_batch(count, mean, variance, learns))
        else:
            ctx.observe(self, x)
            center, offset = self.running_mean, np.zeros(1)
            mean, variance = self.running_mean, self.running_var
        inverse_deviation = self._inverse_deviation(variance)
        exact = self._as_affine(mean, inverse_deviation, relu)
        rounded = exact.rounded(self.num_features, x.dtype)
        # The kernels subtract the rounded mean, so x̂ = (x - rounded.center - residual) / deviation.
        residual = (center - rounded.center) + offset

        def pullback(g: Array) -> Array:
            g = layout.view(g)
            slope = base = np.zeros(self.num_features)
            if count or (self.affine and not self.frozen):
                sums = engine.affine_sums(grouped, g, rounded, edges)
                ctx.collective.all_reduce(sums.reshape(-1))
                sums[1] = (sums[1] - residual * sums[0]) * inverse_deviation
                # These sums already span all shards, and the trainer adds the ranks' gradients up.
                if self.affine and ctx.collective.rank == 0:
                    ctx.accumulate(self, "bias", sums[0])
                    ctx.accumulate(self, "weight", sums[1])
            if count:
                sums = sums * (exact.scale / count)
                slope = sums[1] * inverse_deviation
                base = sums[0] - slope * residual
            dx = engine.affine_gradient(
                grouped, g, rounded, slope.astype(x.dtype), base.astype(x.dtype)
            )
            return layout.restore(dx)

        return layout.restore(engine.affine(grouped, rounded)), pullback

    def inference_instructions(self) -> Instructions:
        inverse_deviation = self._inverse_deviation(self.running_var)
        affine = self._as_affine(self.running_mean, inverse_deviation, self.fuse_relu)
        return [Pointwise([ChannelMap(affine, self.channel_axis)], checks=[self.check_shape])]

    def check_shape(self, shape: Shape) -> None:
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

    def _as_affine(self, mean: Array, inverse_deviation: Array, relu: bool) -> Affine:
        if self.weight is None or self.bias is None:
            return Affine(mean, inverse_deviation, np.zeros(1), relu)
        return Affine(mean, inverse_deviation * self.weight, self.bias, relu)

    @internal
    def record_batch(self, count: int, mean: Array, variance: Array, learns: bool) -> None:
        """Keep a batch's statistics, and if the layer `learns` move the running ones to them."""
        self.batch_mean, self.batch_var = mean, variance
        if not learns:
            return
        share = self.momentum
        if self.average_weight is not None:
            self.average_weight[0] = (1 - self.momentum) * self.average_weight[0] + 1
            share = 1 / self.average_weight[0]
        unbiased = count / max(count - 1, 1)
        self.running_mean[:] = self.running_mean * (1 - share) + mean * share
        self.running_var[:] = self.running_var * (1 - share) + variance * (share * unbiased)


def _merged_across(collective: Collective, local: Moments) -> Moments:
    if collective.size == 1:
        return local
    return Moments.unpack(collective.combined(local.pack(), merge_packed))

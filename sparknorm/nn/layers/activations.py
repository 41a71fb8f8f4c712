"""Nonlinear functions, and dropout."""

import math

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import InitialValues, Size, config, initializer, parameter, size
from sparknorm.core.module import Module
from sparknorm.core.signature import Meaning
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.layout import ChannelLayout
from sparknorm.kernels.norms import channel_axis
from sparknorm.nn.layers.shapes import checked_axis
from sparknorm.nn.layers.sums import sum_over, sums_by_channel
from sparknorm.plan import ChannelMap, Instructions, Pointwise


class _Elementwise(Module):
    keeps_shape = works_value_by_value = True


class ReLU(_Elementwise):
    """y = max(x, 0)."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = np.maximum(x, 0)

        def pullback(g: Array) -> Array:
            layout = ChannelLayout.of(y, channel_axis(y.ndim))
            dx = kernels.active().relu_gradient(layout.view(y).ravel(), layout.view(g).ravel())
            return layout.restore(dx)

        return y, pullback

    def inference_instructions(self) -> Instructions:
        return [Pointwise([ChannelMap(Affine.of(relu=True))])]

    def output_meaning(self, given: Meaning) -> Meaning:
        return given if given is Meaning.PROBABILITIES else super().output_meaning(given)


class LeakyReLU(_Elementwise):
    """y = x above 0, and negative_slope * x below."""

    negative_slope: float = config(checks.number(), default=0.01)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        slope = np.where(x > 0, x.dtype.type(1), x.dtype.type(self.negative_slope))
        return x * slope, lambda g: g * slope


class PReLU(_Elementwise):
    """A leaky ReLU whose slope is learned: one shared value, or one for each channel on axis 1."""

    num_features: Size = size(1, default=1)
    weight_init: InitialValues = initializer(default=None)
    weight: Array = parameter(lambda m: (m.num_features,), initial=0.25)

    def check_shape(self, shape: Shape) -> None:
        if self.num_features not in (1, shape[channel_axis(len(shape))]):
            raise ShapeError(
                f"{self.label}: expected {self.num_features} channels, got shape {shape}"
            )

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        self.check_shape(x.shape)
        axis = channel_axis(x.ndim)
        others = tuple(other for other in range(x.ndim) if other != axis)
        weight = np.expand_dims(self.weight.astype(x.dtype), others)
        negative = np.minimum(x, 0)

        def pullback(g: Array) -> Array:
            by_row = sums_by_channel(g * negative, axis)
            shared = self.num_features == 1
            ctx.accumulate_sum(self, "weight", sum_over(by_row, [1]) if shared else by_row)
            return np.where(x > 0, g, g * weight)

        return np.maximum(x, 0) + negative * weight, pullback


class Clip(_Elementwise):
    """y = min(max(x, low), high). `Clip(0, 6)` is ReLU6."""

    low: float = config(checks.number(finite=False), default=-math.inf)
    high: float = config(checks.number(finite=False), default=math.inf)

    def validate(self) -> None:
        if self.low > self.high:
            raise ConfigError(f"{self.label}: low {self.low} is above high {self.high}")

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return np.clip(x, self.low, self.high), lambda g: g * ((x > self.low) & (x < self.high))

    def output_meaning(self, given: Meaning) -> Meaning:
        return given


class Sigmoid(_Elementwise):
    """y = 1 / (1 + exp(-x))."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = sigmoid(x)
        return y, lambda g: g * y * (1 - y)

    def output_meaning(self, given: Meaning) -> Meaning:
        return Meaning.PROBABILITIES


class HardSigmoid(_Elementwise):
    """y = min(max(alpha * x + beta, 0), 1), by default as in PyTorch."""

    alpha: float = config(checks.number(), default=1 / 6)
    beta: float = config(checks.number(), default=0.5)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = np.clip(x * self.alpha + self.beta, 0, 1)
        return y, lambda g: g * self.alpha * ((y > 0) & (y < 1))

    def output_meaning(self, given: Meaning) -> Meaning:
        return Meaning.PROBABILITIES


class HardSwish(_Elementwise):
    """y = x * min(max(x / 6 + 1 / 2, 0), 1)."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        gate = np.clip(x / 6 + 0.5, 0, 1)
        return x * gate, lambda g: g * (gate + x / 6 * (np.abs(x) < 3))


class GELU(_Elementwise):
    """y = x * P(X < x) for a standard normal X, which is x * (1 + erf(x / sqrt(2))) / 2.

    With `approximate="tanh"` it is x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x³))) / 2, which
    differs by up to 0.0005. Use the form that a model was trained with.
    """

    approximate: str = config(checks.one_of("none", "tanh"), default="none")

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        engine, with_tanh = kernels.active(), self.approximate == "tanh"
        return engine.gelu(x, with_tanh), lambda g: engine.gelu_gradient(x, g, with_tanh)


class Exp(_Elementwise):
    """y = exp(x)."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = kernels.active().exp(x)
        return y, lambda g: g * y


class Tanh(_Elementwise):
    """y = tanh(x)."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = kernels.active().tanh(x)
        return y, lambda g: g * (1 - y * y)


class Log(_Elementwise):
    """y = log(x). After a softmax use `LogSoftmax` instead, which does not underflow."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return kernels.active().log(x), lambda g: g / x

    def output_meaning(self, given: Meaning) -> Meaning:
        if given is Meaning.PROBABILITIES:
            return Meaning.LOG_PROBABILITIES
        return super().output_meaning(given)


class _AlongAxis(Module):
    keeps_shape = True

    axis: int = config(checks.integer(), default=1)

    def check_shape(self, shape: Shape) -> None:
        self._axis(shape)

    def _axis(self, shape: Shape) -> int:
        return 0 if len(shape) == self.axis == 1 else checked_axis(self, self.axis, shape)


class Softmax(_AlongAxis):
    """y = exp(x) / sum(exp(x)) along `axis`."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        axis = self._axis(x.shape)
        y = softmax(x, axis)
        return y, lambda g: y * (g - sum_over(g * y, [axis]))

    def output_meaning(self, given: Meaning) -> Meaning:
        return Meaning.PROBABILITIES


class LogSoftmax(_AlongAxis):
    """y = x - log(sum(exp(x))) along `axis`."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        axis = self._axis(x.shape)
        y = log_softmax(x, axis)
        return y, lambda g: g - kernels.active().exp(y) * sum_over(g, [axis])

    def output_meaning(self, given: Meaning) -> Meaning:
        return Meaning.LOG_PROBABILITIES


class Dropout(_Elementwise):
    """In training, zero each value with probability `p` and divide the others by 1 - p.

    In a fit, a row's mask depends only on the data, the seed and the epoch.
    """

    p: float = config(checks.number(0, 1, below=True), default=0.5)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        if self.p == 0 or not ctx.is_training(self):
            return x, lambda g: g
        kept = np.array(1 / (1 - self.p), x.dtype)
        keys, width = ctx.row_keys(len(x)), math.prod(x.shape[1:])
        mask = kernels.active().dropout_mask(keys, width, self.p, kept)
        # Drawn channels last whatever the input's layout, since images are usually stored so.
        mask = np.moveaxis(
            mask.reshape(len(x), *x.shape[2:], *x.shape[1:2]), -1, channel_axis(x.ndim)
        )
        return x * mask, lambda g: g * mask

    def inference_instructions(self) -> Instructions:
        return []

    def output_meaning(self, given: Meaning) -> Meaning:
        return given


def sigmoid(x: Array) -> Array:
    small = kernels.active().exp(-np.abs(x))
    return np.asarray(np.where(x >= 0, 1, small) / (1 + small))


def softmax(x: Array, axis: int) -> Array:
    return kernels.active().exp(log_softmax(x, axis))


def log_softmax(x: Array, axis: int) -> Array:
    if x.size == 0:
        return x.copy()
    engine = kernels.active()
    shifted = x - x.max(axis, keepdims=True)
    return np.asarray(shifted - engine.log(sum_over(engine.exp(shifted), [axis])))

"""Nonlinear functions, and dropout."""

import math
from typing import Any

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import config, parameter
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.layout import ChannelLayout
from sparknorm.kernels.norms import channel_axis
from sparknorm.nn.init import Constant, initial_values
from sparknorm.nn.shapes import checked_axis
from sparknorm.plan import PlanBuilder, Pointwise, Slot, Stage

# NumPy reduces short rows one at a time, but the columns of all rows at once.
_FEW_CLASSES = 32


class ReLU(Module):
    """y = max(x, 0)."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = np.maximum(x, 0)

        def pullback(g: Array) -> Array:
            layout = ChannelLayout.of(y, channel_axis(y.ndim))
            dx = kernels.active().relu_gradient(layout.view(y).ravel(), layout.view(g).ravel())
            return layout.restore(dx)

        return y, pullback

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        return plan.add(Pointwise([Stage(Affine.of(relu=True))]), x)


class LeakyReLU(Module):
    """y = x above 0, and negative_slope * x below."""

    negative_slope: float = config(checks.number(), 0.01)

    def __init__(self, negative_slope: float = 0.01, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.negative_slope = negative_slope

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        slope = np.where(x > 0, x.dtype.type(1), x.dtype.type(self.negative_slope))
        return x * slope, lambda g: g * slope


class PReLU(Module):
    """A leaky ReLU whose slope is learned: one shared value, or one for each channel on axis 1."""

    num_features: int = config(checks.integer(1), 1)
    weight: Array = parameter(lambda m: (m.num_features,))

    def __init__(
        self, num_features: int = 1, *, weight_init: Any = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.num_features = num_features
        self.weight = initial_values(weight_init, (num_features,), Constant(0.25))

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        axis = channel_axis(x.ndim)
        if self.num_features not in (1, x.shape[axis]):
            raise ShapeError(
                f"{self.label}: expected {self.num_features} channels, got shape {x.shape}"
            )
        others = tuple(other for other in range(x.ndim) if other != axis)
        weight = np.expand_dims(self.weight.astype(x.dtype), others)
        negative = np.minimum(x, 0)

        def pullback(g: Array) -> Array:
            summed = None if self.num_features == 1 else others
            ctx.accumulate(self, "weight", (g * negative).sum(summed, dtype=np.float64))
            return np.where(x > 0, g, g * weight)

        return np.maximum(x, 0) + negative * weight, pullback


class Clip(Module):
    """y = min(max(x, low), high). `Clip(0, 6)` is ReLU6."""

    low: float = config(checks.number(finite=False))
    high: float = config(checks.number(finite=False))

    def __init__(
        self, low: float = -math.inf, high: float = math.inf, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.low = low
        self.high = high
        self.validate()

    def validate(self) -> None:
        if self.low > self.high:
            raise ConfigError(f"{self.label}: low {self.low} is above high {self.high}")

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return np.clip(x, self.low, self.high), lambda g: g * ((x > self.low) & (x < self.high))


class Sigmoid(Module):
    """y = 1 / (1 + exp(-x))."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = sigmoid(x)
        return y, lambda g: g * y * (1 - y)


class HardSigmoid(Module):
    """y = min(max(alpha * x + beta, 0), 1), by default as in PyTorch."""

    alpha: float = config(checks.number(), 1 / 6)
    beta: float = config(checks.number(), 0.5)

    def __init__(self, alpha: float = 1 / 6, beta: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.alpha = alpha
        self.beta = beta

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = np.clip(x * self.alpha + self.beta, 0, 1)
        return y, lambda g: g * self.alpha * ((y > 0) & (y < 1))


class HardSwish(Module):
    """y = x * min(max(x / 6 + 1 / 2, 0), 1)."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        gate = np.clip(x / 6 + 0.5, 0, 1)
        return x * gate, lambda g: g * (gate + x / 6 * (np.abs(x) < 3))


class Tanh(Module):
    """y = tanh(x)."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = np.tanh(x)
        return y, lambda g: g * (1 - y * y)


class Log(Module):
    """y = log(x). After a softmax use `LogSoftmax` instead, which does not underflow."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return np.log(x), lambda g: g / x


class _AlongAxis(Module):
    axis: int = config(checks.integer(), 1)

    def __init__(self, axis: int = 1, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.axis = axis

    def _axis(self, x: Array) -> int:
        return 0 if x.ndim == self.axis == 1 else checked_axis(self, self.axis, x.shape)


class Softmax(_AlongAxis):
    """y = exp(x) / sum(exp(x)) along `axis`."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        axis = self._axis(x)
        y = np.exp(log_softmax(x, axis))
        return y, lambda g: y * (g - (g * y).sum(axis, keepdims=True))


class LogSoftmax(_AlongAxis):
    """y = x - log(sum(exp(x))) along `axis`."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        axis = self._axis(x)
        y = log_softmax(x, axis)
        return y, lambda g: g - np.exp(y) * g.sum(axis, keepdims=True)


class Dropout(Module):
    """In training, zero each value with probability `p` and divide the others by 1 - p.

    In a fit, a row's mask depends only on the data, the seed and the epoch.
    """

    p: float = config(checks.number(0, 1, below=True), 0.5)

    def __init__(self, p: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.p = p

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

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        return x


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x >= 0, 1, small) / (1 + small))


def log_softmax(x: Array, axis: int) -> Array:
    if x.size == 0:
        return x.copy()
    if x.ndim == 2 and axis == 1 and x.shape[1] <= _FEW_CLASSES:
        x = np.asfortranarray(x)
    shifted = x - x.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))

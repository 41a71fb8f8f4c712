"""Normalization within each row. It needs no statistics, so training and inference agree."""

import math

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import InitialValues, Size, config, initializer, parameter, size
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.nn.layers.sums import sums_by_channel


def _weight_shape(layer: "_OverLastAxis | GroupNorm") -> Shape | None:
    return (layer.num_features,) if layer.affine else None


class _OverLastAxis(Module):
    keeps_shape = True

    num_features: Size = size(-1)
    eps: float = config(checks.number(0), default=1e-5)
    affine: bool = config(checks.flag, default=True)
    weight_init: InitialValues = initializer(default=None)
    weight: Array | None = parameter(_weight_shape, initial=1)

    def check_shape(self, shape: Shape) -> None:
        _check_features(self, shape, -1)


class LayerNorm(_OverLastAxis):
    """y = weight * (x - mean) / sqrt(variance + eps) + bias, over the last axis.

    The variance is the biased one, as in PyTorch. Without `affine` there are no parameters.
    """

    bias_init: InitialValues = initializer(default=None)
    bias: Array | None = parameter(_weight_shape, initial=0)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return _normalized(self, x, ctx, self.num_features, -1, self.bias, centered=True)


class RMSNorm(_OverLastAxis):
    """y = weight * x / sqrt(mean(x²) + eps), over the last axis.

    PyTorch's default eps depends on the float type. Here it does not, so give it to match a model.
    """

    eps: float = config(checks.number(0), default=1e-6)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return _normalized(self, x, ctx, self.num_features, -1, None, centered=False)


class GroupNorm(Module):
    """`LayerNorm` over each of `groups` runs of the channels on axis 1, with all their pixels.

    `weight` and `bias` have a value for each channel, not for each group.
    """

    keeps_shape = True

    groups: int = config(checks.integer(1))
    num_features: Size = size(1)
    eps: float = config(checks.number(0), default=1e-5)
    affine: bool = config(checks.flag, default=True)
    weight_init: InitialValues = initializer(default=None)
    bias_init: InitialValues = initializer(default=None)
    weight: Array | None = parameter(_weight_shape, initial=1)
    bias: Array | None = parameter(_weight_shape, initial=0)

    def validate(self) -> None:
        if (self.num_features or 0) % self.groups:
            raise ConfigError(
                f"{self.label}: {self.groups} groups do not divide {self.num_features} channels"
            )

    def check_shape(self, shape: Shape) -> None:
        _check_features(self, shape, 1)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        width = math.prod(x.shape[1:]) // self.groups
        return _normalized(self, x, ctx, width, 1, self.bias, centered=True)


def _check_features(layer: _OverLastAxis | GroupNorm, shape: Shape, axis: int) -> None:
    if axis >= len(shape) or shape[axis] != layer.num_features:
        raise ShapeError(
            f"{layer.label}: expected {layer.num_features} features on axis {axis}, "
            f"got shape {shape}"
        )


def _normalized(
    layer: _OverLastAxis | GroupNorm,
    x: Array,
    ctx: Context,
    width: int,
    axis: int,
    bias: Array | None,
    *,
    centered: bool,
) -> tuple[Array, Pullback]:
    """Standardize each run of `width` values, then scale and shift the channels on `axis`.

    With x̂ the standardized run and h = g * weight, the backward pass is
    dx = (h - mean(h) - x̂ * mean(h * x̂)) / deviation, without mean(h) unless `centered`.
    """
    layer.check_shape(x.shape)
    engine = kernels.active()

    def as_runs(values: Array) -> Array:
        return np.ascontiguousarray(values).reshape(-1, max(width, 1))

    def by_channel(values: Array) -> Array:
        return values.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))

    runs, inverse_deviation = engine.standardize(as_runs(x), layer.eps, centered)
    y = unit = runs.reshape(x.shape)
    if (weight := layer.weight) is not None:
        y = unit * by_channel(weight)
    if bias is not None:
        y += by_channel(bias)

    def pullback(g: Array) -> Array:
        if bias is not None:
            ctx.accumulate_sum(layer, "bias", sums_by_channel(g, axis))
        if weight is not None:
            ctx.accumulate_sum(layer, "weight", sums_by_channel(g * unit, axis))
            g = g * by_channel(weight)
        dx = engine.standardize_gradient(runs, as_runs(g), inverse_deviation, centered)
        return dx.reshape(x.shape)

    return y, pullback

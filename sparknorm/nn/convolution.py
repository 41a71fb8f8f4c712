"""Two-dimensional convolution and its transpose."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value, unread_gradient
from sparknorm.core.fields import config, parameter
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.convolution import Filters
from sparknorm.kernels.layout import to_channels_first, to_channels_last
from sparknorm.kernels.window import Window
from sparknorm.nn.init import fan_in_uniform, initial_values
from sparknorm.nn.sliding import Sliding
from sparknorm.plan import PlanBuilder, Pointwise, Slot, Stage


class _Filtering(Sliding):
    """Subclasses work on channels-last arrays."""

    in_channels: int = config(checks.integer(1))
    out_channels: int = config(checks.integer(1))
    groups: int = config(checks.integer(1), 1)
    use_bias: bool = config(checks.flag, True)
    weight: Array = parameter(lambda m: m._weight_shape())
    bias: Array | None = parameter(lambda m: (m.out_channels,) if m.use_bias else None)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        weight_init: Any = None,
        bias_init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._set_geometry(kernel_size, stride, padding, dilation)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.use_bias = bias
        self.validate()
        default = fan_in_uniform(math.prod(self._weight_shape()[1:]))
        self.weight = initial_values(weight_init, self._weight_shape(), default)
        self.bias = initial_values(bias_init, (out_channels,), default) if bias else None

    def validate(self) -> None:
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ConfigError(
                f"{self.label}: {self.groups} groups do not divide {self.in_channels} input "
                f"and {self.out_channels} output channels"
            )

    def _weight_shape(self) -> Shape:
        raise NotImplementedError

    def _filter(self, filters: Filters, x: Array) -> Array:
        raise NotImplementedError

    def _input_gradient(self, filters: Filters, x: Array, g: Array) -> Array:
        raise NotImplementedError

    def _weight_gradient(self, filters: Filters, x: Array, g: Array) -> Array:
        raise NotImplementedError

    def _filters(self, dtype: np.dtype[Any]) -> Filters:
        return Filters(self.weight.astype(dtype, copy=False), self.groups)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        self._check_images(x.shape, self.in_channels)
        filters, images = ctx.prepared(self, lambda: self._filters(x.dtype)), to_channels_last(x)
        y = self._filter(filters, images)
        if self.bias is not None:
            y += self.bias

        def pullback(g: Array) -> Value:
            g = to_channels_last(g)
            if not self.frozen:
                ctx.accumulate(self, "weight", self._weight_gradient(filters, images, g))
                if self.use_bias:
                    by_pixel = g.reshape(-1, self.out_channels)
                    ctx.accumulate(self, "bias", np.ones(len(by_pixel), g.dtype) @ by_pixel)
            if not ctx.wants_gradient(x):
                return unread_gradient(x)
            return to_channels_first(self._input_gradient(filters, images, g))

        return to_channels_first(y), pullback

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        prepared = cache(self._filters)

        def run(x: Array) -> Array:
            self._check_images(x.shape, self.in_channels)
            return to_channels_first(self._filter(prepared(x.dtype), to_channels_last(x)))

        y = plan.add(run, x)
        if self.bias is None:
            return y
        return plan.add(Pointwise([Stage(Affine.of(shift=self.bias), 1)]), y)


class Convolution(_Filtering):
    """Cross-correlation of (N, C, H, W) images with `weight` (out, in / groups, height, width).

    Sizes are one number or (height, width). `padding` may also be (top, left, bottom, right) or
    "same". One group for each channel runs a depthwise kernel.
    """

    def _weight_shape(self) -> Shape:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel_size)

    def _filter(self, filters: Filters, x: Array) -> Array:
        return filters.convolve(x, self._window(*x.shape[1:3]))

    def _input_gradient(self, filters: Filters, x: Array, g: Array) -> Array:
        return filters.transposed(g, self._window(*x.shape[1:3]), x.shape)

    def _weight_gradient(self, filters: Filters, x: Array, g: Array) -> Array:
        return filters.weight_gradient(x, g, self._window(*x.shape[1:3]))


class Deconvolution(_Filtering):
    """The transpose of a convolution, with `weight` (in, out / groups, height, width).

    A size n becomes (n - 1) * stride + the dilated kernel - the padding on both sides.
    """

    def validate(self) -> None:
        super().validate()
        if isinstance(self.padding, str):
            raise ConfigError(f"{self.label}: give the padding as numbers")

    def _weight_shape(self) -> Shape:
        return (self.in_channels, self.out_channels // self.groups, *self.kernel_size)

    def _enlarged(self, x: Array) -> tuple[Window, Shape]:
        height, width = (
            (size - 1) * self.stride[axis] + self._extent(axis) - sum(self._pads(axis, size))
            for axis, size in enumerate(x.shape[1:3])
        )
        if min(height, width) < 1:
            raise ShapeError(
                f"{self.label}: the padding leaves nothing of an image of {x.shape[1:3]}"
            )
        return self._window(height, width), (len(x), height, width, self.out_channels)

    def _filter(self, filters: Filters, x: Array) -> Array:
        return filters.transposed(x, *self._enlarged(x))

    def _input_gradient(self, filters: Filters, x: Array, g: Array) -> Array:
        return filters.convolve(g, self._enlarged(x)[0])

    def _weight_gradient(self, filters: Filters, x: Array, g: Array) -> Array:
        return filters.weight_gradient(g, x, self._enlarged(x)[0])

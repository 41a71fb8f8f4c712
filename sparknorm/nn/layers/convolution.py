"""Two-dimensional convolution and its transpose."""

import math
from functools import cache
from typing import Any, ClassVar

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value, unread_gradient
from sparknorm.core.fields import InitialValues, Size, config, initializer, parameter, size
from sparknorm.core.initializers import Initializer, fan_in_uniform
from sparknorm.core.signature import TensorType
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.kernels.affine import Affine, Epilogue
from sparknorm.kernels.convolution import Filters
from sparknorm.kernels.layout import to_channels_first, to_channels_last
from sparknorm.nn.layers.sliding import Padding, Sizes, Sliding, as_padding, as_sizes
from sparknorm.plan import ChannelMap, FusedConvolution, Instructions, Pointwise


def _by_fan_in(layer: "_Filtering") -> Initializer:
    return fan_in_uniform(math.prod(layer.weight_shape()[1:]))


class _Filtering(Sliding):
    """What a convolution and its transpose share. Filters take channels-last arrays."""

    _is_transposed: ClassVar[bool] = False

    in_channels: Size = size(1)
    out_channels: int = config(checks.integer(1))
    kernel_size: Sizes = config(as_sizes)
    stride: Sizes = config(as_sizes, default=1)
    padding: Padding = config(as_padding, default=0)
    dilation: Sizes = config(as_sizes, default=1)
    groups: int = config(checks.integer(1), default=1)
    use_bias: bool = config(checks.flag, default=True, alias="bias")
    weight_init: InitialValues = initializer(default=None)
    bias_init: InitialValues = initializer(default=None)
    weight: Array = parameter(lambda m: m.weight_shape(), initial=_by_fan_in)
    bias: Array | None = parameter(
        lambda m: (m.out_channels,) if m.use_bias else None, initial=_by_fan_in
    )

    def validate(self) -> None:
        if (self.in_channels or 0) % self.groups or self.out_channels % self.groups:
            raise ConfigError(
                f"{self.label}: {self.groups} groups do not divide {self.in_channels} input "
                f"and {self.out_channels} output channels"
            )

    def weight_shape(self) -> Shape:
        raise NotImplementedError

    def _output_size(self, height: int, width: int) -> Shape:
        raise NotImplementedError

    def _filter(self, filters: Filters, x: Array, epilogue: Epilogue | None = None) -> Array:
        if not self._is_transposed:
            return filters.convolve(x, self._window(*x.shape[1:3]), epilogue)
        size = self._output_size(*x.shape[1:3])
        return filters.transposed(x, self._window(*size), (len(x), *size, self.out_channels))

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
            # The transpose swaps the roles of the input and the output.
            covered, summed = (g, images) if self._is_transposed else (images, g)
            window = self._window(*covered.shape[1:3])
            if not self.frozen:
                gradient = filters.weight_gradient(covered, summed, window, ctx.shard_edges(len(g)))
                ctx.accumulate(self, "weight", gradient)
                if self.use_bias:
                    ctx.accumulate_sum(self, "bias", g.reshape(-1, self.out_channels))
            if not ctx.wants_gradient(x):
                return unread_gradient(x)
            if self._is_transposed:
                return to_channels_first(filters.convolve(g, window))
            return to_channels_first(filters.transposed(g, window, images.shape))

        return to_channels_first(y), pullback

    def inference_instructions(self) -> Instructions:
        prepared = cache(self._filters)

        def fused_shape(x: Array) -> Shape | None:
            self._check_images(x.shape, self.in_channels)
            if self._is_transposed or not prepared(x.dtype).takes_epilogue:
                return None
            return len(x), self.out_channels, *self._output_size(*x.shape[2:])

        def convolve(x: Array, epilogue: Epilogue | None) -> Array:
            return to_channels_first(self._filter(prepared(x.dtype), to_channels_last(x), epilogue))

        run = FusedConvolution(convolve, fused_shape)
        if self.bias is None:
            return [run]
        return [run, Pointwise([ChannelMap(Affine.of(shift=self.bias), 1)])]

    def output_type(self, x: TensorType) -> TensorType:
        shape = x.batch_shape
        self._check_images(shape, self.in_channels)
        return x.reshaped((shape[0], self.out_channels, *self._output_size(*shape[2:])))


class Convolution(_Filtering):
    """Cross-correlation of (N, C, H, W) images with `weight` (out, in / groups, height, width).

    Sizes are one number or (height, width). `padding` may also be (top, left, bottom, right) or
    "same". One group for each channel runs a depthwise kernel.
    """

    def weight_shape(self) -> Shape:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel_size)

    def _output_size(self, height: int, width: int) -> Shape:
        window = self._window(height, width)
        return window.out_h, window.out_w


class Deconvolution(_Filtering):
    """The transpose of a convolution, with `weight` (in, out / groups, height, width).

    A size n becomes (n - 1) * stride + the dilated kernel - the padding on both sides.
    """

    _is_transposed = True

    def validate(self) -> None:
        super().validate()
        if isinstance(self.padding, str):
            raise ConfigError(f"{self.label}: give the padding as numbers")

    def weight_shape(self) -> Shape:
        return (self.in_channels, self.out_channels // self.groups, *self.kernel_size)

    def _output_size(self, height: int, width: int) -> Shape:
        enlarged = tuple(
            (length - 1) * self.stride[axis] + self.extent(axis) - sum(self.pads(axis, length))
            for axis, length in enumerate((height, width))
        )
        if min(enlarged) < 1:
            raise ShapeError(
                f"{self.label}: the padding leaves nothing of an image of {(height, width)}"
            )
        return enlarged
